//! What becomes of each value of each block, and the time that this takes.

use std::ops::Range;
use std::sync::Arc;

use super::trace::{BANDWIDTH, Trace, Value};
use crate::params::StateOnHost;

/// The seconds that an offloaded byte takes from kernels even where its copies are hidden: it is read and written once.
pub(super) const HIDDEN_COPY: f64 = 2.0 / BANDWIDTH;

/// How a run may use the host. By default it does not.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offload {
    pub state: StateOnHost,
    /// The bytes that it may pin.
    pub room: u64,
    /// Of a copy in either direction, on the clock of a [`Trace`].
    pub seconds_per_byte: f64,
    /// The same while as much travels the other way, as it does for gradients and for the state.
    pub duplex_seconds_per_byte: f64,
    /// The link takes a block's largest values first, and not its dearest. Those may then stay on the device.
    pub largest_first: bool,
    /// An update leaves a copy of offloaded weights in the place of their gradients, where the next step finds it.
    pub leaves_weights: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Kept,
    /// On the device, in the place of gradients.
    Borrowing,
    Offloaded,
    Recomputed,
}

/// What a block leaves for its backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activation {
    Input,
    /// By its number in the trace.
    Value(usize),
}

/// One way in which one block takes less of the device's memory.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub(super) block: usize,
    pub(super) saving: Saving,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Saving {
    Recompute(usize),
    Offload(Activation),
    Borrow(Borrower),
}

/// A value, and where it starts among the bytes that its block may borrow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Borrower {
    pub value: usize,
    pub start: u64,
}

/// The same for one that its block keeps.
pub struct Borrowed {
    pub block: usize,
    /// Its number in the trace.
    pub value: usize,
    pub bytes: Range<u64>,
}

/// Which values each block keeps, and where. By default all do, on the device, and nothing has been traced.
#[derive(Clone, Debug, Default)]
pub struct Choices {
    pub offload: Offload,
    pub(super) traces: Arc<[Trace]>,
    /// On the device or on the host.
    pub(super) kept: Vec<Vec<bool>>,
    /// Those of each block that go to the host, unless they are not kept at all.
    leaving: Vec<Vec<Activation>>,
    /// Likewise those that lie in the place of gradients.
    borrowers: Vec<Vec<Borrower>>,
}

impl Choices {
    /// The default, in a run that may offload.
    pub fn untraced(offload: Offload) -> Self {
        Self { offload, ..Self::default() }
    }

    /// Each block keeps what its backward pass reads, and its quantized weights.
    pub fn everything(traces: Vec<Trace>, offload: Offload) -> Self {
        Self::keeping_all(traces.into(), offload)
    }

    fn keeping_all(traces: Arc<[Trace]>, offload: Offload) -> Self {
        let kept = traces.iter().map(|trace| trace.values.iter().map(is_worth_keeping).collect()).collect();
        let (leaving, borrowers) = (vec![Vec::new(); traces.len()], vec![Vec::new(); traces.len()]);
        Self { offload, kept, leaving, borrowers, traces }
    }

    pub fn is_traced(&self) -> bool {
        !self.traces.is_empty()
    }

    /// The trace of a block and the values that it keeps, unless it keeps everything on the device.
    pub fn of(&self, block: usize) -> Option<(&Trace, &[bool])> {
        let (trace, kept) = self.traces.get(block).zip(self.kept.get(block))?;
        let recomputes = trace.values.iter().zip(kept).any(|(value, &kept)| is_worth_keeping(value) && !kept);
        (recomputes || !self.leaving[block].is_empty() || !self.borrowers[block].is_empty()).then_some((trace, kept))
    }

    /// What a block offloads.
    pub(crate) fn offloaded(&self, block: usize) -> impl Iterator<Item = Activation> {
        let is_kept = move |activation: &Activation| match *activation {
            Activation::Input => true,
            Activation::Value(value) => self.kept[block][value],
        };
        self.leaving.get(block).into_iter().flatten().copied().filter(is_kept)
    }

