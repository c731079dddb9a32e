//! Core attention and the output projection, which every kind of attention ends with: `out(softmax(q kᵀ) v)`, causally.

use fp8_core::DType;
use fp8_core::abi::{Attention, AttentionBackward, Cast};
use fp8_host::{Result, Tensor};

use super::linear::{self, Linear};
use crate::context::{Context, Sequences};
use crate::quant::Operand;

pub(crate) struct CoreAttention {
    pub out: Linear,
    /// The factor on the scores.
    pub scale: f64,
    /// The number of its block.
    pub block: usize,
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
        ctx: &mut Context,
        [q, k, v]: [Tensor; 3],
        residual: &Tensor,
        sequences: &Sequences,
    ) -> Result<(Tensor, Saved)> {
        let (q, mut k, mut v) = (sequences.split(&q)?, sequences.split(&k)?, sequences.split(&v)?);
        let ([batch, length, heads, _], [.., value_size]) = (q.dims()?, v.dims::<4>()?);
        if let Some(past) = &sequences.kv_cache {
            for (new, cache) in [&mut k, &mut v].into_iter().zip(&past.blocks[self.block]) {
                ctx.exec.run(Cast::new(&*new, &cache.slice(1, past.length..past.length + length)?))?;
                *new = cache.clone();
            }
        }
        let positions = sequences.kv_cache.as_ref().map(|past| past.positions.reshape(&[batch, length])).transpose()?;
        let documents = sequences.documents.as_ref().map(|documents| &documents.offsets);
        let context = ctx.exec.activation(&[batch, length, heads, value_size])?;
        let log_sum_exp = ctx.exec.tensor(DType::F32, &[batch, heads, length])?;
        let op = Attention::new(&q, &k, &v, &context, &log_sum_exp).scale(self.scale);
        ctx.exec.run(op.positions(positions.as_ref()).documents(documents))?;

        let joined = context.reshape(&[batch * length, heads * value_size])?;
        let joined = ctx.exec.operand(&joined, self.out.input_spec(ctx))?;
        let (y, out) = self.out.forward(ctx, joined, Some(residual))?;
        Ok((y, Saved { qkv: [q, k, v], documents: documents.cloned(), log_sum_exp, context, out }))
    }

    /// Writes the gradients of the queries, keys and values to `grads`.
    pub fn backward(&self, ctx: &mut Context, saved: Saved, grad_y: Operand, grads: [Tensor; 3]) -> Result<()> {
        let Saved { qkv: [q, k, v], documents, log_sum_exp, context, out } = saved;
        let grad_context = self.out.backward(ctx, out, grad_y, None)?.reshape(&context.shape())?;
        let [dq, dk, dv] = grads;
        let (dq, dk, dv) = (dq.reshape(&q.shape())?, dk.reshape(&k.shape())?, dv.reshape(&v.shape())?);
        let op = AttentionBackward::new(&q, &k, &v, &context, &log_sum_exp, &grad_context, &dq, &dk, &dv);
        ctx.exec.run(op.scale(self.scale).documents(documents.as_ref()))
    }
}
