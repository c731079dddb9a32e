//! What a layer is given: a [`Context`], which lasts while the weights do not change, and a [`MicroBatch`].

mod micro_batch;
mod parameters;

use std::rc::Rc;

use fp8_host::{Result, Stream, Tensor};
pub use micro_batch::{Documents, KvCache, MicroBatch, Sequences};
pub(crate) use parameters::KeptWeight;
pub use parameters::Parameters;

use crate::exec::{Executor, Training};
use crate::parallel::{ExpertCapacity, Routing, TokenDispatcher};
use crate::params::{Gradients, ParamStore};
use crate::quant::Precision;

/// A model's parameters on one rank, and how to compute with them.
pub struct Replica {
    pub stream: Stream,
    pub store: ParamStore,
    pub precision: Precision,
    pub expert_capacity: ExpertCapacity,
}

/// That of a training step, an evaluation or a generation. Any number of micro-batches may be in flight in it.
pub struct Context<'a> {
    pub exec: Rc<Executor<'a>>,
    pub params: Parameters<'a>,
    replica: &'a Replica,
}

impl<'a> Context<'a> {
    /// For forward passes alone. Unless it `caches_weights`, each is cast or quantized at every use.
    pub fn inference(replica: &'a Replica, caches_weights: bool) -> Self {
        Self::new(replica, None, None, caches_weights)
    }

    /// For a step that writes the flat `gradients`.
    pub fn training(replica: &'a Replica, gradients: &'a Tensor, training: Training<'a>) -> Result<Self> {
        let gradients = Gradients::new(&replica.stream, &replica.store.placement, gradients)?;
        Ok(Self::new(replica, Some(training), Some(gradients), true))
    }

    fn new(
        replica: &'a Replica,
        training: Option<Training<'a>>,
        gradients: Option<Gradients<'a>>,
        caches_weights: bool,
    ) -> Self {
        let Replica { stream, store, precision, .. } = replica;
        let exec = Rc::new(Executor::new(stream, precision.recipe.activations(), training));
        let params = Parameters::new(exec.clone(), store, precision, gradients, caches_weights);
        Self { exec, params, replica }
    }

    /// What takes the tokens of a micro-batch to the experts of the `router` with this number.
    pub(crate) fn token_dispatcher(
        &self,
        batch: &MicroBatch,
        router: usize,
        routing: &Routing,
    ) -> Result<TokenDispatcher> {
        let Replica { store, expert_capacity, .. } = self.replica;
        TokenDispatcher::new(&self.exec, store.mesh(), expert_capacity, routing, batch.all_to_all_plan(router))
    }
}