    /// Each value that lies in the place of gradients.
    pub fn borrowed(&self) -> impl Iterator<Item = Borrowed> {
        self.borrowers.iter().enumerate().flat_map(move |(block, borrowers)| {
            let kept = borrowers.iter().filter(move |borrower| self.kept[block][borrower.value]);
            kept.map(move |&Borrower { value, start }| {
                let end = start + self.traces[block].values[value].form.room();
                Borrowed { block, value, bytes: start..end }
            })
        })
    }

    /// What all of those take.
    pub fn borrowed_bytes(&self) -> u64 {
        self.borrowed().map(|Borrowed { bytes, .. }| bytes.end - bytes.start).sum()
    }

    /// Makes a candidate's saving, or takes it back if its value is `kept`.
    pub fn set(&mut self, Candidate { block, saving, .. }: Candidate, kept: bool) {
        match saving {
            Saving::Recompute(value) => self.kept[block][value] = kept,
            Saving::Offload(activation) => {
                self.leaving[block].retain(|&other| other != activation);
                self.leaving[block].extend((!kept).then_some(activation));
            }
            Saving::Borrow(borrower) => {
                self.borrowers[block].retain(|&other| other != borrower);
                self.borrowers[block].extend((!kept).then_some(borrower));
            }
        }
    }

    /// Each value that is worth keeping, with its block and its fate. A master weight that is not kept is fetched again.
    pub fn values(&self) -> impl Iterator<Item = (usize, &Value, Fate)> {
        let all = self.traces.iter().enumerate().flat_map(move |(block, trace)| {
            trace.values.iter().enumerate().map(move |(index, value)| (block, value, self.fate(block, index)))
        });
        all.filter(|(_, value, _)| is_worth_keeping(value))
    }

    pub(super) fn fate(&self, block: usize, value: usize) -> Fate {
        match self.kept[block][value] {
            false if self.traces[block].values[value].is_master() => Fate::Offloaded,
            false => Fate::Recomputed,
            true if self.leaving[block].contains(&Activation::Value(value)) => Fate::Offloaded,
            true if self.borrowers[block].iter().any(|borrower| borrower.value == value) => Fate::Borrowing,
            true => Fate::Kept,
        }
    }

    /// Each block that has a backward pass, with the bytes and the fate of its input.
    pub fn inputs(&self) -> impl Iterator<Item = (usize, u64, Fate)> {
        self.traces.iter().zip(&self.leaving).enumerate().filter_map(|(block, (trace, leaving))| {
            let fate = if leaving.contains(&Activation::Input) { Fate::Offloaded } else { Fate::Kept };
            Some((block, trace.input_bytes()?, fate))
        })
    }

    /// About how long the forward passes of a step take, with all that they recompute.
    pub fn seconds(&self, micro_batches: usize) -> f64 {
        let of_block = |(trace, kept): (&Trace, &Vec<bool>)| trace.seconds(kept, micro_batches, self.offload);
        self.traces.iter().zip(&self.kept).map(of_block).sum()
    }

    /// The same with the backward passes, and with what the copies of activations and gradients take from them.
    pub fn step_seconds(&self, micro_batches: usize) -> f64 {
        let of_block = |(block, trace): (usize, &Trace)| {
            let bytes = self.offloaded(block).map(|activation| bytes_of(trace, activation)).sum::<u64>() as f64;
            let exposed = (bytes * self.offload.seconds_per_byte - trace.forward_seconds()).max(0.0);
            trace.backward_seconds + exposed + bytes * HIDDEN_COPY
        };
        let of_a_micro_batch: f64 = self.traces.iter().enumerate().map(of_block).sum();
        self.seconds(micro_batches)
            + micro_batches as f64 * of_a_micro_batch
            + (micro_batches - 1) as f64 * self.borrowed_bytes() as f64 * HIDDEN_COPY
    }

    /// The same if the device had room for everything.
    pub fn least_step_seconds(&self, micro_batches: usize) -> f64 {
        Self::keeping_all(self.traces.clone(), Offload::default()).step_seconds(micro_batches)
    }
}

fn is_worth_keeping(value: &Value) -> bool {
    value.saved || value.of_weights
}

fn bytes_of(trace: &Trace, activation: Activation) -> u64 {
    match activation {
        Activation::Input => trace.input_bytes().unwrap_or(0),
        Activation::Value(value) => trace.values[value].bytes,
    }
}
