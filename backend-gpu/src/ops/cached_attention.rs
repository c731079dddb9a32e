//! Attention with `positions`: that of a few queries over a cache.

use fp8_core::abi::{Attention, View};
use fp8_sdk::{Error, Result};

use super::Sequence;
use super::attention::by_head;
use crate::kernel::{File, kernel_file};
use crate::launch::{Launch, address, address_or_null, int, require_bf16, vectors};

/// Of a block. Each ends up with one column of the result, so this is also the size of the largest head.
const THREADS: u32 = 256;
/// A block's turn takes about 2 us, so up to this many are quicker than a second launch that merges splits.
const TURNS_UNSPLIT: u64 = 3;
const BLOCKS_PER_MULTIPROCESSOR: u64 = 2;

impl Sequence {
    pub(super) fn cached_attention(&mut self, op: &Attention<View>) -> Result<()> {
        const FILES: &[File] = &[kernel_file!("sequences.h"), kernel_file!("cached_attention.cu")];
        require_bf16(&op.q)?;
        let ([batch, queries, heads, size], [_, keys, kv_heads, value_size]) = (op.q.shape, op.v.shape);
        if size.max(value_size) > THREADS.into() {
            return Err(Error::unsupported(format!("GPU attention takes heads of up to {THREADS} values")));
        }
        let (rows, team) = (batch * queries * heads, size.max(value_size).div_ceil(8).next_power_of_two());
        let vectors = vectors([&op.q, &op.k, &op.v]);
        let keys_at_once: u32 = if vectors { 8 } else { 2 };
        let most_seen = if op.window > 0 { keys.min(op.window) } else { keys };
        let turns = most_seen.div_ceil(u64::from(THREADS * keys_at_once) / team);
        let filling = BLOCKS_PER_MULTIPROCESSOR * u64::from(self.geometry.multiprocessors) / rows;
        let splits = if turns > TURNS_UNSPLIT { turns.min(filling).max(1) } else { 1 };
        let partials = if splits > 1 { address(&self.scratch(&[rows, splits, 2 + 8 * team])) } else { 0 };

        let launch = Launch::new("cached_attention", FILES, THREADS, vectors)
            .constant("KEYS_AT_ONCE", keys_at_once)
            .constant("TEAM", team as u32)
            .constant("WINDOW", op.window as u32)
            .argument("q", by_head(&op.q))
            .argument("k", by_head(&op.k))
            .argument("v", by_head(&op.v))
            .argument("out", by_head(&op.out))
            .argument("log_sum_exp", address(&op.log_sum_exp))
            .argument("positions", address_or_null(&op.positions))
            .argument("partials", partials)
            .argument("queries", int(queries)?)
            .argument("keys", int(keys)?)
            .argument("heads", int(heads)?)
            .argument("kv_heads", int(kv_heads)?)
            .argument("size", int(size)?)
            .argument("value_size", int(value_size)?)
            .argument("splits", int(splits)?)
            .argument("scale", op.score_scale());
        let merging = (splits > 1).then(|| launch.clone().constant("MERGING", true).blocks(rows));
        self.push(launch.constant("MERGING", false).blocks(rows * splits));
        self.launches.extend(merging);
        Ok(())
    }
}
