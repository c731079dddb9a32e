//! `shared(x) + sum(weight * expert(x))` over the experts that each token is routed to. No token is dropped.

use fp8_core::abi::{Combine, CombineBackward, Dispatch};
use fp8_host::{Result, Tensor};

use super::block::{Backward, Branch};
use super::feed_forward::{self, FeedForward};
use super::router::{self, Router};
use super::spec::ExpertsSpec;
use crate::context::{Context, MicroBatch};
use crate::parallel::{Routing, TokenDispatcher};
use crate::params::Layout;
use crate::quant::{Operand, QuantizationSpec};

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

    fn forward(&self, ctx: &mut Context, x: Operand, residual: &Tensor, batch: &MicroBatch) -> Result<(Tensor, Saved)> {
        let (routing, router) = self.router.forward(ctx, x.values()?, batch)?;
        let dispatcher = ctx.token_dispatcher(batch, self.router.number, &routing)?;
        let dispatched = dispatch(ctx, &dispatcher, x.values()?, &routing, None, self.routed.input_spec(ctx))?;
        let (rows, routed) = self.routed.forward(ctx, dispatched, None)?;
        let rows = dispatcher.combine(&ctx.exec, rows)?;
        let (rest, shared) =
            self.shared.as_ref().map(|layer| layer.forward(ctx, x, Some(residual))).transpose()?.unzip();

        let y = ctx.exec.activation(&residual.shape())?;
        ctx.exec.run(
            Combine::new(&rows, &routing.slots, &y).weights(&routing.weights).addend(rest.as_ref().unwrap_or(residual)),
        )?;
        Ok((y, Saved { router, routing, dispatcher, routed, rows, shared }))
    }

    fn backward(&self, ctx: &mut Context, saved: Saved, grad_y: Operand) -> Result<Tensor> {
        let Saved { router, routing, dispatcher, routed, rows, shared } = saved;
        let grad_weights = ctx.exec.tensor(routing.weights.dtype(), &routing.weights.shape())?;
        ctx.exec.run(CombineBackward::new(grad_y.values()?, &rows, &routing.slots, &grad_weights))?;
        drop(rows);
        let grad_rows = dispatch(
            ctx,
            &dispatcher,
            grad_y.values()?,
            &routing,
            Some(&routing.weights),
            self.routed.gradient_spec(ctx),
        )?;
        let grad_dispatched = self.routed.backward(ctx, routed, grad_rows, None)?;
        let grad_dispatched = dispatcher.combine(&ctx.exec, grad_dispatched)?;

        let mut rest = self.router.backward(ctx, router, &routing.groups, &grad_weights)?;
        if let Some((layer, saved)) = self.shared.as_ref().zip(shared) {
            rest = layer.backward(ctx, saved, grad_y, Some(&rest))?;
        }
        let grad_x = ctx.exec.activation(&rest.shape())?;
        ctx.exec.run(Combine::new(&grad_dispatched, &routing.slots, &grad_x).addend(&rest))?;
        Ok(grad_x)
    }
}

/// Gathers the rows of `x` by expert, and quantizes them as `spec` asks.
fn dispatch(
    ctx: &Context,
    dispatcher: &TokenDispatcher,
    x: &Tensor,
    routing: &Routing,
    weights: Option<&Tensor>,
    spec: QuantizationSpec,
) -> Result<Operand> {
    let ([_, top_k], [_, width]) = (routing.slots.dims()?, x.dims()?);
    let op = Dispatch::new(x, &routing.sources, &routing.groups).top_k(top_k as u64).weights(weights);
    dispatcher.dispatch(&ctx.exec, op.into(), width, spec)
}

impl Branch for Experts {
    fn input_spec(&self, ctx: &Context) -> QuantizationSpec {
        self.shared.as_ref().map_or(QuantizationSpec::PLAIN, |shared| shared.input_spec(ctx).and_plain())
    }

    fn gradient_spec(&self, ctx: &Context) -> QuantizationSpec {
        self.shared.as_ref().map_or(QuantizationSpec::PLAIN, |shared| shared.gradient_spec(ctx))
    }

    fn apply<'a>(
        &'a self,
        ctx: &mut Context,
        x: Operand,
        residual: &Tensor,
        batch: &'a MicroBatch,
    ) -> Result<(Tensor, Backward<'a>)> {
        let (y, saved) = self.forward(ctx, x, residual, batch)?;
        Ok((y, Box::new(move |ctx, grad_y| self.backward(ctx, saved, grad_y))))
    }
}
