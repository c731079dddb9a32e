//! Core attention and the output projection, which every kind of attention ends with: `out(softmax(q kᵀ) v)`, causally.

use std::iter::{once, zip};

use fp8_core::DType;
use fp8_core::abi::{Attention, AttentionBackward, Cast};
use fp8_host::{Ranks, Result, Tensor};

use super::linear::{self, Linear};
use super::sinks::Sinks;
use crate::context::{Context, KvCache, Sequences};
use crate::mesh::Mesh;
use crate::parallel::HeadKind::{KeyValue, Query};
use crate::parallel::{ContextParallel, HeadKind};
use crate::quant::Operand;

/// From so many tokens on, the start of a text attends to itself as in training, on the matrix units. For fewer, choosing
/// such a kernel takes longer than it saves.
const LONG_PROMPT: usize = 256;

pub(crate) struct CoreAttention {
    pub out: Linear,
    /// The factor on the scores.
    pub scale: f64,
    pub window: Option<usize>,
    pub sinks: Option<Sinks>,
    /// The number of its block.
    pub block: usize,
    /// The number of its first head among those of all layers.
    pub first_head: usize,
    /// The ranks that share the tokens which it is given.
    pub sharers: fn(&Mesh) -> &Ranks,
}

/// Queries, keys and values, or their gradients. Each is `[tokens, its heads, its size]`.
#[derive(Clone)]
pub(crate) struct Qkv {
    pub q: Tensor,
    pub k: Tensor,
    /// The last columns of each key, if they are not in `k`.
    pub k_tail: Option<Tensor>,
    pub v: Tensor,
}

impl From<[Tensor; 3]> for Qkv {
    fn from([q, k, v]: [Tensor; 3]) -> Self {
        Self { q, k, k_tail: None, v }
    }
}

impl Qkv {
    fn try_map(self, f: impl Fn(Tensor, HeadKind) -> Result<Tensor>) -> Result<Self> {
        let (q, k) = (f(self.q, Query)?, f(self.k, KeyValue)?);
        Ok(Self { q, k, k_tail: self.k_tail.map(|tail| f(tail, KeyValue)).transpose()?, v: f(self.v, KeyValue)? })
    }

    fn iter(&self) -> impl Iterator<Item = (&Tensor, HeadKind)> {
        let others = [&self.k, &self.v].into_iter().chain(&self.k_tail);
        once((&self.q, Query)).chain(others.map(|tensor| (tensor, KeyValue)))
    }
}

pub(crate) struct Saved {
    qkv: Qkv,
    documents: Option<Tensor>,
    log_sum_exp: Tensor,
    context: Tensor,
    out: linear::Saved,
    parallel: ContextParallel,
}

impl CoreAttention {
    /// The queries and keys are already rotated.
    pub fn forward(
        &self,
        ctx: &mut Context,
        qkv: impl Into<Qkv>,
        residual: Option<&Tensor>,
        sequences: &Sequences,
    ) -> Result<(Tensor, Saved)> {
        let qkv: Qkv = qkv.into();
        let ([tokens, all_heads, _], [_, kv_heads, value_size]) = (qkv.q.dims()?, qkv.v.dims()?);
        let parallel = ContextParallel::new((self.sharers)(ctx.mesh()), all_heads, kv_heads);
        let mut qkv = qkv.try_map(|own, kind| sequences.split(&parallel.start_to_heads(&ctx.exec, own, kind)?))?;
        ctx.exec.wait()?;
        let [batch, length, heads, _] = qkv.q.dims()?;
        let mut positions = None;
        if let Some(past) = &sequences.kv_cache {
            let cached = self.append(ctx, past, &qkv)?;
            if past.length > 0 || length < LONG_PROMPT {
                (qkv, positions) = (cached, sequences.positions.as_ref());
            }
        }
        let positions = positions.map(|positions| positions.reshape(&[batch, length])).transpose()?;
        let joined = ctx.exec.activation(&[tokens, all_heads, value_size])?;
        let own_heads = parallel.room_for(&ctx.exec, &joined, Query)?;
        let (context, documents) = (sequences.split(&own_heads)?, sequences.documents.clone());
        let log_sum_exp = ctx.exec.tensor(DType::F32, &[batch, heads, length])?;
        let op = self.attention(&qkv, &context, &log_sum_exp);
        ctx.exec.run(op.positions(positions.as_ref()).documents(documents.as_ref()))?;
        if let Some(sinks) = &self.sinks {
            sinks.forward(ctx, parallel.own_queries(), [&context, &log_sum_exp])?;
        }
        parallel.to_tokens(&ctx.exec, [(&own_heads, &joined, Query)])?;

        let joined = ctx.exec.operand(&joined.reshape(&[tokens, all_heads * value_size])?, self.out.input_spec(ctx))?;
        let (y, out) = self.out.forward(ctx, joined, residual)?;
        Ok((y, Saved { qkv, documents, log_sum_exp, context, out, parallel }))
    }

