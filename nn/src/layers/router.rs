//! Chooses each token's experts, and gives each assignment a row among theirs. It is never in FP8, and scores in f32.

use fp8_core::DType;
use fp8_core::abi::{Assign, Cast, Gemm, Route, RouteBackward, group_capacity};
use fp8_host::{Result, Tensor};

use super::adapter::{self, Adapter, with_term};
use super::bias::Bias;
use super::spec::ExpertsSpec;
use crate::context::{Context, KeptWeight, MicroBatch};
use crate::parallel::{Assignments, Routing, sum_counts};
use crate::params::{Layout, ParamSpec, Parameter, Role};
use crate::quant::{Operand, QuantizationSpec};

pub(crate) struct Router {
    /// `[experts, width]`.
    weight: Parameter,
    adapter: Option<Adapter>,
    /// Is trained, and added to the logits.
    linear_bias: Option<Bias>,
    /// Steers the choice, and not the weights. It is f32 in every state, since BF16 would lose its steps.
    bias: Option<Parameter>,
    /// Its place among the model's routers.
    pub number: usize,
    config: ExpertsSpec,
}

pub(crate) struct Saved {
    pub x: Tensor,
    weight: KeptWeight,
    adapter: Option<adapter::Saved>,
    logits: Tensor,
    auxiliary_loss: f64,
}

impl Router {
    pub fn new(layout: &mut Layout, module: &str, width: usize, config: ExpertsSpec, number: usize) -> Self {
        let part = |name: &str| vec![(format!("{module}.{name}"), config.count)];
        let weight = layout.add(ParamSpec::matrix(Role::Router, part("weight"), width));
        let bias = ParamSpec::vector(Role::BalancingBias, part("e_score_correction_bias"), 0.0).frozen_in(DType::F32);
        let linear_bias = config.linear_biases.then(|| Bias::new(layout, weight));
        let adapter = Adapter::new(layout, weight);
        Self { weight, adapter, linear_bias, bias: config.has_bias.then(|| layout.add(bias)), number, config }
    }

    pub fn forward(&self, ctx: &mut Context, x: &Tensor, batch: &MicroBatch) -> Result<(Routing, Saved)> {
        let (ExpertsSpec { count, top_k, softmax, normalize, scale, clusters, .. }, [tokens, _]) =
            (self.config, x.dims()?);
        let input = Operand { plain: Some(x.clone()), ..Operand::default() };
        let (low_rank, adapter) = self.adapter.as_ref().map(|own| own.forward(ctx, &input, None)).transpose()?.unzip();
        let weight = ctx.params.operand(self.weight, QuantizationSpec::PLAIN)?;
        let logits = ctx.exec.aligned_matrix(DType::F32, [tokens, count])?;
        ctx.exec.run(with_term(Gemm::new(x, weight.values()?, &logits), low_rank.as_ref()))?;
        self.linear_bias.iter().try_for_each(|bias| bias.forward(ctx, &logits))?;
        let weight = ctx.params.keep(self.weight, weight, QuantizationSpec::PLAIN);

        let (top_k_indices, weights) =
            (ctx.exec.tensor(DType::I32, &[tokens, top_k])?, ctx.exec.tensor(DType::F32, &[tokens, top_k])?);
        let bias = self.bias.map(|bias| ctx.params.weight(bias)).transpose()?;
        let [clusters, kept] = clusters.unwrap_or_default().map(|count| count as u64);
        let scores = batch.forced_logits.as_ref().unwrap_or(&logits);
        let op = Route::new(scores, &top_k_indices, &weights).softmax(softmax).normalize(normalize).scale(scale);
        ctx.exec.run(op.bias(bias.as_ref()).clusters(clusters).kept_clusters(kept))?;

        let rows = group_capacity((tokens * top_k) as u64, count as u64) as usize;
        let indices = |shape: &[usize]| ctx.exec.tensor(DType::I32, shape);
        let (groups, slots, sources) = (indices(&[count, 2])?, indices(&[tokens, top_k])?, indices(&[rows])?);
        ctx.exec.run(Assign::new(&top_k_indices, &groups, &slots, &sources))?;
        if let Some(loads) = &batch.expert_loads {
            let own = loads.slice(0, self.number..self.number + 1)?.flatten()?;
            ctx.exec.run(Cast::new(&groups.slice(1, 1..2)?.flatten()?, &own))?;
        }
        let saved = Saved { x: x.clone(), weight, adapter, logits, auxiliary_loss: batch.auxiliary_loss };
        let (assignments, clusters) =
            (Assignments { weights, slots, sources, groups }, self.config.clusters.unwrap_or([1, 1]));
        Ok((Routing { top_k_indices, assignments, clusters }, saved))
    }

    /// `addend` plus the gradient of `x`, through the weights of the assignments and through the auxiliary loss.
    pub fn backward(
        &self,
        ctx: &mut Context,
        saved: Saved,
        routing: &Routing,
        grad_weights: &Tensor,
        addend: &Tensor,
    ) -> Result<Tensor> {
        let (Saved { x, weight, adapter, logits, auxiliary_loss }, config) = (saved, self.config);
        // That loss is of the whole micro-batch, so both of the means in it are over more tokens than are here.
        let sharers = &ctx.mesh().sequence;
        let groups = sum_counts(&ctx.exec, sharers, &routing.assignments.groups)?;
        let balance = auxiliary_loss / sharers.count().pow(2) as f64;

        let grad_logits = ctx.exec.aligned_matrix(x.dtype(), logits.dims()?)?;
        let op =
            RouteBackward::new(&logits, &routing.top_k_indices, grad_weights, &grad_logits).softmax(config.softmax);
        let op = op.normalize(config.normalize).scale(config.scale);
        ctx.exec.run(op.balance(balance).groups((balance > 0.0).then_some(&groups)))?;

        self.linear_bias.iter().try_for_each(|bias| bias.backward(ctx, &grad_logits))?;
        if ctx.params.trains(self.weight) {
            ctx.params.add_to_gradient(self.weight, &grad_logits.transpose(0, 1)?, &x.transpose(0, 1)?, None)?;
        }
        let (low_rank, adapter) = adapter.map(|saved| saved.backward(ctx, &grad_logits)).transpose()?.unzip();
        adapter.map_or(Ok(()), |adapter| adapter.add_to_gradients(ctx, &x))?;
        let (grad_x, weight) = (ctx.exec.activation(&x.shape())?, ctx.params.by_columns(weight)?);
        ctx.exec.run(with_term(Gemm::new(&grad_logits, &weight, &grad_x), low_rank.as_ref()).addend(addend))?;
        Ok(grad_x)
    }
}
