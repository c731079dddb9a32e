//! What layers are given to work with: buffers, weights, gradients and a queue of ops.

mod parameters;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use fp8_core::abi::{Cast, Op, Outputs, Quantize};
use fp8_core::{DType, Quantization, Recipe};
use fp8_host::{Device, Stream, Tensor};
pub(crate) use parameters::KeptWeight;

use crate::delayed::Amaxes;
use crate::error::{Error, Result};
use crate::layout::Parameter;
use crate::memory::{Choices, Pass, Run, Store, Trace, Tracer};
use crate::model::Model;
use crate::operand::{Operand, OperandId, QuantizationSpec};
use crate::probe::Probe;
use crate::sharding::{AllToAllPlan, Cut, Gathering, Mesh};

/// Tensor cores want rows that start at multiples of this many bytes.
const ROW_ALIGNMENT: usize = 16;

/// A stretch of work in which the weights do not change: a training step, an evaluation, or a generation.
pub(crate) struct Step<'a> {
    model: &'a Model<'a>,
    training: Option<Training<'a>>,
    /// Weights as GEMMs read them, quantized at their first use.
    prepared: HashMap<Parameter, Operand>,
    /// The matrices whose gradients have their first term. The others still hold those of the last step.
    started: HashSet<Parameter>,
    mode: RefCell<Mode<'a>>,
    /// What the blocks that do not keep everything keep of their weights.
    stores: HashMap<usize, Store>,
    /// Present if other ranks hold parts of the matrices.
    gathering: Option<Gathering<'a>>,
    /// Of each router's tokens in this micro-batch, if other ranks hold some of its experts.
    all_to_all_plans: RefCell<HashMap<usize, AllToAllPlan>>,
}

/// What becomes of allocations and ops.
#[derive(Default)]
enum Mode<'a> {
    #[default]
    Direct,
    Tracing(Tracer),
    Following(Box<Pass<'a>>),
}

/// What a step with a backward pass has besides.
pub(crate) struct Training<'a> {
    /// The flat buffer of gradients. Those of vectors are zero at the start.
    pub gradients: &'a Tensor,
    pub amaxes: Option<Amaxes<'a>>,
    pub choices: &'a Choices,
    /// Whether SwiGLU's input is kept in FP8.
    pub fp8_swiglu_input: bool,
    /// The factor on each router's auxiliary loss in one micro-batch.
    pub auxiliary_loss: f64,
    /// i32: 0, 1, 2 and so on, once for each head of a micro-batch. Only latent attention has it.
    pub counting: Option<&'a Tensor>,
    /// i32, `[routers, experts]`: receives the experts' tokens in this micro-batch.
    pub loads: Option<Tensor>,
    /// Present in a step that measures its operands.
    pub probe: Option<&'a Probe>,
}

impl<'a> Step<'a> {
    pub fn new(model: &'a Model<'a>, training: Option<Training<'a>>) -> Self {
        let (gradients, probe) = training.as_ref().map(|training| (training.gradients, training.probe)).unzip();
        let gathers = model.placement.mesh.holders(Cut::Rows).count() > 1;
        Self {
            gathering: gathers.then(|| Gathering::new(model, gradients, probe.flatten())),
            all_to_all_plans: RefCell::default(),
            model,
            training,
            prepared: HashMap::new(),
            started: HashSet::new(),
            mode: RefCell::default(),
            stores: HashMap::new(),
        }
    }

    /// Runs the `forward` pass of a block as the plan has it. Unless the block keeps everything, this also gives what
    /// it does keep, which a second run takes as `earlier`.
    pub fn in_pass<R>(
        &mut self,
        block: usize,
        earlier: Option<Store>,
        forward: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<(R, Option<Store>)> {
        let Some(choice) = self.training.as_ref().and_then(|training| training.choices.of(block)) else {
            return Ok((forward(self)?, None));
        };
        let run = match earlier {
            Some(kept) => Run::Second(kept),
            None if self.training.as_ref().is_some_and(|training| training.probe.is_some()) => Run::Whole,
            None => Run::First,
        };
        let weights = self.stores.remove(&block).unwrap_or_default();
        self.mode.replace(Mode::Following(Pass::new(self.stream().device(), choice, run, weights)?.into()));
        let result = forward(self)?;
        let Mode::Following(pass) = self.mode.take() else { unreachable!("passes do not nest") };
        let [activations, weights] = pass.finish();
        self.stores.insert(block, weights);
        Ok((result, Some(activations)))
    }

    /// Watches a block's passes without running them. `forward` gives its result, and what `backward` takes.
    pub fn trace<S>(
        &mut self,
        forward: impl FnOnce(&mut Self) -> Result<(Tensor, S)>,
        backward: impl FnOnce(&mut Self, S) -> Result<()>,
    ) -> Result<Trace> {
        self.mode.replace(Mode::Tracing(Tracer::default()));
        let (result, saved) = forward(self)?;
        if let Mode::Tracing(tracer) = self.mode.get_mut() {
            tracer.turn(&result);
        }
        backward(self, saved)?;
        let Mode::Tracing(tracer) = self.mode.take() else { unreachable!("passes do not nest") };
        Ok(tracer.finish())
    }

    /// Says where the [loads](Training::loads) of the next micro-batch go, and its [factor](Training::auxiliary_loss).
    pub fn start_micro_batch(&mut self, loads: Option<Tensor>, auxiliary_loss: f64) {
        if let Some(training) = &mut self.training {
            (training.loads, training.auxiliary_loss) = (loads, auxiliary_loss);
        }
    }

    pub fn is_training(&self) -> bool {
        self.training.is_some()
    }

    pub fn recipe(&self) -> Recipe {
        self.model.recipe
    }

    /// The recipe of the linear layer with this weight.
    pub fn recipe_of(&self, weight: Parameter) -> Recipe {
        self.model.recipe_of(weight)
    }

    pub fn stream(&self) -> &'a Stream {
        &self.model.stream
    }

