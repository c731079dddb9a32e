//! Grouped-query attention with rotary positions on all of a head, a part or none. They may follow a bias or QK-norm.

use fp8_core::abi::{Rope, RopeBackward};
use fp8_host::{Result, Tensor};

use super::bias::Bias;
use super::block::{Backward, Branch};
use super::core_attention::{self, CoreAttention};
use super::linear::{self, Linear};
use super::qk_norm::QkNorm;
use super::sinks::Sinks;
use super::spec::{GroupedQuerySpec, NormSpec};
use crate::context::{Context, MicroBatch, Sequences};
use crate::mesh::own_share;
use crate::params::{Axis, Layout, LogitFactor, Slicing};
use crate::quant::{Operand, QuantizationSpec};

pub(crate) struct GroupedQueryAttention {
    qkv: Linear,
    bias: Option<Bias>,
    norm: Option<QkNorm>,
    core_attention: CoreAttention,
    out_bias: Option<Bias>,
    spec: GroupedQuerySpec,
}

struct Saved {
    qkv: linear::Saved,
    /// The queries and keys before their norm, if they have one.
    unnormed: Option<Tensor>,
    core_attention: core_attention::Saved,
}

impl GroupedQueryAttention {
    pub fn new(
        layout: &mut Layout,
        module: &str,
        hidden: usize,
        spec: GroupedQuerySpec,
        norm: NormSpec,
        block: usize,
    ) -> Self {
        let GroupedQuerySpec { heads, kv_heads, head_dim, .. } = spec;
        let (q, kv) = (heads * head_dim, kv_heads * head_dim);
        let by_heads = |axis| Some(Slicing { axis, units: Some(kv_heads) });
        let qkv = Linear::sliced(
            layout,
            module,
            &[("q_proj", q), ("k_proj", kv), ("v_proj", kv)],
            hidden,
            by_heads(Axis::Outputs),
        );
        let out = Linear::sliced(layout, module, &[("o_proj", hidden)], q, by_heads(Axis::Inputs));
        let bias = spec.qkv_bias.then(|| Bias::new(layout, qkv.weight));
        let norm = spec.qk_norm.then(|| QkNorm::new(layout, module, head_dim, norm));
        let out_bias = spec.out_bias.then(|| Bias::new(layout, out.weight));
        let before_no_norm =
            [qkv.weight].into_iter().chain(bias.as_ref().map(|bias| bias.bias)).filter(|_| !spec.qk_norm);
        let factors = before_no_norm.flat_map(|parameter| {
            let of_a_group = [0..q / kv_heads, q..q + head_dim];
            of_a_group.map(|rows| LogitFactor { parameter, stride: rows.len(), rows, power: 0.5 })
        });
        let core_attention = CoreAttention {
            first_head: layout.add_attention([heads, kv_heads], factors.collect()),
            out,
            scale: spec.score_scale,
            window: spec.window,
            sinks: spec.sinks.then(|| Sinks::new(layout, module, [heads, kv_heads])),
            block,
            sharers: |mesh| &mesh.context,
        };
        Self { qkv, bias, norm, core_attention, out_bias, spec }
    }

    fn forward(
        &self,
        ctx: &mut Context,
        x: Operand,
        residual: Option<&Tensor>,
        sequences: &Sequences,
    ) -> Result<(Tensor, Saved)> {
        let [own_tokens, _] = x.by_rows()?.dims()?;
        let bias =
            self.bias.as_ref().map(|bias| bias.addend(ctx, own_tokens * ctx.mesh().tensor.count())).transpose()?;
        let (projected, qkv) = self.qkv.forward(ctx, x, bias.as_ref())?;
        let [heads, kv_heads] = self.own_heads(ctx);
        let [qk, v] = split_heads(&self.by_head(&projected)?, heads + kv_heads)?;
        let (rotated, unnormed) = match (self.rope_table(sequences)?, &self.norm) {
            (Some(table), Some(norm)) => (norm.forward(ctx, (&qk, heads), &table, sequences)?, Some(qk)),
            (Some(table), None) => {
                let part = qk.slice(2, 0..self.spec.rotated)?;
                ctx.exec.run(Rope::new(&part, &table).positions(sequences.positions.as_ref()))?;
                (qk, None)
            }
            (None, _) => (qk, None),
        };
        let [q, k] = split_heads(&rotated, heads)?;
        let (y, core_attention) = self.core_attention.forward(ctx, [q, k, v], residual, sequences)?;
        if let Some(bias) = &self.out_bias {
            // The GEMM's one addend is the residual.
            bias.forward(ctx, &y)?;
        }
        Ok((y, Saved { qkv, unnormed, core_attention }))
    }

