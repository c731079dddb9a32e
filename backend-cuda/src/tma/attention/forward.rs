//! The forward pass, which is one kernel.

use std::ptr;

use cudarc::driver::sys::CUtensorMap;
use fp8_backend_gpu::{Runtime, address};
use fp8_core::abi::{Attention, Stream, View};
use fp8_sdk::{Error, Result};

use super::{Variant, head_columns, tail_of, to_load, to_store};
use crate::counters::Counters;
use crate::modules::{Function, Modules};

pub(super) const SOURCE: &str = include_str!("../../../kernels/attention/sm90_forward.cu");
/// Of the keys and values of a band of heads. Each half of the L2 cache has a copy.
const BAND_BYTES: u64 = 16 << 20;

#[repr(C)]
pub(super) struct Problem {
    maps: [CUtensorMap; 5],
    log_sum_exp: u64,
    documents: u64,
    counters: u64,
    head_columns: [u32; 5],
    entries: u32,
    batch: u32,
    tokens: u32,
    heads: u32,
    kv_heads: u32,
    band: u32,
    pub scale: f32,
}

pub(crate) struct Forward {
    function: Function,
    multiprocessors: u32,
}

impl Forward {
    pub fn new(modules: &Modules, op: &Attention<View>) -> Result<Self> {
        if op.positions.is_some() {
            return Err(Error::unsupported("Hopper's attention takes only whole sequences"));
        }
        let variant = Variant::of(&[op.q, op.k, op.v, op.out], op.score_scale(), op.documents)?.with_window(op.window);
        tail_of(op.k, op.k_tail)?;
        let function = modules.function("sm90_attention", variant.source(&[SOURCE]), 512)?;
        Ok(Self { function, multiprocessors: modules.geometry().multiprocessors })
    }

    /// # Safety
    /// It was made for this op, whose views are live device memory, and the stream is live.
    pub unsafe fn launch(&self, stream: Stream, counters: &Counters, op: &Attention<View>) -> Result<()> {
        let ([batch, tokens, heads, size], value_size) = (op.q.shape, op.v.shape[3]);
        let k_tail = tail_of(op.k, op.k_tail)?;
        let problem = Problem {
            maps: [to_load(op.q, 64)?, to_load(op.k, 64)?, to_load(k_tail, 64)?, to_load(op.v, 64)?, to_store(op.out)?],
            log_sum_exp: address(&op.log_sum_exp),
            documents: op.documents.as_ref().map_or(0, address),
            // SAFETY: the caller's promise.
            counters: unsafe { counters.of(stream) }?,
            head_columns: [op.q, op.k, k_tail, op.v, op.out].map(head_columns),
            entries: op.documents.map_or(0, |table| table.shape[0] as u32),
            batch: batch as u32,
            tokens: tokens as u32,
            heads: heads as u32,
            kv_heads: op.k.shape[2] as u32,
            band: (BAND_BYTES / (2 * tokens * (size + value_size))).max(1) as u32,
            scale: op.score_scale(),
        };
        // SAFETY: the caller's promise, and `Problem` is laid out as the kernel's.
        unsafe { self.function.launch(stream, counters.blocks(self.multiprocessors), ptr::from_ref(&problem).cast()) }
    }
}
