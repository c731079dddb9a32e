//! Attention whose keys and values, and perhaps its queries, are expanded from narrow latents.
//!
//! A head of a query or a key is `[unrotated | rotated]`, and all heads share the rotated part of the key. One GEMM
//! gives `[queries or their latent | the latent of keys and values | the rotated key]`.
//!
//! Tensor parallelism does not slice its projections, whose inputs are narrow. Its ranks divide the heads of core attention
//! as those of context parallelism do.

use fp8_core::abi::{Combine, Rope};
use fp8_host::{Error, Result, Tensor};

use super::block::{Backward, Branch};
use super::core_attention::{self, CoreAttention, Qkv};
use super::linear::{self, Linear};
use super::norm::{self, Norm};
use super::spec::{LatentSpec, NormSpec};
use crate::context::{Context, MicroBatch, Sequences};
use crate::mesh::own_share;
use crate::params::{Layout, LogitFactor};
use crate::quant::{Operand, QuantizationSpec};

/// That of the latents' norms, whatever the model's other norms have.
const NORM: NormSpec = NormSpec { epsilon: 1e-6, zero_centered: false };

pub(crate) struct LatentAttention {
    compress: Linear,
    queries: Option<Expansion>,
    /// Gives `[unrotated key | value]` for each head.
    keys_and_values: Expansion,
    core_attention: CoreAttention,
    heads: usize,
    shape: LatentSpec,
}

struct Saved {
    compress: linear::Saved,
    queries: Option<Expanded>,
    keys_and_values: Expanded,
    core_attention: core_attention::Saved,
}

impl LatentAttention {
    pub fn new(layout: &mut Layout, module: &str, hidden: usize, shape: LatentSpec, block: usize) -> Self {
        let LatentSpec { heads, key_value_rank: rank, .. } = shape;
        let (queries, keys_and_values) = (heads * shape.key_size(), heads * (shape.unrotated + shape.value_size));
        let first = shape.query_rank.map_or(("q_proj", queries), |rank| ("q_a_proj", rank));
        let compress = Linear::new(layout, module, &[first, ("kv_a_proj_with_mqa", rank + shape.rotated)], hidden);
        let queries = shape.query_rank.map(|rank| Expansion::new(layout, module, "q", rank, queries));
        let keys_and_values = Expansion::new(layout, module, "kv", rank, keys_and_values);

        let (q, kv) = (queries.as_ref().map_or(&compress, |layer| &layer.linear).weight, keys_and_values.linear.weight);
        let (unrotated, key_size) = (shape.unrotated, shape.key_size());
        let factors = vec![
            LogitFactor { parameter: q, rows: 0..unrotated, stride: key_size, power: 0.5 },
            LogitFactor { parameter: q, rows: unrotated..key_size, stride: key_size, power: 1.0 },
            LogitFactor { parameter: kv, rows: 0..unrotated, stride: unrotated + shape.value_size, power: 0.5 },
        ];
        Self {
            compress,
            queries,
            keys_and_values,
            core_attention: CoreAttention {
                first_head: layout.add_attention([heads; 2], factors),
                out: Linear::new(layout, module, &[("o_proj", hidden)], heads * shape.value_size),
                scale: shape.score_factor / (shape.key_size() as f64).sqrt(),
                window: None,
                sinks: None,
                block,
                sharers: |mesh| &mesh.sequence,
            },
            heads,
            shape,
        }
    }

    fn forward(
        &self,
        ctx: &mut Context,
        x: Operand,
        residual: Option<&Tensor>,
        sequences: &Sequences,
    ) -> Result<(Tensor, Saved)> {
        let (compressed, compress) = self.compress.forward(ctx, x, None)?;
        let [q, latent, shared_key] = self.split(&compressed)?;
        let (expanded, queries) = self.queries.as_ref().map(|layer| layer.forward(ctx, &q)).transpose()?.unzip();
        let q = expanded.unwrap_or(q);
        let (kv, keys_and_values) = self.keys_and_values.forward(ctx, &latent)?;

        let [tokens, rotated] = shared_key.dims()?;
        let shared_key = shared_key.reshape(&[tokens, 1, rotated])?;
        self.rotate(ctx, [&self.parts(&q)?[1], &shared_key], sequences, false)?;

        let [k, v] = self.parts(&kv)?;
        let qkv = Qkv { q: self.by_head(&q)?, k, k_tail: Some(shared_key.broadcast(1, self.heads)?), v };
        let (y, core_attention) = self.core_attention.forward(ctx, qkv, residual, sequences)?;
        Ok((y, Saved { compress, queries, keys_and_values, core_attention }))
    }

