//! The recompute order: which values are moved or given up first when memory is short.

use std::cmp::Reverse;

use super::choices::{Activation, Borrower, Candidate, Choices, Fate, HIDDEN_COPY, Saving};

/// A value is offloaded, or borrows, only if it has one in so many of the bytes of its block's input. Smaller ones free nothing.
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
    pub fn new(everything: Choices, micro_batches: usize, mut host_bytes: u64) -> Self {
        let (mut candidates, mut moving) = (Vec::new(), everything.clone());
        let mut add = |found: Vec<Priced>, choices: &mut Choices| {
            found.iter().for_each(|&(_, candidate)| choices.set(candidate, false));
            candidates.extend(found);
        };
        // With one micro-batch, borrowing copies nothing, and so has the first pick.
        if micro_batches == 1 {
            add(to_borrow(&moving, micro_batches, &mut host_bytes), &mut moving);
        }
        add(to_offload(&moving, micro_batches, &mut host_bytes), &mut moving);
        if micro_batches > 1 {
            add(to_borrow(&moving, micro_batches, &mut host_bytes), &mut moving);
        }
        candidates.extend((0..everything.traces.len()).flat_map(|block| descend(&moving, block, micro_batches)));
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
/// before it, and none is put below them. Those that are offloaded or borrow come last: they take hardly any room.
fn descend(choices: &Choices, block: usize, micro_batches: usize) -> Vec<Priced> {
    let (trace, mut kept) = (&choices.traces[block], choices.kept[block].clone());
    let seconds = |kept: &[bool]| trace.seconds(kept, micro_batches, choices.offload);
    let is_moved = |value| choices.fate(block, value) != Fate::Kept;
    let (mut candidates, mut floor) = (Vec::new(), 0.0);
    loop {
        let before = seconds(&kept);
        let price = |value: usize| {
            let mut fewer = kept.clone();
            fewer[value] = false;
            let price = (seconds(&fewer) - before) / trace.values[value].bytes as f64;
            (if is_moved(value) { f64::INFINITY } else { price }, value)
        };
        let cheapest = (0..kept.len()).filter(|&value| kept[value]).map(price).min_by(|a, b| a.0.total_cmp(&b.0));
        let Some((price, value)) = cheapest else { return candidates };
        (kept[value], floor) = (false, price.max(floor));
        candidates
            .push((floor, Candidate { block, saving: Saving::Recompute(value), bytes: trace.values[value].bytes }));
    }
}

/// The values of a block that are worth moving and have not been, the dearest first, each after the price of recomputing it.
fn dear_values(choices: &Choices, block: usize, micro_batches: usize) -> Vec<(f64, usize)> {
    let trace = &choices.traces[block];
    let smallest = trace.input_bytes().unwrap_or(0) / SMALLEST_PART;
    let dear = |(price, Candidate { saving, bytes, .. })| match saving {
        Saving::Recompute(value)
            if !trace.values[value].of_weights
                && value != trace.result
                && choices.fate(block, value) == Fate::Kept
                && price > LEAST_ADVANTAGE * hidden_price(micro_batches)
                && bytes >= smallest =>
        {
            Some((price, value))
        }
        _ => None,
    };
    descend(choices, block, micro_batches).into_iter().rev().filter_map(dear).collect()
}

/// That of a byte which goes to the host and back in each micro-batch, if the device never waits for it.
fn hidden_price(micro_batches: usize) -> f64 {
    micro_batches as f64 * HIDDEN_COPY
}

/// The blocks' inputs, which cannot be recomputed, and then their dearest or largest values: as many as leave during the next block's
/// forward pass, and as the host has room for. The last block's would be wanted back at once.
fn to_offload(choices: &Choices, micro_batches: usize, host_bytes: &mut u64) -> Vec<Priced> {
    if *host_bytes == 0 {
        return Vec::new();
    }
    let (hidden_price, seconds_per_byte) = (hidden_price(micro_batches), choices.offload.seconds_per_byte);
    // Each after what it would otherwise cost.
    let mut wanted: Vec<(f64, Priced)> = Vec::new();
    for (block, input_bytes, _) in choices.inputs().filter(|&(block, ..)| block + 1 < choices.traces.len()) {
        let trace = &choices.traces[block];
        let offload = |activation, bytes| Candidate { block, saving: Saving::Offload(activation), bytes };
        let hidden_bytes = (trace.forward_seconds() / seconds_per_byte) as u64;
        let exposed_share = input_bytes.saturating_sub(hidden_bytes) as f64 / input_bytes as f64;
        let price = hidden_price + micro_batches as f64 * exposed_share * seconds_per_byte;
        wanted.push((f64::INFINITY, (price, offload(Activation::Input, input_bytes))));

        let mut left = hidden_bytes.saturating_sub(input_bytes);
        let mut values = dear_values(choices, block, micro_batches);
        if choices.offload.largest_first {
            values.sort_by_key(|&(_, value)| Reverse(trace.values[value].bytes));
        }
        for (price, value) in values {
            let bytes = trace.values[value].bytes;
            if take(&mut left, bytes) {
                wanted.push((price, (hidden_price, offload(Activation::Value(value), bytes))));
            }
        }
    }
    wanted.sort_by(|a, b| b.0.total_cmp(&a.0));
    wanted.into_iter().map(|(_, priced)| priced).filter(|(_, candidate)| take(host_bytes, candidate.bytes)).collect()
}

/// The largest of each block's dear values that fit in the place of its lender's gradients. With several micro-batches those
/// need room on the host, and must return during one backward pass, beside the activations that a forward pass has hidden.
fn to_borrow(choices: &Choices, micro_batches: usize, host_bytes: &mut u64) -> Vec<Priced> {
    let (displaces, mut candidates) = (micro_batches > 1, Vec::new());
    for (block, trace) in choices.traces.iter().enumerate().filter(|(_, trace)| trace.lendable_bytes > 0) {
        if displaces && *host_bytes == 0 {
            break;
        }
        let hidden_bytes = (trace.backward_seconds - trace.forward_seconds()) / choices.offload.duplex_seconds_per_byte;
        let room = if displaces { trace.lendable_bytes.min(hidden_bytes as u64) } else { trace.lendable_bytes };
        let (mut values, mut start) = (dear_values(choices, block, micro_batches), 0);
        values.sort_by_key(|&(_, value)| Reverse(trace.values[value].bytes));
        for (_, value) in values {
            let bytes = trace.values[value].form.room();
            if start + bytes <= room && (!displaces || take(host_bytes, bytes)) {
                let price = if displaces { hidden_price(micro_batches) } else { 0.0 };
                candidates.push((price, Candidate { block, saving: Saving::Borrow(Borrower { value, start }), bytes }));
                start += bytes;
            }
        }
    }
    candidates
}

/// Takes `bytes` from those that are `left`, if there are so many.
fn take(left: &mut u64, bytes: u64) -> bool {
    left.checked_sub(bytes).map(|rest| *left = rest).is_some()
}
