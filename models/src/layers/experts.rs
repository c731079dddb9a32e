//! `shared(x) + sum(weight * expert(x))` over the experts that each token picks. No token is dropped.

use fp8_core::abi::{Combine, CombineBackward, Dispatch};
use fp8_host::Tensor;

use super::block::{Backward, Branch};
use super::core_attention::Sequences;
use super::feed_forward::{self, FeedForward};
use super::linear::Linear;
use super::router::{self, Router, Routing};
use super::spec::ExpertsSpec;
use crate::error::Result;
use crate::layout::Layout;
use crate::operand::{Operand, QuantizationSpec};
use crate::sharding::TokenDispatcher;
use crate::step::Step;

pub(crate) struct Experts {
    router: Router,
    routed: FeedForward,
    shared: Option<FeedForward>,
}

struct Saved {
    router: router::Saved,
    routing: Routing,
    dispatcher: TokenDispatcher,
    routed: feed_forward::Saved,
    /// Each assignment's result, before its weight.
    rows: Tensor,
    shared: Option<feed_forward::Saved>,
}

impl Experts {
    /// `number` is its place among the model's layers of experts.
    pub fn new(layout: &mut Layout, module: &str, width: usize, config: ExpertsSpec, number: usize) -> Self {
        let ExpertsSpec { count, hidden, shared, .. } = config;
        Self {
            router: Router::new(layout, &format!("{module}.gate"), width, config, number),
            routed: FeedForward::stack(layout, &format!("{module}.experts"), count, width, hidden),
            shared: (shared > 0)
                .then(|| FeedForward::new(layout, &format!("{module}.shared_experts"), width, shared * hidden)),
        }
    }

    fn forward(&self, step: &mut Step, x: Operand, residual: &Tensor) -> Result<(Tensor, Saved)> {
        let (routing, router) = self.router.forward(step, x.values()?)?;
        let dispatcher = TokenDispatcher::new(step, self.router.number, &routing)?;
        let dispatched = dispatch(step, &dispatcher, x.values()?, &routing, None, self.routed.input_spec(step))?;
        let (rows, routed) = self.routed.forward(step, dispatched, None)?;
        let rows = dispatcher.combine(step, rows)?;
        let (rest, shared) =
            self.shared.as_ref().map(|layer| layer.forward(step, x, Some(residual))).transpose()?.unzip();

        let y = step.activation(&residual.shape())?;
        step.run(
            Combine::new(&rows, &routing.slots, &y).weights(&routing.weights).addend(rest.as_ref().unwrap_or(residual)),
        )?;
        Ok((y, Saved { router, routing, dispatcher, routed, rows, shared }))
    }

    fn backward(&self, step: &mut Step, saved: Saved, grad_y: Operand) -> Result<Tensor> {
        let Saved { router, routing, dispatcher, routed, rows, shared } = saved;
        let grad_weights = step.tensor(routing.weights.dtype(), &routing.weights.shape())?;
        step.run(CombineBackward::new(grad_y.values()?, &rows, &routing.slots, &grad_weights))?;
        drop(rows);
        let grad_rows = dispatch(
            step,
            &dispatcher,
            grad_y.values()?,
            &routing,
            Some(&routing.weights),
            self.routed.gradient_spec(step),
        )?;
        let grad_dispatched = self.routed.backward(step, routed, grad_rows, None)?;
        let grad_dispatched = dispatcher.combine(step, grad_dispatched)?;

        let mut rest = self.router.backward(step, router, &routing.groups, &grad_weights)?;
        if let Some((layer, saved)) = self.shared.as_ref().zip(shared) {
            rest = layer.backward(step, saved, grad_y, Some(&rest))?;
        }
        let grad_x = step.activation(&rest.shape())?;
        step.run(Combine::new(&grad_dispatched, &routing.slots, &grad_x).addend(&rest))?;
        Ok(grad_x)
    }
}

/// Gathers the rows of `x` by expert, and quantizes them as `spec` asks.
fn dispatch(
    step: &Step,
    dispatcher: &TokenDispatcher,
    x: &Tensor,
    routing: &Routing,
    weights: Option<&Tensor>,
    spec: QuantizationSpec,
) -> Result<Operand> {
    let ([_, top_k], [_, width]) = (routing.slots.dims()?, x.dims()?);
    let op = Dispatch::new(x, &routing.sources, &routing.groups).top_k(top_k as u64).weights(weights);
    dispatcher.dispatch(step, op.into(), width, spec)
}

impl Branch for Experts {
    fn linears(&self) -> Vec<&Linear> {
        [&self.routed].into_iter().chain(&self.shared).flat_map(Branch::linears).collect()
    }

    fn input_spec(&self, step: &Step) -> QuantizationSpec {
        self.shared.as_ref().map_or(QuantizationSpec::PLAIN, |shared| shared.input_spec(step).and_plain())
    }

    fn gradient_spec(&self, step: &Step) -> QuantizationSpec {
        self.shared.as_ref().map_or(QuantizationSpec::PLAIN, |shared| shared.gradient_spec(step))
    }

    fn apply<'a>(
        &'a self,
        step: &mut Step,
        x: Operand,
        residual: &Tensor,
        _: Sequences<'a>,
    ) -> Result<(Tensor, Backward<'a>)> {
        let (y, saved) = self.forward(step, x, residual)?;
        Ok((y, Box::new(move |step, grad_y| self.backward(step, saved, grad_y))))
    }
}
