//! What a block's forward pass allocates and runs, and which of its ops a given end needs.

use fp8_core::abi::{Access, Op};
use fp8_core::{DType, Format, Scaling};
use fp8_host::{Arithmetic, Device, Tensor};

use super::Offload;
use crate::params::Parameter;
use crate::quant::OperandId;

/// An H100's rates, in FLOP/s and bytes/s. Only their ratios decide a plan, so it is the same on every run.
const FP8_GEMM: f64 = 1250e12;
const BF16_GEMM: f64 = 680e12;
const ATTENTION: f64 = 610e12;
pub const BANDWIDTH: f64 = 2700e9;
const NETWORK: f64 = 50e9;
const LAUNCH_SECONDS: f64 = 3e-6;
/// Tensors that are placed in given memory start at multiples of this many bytes, as those that are allocated do.
const ALIGNMENT: u64 = 256;

/// Values and ops are numbered in the order in which the forward pass comes to them.
#[derive(Debug, Default)]
pub struct Trace {
    pub values: Vec<Value>,
    ops: Vec<Node>,
    /// The block's output.
    pub(super) result: usize,
    /// About how long the backward pass takes.
    pub(super) backward_seconds: f64,
    /// Those of the gradients in whose place it may keep values.
    pub(crate) lendable_bytes: u64,
}

/// One allocation.
#[derive(Debug)]
pub struct Value {
    pub bytes: u64,
    /// It is a copy of a weight, and so the same in every micro-batch.
    pub of_weights: bool,
    /// The backward pass reads it.
    pub saved: bool,
    pub origin: Origin,
    pub(super) form: Form,
}

impl Value {
    /// Whether it is the copy of a master weight that is offloaded.
    pub fn is_master(&self) -> bool {
        matches!(self.origin, Origin::Master(_))
    }

    /// Whether it is such a copy, and only a quantizer or a cast reads it. A block that keeps everything frees that at once.
    pub fn is_passing(&self) -> bool {
        self.is_master() && !self.saved
    }
}

/// What it takes to allocate a tensor again.
#[derive(Debug)]
pub(crate) struct Form {
    dtype: DType,
    shape: Vec<usize>,
    quantization: Option<(Format, Scaling)>,
    /// The bytes of its elements, and of its scales.
    spans: [u64; 2],
}

impl Form {
    pub fn of(tensor: &Tensor) -> Self {
        let spans = [tensor.view().span(), tensor.view().scale_span()];
        Self { dtype: tensor.dtype(), shape: tensor.shape(), quantization: tensor.quantization(), spans }
    }

    /// The bytes that it takes to [place](Self::place) it.
    pub fn room(&self) -> u64 {
        self.spans.iter().map(|span| span.next_multiple_of(ALIGNMENT)).sum()
    }

    /// Such a tensor in the bytes of a `room`, with its scales last.
    pub fn place(&self, device: &Device, room: &Tensor) -> fp8_host::Result<Tensor> {
        let part = |start: u64, bytes: u64| room.slice(0, start as usize..(start + bytes) as usize);
        let elements = part(0, self.spans[0])?;
        let Some((format, scaling)) = self.quantization else { return elements.reinterpret(self.dtype, &self.shape) };
        let scales = part(self.spans[0].next_multiple_of(ALIGNMENT), self.spans[1])?;
        device.quantized_in(&elements, &scales, format, &self.shape, scaling)
    }

    pub fn allocate(&self, device: &Device) -> fp8_host::Result<Tensor> {
        match self.quantization {
            Some((format, scaling)) => device.quantized(format, &self.shape, scaling),
            None => device.tensor(self.dtype, &self.shape),
        }
    }
}

