//! `down(silu(gate(x)) * up(x))`

use fp8_core::abi::{SwiGlu, SwiGluBackward};
use fp8_core::{Quantization, Role, ScaleRule, Scaling, Unit};
use fp8_host::Tensor;

use super::block::{Backward, Branch};
use super::core_attention::Sequences;
use super::linear::{self, Linear};
use crate::error::Result;
use crate::layout::Layout;
use crate::operand::{Operand, QuantizationSpec};
use crate::step::Step;

/// How SwiGLU's input is kept, where it is kept in FP8.
const KEPT_INPUT: Quantization =
    Quantization { role: Role::E4M3, scaling: Scaling { unit: Unit::BLOCK_1X128, rule: ScaleRule::POWER_OF_TWO } };

pub(crate) struct FeedForward {
    gate_up: Linear,
    down: Linear,
}

pub(crate) struct Saved {
    x: linear::Saved,
    gate_up: Tensor,
    hidden: linear::Saved,
}

impl FeedForward {
    pub fn new(layout: &mut Layout, module: &str, width: usize, hidden: usize) -> Self {
        Self {
            gate_up: Linear::new(layout, module, &[("gate_proj", hidden), ("up_proj", hidden)], width),
            down: Linear::new(layout, module, &[("down_proj", width)], hidden),
        }
    }

    /// One for each of `count` experts, whose rows come in groups.
    pub fn stack(layout: &mut Layout, module: &str, count: usize, width: usize, hidden: usize) -> Self {
        Self {
            gate_up: Linear::stack(layout, module, count, &[("gate_proj", hidden), ("up_proj", hidden)], width),
            down: Linear::stack(layout, module, count, &[("down_proj", width)], hidden),
        }
    }

    pub fn forward(&self, step: &mut Step, x: Operand, residual: Option<&Tensor>) -> Result<(Tensor, Saved)> {
        let (matmul, x) = self.gate_up.matmul(step, x)?;
        let (op, spec) = (matmul.op().swiglu(true), self.down.input_spec(step));
        // As DeepSeek-V3 does: the forward pass is exact, and the backward pass sees only this quantized copy.
        let quantized = step
            .keeps_swiglu_input_in_fp8()
            .then(|| step.quantized_tensor(KEPT_INPUT, &op.out.shape(), None))
            .transpose()?;
        let op = op.image(quantized.as_ref()).scratch(quantized.is_some() || !step.is_training());
        let hidden = step.produce(op, &half_of(op.out)?, if quantized.is_some() { spec.only_rows() } else { spec })?;
        let gate_up = matmul.into_out();
        let (y, hidden) = self.down.forward(step, hidden, residual)?;
        Ok(match quantized {
            Some(gate_up) => (y, Saved { x, gate_up, hidden: hidden.with_input(Operand::default()) }),
            None => (y, Saved { x, gate_up, hidden }),
        })
    }

    /// The gradient of `x`, plus `addend`.
    pub fn backward(&self, step: &mut Step, saved: Saved, grad_y: Operand, addend: Option<&Tensor>) -> Result<Tensor> {
        let (Saved { x, gate_up, mut hidden }, groups) = (saved, grad_y.groups.clone());
        if gate_up.dtype().is_fp8() {
            let (shape, spec) = (half_of(&gate_up)?, self.down.input_spec(step).only_columns());
            if let Some(quantized) = step.unwatched_transpose(shape, spec)? {
                let grad_gate_up = self.backward_recomputing(step, gate_up, hidden, quantized, grad_y)?;
                return self.gate_up.backward(step, x, grad_gate_up, addend);
            }
            hidden = hidden.with_input(step.produce(SwiGlu::new(&gate_up).groups(groups.as_ref()), &shape, spec)?);
        }
        let grad_hidden = self.down.backward(step, hidden, grad_y, None)?;
        let op = SwiGluBackward::new(&grad_hidden, &gate_up).groups(groups.as_ref());
        let grad_gate_up = step.produce(op, &gate_up.shape(), self.gate_up.gradient_spec(step))?;
        drop((grad_hidden, gate_up));
        self.gate_up.backward(step, x, grad_gate_up, addend)
    }

    /// The gradient of `gate_up`, from a pass that also writes the `image` of `down`'s input.
    fn backward_recomputing(
        &self,
        step: &mut Step,
        gate_up: Tensor,
        down: linear::Saved,
        quantized: Tensor,
        grad_y: Operand,
    ) -> Result<Operand> {
        let (grad_hidden, grad_y) = (down.input_gradient(step, &grad_y, None)?, grad_y.keep_columns());
        let op = SwiGluBackward::new(&grad_hidden, &gate_up).groups(grad_y.groups.as_ref()).forward(&quantized);
        let grad_gate_up = step.produce(op, &gate_up.shape(), self.gate_up.gradient_spec(step))?;
        drop((grad_hidden, gate_up));
        self.down.add_to_gradient(step, &quantized, &grad_y).map(|()| grad_gate_up)
    }
}

/// The shape of SwiGLU's result.
fn half_of(gate_up: &Tensor) -> Result<[usize; 2]> {
    let [rows, both] = gate_up.dims()?;
    Ok([rows, both / 2])
}

impl Branch for FeedForward {
    fn linears(&self) -> Vec<&Linear> {
        vec![&self.gate_up, &self.down]
    }

    fn input_spec(&self, step: &Step) -> QuantizationSpec {
        self.gate_up.input_spec(step)
    }

    fn gradient_spec(&self, step: &Step) -> QuantizationSpec {
        self.down.gradient_spec(step)
    }

    fn apply<'a>(
        &'a self,
        step: &mut Step,
        x: Operand,
        residual: &Tensor,
        _: Sequences<'a>,
    ) -> Result<(Tensor, Backward<'a>)> {
        let (y, saved) = self.forward(step, x, Some(residual))?;
        Ok((y, Box::new(move |step, grad_y| self.backward(step, saved, grad_y, None))))
    }
}
