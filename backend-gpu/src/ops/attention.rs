//! Attention.

use fp8_core::abi::{Attention, AttentionBackward, View};
use fp8_sdk::{Error, Result};

use super::Sequence;
use crate::kernel::{File, kernel_file};
use crate::launch::{Launch, address, address_or_null, int, require_bf16, vectors};
use crate::own::{ATTENTION_HEADERS, ATTENTION_WORKSPACE};

/// The row kernel's `MAX_SIZE`.
const MAX_HEAD_SIZE: u64 = 256;
/// The largest heads of queries and of values whose tiles fit 64 KiB of shared memory.
const FLASH_SIZES: [u64; 2] = [192, 128];
/// What the tiles of the largest heads take, of which two blocks each sum half the columns.
const WIDE_SHARED_BYTES: u32 = 80 << 10;
/// The flash kernel's `OWNED`.
const FLASH_TOKENS: u64 = 128;
/// The `TEAM` of `attention_queries.cu`.
const LANES_PER_QUERY: u64 = 16;

#[derive(Clone, Copy)]
enum Pass {
    Forward,
    QueryGradient,
    KeyGradient,
    ValueGradient,
}

impl Sequence {
    pub(super) fn attention(&mut self, op: &Attention<View>) -> Result<()> {
        self.attention_pass(Pass::Forward, op, [&op.out; 4], 0)
    }

    pub(super) fn attention_backward(&mut self, op: &AttentionBackward<View>) -> Result<()> {
        let forward = op.forward();
        let gradients = [&op.grad_out, &op.grad_q, &op.grad_k, &op.grad_v];
        let [batch, queries, heads, _] = op.q.shape;
        let deltas = address(&self.scratch(&[batch, heads, 2, queries.next_multiple_of(FLASH_TOKENS)]));
        // Without flash, the pass for the keys also gives the values' gradient.
        let passes = if self.flashes(&forward, gradients) { 3 } else { 2 };
        let all = [Pass::QueryGradient, Pass::KeyGradient, Pass::ValueGradient];
        all[..passes].iter().try_for_each(|&pass| self.attention_pass(pass, &forward, gradients, deltas))
    }

    /// The backward pass in five GEMMs, around a vendor's kernel whose blocks own keys. That adds up the queries'
    /// gradient in no fixed order, as [`ATTENTION_WORKSPACE`] has it with tiles of so many queries.
    pub fn attention_backward_by_keys(
        &mut self,
        op: &AttentionBackward<View>,
        by_keys: Launch,
        tile: u32,
    ) -> Result<()> {
        const FILES: &[File] = &{
            let [tiles, sequences, attention] = ATTENTION_HEADERS;
            [tiles, sequences, attention, ATTENTION_WORKSPACE, kernel_file!("attention_queries.cu")]
        };
        let ([batch, queries, heads, size], forward) = (op.q.shape, op.forward());
        let gradients = [&op.grad_out, &op.grad_q, &op.grad_k, &op.grad_v];
        let padded = queries.next_multiple_of(tile.into());
        let workspace = address(&self.scratch(&[batch, heads, padded, size + 2]));
        let by_query = |pass: u32| {
            let launch = Launch::new("attention_queries", FILES, 256, true).constant("PASS", pass);
            launch.threads_in_all(batch * padded * heads * LANES_PER_QUERY)
        };
        for launch in [by_query(0), by_keys, by_query(1)] {
            self.push(with_attention_operands(launch.constant("QUERY_TILE", tile), &forward, gradients, workspace)?);
        }
        Ok(())
    }

    fn flashes(&self, op: &Attention<View>, gradients: [&View; 4]) -> bool {
        let fits = match [op.q.shape[3], op.v.shape[3]] {
            [MAX_HEAD_SIZE, MAX_HEAD_SIZE] => self.geometry.shared_bytes >= WIDE_SHARED_BYTES,
            [size, value_size] => size <= FLASH_SIZES[0] && value_size <= FLASH_SIZES[1],
        };
        self.options.flash && fits && vectors([&op.q, &op.k, &op.v, &op.out].into_iter().chain(gradients))
    }

    fn attention_pass(&mut self, pass: Pass, op: &Attention<View>, gradients: [&View; 4], deltas: u64) -> Result<()> {
        require_bf16(&op.q)?;
        let ([batch, queries, heads, size], [_, keys, kv_heads, value_size]) = (op.q.shape, op.v.shape);
        if size.max(value_size) > MAX_HEAD_SIZE {
            return Err(Error::unsupported(format!("GPU attention takes heads of up to {MAX_HEAD_SIZE} values")));
        }
        let (owned_heads, owned_tokens) = match pass {
            Pass::Forward | Pass::QueryGradient => (heads, queries),
            Pass::KeyGradient | Pass::ValueGradient => (kv_heads, keys),
        };
        let launch = if self.flashes(op, gradients) {
            const FILES: &[File] = &[
                kernel_file!("tiles.h"),
                kernel_file!("sequences.h"),
                kernel_file!("attention.h"),
                kernel_file!("flash_attention.cu"),
            ];
            Launch::new("flash_attention", FILES, 8 * self.geometry.lanes, true)
                .constant("SIZE", size.next_multiple_of(64) as u32)
                .constant("VALUE_SIZE", value_size.next_multiple_of(64) as u32)
                .constant("SHARED_BYTES", self.geometry.shared_bytes)
                .blocks(batch * owned_heads * owned_tokens.div_ceil(FLASH_TOKENS) * size.div_ceil(FLASH_SIZES[0]))
        } else {
            const FILES: &[File] =
                &[kernel_file!("sequences.h"), kernel_file!("attention.h"), kernel_file!("row_attention.cu")];
            let vectors = vectors([&op.q, &op.k, &op.v, &op.out, gradients[0]]);
            Launch::new("row_attention", FILES, 128, vectors).blocks(batch * owned_heads * owned_tokens)
        };
        self.push(with_attention_operands(launch.constant("PASS", pass as u32), op, gradients, deltas)?);
        Ok(())
    }
}

/// Adds what all kernels over `attention.h` take. `gradients` are those of the result, the queries, the keys and the
/// values, and `deltas` is an address in the workspace.
pub fn with_attention_operands(
    launch: Launch,
    op: &Attention<View>,
    gradients: [&View; 4],
    deltas: u64,
) -> Result<Launch> {
    let ([batch, queries, heads, size], [_, keys, kv_heads, value_size]) = (op.q.shape, op.v.shape);
    let [grad_out, grad_q, grad_k, grad_v] = gradients;
    Ok(launch
        .constant("DOCUMENTS", op.documents.is_some())
        .constant("WINDOW", op.window as u32)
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
        .argument("documents", address_or_null(&op.documents))
        .argument("entries", int(op.documents.map_or(0, |table| table.shape[0]))?)
        .argument("batch", int(batch)?)
        .argument("queries", int(queries)?)
        .argument("keys", int(keys)?)
        .argument("heads", int(heads)?)
        .argument("kv_heads", int(kv_heads)?)
        .argument("size", int(size)?)
        .argument("value_size", int(value_size)?)
        .argument("scale", op.score_scale()))
}

/// A kernel's `Heads`.
pub(super) fn by_head(view: &View) -> [u64; 4] {
    [address(view), view.strides[0], view.strides[1], view.strides[2]]
}