/// What a value is, for people.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Operand(OperandId),
    /// The copy on the device of a master weight that is offloaded.
    Master(Parameter),
    /// The result of the GEMM with this weight.
    Gemm(Parameter),
    /// The result of any other op.
    Op(&'static str),
    /// What whoever allocated it calls it.
    Named(&'static str),
    /// No op has written it yet.
    Unwritten,
}

#[derive(Debug, Default)]
struct Node {
    /// Without the writing of its `optional` values.
    seconds: f64,
    /// What it saves where all that it must write is there already.
    saved_seconds: f64,
    /// What it copies from the host.
    fetched_bytes: u64,
    reads: Vec<usize>,
    /// It cannot run without writing these.
    writes: Vec<usize>,
    /// The outputs of a producer, of which it writes only those that are wanted.
    optional: Vec<usize>,
}

/// The part of a forward pass that runs.
pub(super) struct Work {
    /// Whether each value is written.
    pub written: Vec<bool>,
    /// Whether each op runs.
    pub runs: Vec<bool>,
}

impl Trace {
    /// Those of the block's input, if it has a backward pass to keep that for. It is as large as the output.
    pub fn input_bytes(&self) -> Option<u64> {
        self.values.iter().any(|value| value.saved).then(|| self.values[self.result].bytes)
    }

    /// Whether the block's master weights are offloaded.
    pub(super) fn fetches_weights(&self) -> bool {
        self.ops.iter().any(|op| op.fetched_bytes > 0)
    }

    /// Whether an op makes a copy of a weight.
    pub(super) fn makes_weights(&self, op: usize) -> bool {
        self.outputs(op).iter().any(|&value| self.values[value].of_weights)
    }

    /// The master weights that a run of the forward pass fetches and does not keep: the first of a step, a later
    /// micro-batch's that `has_weights`, or the second, `again`.
    pub(crate) fn passing_masters(&self, kept: &[bool], has_weights: bool, again: bool) -> Vec<Parameter> {
        if !self.fetches_weights() {
            return Vec::new();
        }
        let present = if has_weights { self.cached(kept) } else { vec![false; kept.len()] };
        let work = if again { self.second_run(kept) } else { self.first_run(kept, &present) };
        let passing = self.values.iter().enumerate().filter(|&(value, _)| work.written[value] && !kept[value]);
        passing
            .filter_map(|(_, value)| if let Origin::Master(weight) = value.origin { Some(weight) } else { None })
            .collect()
    }

    /// Those of the `kept` values that serve the whole step.
    fn cached(&self, kept: &[bool]) -> Vec<bool> {
        self.values.iter().zip(kept).map(|(value, &kept)| kept && value.of_weights).collect()
    }

    /// The values that are a producer's outputs, in their order.
    pub(super) fn outputs(&self, op: usize) -> &[usize] {
        &self.ops[op].optional
    }

    /// Whether all that an op must write is there already, though it is part of this `work`.
    pub(super) fn runs_for_outputs_alone(&self, op: usize, work: &Work) -> bool {
        self.ops[op].writes.iter().all(|&value| !work.written[value])
    }

    /// The first run gives the result, the `kept` values, and whatever the pass writes outside the block.
    pub(super) fn first_run(&self, kept: &[bool], present: &[bool]) -> Work {
        let wanted = (0..self.values.len()).map(|value| kept[value] || value == self.result);
        self.work(wanted, present, true)
    }

    /// A run that skips nothing, but for copies of weights if those that are kept are `present`.
    pub(super) fn whole_run(&self, present: Option<&[bool]>) -> Work {
        let everything = Work { written: vec![true; self.values.len()], runs: vec![true; self.ops.len()] };
        present
            .map_or(everything, |present| self.work(self.values.iter().map(|value| !value.of_weights), present, true))
    }

    /// The second gives what the backward pass reads.
    pub(super) fn second_run(&self, present: &[bool]) -> Work {
        self.work(self.values.iter().map(|value| value.saved), present, false)
    }

    fn work(&self, wanted: impl Iterator<Item = bool>, present: &[bool], effects: bool) -> Work {
        let written = wanted.zip(present).map(|(wanted, present)| wanted && !present).collect();
        let mut work = Work { written, runs: vec![false; self.ops.len()] };
        for (index, op) in self.ops.iter().enumerate().rev() {
            let mut results = op.writes.iter().chain(&op.optional).peekable();
            work.runs[index] =
                if results.peek().is_none() { effects } else { results.any(|&value| work.written[value]) };
            if work.runs[index] {
                op.reads.iter().chain(&op.writes).for_each(|&value| work.written[value] = !present[value]);
                // A norm that runs only for its statistic must still write one of its outputs.
                if let Some(&value) =
                    op.optional.first().filter(|_| !op.optional.iter().any(|&value| work.written[value]))
                {
                    work.written[value] = true;
                }
            }
        }
        work
    }

    /// About how long the forward passes of a step take, if the block keeps these values.
    pub(super) fn seconds(&self, kept: &[bool], micro_batches: usize, offload: Offload) -> f64 {
        let of = |work| self.seconds_of(&work, offload.seconds_per_byte);
        let first_fetch = if offload.leaves_weights { 0.0 } else { offload.seconds_per_byte };
        let first = self.seconds_of(&self.first_run(kept, &vec![false; kept.len()]), first_fetch);
        let later = of(self.first_run(kept, &self.cached(kept)));
        first + (micro_batches - 1) as f64 * later + micro_batches as f64 * of(self.second_run(kept))
    }

    /// The least that one forward pass takes.
    pub(super) fn forward_seconds(&self) -> f64 {
        let of_weights = self.cached(&vec![true; self.values.len()]);
        self.seconds_of(&self.first_run(&of_weights, &of_weights), 0.0)
    }

    /// A byte from the host takes so many seconds.
    fn seconds_of(&self, work: &Work, seconds_per_byte: f64) -> f64 {
        let seconds = |(index, op): (usize, &Node)| {
            let written = op.optional.iter().filter(|&&value| work.written[value]);
            let bytes: u64 = written.map(|&value| self.values[value].bytes).sum();
            let saved = if self.runs_for_outputs_alone(index, work) { op.saved_seconds } else { 0.0 };
            op.seconds - saved + bytes as f64 / BANDWIDTH + op.fetched_bytes as f64 * seconds_per_byte
        };
        self.ops.iter().enumerate().filter(|(index, _)| work.runs[*index]).map(seconds).sum()
    }
}

/// Watches both passes of a block, which run nothing.
#[derive(Default)]
pub(crate) struct Tracer {
    trace: Trace,
    /// Each value. They are held so that no two have the same address.
    tensors: Vec<Tensor>,
    in_backward: bool,
    /// The weight that the next GEMM reads, and whether it stays on this rank, so that its copies may be kept.
    pub weight: Option<(Parameter, bool)>,
}

impl Tracer {
    pub fn allocated(&mut self, tensor: &Tensor, origin: Origin) {
        if self.in_backward {
            return;
        }
        let is_of_a_weight = matches!(origin, Origin::Operand(OperandId::Weight(_)) | Origin::Master(_));
        let of_weights = is_of_a_weight && self.weight.is_some_and(|(_, stays)| stays);
        self.trace.values.push(Value {
            bytes: tensor.view().span() + tensor.view().scale_span(),
            of_weights,
            saved: false,
            origin: if is_of_a_weight == of_weights { origin } else { Origin::Unwritten },
            form: Form::of(tensor),
        });
        self.tensors.push(tensor.clone());
    }

    pub fn ran(&mut self, op: &Op<&Tensor>) {
        // Either half may be needed without the other.
        if let Some(halves) = op.halves() {
            return halves.iter().for_each(|half| self.ran(half));
        }
        let (mut node, mut bytes) = (Node::default(), 0);
        op.map(|name, access, tensor| {
            let optional = op.outputs().is_some() && matches!(name, "plain" | "rows" | "transposed");
            bytes += if optional { 0 } else { tensor.view().elements() * tensor.dtype().bytes() };
            let list = match access {
                Access::Read => &mut node.reads,
                Access::Write if optional => &mut node.optional,
                Access::Write => &mut node.writes,
            };
            list.extend(self.value_of(tensor));
        });
        node.seconds = LAUNCH_SECONDS + arithmetic_seconds(op).max(bytes as f64 / BANDWIDTH);
        if self.in_backward {
            self.trace.backward_seconds += node.seconds;
            return node.reads.iter().for_each(|&value| self.trace.values[value].saved = true);
        }
        let weight = self.weight.filter(|_| matches!(op, Op::Gemm(_)));
        let origin = weight.map_or(Origin::Op(op.name()), |(weight, _)| Origin::Gemm(weight));
        for &value in node.writes.iter().chain(&node.optional) {
            if let unnamed @ Origin::Unwritten = &mut self.trace.values[value].origin {
                *unnamed = origin;
            }
        }
        // An op that has its statistics is about a third faster.
        node.saved_seconds = op.reusing_statistics().map_or(0.0, |_| bytes as f64 / BANDWIDTH / 2.0);
        self.trace.ops.push(node);
    }

    /// Work with other ranks, which counts as an op.
    pub fn communicated(&mut self, reads: &[&Tensor], writes: &[&Tensor]) {
        let seconds = LAUNCH_SECONDS + reads.iter().map(|tensor| tensor.view().span()).sum::<u64>() as f64 / NETWORK;
        let values =
            |tensors: &[&Tensor]| tensors.iter().filter_map(|tensor| self.value_of(tensor)).collect::<Vec<_>>();
        let (reads, writes) = (values(reads), values(writes));
        if self.in_backward {
            return reads.iter().for_each(|&value| self.trace.values[value].saved = true);
        }
        writes.iter().for_each(|&value| self.trace.values[value].origin = Origin::Op("all_to_all"));
        self.trace.ops.push(Node { seconds, reads, writes, ..Node::default() });
    }

    /// The copy of a master weight from the host, which counts as an op too.
    pub fn fetched(&mut self, weight: &Tensor) {
        let writes = Vec::from_iter(self.value_of(weight));
        self.trace.ops.push(Node { fetched_bytes: weight.view().span(), writes, ..Node::default() });
    }

    /// The forward pass has ended with this result.
    pub fn turn(&mut self, result: &Tensor) {
        (self.trace.result, self.in_backward) = (self.value_of(result).unwrap_or_default(), true);
    }

    pub fn finish(self) -> Trace {
        self.trace
    }

    fn value_of(&self, tensor: &Tensor) -> Option<usize> {
        let view = tensor.view();
        let holds = |whole: &Tensor| {
            let whole = whole.view();
            whole.buffer == view.buffer && (whole.offset..whole.offset + whole.span()).contains(&view.offset)
        };
        self.tensors.iter().position(holds)
    }
}

fn arithmetic_seconds(op: &Op<&Tensor>) -> f64 {
    let work = fp8_host::Work::of(&op.map(|_, _, tensor| *tensor.view()));
    work.flops
        / match work.kind {
            Arithmetic::Fp8Gemm => FP8_GEMM,
            Arithmetic::Bf16Gemm => BF16_GEMM,
            Arithmetic::Attention => ATTENTION,
        }
}
