//! Core attention and the output projection, which every kind of attention ends with: `out(softmax(q kᵀ) v)`, causally.

use fp8_core::DType;
use fp8_core::abi::{Attention, AttentionBackward, Cast};
use fp8_host::{Ranks, Result, Tensor};

use super::linear::{self, Linear};
use super::sinks::Sinks;
use crate::context::{Context, Sequences};
use crate::mesh::Mesh;
use crate::parallel::ContextParallel;
use crate::parallel::HeadKind::{KeyValue, Query};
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

pub(crate) struct Saved {
    qkv: [Tensor; 3],
    documents: Option<Tensor>,
    log_sum_exp: Tensor,
    context: Tensor,
    out: linear::Saved,
    parallel: ContextParallel,
}

impl CoreAttention {
    /// The queries, keys and values are `[tokens, their heads, their size]`, and already rotated.
    pub fn forward(
        &self,
        ctx: &mut Context,
        [q, k, v]: [Tensor; 3],
        residual: Option<&Tensor>,
        sequences: &Sequences,
    ) -> Result<(Tensor, Saved)> {
        let ([tokens, all_heads, _], [_, kv_heads, value_size]) = (q.dims()?, v.dims()?);
        let parallel = ContextParallel::new((self.sharers)(ctx.mesh()), all_heads, kv_heads);
        let [q, k, v] = parallel.to_heads(&ctx.exec, [(q, Query), (k, KeyValue), (v, KeyValue)])?;
        let (q, mut k, mut v) = (sequences.split(&q)?, sequences.split(&k)?, sequences.split(&v)?);
        let [batch, length, heads, _] = q.dims()?;
        let mut positions = None;
        if let Some(past) = &sequences.kv_cache {
            let reads_cache = past.length > 0 || length < LONG_PROMPT;
            for (new, cache) in [&mut k, &mut v].into_iter().zip(&past.blocks[self.block]) {
                ctx.exec.run(Cast::new(&*new, &cache.slice(1, past.length..past.length + length)?))?;
                if reads_cache {
                    *new = cache.clone();
                }
            }
            positions = sequences.positions.as_ref().filter(|_| reads_cache);
        }
        let positions = positions.map(|positions| positions.reshape(&[batch, length])).transpose()?;
        let joined = ctx.exec.activation(&[tokens, all_heads, value_size])?;
        let own_heads = parallel.room_for(&ctx.exec, &joined, Query)?;
        let (context, documents) = (sequences.split(&own_heads)?, sequences.documents.clone());
        let log_sum_exp = ctx.exec.tensor(DType::F32, &[batch, heads, length])?;
        let op = Attention::new(&q, &k, &v, &context, &log_sum_exp).scale(self.scale).window(self.window_over(&k));
        ctx.exec.run(op.positions(positions.as_ref()).documents(documents.as_ref()))?;
        if let Some(sinks) = &self.sinks {
            sinks.forward(ctx, parallel.own_queries(), [&context, &log_sum_exp])?;
        }
        parallel.to_tokens(&ctx.exec, [(&own_heads, &joined, Query)])?;

        let joined = ctx.exec.operand(&joined.reshape(&[tokens, all_heads * value_size])?, self.out.input_spec(ctx))?;
        let (y, out) = self.out.forward(ctx, joined, residual)?;
        Ok((y, Saved { qkv: [q, k, v], documents, log_sum_exp, context, out, parallel }))
    }

    /// Writes the gradients of the queries, keys and values to `grads`. Other ranks' slices have so many `earlier_heads`.
    pub fn backward(
        &self,
        ctx: &mut Context,
        saved: Saved,
        grad_y: Operand,
        grads: [Tensor; 3],
        earlier_heads: usize,
    ) -> Result<()> {
        let Saved { qkv: [q, k, v], documents, log_sum_exp, context, out, parallel } = saved;
        let ([tokens, heads, _], [.., value_size]) = (grads[0].dims()?, context.dims::<4>()?);
        let grad_joined = self.out.backward(ctx, out, grad_y, None)?.reshape(&[tokens, heads, value_size])?;
        let [grad_context] = parallel.to_heads(&ctx.exec, [(grad_joined, Query)])?;

        let kinds = [Query, KeyValue, KeyValue];
        let [own_q, own_k, own_v] = [0, 1, 2].map(|which| parallel.room_for(&ctx.exec, &grads[which], kinds[which]));
        let own @ [own_q, own_k, own_v] = &[own_q?, own_k?, own_v?];
        let (dq, dk, dv) = (own_q.reshape(&q.shape())?, own_k.reshape(&k.shape())?, own_v.reshape(&v.shape())?);
        let grad_context = grad_context.reshape(&context.shape())?;
        // The gradient of the queries is not yet written, so it has room to spare.
        let spare = dq.slice(3, 0..value_size.min(dq.shape()[3]))?;
        let forward = Attention::new(&q, &k, &v, &spare, &log_sum_exp).scale(self.scale);
        let first_head = self.first_head + earlier_heads + parallel.own_queries().start;
        let forward = forward.documents(documents.as_ref()).window(self.window_over(&k));
        ctx.exec.watch_logits(forward, first_head, self.sinks.is_some())?;
        let op = AttentionBackward::new(&q, &k, &v, &context, &log_sum_exp, &grad_context, &dq, &dk, &dv);
        ctx.exec.run(op.scale(self.scale).documents(documents.as_ref()).window(self.window_over(&k)))?;
        if let Some(sinks) = &self.sinks {
            sinks.backward(ctx, parallel.own_queries(), [&context, &log_sum_exp, &grad_context])?;
        }
        parallel.to_tokens(&ctx.exec, [0, 1, 2].map(|which| (&own[which], &grads[which], kinds[which])))
    }

    /// The op's `window`. One that hides none of these keys is left out, as more kernels take that.
    fn window_over(&self, keys: &Tensor) -> u64 {
        self.window.map(|window| window as u64).filter(|&window| window < keys.view().shape[1]).unwrap_or(0)
    }
}
