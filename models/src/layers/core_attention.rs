//! Core attention and the output projection, which every kind of attention ends with: `out(softmax(q kᵀ) v)`, causally.

use fp8_core::DType;
use fp8_core::abi::{Attention, AttentionBackward, Cast};
use fp8_host::Tensor;

use super::linear::{self, Linear};
use crate::error::Result;
use crate::operand::Operand;
use crate::step::Step;

/// How the rows of a batch form sequences.
#[derive(Clone, Copy)]
pub(crate) struct Sequences<'a> {
    /// The number of sequences, which are equally long.
    pub count: usize,
    /// `[positions, rotated size / 2, 2]`, with exactly a sequence's positions unless there is a past.
    pub rope: &'a Tensor,
    /// What came before, when one sequence is being continued.
    pub past: Option<Past<'a>>,
    /// Present if a sequence has parts that must not see each other.
    pub documents: Option<Documents<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Documents<'a> {
    /// i32, `[tokens]`: each token's place in its document.
    pub positions: &'a Tensor,
    /// i32: the token at which each starts, and then the end of the last.
    pub offsets: &'a Tensor,
}

/// One layer's memory of a sequence.
#[derive(Clone, Copy)]
pub(crate) struct Past<'a> {
    /// The keys and the values, each `[1, capacity, heads, size]`.
    pub cache: &'a [Tensor; 2],
    /// How many positions it holds.
    pub length: usize,
    /// i32, `[tokens]`: the positions of the new tokens, which count up from `length`.
    pub positions: &'a Tensor,
}

impl<'a> Sequences<'a> {
    /// The tokens' positions, unless they count from 0 through each sequence.
    pub fn positions(&self) -> Option<&'a Tensor> {
        self.past.map(|past| past.positions).or(self.documents.map(|documents| documents.positions))
    }

    /// `[tokens, heads, size]` as `[sequences, length, heads, size]`.
    fn split(&self, heads: &Tensor) -> Result<Tensor> {
        let [tokens, count, size] = heads.dims()?;
        Ok(heads.reshape(&[self.count, tokens / self.count, count, size])?)
    }
}

pub(crate) struct CoreAttention {
    pub out: Linear,
    /// The factor on the scores.
    pub scale: f64,
}

pub(crate) struct Saved {
    qkv: [Tensor; 3],
    documents: Option<Tensor>,
    log_sum_exp: Tensor,
    context: Tensor,
    out: linear::Saved,
}

impl CoreAttention {
    /// The queries, keys and values are `[tokens, their heads, their size]`, and already rotated.
    pub fn forward(
        &self,
        step: &mut Step,
        [q, k, v]: [Tensor; 3],
        residual: &Tensor,
        sequences: Sequences,
    ) -> Result<(Tensor, Saved)> {
        let (q, mut k, mut v) = (sequences.split(&q)?, sequences.split(&k)?, sequences.split(&v)?);
        let ([batch, length, heads, _], [.., value_size]) = (q.dims()?, v.dims::<4>()?);
        if let Some(past) = sequences.past {
            for (new, cache) in [&mut k, &mut v].into_iter().zip(past.cache) {
                step.run(Cast::new(&*new, &cache.slice(1, past.length..past.length + length)?))?;
                *new = cache.clone();
            }
        }
        let positions = sequences.past.map(|past| past.positions.reshape(&[batch, length])).transpose()?;
        let documents = sequences.documents.map(|documents| documents.offsets);
        let context = step.activation(&[batch, length, heads, value_size])?;
        let log_sum_exp = step.tensor(DType::F32, &[batch, heads, length])?;
        let op = Attention::new(&q, &k, &v, &context, &log_sum_exp).scale(self.scale);
        step.run(op.positions(positions.as_ref()).documents(documents))?;

        let joined = context.reshape(&[batch * length, heads * value_size])?;
        let joined = step.operand(&joined, self.out.input_spec(step))?;
        let (y, out) = self.out.forward(step, joined, Some(residual))?;
        Ok((y, Saved { qkv: [q, k, v], documents: documents.cloned(), log_sum_exp, context, out }))
    }

    /// Writes the gradients of the queries, keys and values to `grads`.
    pub fn backward(&self, step: &mut Step, saved: Saved, grad_y: Operand, grads: [Tensor; 3]) -> Result<()> {
        let Saved { qkv: [q, k, v], documents, log_sum_exp, context, out } = saved;
        let grad_mixed = self.out.backward(step, out, grad_y, None)?.reshape(&context.shape())?;
        let [dq, dk, dv] = grads;
        let (dq, dk, dv) = (dq.reshape(&q.shape())?, dk.reshape(&k.shape())?, dv.reshape(&v.shape())?);
        let op = AttentionBackward::new(&q, &k, &v, &context, &log_sum_exp, &grad_mixed, &dq, &dk, &dv);
        step.run(op.scale(self.scale).documents(documents.as_ref()))
    }
}
