//! RoPE, alone or after QK-norm, and the backward pass of both.

use fp8_core::DType;
use fp8_core::abi::{NormRope, Rope, RopeBackward, View};
use fp8_sdk::{Error, Result};

use super::Sequence;
use super::producers::producer;
use crate::kernel::kernel_file;
use crate::launch::{Launch, address, address_or_null, divisor, int, require_bf16, vectors};

impl Sequence {
    pub(super) fn rope(&mut self, op: &Rope<View>) -> Result<()> {
        require_bf16(&op.x)?;
        let [tokens, heads, size] = op.x.as_stack();
        let vectors = vectors([&op.x]) && size.is_multiple_of(16) && op.table.offset.is_multiple_of(16);
        self.push(
            Launch::new(
                "rope",
                &[kernel_file!("divisor.h"), kernel_file!("angles.h"), kernel_file!("rope.cu")],
                256,
                vectors,
            )
            .constant("INTERLEAVED", op.interleaved.is_set())
            .threads_in_all(int(tokens * heads * size.div_ceil(16))? as u64)
            .argument("x", address(&op.x))
            .argument("token_stride", op.x.strides[0])
            .argument("head_stride", op.x.strides[1])
            .argument("table", table(&op.table, &op.positions)?)
            .argument("tokens", int(tokens)?)
            .argument("heads", int(heads)?)
            .argument("direction", if op.inverse.is_set() { -1f32 } else { 1.0 }),
        );
        Ok(())
    }

    pub(super) fn norm_rope(&mut self, op: &NormRope<View>) -> Result<()> {
        require_fusable([&op.x, &op.out], [&op.weight], &op.table)?;
        let [tokens, heads, size] = op.x.as_stack();
        self.push(
            Launch::new(
                "norm_rope",
                &[kernel_file!("divisor.h"), kernel_file!("angles.h"), kernel_file!("norm_rope.cu")],
                256,
                true,
            )
            .constant("SIZE", size as u32)
            .constant("PAIRS", op.table.shape[1] as u32)
            .dtype("WEIGHT", &op.weight)
            .threads_in_all(int(tokens * heads * size / 16)? as u64)
            .argument("x", by_token(&op.x))
            .argument("out", by_token(&op.out))
            .argument("weight", address(&op.weight))
            .argument("table", table(&op.table, &op.positions)?)
            .argument("tokens", int(tokens)?)
            .argument("heads", int(heads)?)
            .argument("query_heads", int(op.query_heads)?)
            .argument("epsilon", op.epsilon as f32),
        );
        Ok(())
    }

    pub(super) fn rope_backward(&mut self, op: &RopeBackward<View>) -> Result<()> {
        let heads = [&op.grad_out].into_iter().chain(&op.x);
        require_fusable(heads, op.weight.iter().chain(&op.outputs.plain), &op.table)?;
        let ([tokens, heads, size], pairs) = (op.grad_out.as_stack(), op.table.shape[1]);
        if size > 128 && 2 * pairs < size {
            return Err(Error::unsupported("a head that is wider than a tile must be rotated whole"));
        }
        let [partials, bias_partials] =
            [op.grad_weight, op.grad_bias].map(|sum| sum.map(|_| self.scratch(&[tokens.div_ceil(128), heads * size])));
        let producer =
            producer!("rope_backward", ["angles.h", "producers/column_sums.h", "producers/rope_backward.h"], true)
                .constant("SIZE", size as u32)
                .constant("PAIRS", pairs as u32)
                .constant("NORMED", op.x.is_some())
                .constant("BIASED", op.grad_bias.is_some())
                .dtype("WEIGHT", op.weight.as_ref().unwrap_or(&op.grad_out))
                .argument("inputs.grad_out", by_token(&op.grad_out))
                .argument("inputs.x", op.x.as_ref().map_or([0; 2], by_token))
                .argument("inputs.weight", address_or_null(&op.weight))
                .argument("inputs.partials", address_or_null(&partials))
                .argument("inputs.bias_partials", address_or_null(&bias_partials))
                .argument("inputs.table", table(&op.table, &op.positions)?)
                .argument("inputs.query_columns", int(op.query_heads * size)?)
                .argument("inputs.rotated_columns", int(op.rotated_heads * size)?)
                .argument("inputs.epsilon", op.epsilon as f32);
        self.produce(producer, [1, tokens, heads * size].into(), &op.outputs)?;
        if let Some((partials, grad_bias)) = bias_partials.zip(op.grad_bias) {
            self.add_partials(&partials, &grad_bias)?;
        }

        // The weight's gradient is summed over the tokens first, and then over each norm's heads.
        let Some((partials, grad_weight)) = partials.zip(op.grad_weight) else { return Ok(()) };
        let by_head = self.scratch(&[heads * size]);
        self.fill(&by_head, 0.0);
        self.add_partials(&partials, &by_head)?;
        for (norm, heads) in (0..).zip([0..op.query_heads, op.query_heads..op.rotated_heads]) {
            let (first, dtype) = (by_head.offset + heads.start * size * DType::F32.bytes(), grad_weight.dtype);
            let terms = View::packed(by_head.buffer, first, DType::F32, &[heads.end - heads.start, size]);
            let sum =
                View::packed(grad_weight.buffer, grad_weight.offset + norm * size * dtype.bytes(), dtype, &[size]);
            self.add_partials(&terms, &sum)?;
        }
        Ok(())
    }
}

/// The fused kernels take whole heads in the threads of a row, and move everything as vectors.
fn require_fusable<'a>(
    heads: impl IntoIterator<Item = &'a View>,
    others: impl IntoIterator<Item = &'a View>,
    table: &View,
) -> Result<()> {
    let pairs = table.shape[1];
    let mut fits = vectors(others) && table.offset.is_multiple_of(16) && pairs.is_power_of_two() && pairs >= 8;
    for view in heads {
        require_bf16(view)?;
        let size = view.shape[2];
        fits &= size.is_power_of_two() && size <= 256 && view.strides[1] == size && vectors([view]);
        fits &= view.strides[0] * view.dtype.bytes() < 1 << 32;
    }
    match fits {
        true => Ok(()),
        false => Err(Error::unsupported(
            "RoPE is fused for aligned heads that lie side by side, whose size and rotated part are 16, 32 and so on up to 256",
        )),
    }
}

/// A kernel's `Matrix`, with a row for each token.
fn by_token(heads: &View) -> [u64; 2] {
    [address(heads), heads.strides[0]]
}

/// A kernel's `RopeTable`.
fn table(table: &View, positions: &Option<View>) -> Result<[u64; 4]> {
    let ([rows, multiplier, shift], pairs) = (divisor(table.shape[0])?.map(u64::from), int(table.shape[1])? as u64);
    Ok([address(table), address_or_null(positions), rows | multiplier << 32, shift | pairs << 32])
}
