//! The recompute order: which values are offloaded or given up first when memory is short.

use super::choices::{Activation, Candidate, Choices, HIDDEN_COPY, Saving};

/// A value is offloaded only if it has one in so many of the bytes of its block's input. Smaller ones free nothing.
const SMALLEST_PART: u64 = 8;
/// And only if that takes so many times less than to recompute it.
const LEAST_ADVANTAGE: f64 = 2.0;

/// Every way to save memory, those first that cost the least time for a byte.
pub struct RecomputeOrder {
    everything: Choices,
    pub candidates: Vec<Candidate>,
}

/// A candidate after its price, in seconds per byte.
type Priced = (f64, Candidate);

impl RecomputeOrder {
    /// One micro-batch may offload `host_bytes`.
    ///
    /// Of equal blocks the lowest goes first: by the time that it recomputes a value, those above have freed theirs.
    pub fn new(everything: Choices, micro_batches: usize, host_bytes: u64) -> Self {
        let mut candidates = to_offload(&everything, micro_batches, host_bytes);
        let mut offloading = everything.clone();
        candidates.iter().for_each(|&(_, candidate)| offloading.set(candidate, false));
        candidates.extend((0..everything.traces.len()).flat_map(|block| descend(&offloading, block, micro_batches)));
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

/// The values that one block may recompute. What one costs depends on what else is gone, so each is priced after those
/// before it, and none is put below them. Those that it offloads come last: they take room only while they travel.
fn descend(choices: &Choices, block: usize, micro_batches: usize) -> Vec<Priced> {
    let (trace, mut kept) = (&choices.traces[block], choices.kept[block].clone());
    let seconds = |kept: &[bool]| trace.seconds(kept, micro_batches, choices.offload.seconds_per_byte);
    let is_offloaded = |value| choices.offloaded(block).any(|activation| activation == Activation::Value(value));
    let (mut candidates, mut floor) = (Vec::new(), 0.0);
    loop {
        let before = seconds(&kept);
        let price = |value: usize| {
            let mut fewer = kept.clone();
            fewer[value] = false;
            let price = (seconds(&fewer) - before) / trace.values[value].bytes as f64;
            (if is_offloaded(value) { f64::INFINITY } else { price }, value)
        };
        let cheapest = (0..kept.len()).filter(|&value| kept[value]).map(price).min_by(|a, b| a.0.total_cmp(&b.0));
        let Some((price, value)) = cheapest else { return candidates };
        (kept[value], floor) = (false, price.max(floor));
        candidates
            .push((floor, Candidate { block, saving: Saving::Recompute(value), bytes: trace.values[value].bytes }));
    }
}

/// The blocks' inputs, which cannot be recomputed, and then their dearest or largest values: as many as leave during the next block's
/// forward pass, and as the host has room for. The last block's would be wanted back at once.
fn to_offload(everything: &Choices, micro_batches: usize, mut host_bytes: u64) -> Vec<Priced> {
    if host_bytes == 0 {
        return Vec::new();
    }
    let (hidden_price, seconds_per_byte) = (micro_batches as f64 * HIDDEN_COPY, everything.offload.seconds_per_byte);
    // Each after what it would otherwise cost.
    let mut wanted: Vec<(f64, Priced)> = Vec::new();
    for (block, input_bytes, _) in everything.inputs().filter(|&(block, ..)| block + 1 < everything.traces.len()) {
        let trace = &everything.traces[block];
        let offload = |activation, bytes| Candidate { block, saving: Saving::Offload(activation), bytes };
        let hidden_bytes = (trace.forward_seconds() / seconds_per_byte) as u64;
        let exposed_share = input_bytes.saturating_sub(hidden_bytes) as f64 / input_bytes as f64;
        let price = hidden_price + micro_batches as f64 * exposed_share * seconds_per_byte;
        wanted.push((f64::INFINITY, (price, offload(Activation::Input, input_bytes))));

        let mut left = hidden_bytes.saturating_sub(input_bytes);
        let mut values = descend(everything, block, micro_batches);
        if everything.offload.largest_first {
            values.sort_by_key(|(_, candidate)| candidate.bytes);
        }
        for (price, Candidate { saving, bytes, .. }) in values.into_iter().rev() {
            if let Saving::Recompute(value) = saving
                && !trace.values[value].of_weights
                && value != trace.result
                && price > LEAST_ADVANTAGE * hidden_price
                && (input_bytes / SMALLEST_PART..=left).contains(&bytes)
            {
                left -= bytes;
                wanted.push((price, (hidden_price, offload(Activation::Value(value), bytes))));
            }
        }
    }
    wanted.sort_by(|a, b| b.0.total_cmp(&a.0));
    let has_room =
        |(_, candidate): &Priced| host_bytes.checked_sub(candidate.bytes).map(|rest| host_bytes = rest).is_some();
    wanted.into_iter().map(|(_, priced)| priced).filter(has_room).collect()
}
