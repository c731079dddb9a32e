//! The executor, through which layers allocate values and run ops. It may also only trace them, or skip some.

mod checkpointing;
mod loans;
mod logits;
mod offload;
mod quantize;
mod swiglu;
mod transfers;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

pub(crate) use checkpointing::Kept;
use fp8_core::abi::Op;
use fp8_core::{DType, Quantization};
use fp8_host::{Device, Pending, Result, Stream, Tensor};
use loans::Loans;
pub(crate) use swiglu::{Consumer, KeptSwiGlu, RowWeights};
pub use transfers::Switch;
use transfers::Transfers;

use crate::params::Parameter;
use crate::quant::{Amaxes, Probe};
use crate::recompute::{Choices, Origin, Pass, Store, Tracer};

/// Tensor cores want rows that start at multiples of this many bytes.
const ROW_ALIGNMENT: usize = 16;

pub struct Executor<'a> {
    stream: &'a Stream,
    /// The type that values have between ops.
    pub(crate) activations: DType,
    training: Option<Training<'a>>,
    /// Whether a backward pass will read what is now computed.
    has_backward: Cell<bool>,
    mode: RefCell<Mode<'a>>,
    /// What the blocks that do not keep everything keep of their weights.
    weight_stores: Rc<RefCell<HashMap<usize, Store>>>,
    /// The master weights that are on their way from the host.
    prefetched: RefCell<HashMap<Parameter, (Tensor, Option<Pending>)>>,
    loans: RefCell<Loans>,
    transfers: Transfers<'a>,
}

/// The transposes of a base model's FP8 weights. Those never change, so one set serves every step.
pub type BaseTransposes = HashMap<Parameter, Tensor>;

/// How a step with a backward pass keeps and watches its values.
#[derive(Clone)]
pub struct Training<'a> {
    pub choices: &'a Choices,
    pub base_transposes: &'a BaseTransposes,
    /// Whether SwiGLU's input is kept in FP8. By default it is where the GEMMs around it read FP8.
    pub fp8_swiglu_input: Option<bool>,
    /// Present under delayed scaling.
    pub amaxes: Option<Amaxes<'a>>,
    /// Present in a step that measures its operands.
    pub probe: Option<&'a Probe>,
    /// Present under QK-clip: an f32 for each head, which is raised to a bound on its logits.
    pub logit_bounds: Option<&'a Tensor>,
    /// Whether the gradients' buffer starts with a copy of the master weights, which spares fetching them from the host.
    pub gradients_hold_weights: bool,
}

/// What becomes of allocations and ops.
#[derive(Default)]
enum Mode<'a> {
    #[default]
    Direct,
    Tracing(Tracer),
    Following(Box<Pass<'a>>),
    /// Within work that a block's trace has as one op.
    Untraced,
}

impl<'a> Executor<'a> {
    pub(crate) fn new(stream: &'a Stream, activations: DType, training: Option<Training<'a>>) -> Self {
        Self {
            stream,
            activations,
            has_backward: training.is_some().into(),
            training,
            mode: RefCell::default(),
            weight_stores: Rc::default(),
            prefetched: RefCell::default(),
            loans: RefCell::default(),
            transfers: Transfers::default(),
        }
    }

    /// One for a micro-batch that takes turns with another, and calls `switch` while it waits for other ranks.
    pub(crate) fn lane<'b>(&self, switch: Switch<'b>) -> Executor<'b>
    where
        'a: 'b,
    {
        let (weight_stores, transfers) = (self.weight_stores.clone(), self.transfers.lane(switch));
        Executor { weight_stores, transfers, ..Executor::new(self.stream, self.activations, self.training.clone()) }
    }

    pub(crate) fn stream(&self) -> &'a Stream {
        self.stream
    }

    pub(crate) fn base_transposes(&self) -> Option<&'a BaseTransposes> {
        self.training.as_ref().map(|training| training.base_transposes)
    }

    pub(crate) fn has_backward(&self) -> bool {
        self.has_backward.get()
    }

    /// Runs a `forward` pass, which prepares nothing for a backward pass unless one `follows`.
    pub(crate) fn before_backward<R>(&self, follows: bool, forward: impl FnOnce() -> R) -> R {
        let before = self.has_backward.replace(follows && self.has_backward());
        let result = forward();
        self.has_backward.set(before);
        result
    }

    pub(crate) fn device(&self) -> &'a Device {
        self.stream.device()
    }

    pub(crate) fn run<'t>(&self, op: impl Into<Op<&'t Tensor>>) -> Result<()> {
        match &mut *self.mode.borrow_mut() {
            Mode::Direct | Mode::Untraced => self.stream.run(op)?,
            Mode::Tracing(tracer) => tracer.ran(&op.into()),
            Mode::Following(pass) => pass.run(self.stream, op.into())?,
        }
        Ok(())
    }

    /// Passes the place of work with other ranks, which counts as an op with these views, and says whether it is to run.
    /// The ranks of a stage share one plan, so all skip alike.
    fn advance(&self, reads: &[&Tensor], writes: &[&Tensor]) -> bool {
        match &mut *self.mode.borrow_mut() {
            Mode::Direct | Mode::Untraced => true,
            Mode::Tracing(tracer) => {
                tracer.communicated(reads, writes);
                false
            }
            Mode::Following(pass) => pass.advance(),
        }
    }

    /// Runs `work` whose ops differ from one micro-batch to the next, as one op with these views. It keeps nothing, and
    /// takes no turns with another micro-batch.
    pub(crate) fn untraced(
        &self,
        reads: &[&Tensor],
        writes: &[&Tensor],
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if !self.advance(reads, writes) {
            return Ok(());
        }
        let mode = self.mode.replace(Mode::Untraced);
        let outcome = work();
        self.mode.replace(mode);
        outcome
    }

    fn allocate(&self, origin: Origin, make: impl FnOnce(&Device) -> Result<Tensor>) -> Result<Tensor> {
        match &mut *self.mode.borrow_mut() {
            Mode::Direct | Mode::Untraced => make(self.device()),
            Mode::Tracing(tracer) => make(self.device()).inspect(|tensor| tracer.allocated(tensor, origin)),
            Mode::Following(pass) => pass.allocate(self.device()),
        }
    }

    /// A new tensor, whose contents are unspecified.
    pub fn tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.allocate(Origin::Unwritten, |device| device.tensor(dtype, shape))
    }

    /// One of the type that values have between ops.
    pub fn activation(&self, shape: &[usize]) -> Result<Tensor> {
        self.tensor(self.activations, shape)
    }

    /// A new matrix whose rows are aligned for GEMMs, whatever its width.
    pub(crate) fn aligned_matrix(&self, dtype: DType, [rows, columns]: [usize; 2]) -> Result<Tensor> {
        let padded = columns.next_multiple_of(ROW_ALIGNMENT / dtype.bytes() as usize);
        self.tensor(dtype, &[rows, padded])?.slice(1, 0..columns)
    }

    pub(crate) fn quantized_tensor(&self, how: Quantization, shape: &[usize], origin: Origin) -> Result<Tensor> {
        self.allocate(origin, |device| device.quantized(how.role.format(device.info().flavor), shape, how.scaling))
    }
}