    fn backward(&self, ctx: &mut Context, saved: Saved, grad_y: Operand, batch: &MicroBatch) -> Result<Tensor> {
        let ([tokens, _], heads, shape) = (grad_y.values()?.dims()?, self.heads, self.shape);
        let grad_compressed = ctx.exec.activation(&[tokens, self.widths().iter().sum()])?;
        let [grad_first, grad_latent, grad_shared_key] = self.split(&grad_compressed)?;
        let heads_of = |size| ctx.exec.activation(&[tokens, heads * size]);
        let grad_q = if self.queries.is_some() { heads_of(shape.key_size())? } else { grad_first.clone() };
        let (grad_rotated, grad_kv) = (heads_of(shape.rotated)?, heads_of(shape.unrotated + shape.value_size)?);
        let [k, v] = self.parts(&grad_kv)?;
        let grads = Qkv { q: self.by_head(&grad_q)?, k, k_tail: Some(self.by_head(&grad_rotated)?), v };
        self.core_attention.backward(ctx, saved.core_attention, grad_y, grads, 0)?;

        let indices =
            batch.head_indices.as_ref().ok_or_else(|| Error::invalid("the micro-batch has no head indices"))?;
        let (rows, slots) =
            (grad_rotated.reshape(&[tokens * heads, shape.rotated])?, indices.reshape(&[tokens, heads])?);
        ctx.exec.run(Combine::new(&rows, &slots, &grad_shared_key))?;
        drop((grad_rotated, rows));
        let grad_shared_key = grad_shared_key.reshape(&[tokens, 1, shape.rotated])?;
        self.rotate(ctx, [&self.parts(&grad_q)?[1], &grad_shared_key], &batch.sequences, true)?;

        self.keys_and_values.backward(ctx, saved.keys_and_values, grad_kv, &grad_latent)?;
        if let Some((layer, saved)) = self.queries.as_ref().zip(saved.queries) {
            layer.backward(ctx, saved, grad_q, &grad_first)?;
        }
        let operand = ctx.exec.operand(&grad_compressed, self.compress.gradient_spec(ctx))?;
        self.compress.backward(ctx, saved.compress, operand, None)
    }

    fn rotate(&self, ctx: &Context, heads: [&Tensor; 2], sequences: &Sequences, inverse: bool) -> Result<()> {
        let own = |positions: &Tensor| positions.slice(0, own_share(positions.elements(), &ctx.mesh().tensor));
        let (table, positions) = (sequences.rope_table(0)?, sequences.positions.as_ref().map(own).transpose()?);
        heads.into_iter().try_for_each(|heads| {
            let op = Rope::new(heads, &table).positions(positions.as_ref());
            ctx.exec.run(op.interleaved(self.shape.interleaved).inverse(inverse))
        })
    }

    /// Of the three results of the first GEMM.
    fn widths(&self) -> [usize; 3] {
        let shape = self.shape;
        [shape.query_rank.unwrap_or(self.heads * shape.key_size()), shape.key_value_rank, shape.rotated]
    }

    fn split(&self, compressed: &Tensor) -> Result<[Tensor; 3]> {
        let [first, latent, key] = self.widths();
        let columns = |start, width| compressed.slice(1, start..start + width);
        Ok([columns(0, first)?, columns(first, latent)?, columns(first + latent, key)?])
    }

    /// `[tokens, heads * size]` as `[tokens, heads, size]`.
    fn by_head(&self, x: &Tensor) -> Result<Tensor> {
        let [tokens, width] = x.dims()?;
        x.reshape(&[tokens, self.heads, width / self.heads])
    }

    /// The unrotated part of each head, and what follows it.
    fn parts(&self, x: &Tensor) -> Result<[Tensor; 2]> {
        let (heads, unrotated) = (self.by_head(x)?, self.shape.unrotated);
        let [.., size] = heads.dims::<3>()?;
        Ok([heads.slice(2, 0..unrotated)?, heads.slice(2, unrotated..size)?])
    }
}

impl Branch for LatentAttention {
    fn input_spec(&self, ctx: &Context) -> QuantizationSpec {
        self.compress.input_spec(ctx)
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
        Ok((y, Box::new(move |ctx, grad_y| self.backward(ctx, saved, grad_y, batch))))
    }
}

/// `linear(norm(latent))`
struct Expansion {
    norm: Norm,
    linear: Linear,
}

struct Expanded(norm::Saved, linear::Saved);

impl Expansion {
    fn new(layout: &mut Layout, module: &str, name: &str, rank: usize, outputs: usize) -> Self {
        Self {
            norm: Norm::new(layout, &format!("{module}.{name}_a_layernorm"), rank, NORM),
            linear: Linear::new(layout, module, &[(&format!("{name}_b_proj"), outputs)], rank),
        }
    }

    fn forward(&self, ctx: &mut Context, latent: &Tensor) -> Result<(Tensor, Expanded)> {
        let (normed, norm) = self.norm.forward(ctx, latent, self.linear.input_spec(ctx))?;
        let (y, linear) = self.linear.forward(ctx, normed, None)?;
        Ok((y, Expanded(norm, linear)))
    }

    fn backward(
        &self,
        ctx: &mut Context,
        Expanded(norm, linear): Expanded,
        grad_y: Tensor,
        grad_latent: &Tensor,
    ) -> Result<()> {
        let operand = ctx.exec.operand(&grad_y, self.linear.gradient_spec(ctx))?;
        drop(grad_y);
        let grad_normed = self.linear.backward(ctx, linear, operand, None)?;
        self.norm.backward_into(ctx, norm, &grad_normed, grad_latent)
    }
}