    fn backward(&self, ctx: &mut Context, saved: Saved, grad_y: Operand, sequences: &Sequences) -> Result<Tensor> {
        let ([own_tokens, _], [heads, kv_heads]) = (grad_y.values()?.dims()?, self.own_heads(ctx));
        if let Some(bias) = &self.out_bias {
            bias.backward(ctx, grad_y.values()?)?;
        }
        let rotated_heads = heads + kv_heads;
        let shape = [own_tokens * ctx.mesh().tensor.count(), (rotated_heads + kv_heads) * self.spec.head_dim];
        let grad_heads = self.by_head(&ctx.exec.activation(&shape)?)?;
        let [grad_qk, grad_v] = split_heads(&grad_heads, rotated_heads)?;
        let [grad_q, grad_k] = split_heads(&grad_qk, heads)?;
        let earlier_heads = own_share(self.spec.kv_heads, &ctx.mesh().tensor).start * heads / kv_heads;
        self.core_attention.backward(ctx, saved.core_attention, grad_y, [grad_q, grad_k, grad_v], earlier_heads)?;

        let (table, spec) = (self.rope_table(sequences)?, self.qkv.gradient_spec(ctx));
        let grad_qkv = if let Some(table) = &table {
            let produce = |grad_bias: Option<&Tensor>| {
                let rope = RopeBackward::new(&grad_heads, table).rotated_heads(rotated_heads as u64);
                let rope = rope.positions(sequences.positions.as_ref()).grad_bias(grad_bias);
                match self.norm.as_ref().zip(saved.unnormed) {
                    Some((norm, qk)) => norm.backward(ctx, (&qk, heads), rope, spec),
                    None => ctx.exec.produce(rope, &shape, spec),
                }
            };
            match &self.bias {
                Some(bias) => bias.backward_with(ctx, produce)?,
                None => produce(None)?,
            }
        } else {
            let values = grad_heads.reshape(&shape)?;
            self.bias.iter().try_for_each(|bias| bias.backward(ctx, &values))?;
            ctx.exec.operand(&values, spec)?
        };
        drop((grad_heads, grad_qk));
        self.qkv.backward(ctx, saved.qkv, grad_qkv, None)
    }

    fn rope_table(&self, sequences: &Sequences) -> Result<Option<Tensor>> {
        self.spec.rope.map(|number| sequences.rope_table(number)).transpose()
    }

    /// This rank's heads of queries, and of keys and values.
    fn own_heads(&self, ctx: &Context) -> [usize; 2] {
        let kv_heads = own_share(self.spec.kv_heads, &ctx.mesh().tensor).len();
        [self.spec.heads / self.spec.kv_heads * kv_heads, kv_heads]
    }

    /// `[tokens, heads * head_dim]` as `[tokens, heads, head_dim]`.
    fn by_head(&self, packed: &Tensor) -> Result<Tensor> {
        let [tokens, width] = packed.dims()?;
        packed.reshape(&[tokens, width / self.spec.head_dim, self.spec.head_dim])
    }
}

/// So many `first` heads, and the rest.
fn split_heads(heads: &Tensor, first: usize) -> Result<[Tensor; 2]> {
    let [_, count, _] = heads.dims()?;
    Ok([heads.slice(1, 0..first)?, heads.slice(1, first..count)?])
}

impl Branch for GroupedQueryAttention {
    fn input_spec(&self, ctx: &Context) -> QuantizationSpec {
        self.qkv.input_spec(ctx)
    }

    fn gradient_spec(&self, ctx: &Context) -> QuantizationSpec {
        self.core_attention.out.gradient_spec(ctx)
    }

    fn apply<'a>(
        &'a self,
        ctx: &mut Context,
        x: Operand,
        residual: Option<&Tensor>,
        batch: &'a MicroBatch,
    ) -> Result<(Tensor, Backward<'a>)> {
        let (y, saved) = self.forward(ctx, x, residual, &batch.sequences)?;
        Ok((y, Box::new(move |ctx, grad_y| self.backward(ctx, saved, grad_y, &batch.sequences))))
    }
}
