//! Grouped-query attention with rotary positions.

use fp8_core::abi::Rope;
use fp8_host::Tensor;

use super::block::{Backward, Branch};
use super::linear::{self, Linear};
use super::mixing::{self, Mixing, Sequences};
use crate::config::ModelConfig;
use crate::error::Result;
use crate::layout::Layout;
use crate::operand::{Forms, Operand};
use crate::step::Step;

pub(crate) struct GroupedQueryAttention {
    qkv: Linear,
    mixing: Mixing,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
}

struct Saved {
    qkv: linear::Saved,
    mixing: mixing::Saved,
}

impl GroupedQueryAttention {
    pub fn new(layout: &mut Layout, module: &str, config: &ModelConfig) -> Self {
        let &ModelConfig { hidden, heads, kv_heads, head_dim, .. } = config;
        let (q, kv) = (heads * head_dim, kv_heads * head_dim);
        let qkv = Linear::new(layout, module, &[("q_proj", q), ("k_proj", kv), ("v_proj", kv)], hidden);
        let out = Linear::new(layout, module, &[("o_proj", hidden)], q);
        Self { qkv, mixing: Mixing { out, scale: (head_dim as f64).sqrt().recip() }, heads, kv_heads, head_dim }
    }

    fn forward(&self, step: &mut Step, x: Operand, residual: &Tensor, sequences: Sequences) -> Result<(Tensor, Saved)> {
        let (projected, qkv) = self.qkv.forward(step, x, None)?;
        step.run(Rope::new(&self.rotated_heads(&projected)?, sequences.rope).positions(sequences.positions()))?;
        let (y, mixing) = self.mixing.forward(step, self.split(&projected)?, residual, sequences)?;
        Ok((y, Saved { qkv, mixing }))
    }

    fn backward(&self, step: &mut Step, saved: Saved, grad_y: Operand, sequences: Sequences) -> Result<Tensor> {
        let [tokens, _] = grad_y.values()?.dims()?;
        let grad_qkv = step.activation(&[tokens, self.all_heads() * self.head_dim])?;
        self.mixing.backward(step, saved.mixing, grad_y, self.split(&grad_qkv)?)?;
        step.run(Rope::new(&self.rotated_heads(&grad_qkv)?, sequences.rope).inverse(true))?;

        let operand = step.operand(&grad_qkv, self.qkv.gradient_forms(step))?;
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
        vec![&self.qkv, &self.mixing.out]
    }

    fn input_forms(&self, step: &Step) -> Forms {
        self.qkv.input_forms(step)
    }

    fn gradient_forms(&self, step: &Step) -> Forms {
        self.mixing.out.gradient_forms(step)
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