    pub fn run<'t>(&self, op: impl Into<Op<&'t Tensor>>) -> Result<()> {
        match &mut *self.mode.borrow_mut() {
            Mode::Direct => self.stream().run(op)?,
            Mode::Tracing(tracer) => tracer.ran(&op.into()),
            Mode::Following(pass) => pass.run(self.stream(), op.into())?,
        }
        Ok(())
    }

    /// Runs some `work` with other ranks, where an op with these views would run. Ranks share one plan, so all skip alike.
    pub fn communicate(
        &self,
        reads: &[&Tensor],
        writes: &[&Tensor],
        work: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<()> {
        let runs = match &mut *self.mode.borrow_mut() {
            Mode::Direct => true,
            Mode::Tracing(tracer) => {
                tracer.communicated(reads, writes);
                false
            }
            Mode::Following(pass) => pass.advance(),
        };
        if runs { work(self.stream()) } else { Ok(()) }
    }

    pub fn mesh(&self) -> &'a Mesh {
        &self.model.placement.mesh
    }

    pub fn all_to_all_plans(&self) -> &RefCell<HashMap<usize, AllToAllPlan>> {
        &self.all_to_all_plans
    }

    /// A new value, which may be one of a linear layer's operands.
    fn allocate(
        &self,
        identity: Option<OperandId>,
        make: impl FnOnce(&Device) -> fp8_host::Result<Tensor>,
    ) -> Result<Tensor> {
        let device = self.stream().device();
        // What is made of a gathered weight goes with it.
        let identity =
            identity.filter(|&identity| !matches!(identity, OperandId::Weight(weight) if self.is_gathered(weight)));
        match &mut *self.mode.borrow_mut() {
            Mode::Direct => Ok(make(device)?),
            Mode::Tracing(tracer) => Ok(make(device).inspect(|tensor| tracer.allocated(tensor, identity))?),
            Mode::Following(pass) => pass.allocate(device),
        }
    }

    /// A new tensor, whose contents are unspecified.
    pub fn tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.allocate(None, |device| device.tensor(dtype, shape))
    }

    /// A new quantized matrix, which may be one of a linear layer's operands.
    pub fn quantized_tensor(&self, how: Quantization, shape: &[usize], identity: Option<OperandId>) -> Result<Tensor> {
        self.allocate(identity, |device| device.quantized(how.role.format(device.info().flavor), shape, how.scaling))
    }

    /// A new tensor of the type that values have between ops.
    pub fn activation(&self, shape: &[usize]) -> Result<Tensor> {
        self.tensor(self.recipe().activations(), shape)
    }

    /// A new matrix whose rows are aligned for GEMMs, whatever its width.
    pub fn aligned_matrix(&self, dtype: DType, [rows, columns]: [usize; 2]) -> Result<Tensor> {
        let padded = columns.next_multiple_of(ROW_ALIGNMENT / dtype.bytes() as usize);
        Ok(self.tensor(dtype, &[rows, padded])?.slice(1, 0..columns)?)
    }

    /// A router's balancing bias, if the model has them.
    pub fn bias(&self, router: usize) -> Result<Option<Tensor>> {
        Ok(self.model.biases.on_device.as_ref().map(|all| all.slice(0, router..router + 1)?.flatten()).transpose()?)
    }

    /// Passes the tokens of a router's experts, `[experts, 1]`, on to the step's one read.
    pub fn report_loads(&self, router: usize, loads: &Tensor) -> Result<()> {
        let Some(all) = self.training.as_ref().and_then(|training| training.loads.as_ref()) else { return Ok(()) };
        self.run(Cast::new(&loads.flatten()?, &all.slice(0, router..router + 1)?.flatten()?))
    }

    pub fn keeps_swiglu_input_in_fp8(&self) -> bool {
        self.training.as_ref().is_some_and(|training| training.fp8_swiglu_input)
    }

    pub fn auxiliary_loss(&self) -> f64 {
        self.training.as_ref().map_or(0.0, |training| training.auxiliary_loss)
    }

    /// i32: each element's own index.
    pub fn counting(&self, shape: [usize; 2]) -> Result<Tensor> {
        Ok(self
            .training
            .as_ref()
            .and_then(|training| training.counting)
            .ok_or_else(outside_training)?
            .reshape(&shape)?)
    }

    /// A matrix that exists already, quantized as `spec` asks.
    pub fn operand(&self, values: &Tensor, spec: QuantizationSpec) -> Result<Operand> {
        self.grouped_operand(values, None, spec)
    }

    /// The same for one whose rows may come in `groups`.
    pub fn grouped_operand(&self, values: &Tensor, groups: Option<&Tensor>, spec: QuantizationSpec) -> Result<Operand> {
        let op = Quantize::new(values).groups(groups);
        let copies = match spec.is_quantized() {
            true => self.write(op.into(), &values.shape(), QuantizationSpec { plain: false, ..spec }, None)?,
            false => Operand { groups: groups.cloned(), ..Operand::default() },
        };
        self.probe(spec).map_or(Ok(()), |probe| probe.measure(self.stream(), values, &copies, spec))?;
        Ok(Operand { plain: spec.plain.then(|| values.clone()), ..copies })
    }

    /// Runs an op whose result has this `shape`, and has it write that result as `spec` asks.
    pub fn produce<'t>(
        &self,
        op: impl Into<Op<&'t Tensor>>,
        shape: &[usize],
        spec: QuantizationSpec,
    ) -> Result<Operand> {
        let Some(probe) = self.probe(spec) else { return self.write(op.into(), shape, spec, None) };
        // The values that only the probe reads are no part of a block's trace.
        let spare =
            (!spec.plain).then(|| self.stream().device().tensor(self.recipe().activations(), shape)).transpose()?;
        let result = self.write(op.into(), shape, spec, spare.as_ref())?;
        probe.measure(self.stream(), spare.as_ref().map_or_else(|| result.values(), Ok)?, &result, spec)?;
        Ok(result)
    }

    /// Room for the transposed copy in `spec`, which an op may write on the side, unless a probe or a history of amaxes
    /// must see the operand.
    pub fn unwatched_transpose(&self, [rows, columns]: [usize; 2], spec: QuantizationSpec) -> Result<Option<Tensor>> {
        let remembers = self.training.as_ref().is_some_and(|training| training.amaxes.is_some());
        let how = spec.transposed.filter(|_| !remembers && self.probe(spec).is_none());
        how.map(|how| self.quantized_tensor(how, &[columns, rows], spec.identity)).transpose()
    }

    /// What measures an operand with this `spec`, if this step does. What is recomputed has been measured already.
    fn probe(&self, spec: QuantizationSpec) -> Option<&'a Probe> {
        let again = matches!(&*self.mode.borrow(), Mode::Following(pass) if pass.is_second());
        spec.identity.and(self.training.as_ref()?.probe).filter(|_| !again)
    }

    /// The values also go to `spare`, if `spec` has no place for them.
    fn write(
        &self,
        op: Op<&Tensor>,
        shape: &[usize],
        spec: QuantizationSpec,
        spare: Option<&Tensor>,
    ) -> Result<Operand> {
        let (dtype, mut swapped) = (self.recipe().activations(), shape.to_vec());
        swapped.swap(shape.len() - 2, shape.len() - 1);
        // What the backward pass keeps comes first, so that it leaves no hole below itself.
        let result = Operand {
            transposed: spec.transposed.map(|how| self.quantized_tensor(how, &swapped, spec.identity)).transpose()?,
            rows: spec.rows.map(|how| self.quantized_tensor(how, shape, spec.identity)).transpose()?,
            plain: spec
                .plain
                .then(|| self.allocate(spec.identity, |device| device.tensor(dtype, shape)))
                .transpose()?,
            groups: op.output_groups().map(|&groups| groups.clone()),
        };
        let (fixed_amax, seen_amax) =
            match (self.training.as_ref().and_then(|training| training.amaxes.as_ref()), spec.identity) {
                (Some(amaxes), Some(identity)) => amaxes.of(identity)?,
                _ => (None, None),
            };
        self.run(op.with_outputs(Outputs {
            plain: result.plain.as_ref().or(spare),
            rows: result.rows.as_ref(),
            transposed: result.transposed.as_ref(),
            fixed_amax: fixed_amax.as_ref(),
            seen_amax: seen_amax.as_ref(),
        }))?;
        Ok(result)
    }
}

fn outside_training() -> Error {
    Error::Run("a backward pass ran outside training".into())
}
