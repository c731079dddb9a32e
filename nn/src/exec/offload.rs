//! Moves what a block keeps to pinned host memory and back, and fetches master weights from there.
//!
//! A block's activations leave while the next block computes, and return while the one above runs its backward pass.

use fp8_core::abi::Cast;
use fp8_host::{Pending, Result, Stream, Tensor};

use super::{Executor, Mode};
use crate::params::Parameter;
use crate::recompute::{Activation, Form, Origin, Store};

const ACTIVATIONS: &str = "offloaded activations";
const WEIGHTS: &str = "offloaded weights";

/// A block's input, and the values that the plan keeps of one micro-batch.
pub(crate) struct Checkpoint {
    /// Absent while it is on the host.
    input: Option<Tensor>,
    store: Store,
    on_host: Vec<Offloaded>,
    /// The copies that are under way, in either direction. It holds their memory.
    pending: Option<Pending>,
}

struct Offloaded {
    activation: Activation,
    form: Form,
    /// One for each of its [`parts`].
    pinned: Vec<Tensor>,
}

impl Checkpoint {
    /// Starts to offload those that are `leaving`.
    pub(super) fn new(
        stream: &Stream,
        input: Tensor,
        store: Store,
        leaving: impl Iterator<Item = Activation>,
    ) -> Result<Self> {
        let mut checkpoint = Self { input: Some(input), store, on_host: Vec::new(), pending: None };
        let mut pairs = Vec::new();
        for activation in leaving {
            let (tensor, mut pinned) = (checkpoint.slot(activation).take().expect("it is kept"), Vec::new());
            for part in parts(&tensor) {
                let room = stream.device().pinned_tensor(part.dtype(), &part.shape())?;
                pinned.push(room.clone());
                pairs.push([part, room]);
            }
            checkpoint.on_host.push(Offloaded { activation, form: Form::of(&tensor), pinned });
        }
        checkpoint.start(stream, &pairs).map(|()| checkpoint)
    }

    /// Later work finds its copies done, and may have the memory that they came from.
    pub fn wait(&mut self) -> Result<()> {
        self.pending.take().map_or(Ok(()), Pending::wait)
    }

    /// Starts to bring back what is on the host.
    pub fn fetch(&mut self, stream: &Stream) -> Result<()> {
        if self.on_host.is_empty() {
            return Ok(());
        }
        self.wait()?;
        let mut pairs = Vec::new();
        for Offloaded { activation, form, pinned } in std::mem::take(&mut self.on_host) {
            let tensor = self.slot(activation).insert(form.allocate(stream.device())?);
            pairs.extend(pinned.into_iter().zip(parts(tensor)).map(<[Tensor; 2]>::from));
        }
        self.start(stream, &pairs)
    }

    /// The input and the values, on the device.
    pub(super) fn restore(mut self, stream: &Stream) -> Result<(Tensor, Store)> {
        self.fetch(stream)?;
        self.wait()?;
        Ok((self.input.expect("it has been fetched"), self.store))
    }

    fn start(&mut self, stream: &Stream, pairs: &[[Tensor; 2]]) -> Result<()> {
        self.pending = (!pairs.is_empty()).then(|| stream.copy(ACTIVATIONS, pairs)).transpose()?;
        Ok(())
    }

    fn slot(&mut self, activation: Activation) -> &mut Option<Tensor> {
        match activation {
            Activation::Input => &mut self.input,
            Activation::Value(value) => self.store.slot(value),
        }
    }
}

/// The bytes of a tensor, and its scales.
fn parts(tensor: &Tensor) -> impl Iterator<Item = Tensor> + use<> {
    [Some(tensor.bytes()), tensor.scales()].into_iter().flatten()
}

impl Executor<'_> {
    /// The master weights that the next run of a block's forward pass will fetch only to use them. It may be the run that
    /// comes `again`.
    pub(crate) fn passing_masters(&self, block: usize, again: bool) -> Vec<Parameter> {
        let has_weights = self.weight_stores.borrow().contains_key(&block);
        let choice = self.training.as_ref().and_then(|training| training.choices.of(block));
        choice.map_or_else(Vec::new, |(trace, kept)| trace.passing_masters(kept, has_weights, again))
    }

    /// Starts to fetch one of those, unless it is on its way.
    pub(crate) fn prefetch_master(&self, parameter: Parameter, source: Tensor) -> Result<()> {
        if !self.prefetched.borrow().contains_key(&parameter) {
            let weight = self.device().tensor(source.dtype(), &source.shape())?;
            let pending = self.start_fetch(source, &weight)?;
            self.prefetched.borrow_mut().insert(parameter, (weight, pending));
        }
        Ok(())
    }

    /// A linear layer's master weight on the device. It is a value of its block, and so is fetched only where an op that
    /// reads it runs.
    pub(crate) fn fetch_master(&self, parameter: Parameter, source: Tensor) -> Result<Tensor> {
        let prefetched = self.prefetched.borrow_mut().remove(&parameter);
        if let (Some((weight, pending)), Mode::Following(pass)) = (prefetched, &mut *self.mode.borrow_mut()) {
            pass.skip_value();
            return pending.map_or(Ok(()), Pending::wait).map(|()| weight);
        }
        let weight =
            self.allocate(Origin::Master(parameter), |device| device.tensor(source.dtype(), &source.shape()))?;
        if let Mode::Tracing(tracer) = &mut *self.mode.borrow_mut() {
            tracer.fetched(&weight);
            return Ok(weight);
        }
        if self.advance(&[], &[&weight]) {
            self.start_fetch(source, &weight)?.map_or(Ok(()), Pending::wait)?;
        }
        Ok(weight)
    }

    /// A copy on the device of any other master weight, for which later work waits.
    pub(crate) fn fetch_lasting(&self, source: Tensor) -> Result<Tensor> {
        let weight = self.device().tensor(source.dtype(), &source.shape())?;
        self.start_fetch(source, &weight)?.map_or(Ok(()), Pending::wait).map(|()| weight)
    }

    /// A `source` on the device is copied too, so that every step allocates alike.
    fn start_fetch(&self, source: Tensor, weight: &Tensor) -> Result<Option<Pending>> {
        match self.device().has_pinned(&source) {
            true => self.stream.copy(WEIGHTS, &[[source, weight.clone()]]).map(Some),
            false => self.stream.run(Cast::new(&source.flatten()?, &weight.flatten()?)).map(|()| None),
        }
    }
}
