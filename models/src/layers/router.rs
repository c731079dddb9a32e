//! Picks each token's experts, and gives each assignment a row among theirs. It is never in FP8, and scores in f32.

use fp8_core::DType;
use fp8_core::abi::{Assign, Gemm, Route, RouteBackward, group_capacity};
use fp8_host::Tensor;

use super::spec::ExpertsSpec;
use crate::error::Result;
use crate::layout::{Layout, Parameter};
use crate::operand::QuantizationSpec;
use crate::step::{KeptWeight, Step};

pub(crate) struct Router {
    /// `[experts, width]`.
    weight: Parameter,
    /// Its place among the model's routers.
    pub number: usize,
    config: ExpertsSpec,
}

/// Where each token goes.
pub(crate) struct Routing {
    /// f32, `[tokens, top_k]`: the weight of each assignment.
    pub weights: Tensor,
    /// i32, `[tokens, top_k]`: the row of each assignment.
    pub slots: Tensor,
    /// i32, `[rows]`: the assignment in each row.
    pub sources: Tensor,
    /// i32, `[experts, 2]`: the rows of each expert.
    pub groups: Tensor,
}

pub(crate) struct Saved {
    x: Tensor,
    weight: KeptWeight,
    logits: Tensor,
    top_k_indices: Tensor,
}

impl Router {
    pub fn new(layout: &mut Layout, module: &str, width: usize, config: ExpertsSpec, number: usize) -> Self {
        Self { weight: layout.matrix(vec![(format!("{module}.weight"), config.count)], width), number, config }
    }

    pub fn forward(&self, step: &mut Step, x: &Tensor) -> Result<(Routing, Saved)> {
        let (ExpertsSpec { count, top_k, softmax, normalize, scale, clusters, .. }, [tokens, _]) =
            (self.config, x.dims()?);
        let weight = step.weight_operand(self.weight, QuantizationSpec::PLAIN)?;
        let logits = step.aligned_matrix(DType::F32, [tokens, count])?;
        step.run(Gemm::new(x, weight.values()?, &logits))?;
        let weight = step.keep_weight(self.weight, weight, QuantizationSpec::PLAIN);

        let (top_k_indices, weights) =
            (step.tensor(DType::I32, &[tokens, top_k])?, step.tensor(DType::F32, &[tokens, top_k])?);
        let (bias, [clusters, kept]) =
            (step.bias(self.number)?, clusters.unwrap_or_default().map(|count| count as u64));
        let op = Route::new(&logits, &top_k_indices, &weights).softmax(softmax).normalize(normalize).scale(scale);
        step.run(op.bias(bias.as_ref()).clusters(clusters).kept_clusters(kept))?;

        let rows = group_capacity((tokens * top_k) as u64, count as u64) as usize;
        let indices = |shape: &[usize]| step.tensor(DType::I32, shape);
        let (groups, slots, sources) = (indices(&[count, 2])?, indices(&[tokens, top_k])?, indices(&[rows])?);
        step.run(Assign::new(&top_k_indices, &groups, &slots, &sources))?;
        step.report_loads(self.number, &groups.slice(1, 1..2)?)?;
        Ok((Routing { weights, slots, sources, groups }, Saved { x: x.clone(), weight, logits, top_k_indices }))
    }

    /// The gradient of `x`, through the weights of the assignments and through the auxiliary loss.
    pub fn backward(&self, step: &mut Step, saved: Saved, groups: &Tensor, grad_weights: &Tensor) -> Result<Tensor> {
        let (Saved { x, weight, logits, top_k_indices }, config) = (saved, self.config);
        let (grad_logits, balance) = (step.aligned_matrix(x.dtype(), logits.dims()?)?, step.auxiliary_loss());
        let op = RouteBackward::new(&logits, &top_k_indices, grad_weights, &grad_logits).softmax(config.softmax);
        let op = op.normalize(config.normalize).scale(config.scale);
        step.run(op.balance(balance).groups((balance > 0.0).then_some(groups)))?;

        step.add_to_gradient(self.weight, &grad_logits.transpose(0, 1)?, &x.transpose(0, 1)?, None)?;
        let grad_x = step.activation(&x.shape())?;
        step.run(Gemm::new(&grad_logits, &step.weight_by_columns(weight)?, &grad_x))?;
        Ok(grad_x)
    }
}
