//! What a layer is given: a [`Context`], which lasts while the weights do not change, and a [`MicroBatch`].

mod micro_batch;
mod parameters;

use std::rc::Rc;

use fp8_host::{Result, Stream, Tensor};
pub use micro_batch::{KvCache, MicroBatch, Sequences};
pub(crate) use parameters::KeptWeight;
pub use parameters::Parameters;

use crate::exec::{Executor, Switch, Training};
use crate::mesh::Mesh;
use crate::parallel::{ExpertParallel, Routing, SharedPlan, TokenDispatcher};
use crate::params::{Gradients, ParamStore};
use crate::quant::Precision;

/// A model's parameters on one rank, and how to compute with them.
pub struct Replica {
    pub stream: Stream,
    pub store: ParamStore,
    pub precision: Precision,
    pub experts: ExpertParallel,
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
        let gradients = Gradients::new(&replica.stream, &replica.store, gradients, training.gradients_hold_weights)?;
        let context = Self::new(replica, Some(training), Some(gradients), true);
        context.params.fetch_lasting().map(|()| context)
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

    /// One for a micro-batch that takes turns with another, and calls `switch` while it waits for other ranks.
    pub(crate) fn lane<'b>(&self, switch: Switch<'b>) -> Context<'b>
    where
        'a: 'b,
    {
        let exec = Rc::new(self.exec.lane(switch));
        Context { params: self.params.lane(exec.clone()), exec, replica: self.replica }
    }

    pub(crate) fn mesh(&self) -> &'a Mesh {
        self.replica.store.mesh()
    }

    /// What takes the tokens of a micro-batch to the experts of the `router` with this number: all of them, or a first round.
    pub(crate) fn token_dispatcher(
        &self,
        batch: &MicroBatch,
        router: usize,
        routing: &Routing,
    ) -> Result<TokenDispatcher> {
        TokenDispatcher::new(&self.exec, &self.replica.experts, routing, 0, batch.all_to_all_plan(router))
    }

    /// Runs `round` for the tokens that the `first` had no room for, which is rare. It counts as one op with these views.
    pub(crate) fn further_rounds(
        &mut self,
        (first, routing): (&TokenDispatcher, &Routing),
        [reads, writes]: [&[&Tensor]; 2],
        mut round: impl FnMut(&mut Self, &TokenDispatcher) -> Result<()>,
    ) -> Result<()> {
        if !first.is_remote() {
            return Ok(());
        }
        let (exec, own) = (self.exec.clone(), &routing.assignments);
        exec.untraced(&[reads, &[&routing.top_k_indices, &own.weights, &own.groups]].concat(), writes, || {
            let mut next_token = first.next_token();
            while let Some(token) = next_token {
                let dispatcher =
                    TokenDispatcher::new(&exec, &self.replica.experts, routing, token, SharedPlan::default())?;
                round(self, &dispatcher)?;
                next_token = dispatcher.next_token();
            }
            Ok(())
        })
    }
}
