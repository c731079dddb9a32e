//! One run of the forward pass of a block that does not keep everything.

use fp8_core::abi::{Fill, Op, Outputs};
use fp8_core::{DType, Unit};
use fp8_host::{Device, Result, Stream, Tensor};

use super::trace::{Trace, Work};
use crate::quant::AMAX_STRIDE;

/// What a block keeps: of one micro-batch, or of its weights for the whole step.
#[derive(Clone, Default)]
pub(crate) struct Store {
    /// By their number in the trace.
    values: Vec<Option<Tensor>>,
    /// A place for each op's amax. A quantized tensor with one scale is recomputed in one pass, and not two, if that is
    /// known.
    amaxes: Option<Tensor>,
    measured: Vec<usize>,
}

/// Which run of a micro-batch a pass is.
pub(crate) enum Run {
    First,
    /// A first run that skips nothing, because its step measures every operand. Weights that would have to come from the
    /// host again are measured only once.
    Whole,
    /// It has what the first one kept.
    Second(Store),
}

pub(crate) struct Pass<'a> {
    trace: &'a Trace,
    work: Work,
    whole: bool,
    /// Whether such a run leaves the weights alone, since an earlier one has measured them.
    spares_weights: bool,
    again: bool,
    /// Those of the micro-batch, and those of the weights.
    stores: [Store; 2],
    /// Stands in for the device where a value is not needed. An op that read such a value would be refused.
    nowhere: Device,
    next_value: usize,
    next_op: usize,
}

impl<'a> Pass<'a> {
    /// Some of the values that it keeps may have `rooms`, and the others are allocated.
    pub fn new(
        device: &Device,
        (trace, kept): (&'a Trace, &[bool]),
        run: Run,
        weights: Store,
        rooms: &[(usize, Tensor)],
    ) -> Result<Self> {
        let (whole, again) = (matches!(run, Run::Whole), matches!(run, Run::Second(_)));
        let spares_weights = whole && !weights.values.is_empty() && trace.fetches_weights();
        let mut stores = [if let Run::Second(kept) = run { kept } else { Store::default() }, weights];
        stores.iter_mut().for_each(|store| store.values.resize(kept.len(), None));
        let present: Vec<_> =
            (0..kept.len()).map(|value| stores.iter().any(|store| store.values[value].is_some())).collect();
        let work = match (whole, again) {
            (true, _) => trace.whole_run(spares_weights.then_some(&present)),
            (_, true) => trace.second_run(&present),
            _ => trace.first_run(kept, &present),
        };
        // What outlives the pass comes first, so that it leaves no holes below itself.
        for value in
            (0..kept.len()).filter(|&value| !again && !present[value] && (kept[value] || value == trace.result))
        {
            let store = &mut stores[usize::from(trace.values[value].of_weights)];
            let form = &trace.values[value].form;
            store.values[value] = Some(match rooms.iter().find(|(owner, _)| *owner == value) {
                Some((_, room)) => form.place(device, room)?,
                None => form.allocate(device)?,
            });
        }
        Ok(Self {
            trace,
            work,
            whole,
            spares_weights,
            again,
            stores,
            nowhere: device.dry_run(),
            next_value: 0,
            next_op: 0,
        })
    }

    pub fn is_second(&self) -> bool {
        self.again
    }

    pub fn spares_weights(&self) -> bool {
        self.spares_weights
    }

    /// Moves past the next value and its op, which have come about in another way.
    pub fn skip_value(&mut self) {
        (self.next_value, self.next_op) = (self.next_value + 1, self.next_op + 1);
    }

    /// The next value: as it is kept, or new.
    pub fn allocate(&mut self, device: &Device) -> Result<Tensor> {
        let (index, value) = (self.next_value, &self.trace.values[self.next_value]);
        self.next_value += 1;
        let slot = &mut self.stores[usize::from(value.of_weights)].values[index];
        // The result belongs to the next block.
        let kept = if index == self.trace.result { slot.take() } else { slot.clone() };
        kept.map_or_else(|| value.form.allocate(if self.work.written[index] { device } else { &self.nowhere }), Ok)
    }

    /// Moves past the next op, and says whether it is needed.
    pub fn advance(&mut self) -> bool {
        let needed = self.is_next_needed();
        self.next_op += 1;
        needed
    }

    fn is_next_needed(&self) -> bool {
        self.work.runs[self.next_op]
    }

    /// Runs the next op if it is needed. A producer writes only the outputs that are.
    pub fn run(&mut self, stream: &Stream, op: Op<&Tensor>) -> Result<()> {
        // The trace has the two halves, and they stay one op where both are needed.
        if let Some([first, second]) = op.halves() {
            if !self.advance() {
                return self.run(stream, second);
            } else if !self.is_next_needed() {
                stream.run(first)?;
            }
        }
        let index = self.next_op;
        if !self.advance() {
            return Ok(());
        }
        let has_statistics = self.again && self.trace.runs_for_outputs_alone(index, &self.work);
        let op = op.reusing_statistics().filter(|_| has_statistics).unwrap_or(op);
        let of_weights = self.trace.makes_weights(index);
        let writes_all = self.whole && !(self.spares_weights && of_weights);
        let Some(&all) = op.outputs().filter(|_| !writes_all) else { return stream.run(op) };
        let mut values = self.trace.outputs(index).iter();
        let mut wanted =
            |output: Option<_>| output.filter(|_| values.next().is_none_or(|&value| self.work.written[value]));
        let [plain, rows, transposed] = [all.plain, all.rows, all.transposed].map(&mut wanted);
        let outputs = Outputs { plain, rows, transposed, ..Outputs::default() };

        let has_one_scale =
            |quantized: &Tensor| quantized.view().rank == 2 && quantized.view().scales.scaling.unit == Unit::TENSOR;
        if ![rows, transposed].into_iter().flatten().any(has_one_scale) {
            return stream.run(op.with_outputs(outputs));
        }
        // Delayed scaling brings its own amaxes.
        if all.seen_amax.is_some() {
            let seen_amax = all.seen_amax.filter(|_| !self.again);
            return stream.run(op.with_outputs(Outputs { fixed_amax: all.fixed_amax, seen_amax, ..outputs }));
        }
        let (amax, known) = self.stores[usize::from(of_weights)].amax(stream, index, self.work.runs.len())?;
        let [fixed_amax, seen_amax] = [known, !known].map(|used| used.then_some(&amax));
        let op = op.map(|_, _, tensor| *tensor);
        stream.run(op.with_outputs(Outputs { fixed_amax, seen_amax, ..outputs }))
    }

    /// What is kept of the micro-batch, and of the weights.
    pub fn finish(self) -> [Store; 2] {
        self.stores
    }
}

impl Store {
    /// The place of a value.
    pub fn slot(&mut self, value: usize) -> &mut Option<Tensor> {
        &mut self.values[value]
    }

    /// The place of the amax of one of so many `ops`, and whether an earlier run has left it there.
    fn amax(&mut self, stream: &Stream, op: usize, ops: usize) -> Result<(Tensor, bool)> {
        let all = match &mut self.amaxes {
            Some(all) => all,
            none => {
                let all = none.insert(stream.device().tensor(DType::F32, &[AMAX_STRIDE * ops])?);
                stream.run(Fill::new(&*all))?;
                all
            }
        };
        let known = self.measured.contains(&op);
        self.measured.extend((!known).then_some(op));
        Ok((all.slice(0, AMAX_STRIDE * op..AMAX_STRIDE * op + 1)?, known))
    }
}
