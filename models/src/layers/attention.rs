//! Grouped-query attention with rotary positions, which may follow a bias or a norm of each head.

use fp8_core::abi::Rope;
use fp8_host::Tensor;

use super::bias::Bias;
use super::block::{Backward, Branch};
use super::core_attention::{self, CoreAttention, Sequences};
use super::head_norms::{self, HeadNorms};
use super::linear::{self, Linear};
use super::spec::GroupedQuerySpec;
use crate::error::Result;
use crate::layout::Layout;
use crate::operand::{Operand, QuantizationSpec};
use crate::step::Step;

pub(crate) struct GroupedQueryAttention {
    qkv: Linear,
    bias: Option<Bias>,
    norms: Option<HeadNorms>,
    core_attention: CoreAttention,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
}

struct Saved {
    qkv: linear::Saved,
    norms: Option<head_norms::Saved>,
    core_attention: core_attention::Saved,
}

impl GroupedQueryAttention {
    pub fn new(layout: &mut Layout, module: &str, hidden: usize, spec: GroupedQuerySpec) -> Self {
        let GroupedQuerySpec { heads, kv_heads, head_dim, .. } = spec;
        let (q, kv) = (heads * head_dim, kv_heads * head_dim);
        let qkv = Linear::new(layout, module, &[("q_proj", q), ("k_proj", kv), ("v_proj", kv)], hidden);
        let out = Linear::new(layout, module, &[("o_proj", hidden)], q);
        let core_attention = CoreAttention { out, scale: (head_dim as f64).sqrt().recip() };
        Self { qkv, bias: None, norms: None, core_attention, heads, kv_heads, head_dim }
    }

    pub fn with_bias(self, layout: &mut Layout) -> Self {
        Self { bias: Some(Bias::new(layout, &self.qkv)), ..self }
    }

    pub fn with_head_norms(self, layout: &mut Layout, module: &str, epsilon: f32) -> Self {
        Self { norms: Some(HeadNorms::new(layout, module, self.head_dim, epsilon)), ..self }
    }

    fn forward(&self, step: &mut Step, x: Operand, residual: &Tensor, sequences: Sequences) -> Result<(Tensor, Saved)> {
        let ((mut projected, qkv), mut norms) = (self.qkv.forward(step, x, None)?, None);
        if let Some(bias) = &self.bias {
            bias.forward(step, &projected)?;
        }
        if let Some(layer) = &self.norms {
            let normed = step.activation(&projected.shape())?;
            norms = Some(layer.forward(step, self.split(&projected)?, self.split(&normed)?)?);
            projected = normed;
        }
        step.run(Rope::new(&self.rotated_heads(&projected)?, sequences.rope).positions(sequences.positions()))?;
        let (y, core_attention) = self.core_attention.forward(step, self.split(&projected)?, residual, sequences)?;
        Ok((y, Saved { qkv, norms, core_attention }))
    }

    fn backward(&self, step: &mut Step, saved: Saved, grad_y: Operand, sequences: Sequences) -> Result<Tensor> {
        let [tokens, _] = grad_y.values()?.dims()?;
        let grad_qkv = step.activation(&[tokens, self.all_heads() * self.head_dim])?;
        self.core_attention.backward(step, saved.core_attention, grad_y, self.split(&grad_qkv)?)?;
        step.run(
            Rope::new(&self.rotated_heads(&grad_qkv)?, sequences.rope).positions(sequences.positions()).inverse(true),
        )?;
        if let Some((layer, saved)) = self.norms.as_ref().zip(saved.norms) {
            layer.backward(step, saved, self.split(&grad_qkv)?)?;
        }
        if let Some(bias) = &self.bias {
            bias.backward(step, &grad_qkv)?;
        }

        let operand = step.operand(&grad_qkv, self.qkv.gradient_spec(step))?;
        drop(grad_qkv);
        self.qkv.backward(step, saved.qkv, operand, None)
    }

    fn all_heads(&self) -> usize {
        self.heads + 2 * self.kv_heads
    }

    /// So many heads from the `first` on, `[tokens, count, head_dim]`.
    fn heads(&self, qkv: &Tensor, first: usize, count: usize) -> Result<Tensor> {
        let [tokens, _] = qkv.dims()?;
        Ok(qkv.reshape(&[tokens, self.all_heads(), self.head_dim])?.slice(1, first..first + count)?)
    }

    /// The heads of q and k together.
    fn rotated_heads(&self, qkv: &Tensor) -> Result<Tensor> {
        self.heads(qkv, 0, self.heads + self.kv_heads)
    }

    fn split(&self, qkv: &Tensor) -> Result<[Tensor; 3]> {
        let (q, kv) = (self.heads, self.kv_heads);
        Ok([self.heads(qkv, 0, q)?, self.heads(qkv, q, kv)?, self.heads(qkv, q + kv, kv)?])
    }
}

impl Branch for GroupedQueryAttention {
    fn linears(&self) -> Vec<&Linear> {
        vec![&self.qkv, &self.core_attention.out]
    }

    fn input_spec(&self, step: &Step) -> QuantizationSpec {
        self.qkv.input_spec(step)
    }

    fn gradient_spec(&self, step: &Step) -> QuantizationSpec {
        self.core_attention.out.gradient_spec(step)
    }

    fn apply<'a>(
        &'a self,
        step: &mut Step,
        x: Operand,
        residual: &Tensor,
        sequences: Sequences<'a>,
    ) -> Result<(Tensor, Backward<'a>)> {
        let (y, saved) = self.forward(step, x, residual, sequences)?;
        Ok((y, Box::new(move |step, grad_y| self.backward(step, saved, grad_y, sequences))))
    }
}
