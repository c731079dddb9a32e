//! The recompute order: which values are given up first when memory is short.

use std::sync::Arc;

use super::trace::{Trace, Value};

/// Which values each block keeps. By default all do, and nothing has been traced.
#[derive(Clone, Debug, Default)]
pub struct Choices {
    traces: Arc<[Trace]>,
    kept: Vec<Vec<bool>>,
}

impl Choices {
    /// Each block keeps what its backward pass reads, and its quantized weights.
    pub fn everything(traces: Vec<Trace>) -> Self {
        Self {
            kept: traces.iter().map(|trace| trace.values.iter().map(is_worth_keeping).collect()).collect(),
            traces: traces.into(),
        }
    }

    /// The trace of a block and the values that it keeps, unless it keeps everything.
    pub fn of(&self, block: usize) -> Option<(&Trace, &[bool])> {
        let (trace, kept) = self.traces.get(block).zip(self.kept.get(block))?;
        trace.values.iter().zip(kept).any(|(value, &kept)| is_worth_keeping(value) && !kept).then_some((trace, kept))
    }

    pub fn set(&mut self, candidate: Candidate, kept: bool) {
        self.kept[candidate.block][candidate.value] = kept;
    }

    /// Each value that is worth keeping, with its block and whether it is kept.
    pub fn values(&self) -> impl Iterator<Item = (usize, &Value, bool)> {
        let blocks = self.traces.iter().zip(&self.kept).enumerate();
        let all = blocks.flat_map(|(block, (trace, kept))| {
            trace.values.iter().zip(kept).map(move |(value, &kept)| (block, value, kept))
        });
        all.filter(|(_, value, _)| is_worth_keeping(value))
    }

    /// About how long the forward passes of a step take, with all that they recompute.
    pub fn seconds(&self, micro_batches: usize) -> f64 {
        self.traces.iter().zip(&self.kept).map(|(trace, kept)| trace.seconds(kept, micro_batches)).sum()
    }
}

fn is_worth_keeping(value: &Value) -> bool {
    value.saved || value.of_weights
}

/// One value of one block.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    block: usize,
    value: usize,
    pub bytes: u64,
}

/// Every value that can be given up, those first that cost the least time for a byte.
pub struct RecomputeOrder {
    everything: Choices,
    pub candidates: Vec<Candidate>,
}

impl RecomputeOrder {
    /// Of equal blocks the lowest goes first: by the time that it recomputes a value, those above have freed theirs.
    pub fn new(everything: Choices, micro_batches: usize) -> Self {
        let blocks = everything.traces.iter().zip(&everything.kept).enumerate();
        let mut candidates: Vec<_> =
            blocks.flat_map(|(block, (trace, kept))| descend(block, trace, kept.clone(), micro_batches)).collect();
        candidates.sort_by(|a, b| a.0.total_cmp(&b.0));
        Self { candidates: candidates.into_iter().map(|(_, candidate)| candidate).collect(), everything }
    }

    /// The choices without the first `count` candidates.
    pub fn without(&self, count: usize) -> Choices {
        let mut choices = self.everything.clone();
        self.candidates[..count].iter().for_each(|&candidate| choices.set(candidate, false));
        choices
    }
}

/// One block's candidates with their prices, in seconds per byte. What a value costs depends on what else is gone, so
/// each is priced after those before it, and none is put below them.
fn descend(block: usize, trace: &Trace, mut kept: Vec<bool>, micro_batches: usize) -> Vec<(f64, Candidate)> {
    let (mut candidates, mut floor) = (Vec::new(), 0.0);
    loop {
        let before = trace.seconds(&kept, micro_batches);
        let price = |value: usize| {
            let mut fewer = kept.clone();
            fewer[value] = false;
            ((trace.seconds(&fewer, micro_batches) - before) / trace.values[value].bytes as f64, value)
        };
        let cheapest = (0..kept.len()).filter(|&value| kept[value]).map(price).min_by(|a, b| a.0.total_cmp(&b.0));
        let Some((price, value)) = cheapest else { return candidates };
        (kept[value], floor) = (false, price.max(floor));
        candidates.push((floor, Candidate { block, value, bytes: trace.values[value].bytes }));
    }
}
