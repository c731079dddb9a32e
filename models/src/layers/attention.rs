//! Causal grouped-query attention with rotary positions.

use fp8_core::DType;
use fp8_core::abi::{self, AttentionBackward, Cast, Rope};
use fp8_host::Tensor;

use super::linear::{self, Linear};
use crate::config::ModelConfig;
use crate::error::Result;
use crate::layout::Layout;
use crate::operand::Operand;
use crate::step::Step;

pub(crate) struct Attention {
    pub qkv: Linear,
    pub out: Linear,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
}

/// How the rows of a batch form sequences.
#[derive(Clone, Copy)]
pub(crate) struct Sequences<'a> {
    /// The number of sequences, which are equally long.
    pub count: usize,
    /// `[positions, head_dim / 2, 2]`, with exactly a sequence's positions unless there is a past.
    pub rope: &'a Tensor,
    /// What came before, when one sequence is being continued.
    pub past: Option<Past<'a>>,
}

/// One layer's memory of a sequence.
#[derive(Clone, Copy)]
pub(crate) struct Past<'a> {
    /// `[1, capacity, 2 * kv_heads, head_dim]`: the keys, then the values, of each position.
    pub cache: &'a Tensor,
    /// How many positions it holds.
    pub length: usize,
    /// i32, `[tokens]`: the positions of the new tokens, which count up from `length`.
    pub positions: &'a Tensor,
}

pub(crate) struct Saved {
    x: linear::Saved,
    /// After rotation.
    qkv: Tensor,
    log_sum_exp: Tensor,
    mixed: Tensor,
    out_input: linear::Saved,
}

impl Attention {
    pub fn new(layout: &mut Layout, module: &str, config: &ModelConfig) -> Self {
        let &ModelConfig { hidden, heads, kv_heads, head_dim, .. } = config;
        let (q, kv) = (heads * head_dim, kv_heads * head_dim);
        Self {
            qkv: Linear::new(layout, module, &[("q_proj", q), ("k_proj", kv), ("v_proj", kv)], hidden),
            out: Linear::new(layout, module, &[("o_proj", hidden)], q),
            heads,
            kv_heads,
            head_dim,
        }
    }

    /// Room for the [`Past`] of `capacity` positions.
    pub fn cache(&self, step: &Step, capacity: usize) -> Result<Tensor> {
        step.activation(&[1, capacity, 2 * self.kv_heads, self.head_dim])
    }

    pub fn forward(
        &self,
        step: &mut Step,
        x: Operand,
        residual: &Tensor,
        sequences: Sequences,
    ) -> Result<(Tensor, Saved)> {
        let (qkv, x) = self.qkv.forward(step, x, None)?;
        let positions = sequences.past.map(|past| past.positions);
        step.run(Rope::new(&self.rotated_heads(&qkv)?, sequences.rope).positions(positions))?;

        let (q, mut kv) = self.split_queries(&qkv, sequences)?;
        let [batch, length, heads, head_dim] = q.dims()?;
        if let Some(past) = sequences.past {
            step.run(Cast::new(&kv, &past.cache.slice(1, past.length..past.length + length)?))?;
            kv = past.cache.clone();
        }
        let (k, v) = self.split_keys(&kv)?;
        let positions = positions.map(|positions| positions.reshape(&[batch, length])).transpose()?;
        let mixed = step.activation(&q.shape())?;
        let log_sum_exp = step.tensor(DType::F32, &[batch, heads, length])?;
        step.run(abi::Attention::new(&q, &k, &v, &mixed, &log_sum_exp).positions(positions.as_ref()))?;

        let out_input =
            step.operand(&mixed.reshape(&[batch * length, heads * head_dim])?, self.out.input_forms(step))?;
        let (y, out_input) = self.out.forward(step, out_input, Some(residual))?;
        Ok((y, Saved { x, qkv, log_sum_exp, mixed, out_input }))
    }

    pub fn backward(&self, step: &mut Step, saved: Saved, grad_y: Operand, sequences: Sequences) -> Result<Tensor> {
        let Saved { x, qkv, log_sum_exp, mixed, out_input } = saved;
        let grad_mixed = self.out.backward(step, out_input, grad_y)?.reshape(&mixed.shape())?;

        let grad_qkv = step.activation(&qkv.shape())?;
        {
            let ([q, k, v], [dq, dk, dv]) = (self.split(&qkv, sequences)?, self.split(&grad_qkv, sequences)?);
            step.run(AttentionBackward::new(&q, &k, &v, &mixed, &log_sum_exp, &grad_mixed, &dq, &dk, &dv))?;
        }
        drop((qkv, log_sum_exp, mixed, grad_mixed));
        step.run(Rope::new(&self.rotated_heads(&grad_qkv)?, sequences.rope).inverse(true))?;

        let operand = step.operand(&grad_qkv, self.qkv.gradient_forms(step))?;
        drop(grad_qkv);
        self.qkv.backward(step, x, operand)
    }

    /// The heads of q and k together, `[tokens, heads + kv_heads, head_dim]`.
    fn rotated_heads(&self, qkv: &Tensor) -> Result<Tensor> {
        let [tokens, width] = qkv.dims()?;
        Ok(qkv.reshape(&[tokens, width / self.head_dim, self.head_dim])?.slice(1, 0..self.heads + self.kv_heads)?)
    }

    /// Views of q, k and v, each `[batch, length, its heads, head_dim]`.
    fn split(&self, qkv: &Tensor, sequences: Sequences) -> Result<[Tensor; 3]> {
        let (q, kv) = self.split_queries(qkv, sequences)?;
        let (k, v) = self.split_keys(&kv)?;
        Ok([q, k, v])
    }

    fn split_queries(&self, qkv: &Tensor, sequences: Sequences) -> Result<(Tensor, Tensor)> {
        let ([tokens, _], all) = (qkv.dims()?, self.heads + 2 * self.kv_heads);
        let heads = qkv.reshape(&[sequences.count, tokens / sequences.count, all, self.head_dim])?;
        Ok((heads.slice(2, 0..self.heads)?, heads.slice(2, self.heads..all)?))
    }

    fn split_keys(&self, kv: &Tensor) -> Result<(Tensor, Tensor)> {
        Ok((kv.slice(2, 0..self.kv_heads)?, kv.slice(2, self.kv_heads..2 * self.kv_heads)?))
    }
}
