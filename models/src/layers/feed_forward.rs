//! `down(silu(gate(x)) * up(x))`

use fp8_core::abi::{SwiGlu, SwiGluBackward};
use fp8_host::Tensor;

use super::linear::{self, Linear};
use crate::error::Result;
use crate::layout::Layout;
use crate::operand::Operand;
use crate::step::Step;

pub(crate) struct FeedForward {
    pub gate_up: Linear,
    pub down: Linear,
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

    pub fn forward(&self, step: &mut Step, x: Operand, residual: &Tensor) -> Result<(Tensor, Saved)> {
        let (gate_up, x) = self.gate_up.forward(step, x, None)?;
        let [tokens, both] = gate_up.dims()?;
        let hidden = step.produce(SwiGlu::new(&gate_up), [tokens, both / 2], self.down.input_forms(step))?;
        let (y, hidden) = self.down.forward(step, hidden, Some(residual))?;
        Ok((y, Saved { x, gate_up, hidden }))
    }

    pub fn backward(&self, step: &mut Step, Saved { x, gate_up, hidden }: Saved, grad_y: Operand) -> Result<Tensor> {
        let grad_hidden = self.down.backward(step, hidden, grad_y)?;
        let op = SwiGluBackward::new(&grad_hidden, &gate_up);
        let grad_gate_up = step.produce(op, gate_up.dims()?, self.gate_up.gradient_forms(step))?;
        drop((grad_hidden, gate_up));
        self.gate_up.backward(step, x, grad_gate_up)
    }
}
