//! RoPE and attention.

use fp8_core::abi::{Attention, AttentionBackward, Rope, View};
use fp8_sdk::{Error, Result};

use super::Sequence;
use crate::kernel::kernel_file;
use crate::launch::{Launch, address, address_or_null, int, require_bf16, vectors};

/// The kernel's `MAX_SIZE`.
const MAX_HEAD_SIZE: u64 = 256;

#[derive(Clone, Copy)]
enum Pass {
    Forward,
    QueryGradient,
    KeyGradients,
}

impl Sequence {
    pub(super) fn rope(&mut self, op: &Rope<View>) -> Result<()> {
        require_bf16(&op.x)?;
        let [tokens, heads, size] = op.x.as_stack();
        let vectors = vectors([&op.x]) && size.is_multiple_of(16) && op.table.offset.is_multiple_of(16);
        self.push(
            Launch::new("rope", &[kernel_file!("rope.cu")], 256, vectors)
                .constant("INTERLEAVED", op.interleaved.is_set())
                .threads_in_all(int(tokens * heads * size.div_ceil(16))? as u64)
                .argument("x", address(&op.x))
                .argument("token_stride", op.x.strides[0])
                .argument("head_stride", op.x.strides[1])
                .argument("table", address(&op.table))
                .argument("positions", address_or_null(&op.positions))
                .argument("tokens", int(tokens)?)
                .argument("heads", int(heads)?)
                .argument("pairs", int(size / 2)?)
                .argument("table_rows", int(op.table.shape[0])?)
                .argument("direction", if op.inverse.is_set() { -1f32 } else { 1.0 }),
        );
        Ok(())
    }

    pub(super) fn attention(&mut self, op: &Attention<View>) -> Result<()> {
        self.attention_pass(Pass::Forward, op, [&op.out; 4], 0)
    }

    pub(super) fn attention_backward(&mut self, op: &AttentionBackward<View>) -> Result<()> {
        let forward = Attention::new(op.q, op.k, op.v, op.out, op.log_sum_exp).scale(op.scale);
        let gradients = [&op.grad_out, &op.grad_q, &op.grad_k, &op.grad_v];
        let deltas = address(&self.scratch(op.log_sum_exp.dims()));
        self.attention_pass(Pass::QueryGradient, &forward, gradients, deltas)?;
        self.attention_pass(Pass::KeyGradients, &forward, gradients, deltas)
    }

    fn attention_pass(&mut self, pass: Pass, op: &Attention<View>, gradients: [&View; 4], deltas: u64) -> Result<()> {
        require_bf16(&op.q)?;
        let ([batch, queries, heads, size], [_, keys, kv_heads, value_size]) = (op.q.shape, op.v.shape);
        if size.max(value_size) > MAX_HEAD_SIZE {
            return Err(Error::unsupported(format!("GPU attention takes heads of up to {MAX_HEAD_SIZE} values")));
        }
        let [grad_out, grad_q, grad_k, grad_v] = gradients;
        let by_head = |view: &View| [address(view), view.strides[0], view.strides[1], view.strides[2]];
        self.push(
            Launch::new(
                "attention",
                &[kernel_file!("attention.cu")],
                128,
                vectors([&op.q, &op.k, &op.v, &op.out, grad_out]),
            )
            .constant("PASS", pass as u32)
            .blocks(batch * if matches!(pass, Pass::KeyGradients) { kv_heads * keys } else { heads * queries })
            .argument("q", by_head(&op.q))
            .argument("k", by_head(&op.k))
            .argument("v", by_head(&op.v))
            .argument("out", by_head(&op.out))
            .argument("grad_out", by_head(grad_out))
            .argument("grad_q", by_head(grad_q))
            .argument("grad_k", by_head(grad_k))
            .argument("grad_v", by_head(grad_v))
            .argument("log_sum_exp", address(&op.log_sum_exp))
            .argument("deltas", deltas)
            .argument("positions", address_or_null(&op.positions))
            .argument("queries", int(queries)?)
            .argument("keys", int(keys)?)
            .argument("heads", int(heads)?)
            .argument("kv_heads", int(kv_heads)?)
            .argument("size", int(size)?)
            .argument("value_size", int(value_size)?)
            .argument("scale", op.score_scale()),
        );
        Ok(())
    }
}