    /// Writes the gradients of the queries, keys and values to `grads`. Other ranks' slices have so many `earlier_heads`.
    pub fn backward(
        &self,
        ctx: &mut Context,
        saved: Saved,
        grad_y: Operand,
        grads: impl Into<Qkv>,
        earlier_heads: usize,
    ) -> Result<()> {
        let (Saved { qkv, documents, log_sum_exp, context, out, parallel }, grads) = (saved, grads.into());
        let ([tokens, heads, _], [batch, length, _, value_size]) = (grads.q.dims()?, context.dims()?);
        let grad_joined = self.out.backward(ctx, out, grad_y, None)?.reshape(&[tokens, heads, value_size])?;
        let grad_context = parallel.start_to_heads(&ctx.exec, grad_joined, Query)?.reshape(&context.shape())?;
        ctx.exec.wait()?;

        let own = grads.clone().try_map(|grad, kind| parallel.room_for(&ctx.exec, &grad, kind))?;
        let grad = own.clone().try_map(|own, _| own.reshape(&[&[batch, length], &own.shape()[1..]].concat()))?;
        // The gradient of the queries is not yet written, so it has room to spare.
        let spare = grad.q.slice(3, 0..value_size.min(grad.q.shape()[3]))?;
        let forward = self.attention(&qkv, &spare, &log_sum_exp).documents(documents.as_ref());
        let first_head = self.first_head + earlier_heads + parallel.own_queries().start;
        ctx.exec.watch_logits(forward, first_head, self.sinks.is_some())?;
        let Qkv { q, k, k_tail, v } = &qkv;
        let op = AttentionBackward::new(q, k, v, &context, &log_sum_exp, &grad_context, &grad.q, &grad.k, &grad.v);
        let op = op.k_tail(k_tail.as_ref()).grad_k_tail(grad.k_tail.as_ref());
        ctx.exec.run(op.scale(self.scale).documents(documents.as_ref()).window(forward.window))?;
        if let Some(sinks) = &self.sinks {
            sinks.backward(ctx, parallel.own_queries(), [&context, &log_sum_exp, &grad_context])?;
        }
        parallel.to_tokens(&ctx.exec, zip(own.iter(), grads.iter()).map(|((own, kind), (grad, _))| (own, grad, kind)))
    }

    fn attention<'a>(&self, qkv: &'a Qkv, out: &'a Tensor, log_sum_exp: &'a Tensor) -> Attention<&'a Tensor> {
        // A window that hides none of the keys is left out, as more kernels take that.
        let window = self.window.map(|window| window as u64).filter(|&window| window < qkv.k.view().shape[1]);
        let op = Attention::new(&qkv.q, &qkv.k, &qkv.v, out, log_sum_exp).k_tail(qkv.k_tail.as_ref());
        op.scale(self.scale).window(window.unwrap_or(0))
    }

    /// Adds the `new` keys and values to the cache. Returns the new queries, with all of the cache.
    fn append(&self, ctx: &Context, past: &KvCache, new: &Qkv) -> Result<Qkv> {
        let ([keys, values], [_, length, _, size]) = (&past.blocks[self.block], new.k.dims()?);
        let parts = [(&new.k, keys, 0), (&new.v, values, 0)];
        for (part, cache, start) in parts.into_iter().chain(new.k_tail.iter().map(|tail| (tail, keys, size))) {
            let place = cache.slice(1, past.length..past.length + length)?;
            ctx.exec.run(Cast::new(part, &place.slice(3, start..start + part.shape()[3])?))?;
        }
        Ok([new.q.clone(), keys.clone(), values.clone()].into())
    }
}
