//! SwiGLU, and what is kept of it: its input and its result, or only its input in FP8.
//!
//! The second is DeepSeek-V3's way. The forward pass is exact, and the backward pass recomputes the result from the
//! quantized input. Experts always recompute it, since the gradient of a token's weight for an expert is made of it.

use fp8_core::abi::{Activation, Gemm, Quantize, SwiGlu, SwiGluBackward};
use fp8_core::{Quantization, Role, ScaleRule, Scaling, Unit};
use fp8_host::{Result, Tensor};

use super::Executor;
use crate::quant::{Operand, QuantizationSpec, Trained};
use crate::recompute::Origin;

/// How the input is kept, where it is kept in FP8.
const KEPT_INPUT: Quantization =
    Quantization { role: Role::E4M3, scaling: Scaling { unit: Unit::BLOCK_1X128, rule: ScaleRule::POWER_OF_TWO } };

pub(crate) struct KeptSwiGlu {
    /// `[tokens, 2 * hidden]`
    gate_up: Tensor,
    activation: Activation,
    groups: Option<Tensor>,
    /// The result by columns, unless that is recomputed or not needed.
    hidden: Option<Operand>,
    /// How the result was asked for.
    spec: QuantizationSpec,
}

/// The weights that the rows of experts' results were summed with.
#[derive(Clone, Copy)]
pub(crate) struct RowWeights<'t> {
    /// f32, `[tokens, top_k]`.
    pub weights: &'t Tensor,
    /// i32, `[rows]`: the assignment in each row.
    pub sources: &'t Tensor,
    /// Receives their gradient.
    pub gradient: &'t Tensor,
}

/// The backward pass of the linear layer that reads SwiGLU's result. Each of its GEMMs runs once.
pub(crate) trait Consumer {
    /// The gradient of that result.
    fn input_gradient(&mut self) -> Result<Tensor>;

    /// Takes that result by columns.
    fn weight_gradient(&mut self, hidden: Tensor) -> Result<()>;
}

impl Executor<'_> {
    /// Runs the GEMM that gives `[gate | up]` and then `activation(gate) * up`, which it writes as `spec` asks.
    pub(crate) fn swiglu(
        &self,
        gemm: Gemm<&Tensor>,
        activation: Activation,
        spec: QuantizationSpec,
    ) -> Result<(Operand, KeptSwiGlu)> {
        let (gemm, groups) = (gemm.activation(activation), gemm.groups.cloned());
        let is_between_fp8_gemms = gemm.a.dtype().is_fp8() && !spec.plain;
        let training = self.training.as_ref().filter(|_| self.has_backward());
        if training.is_some_and(|training| training.fp8_swiglu_input.unwrap_or(is_between_fp8_gemms)) {
            let quantized = self.quantized_tensor(KEPT_INPUT, &gemm.out.shape(), Origin::Named("swiglu input"))?;
            let hidden = self.gemm_with_swiglu(gemm.image(&quantized).scratch(true), spec.only_rows())?;
            return Ok((hidden, KeptSwiGlu { gate_up: quantized, activation, groups, hidden: None, spec }));
        }
        let keeps_result = groups.is_none() && spec.trained != Trained::Nothing;
        let hidden = self
            .gemm_with_swiglu(gemm.scratch(training.is_none()), if keeps_result { spec } else { spec.only_rows() })?;
        let kept = keeps_result.then(|| hidden.clone().keep_columns());
        Ok((hidden, KeptSwiGlu { gate_up: gemm.out.clone(), activation, groups, hidden: kept, spec }))
    }

    /// SwiGLU is the GEMM's epilogue, unless that adds to an earlier result.
    fn gemm_with_swiglu(&self, gemm: Gemm<&Tensor>, spec: QuantizationSpec) -> Result<Operand> {
        let (fused, shape) = (gemm.swiglu(true), half_of(gemm.out)?);
        match fused.split().filter(|_| gemm.accumulate.is_set()) {
            Some((matmul, swiglu)) => self.run(matmul).and_then(|()| self.produce(swiglu, &shape, spec)),
            None => self.produce(fused, &shape, spec),
        }
    }

    /// The gradient of `[gate | up]` as `spec` asks. It runs the `consumer`'s two GEMMs in the order that takes least
    /// memory.
    pub(crate) fn swiglu_backward(
        &self,
        kept: KeptSwiGlu,
        mut consumer: impl Consumer,
        rows: Option<RowWeights>,
        spec: QuantizationSpec,
    ) -> Result<Operand> {
        let KeptSwiGlu { gate_up, activation, groups, hidden, spec: hidden_spec } = kept;
        let (shape, hidden_shape, hidden_spec) = (gate_up.shape(), half_of(&gate_up)?, hidden_spec.only_columns());
        let through_swiglu = |op: SwiGluBackward<&Tensor>| {
            let op = op.groups(groups.as_ref()).activation(activation);
            let op = rows.map_or(op, |rows| op.weights(rows.weights).sources(rows.sources).grad_weights(rows.gradient));
            self.produce(op, &shape, spec)
        };
        if hidden_spec.trained == Trained::Nothing {
            return through_swiglu(SwiGluBackward::new(&consumer.input_gradient()?, &gate_up));
        }
        let transposed = if hidden.is_none() { self.unwatched_transpose(hidden_shape, hidden_spec)? } else { None };
        if transposed.is_none() && rows.is_none() {
            let recomputed = || self.produce(SwiGlu::new(&gate_up).activation(activation), &hidden_shape, hidden_spec);
            consumer.weight_gradient(hidden.map_or_else(recomputed, Ok)?.into_columns()?)?;
            return through_swiglu(SwiGluBackward::new(&consumer.input_gradient()?, &gate_up));
        }

        // One pass over the input gives the gradient, and the result once more.
        let hidden = transposed.map_or_else(|| self.activation(&hidden_shape), Ok)?;
        let grad_hidden = consumer.input_gradient()?;
        let grad_gate_up = through_swiglu(SwiGluBackward::new(&grad_hidden, &gate_up).forward(&hidden))?;
        drop((grad_hidden, gate_up));
        let by_columns = match hidden.dtype().is_fp8() {
            true => hidden,
            false => self.quantize(Quantize::new(&hidden).groups(groups.as_ref()), hidden_spec)?.into_columns()?,
        };
        consumer.weight_gradient(by_columns).map(|()| grad_gate_up)
    }
}

/// The shape of SwiGLU's result.
fn half_of(gate_up: &Tensor) -> Result<[usize; 2]> {
    let [rows, both] = gate_up.dims()?;
    Ok([rows, both / 2])
}
