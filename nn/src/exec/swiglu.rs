//! SwiGLU, and what is kept of it: its input and its result, or only its input in FP8.
//!
//! The second is DeepSeek-V3's way. The forward pass is exact, and the backward pass recomputes the result from the
//! quantized input.

use fp8_core::abi::{Gemm, SwiGlu, SwiGluBackward};
use fp8_core::{Quantization, Role, ScaleRule, Scaling, Unit};
use fp8_host::{Result, Tensor};

use super::Executor;
use crate::quant::{Operand, QuantizationSpec};
use crate::recompute::Origin;

/// How the input is kept, where it is kept in FP8.
const KEPT_INPUT: Quantization =
    Quantization { role: Role::E4M3, scaling: Scaling { unit: Unit::BLOCK_1X128, rule: ScaleRule::POWER_OF_TWO } };

pub(crate) struct KeptSwiGlu {
    /// `[tokens, 2 * hidden]`
    gate_up: Tensor,
    /// The result by columns, unless that is recomputed.
    hidden: Option<Operand>,
    /// How the result was asked for.
    spec: QuantizationSpec,
}

impl Executor<'_> {
    /// Runs the GEMM that gives `[gate | up]` with `silu(gate) * up` in its epilogue, and writes that as `spec` asks.
    pub(crate) fn swiglu(&self, gate_up: Gemm<&Tensor>, spec: QuantizationSpec) -> Result<(Operand, KeptSwiGlu)> {
        let (op, shape) = (gate_up.swiglu(true), half_of(gate_up.out)?);
        let is_between_fp8_gemms = op.a.dtype().is_fp8() && spec.transposed.is_some();
        if self.training.as_ref().is_some_and(|training| training.fp8_swiglu_input.unwrap_or(is_between_fp8_gemms)) {
            let quantized = self.quantized_tensor(KEPT_INPUT, &op.out.shape(), Origin::Named("swiglu input"))?;
            let hidden = self.produce(op.image(&quantized).scratch(true), &shape, spec.only_rows())?;
            return Ok((hidden, KeptSwiGlu { gate_up: quantized, hidden: None, spec }));
        }
        let hidden = self.produce(op.scratch(!self.is_training()), &shape, spec)?;
        let kept = KeptSwiGlu { gate_up: op.out.clone(), hidden: Some(hidden.clone().keep_columns()), spec };
        Ok((hidden, kept))
    }

    /// The gradient of `[gate | up]` as `spec` asks, and the forward pass's result by columns.
    pub(crate) fn swiglu_backward(
        &self,
        kept: KeptSwiGlu,
        grad_hidden: Tensor,
        groups: Option<&Tensor>,
        spec: QuantizationSpec,
    ) -> Result<(Operand, Tensor)> {
        let KeptSwiGlu { gate_up, hidden, spec: hidden_spec } = kept;
        let (op, shape) = (SwiGluBackward::new(&grad_hidden, &gate_up).groups(groups), gate_up.shape());
        let (hidden_shape, hidden_spec) = (half_of(&gate_up)?, hidden_spec.only_columns());
        let hidden = match hidden {
            Some(hidden) => hidden,
            None => match self.unwatched_transpose(hidden_shape, hidden_spec)? {
                // One pass over the input gives both.
                Some(hidden) => return Ok((self.produce(op.forward(&hidden), &shape, spec)?, hidden)),
                None => self.produce(SwiGlu::new(&gate_up).groups(groups), &hidden_shape, hidden_spec)?,
            },
        };
        Ok((self.produce(op, &shape, spec)?, hidden.by_columns()?))
    }
}

/// The shape of SwiGLU's result.
fn half_of(gate_up: &Tensor) -> Result<[usize; 2]> {
    let [rows, both] = gate_up.dims()?;
    Ok([rows, both / 2])
}
