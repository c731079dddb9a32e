//! The backward pass, whose gradient of the queries is summed in the workspace.

use std::ptr;

use cudarc::driver::sys::CUtensorMap;
use fp8_backend_gpu::{Runtime, address};
use fp8_core::abi::{AttentionBackward, Stream, View};
use fp8_sdk::Result;

use super::{Variant, head_columns, tail_of, to_load, to_store};
use crate::modules::{Function, Modules};

pub(super) const HEADER: &str =
    concat!(include_str!("../../../kernels/attention/order.h"), include_str!("../../../kernels/attention/backward.h"));
/// The name and source of each, in the order in which they run.
pub(super) const KERNELS: [(&str, &str); 3] = [
    ("attention_start", include_str!("../../../kernels/attention/start.cu")),
    ("sm90_attention_backward", include_str!("../../../kernels/attention/sm90_backward.cu")),
    ("attention_finish", include_str!("../../../kernels/attention/finish.cu")),
];
/// The keys in a tile.
const KEYS: u64 = 128;

#[repr(C)]
pub(super) struct Problem {
    maps: [CUtensorMap; 8],
    heads_of: [[u64; 4]; 3],
    log_sum_exp: u64,
    documents: u64,
    starts: u64,
    sums: u64,
    head_columns: [u32; 8],
    entries: u32,
    batch: u32,
    tokens: u32,
    heads: u32,
    kv_heads: u32,
    multiprocessors: u32,
    pub scale: f32,
}

pub(crate) struct Backward {
    functions: Vec<Function>,
    multiprocessors: u32,
}

impl Backward {
    /// Also returns the bytes of workspace.
    pub fn new(modules: &Modules, op: &AttentionBackward<View>) -> Result<(Self, u64)> {
        let views = [op.q, op.k, op.v, op.out, op.grad_out, op.grad_q, op.grad_k, op.grad_v];
        let variant = Variant::of(&views, op.score_scale(), op.documents)?.with_window(op.window);
        tails(op)?;
        let (queries, size) = (queries_in_a_tile(op), op.q.shape[3]);
        let load = |((name, text), threads)| modules.function(name, variant.source(&[HEADER, text]), threads);
        let threads = [256, 384, (queries * size / 32) as u32];
        let functions = KERNELS.into_iter().zip(threads).map(load).collect::<Result<_>>()?;
        let workspace = query_tiles(op) * 4 * queries * (size + 2);
        Ok((Self { functions, multiprocessors: modules.geometry().multiprocessors }, workspace))
    }

    /// # Safety
    /// It was made for this op, whose views and workspace are live device memory, and the stream is live.
    pub unsafe fn launch(&self, stream: Stream, op: &AttentionBackward<View>, workspace: u64) -> Result<()> {
        let ([batch, tokens, heads, _], kv_heads) = (op.q.shape, op.k.shape[2]);
        let (query_tiles, key_tiles) = (query_tiles(op), tokens.div_ceil(KEYS));
        let box_queries = queries_in_a_tile(op).min(64) as u32;
        let by_head = |view: View| [address(&view), view.strides[0], view.strides[1], view.strides[2]];
        let [k_tail, grad_k_tail] = tails(op)?;
        let problem = Problem {
            maps: [
                to_load(op.q, box_queries)?,
                to_load(op.k, 64)?,
                to_load(k_tail, 64)?,
                to_load(op.v, 64)?,
                to_load(op.grad_out, box_queries)?,
                to_store(op.grad_k)?,
                to_store(grad_k_tail)?,
                to_store(op.grad_v)?,
            ],
            heads_of: [op.out, op.grad_out, op.grad_q].map(by_head),
            log_sum_exp: address(&op.log_sum_exp),
            documents: op.documents.as_ref().map_or(0, address),
            starts: workspace + query_tiles * 4 * queries_in_a_tile(op) * op.q.shape[3],
            sums: workspace,
            head_columns: [op.q, op.k, k_tail, op.v, op.grad_out, op.grad_k, grad_k_tail, op.grad_v].map(head_columns),
            entries: op.documents.map_or(0, |table| table.shape[0] as u32),
            batch: batch as u32,
            tokens: tokens as u32,
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            multiprocessors: self.multiprocessors,
            scale: op.score_scale(),
        };
        let blocks = [query_tiles, batch * kv_heads * key_tiles, query_tiles];
        self.functions.iter().zip(blocks).try_for_each(|(function, blocks)| {
            // SAFETY: the caller's promise, and `Problem` is laid out as the kernels'.
            unsafe { function.launch(stream, blocks as u32, ptr::from_ref(&problem).cast()) }
        })
    }
}

/// Those of the keys and of their gradient.
fn tails(op: &AttentionBackward<View>) -> Result<[View; 2]> {
    Ok([tail_of(op.k, op.k_tail)?, tail_of(op.grad_k, op.grad_k_tail)?])
}

/// The kernels' `QUERIES`.
fn queries_in_a_tile(op: &AttentionBackward<View>) -> u64 {
    match op.q.shape[3] {
        64 => 128,
        128 => 64,
        _ => 48,
    }
}

fn query_tiles(op: &AttentionBackward<View>) -> u64 {
    let [batch, tokens, heads, _] = op.q.shape;
    batch * heads * tokens.div_ceil(queries_in_a_tile(op))
}
