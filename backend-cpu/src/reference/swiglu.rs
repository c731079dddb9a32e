//! `silu(gate) * up`, where `silu(x) = x * sigmoid(x)`.

use fp8_core::abi::{SwiGlu, SwiGluBackward};

use super::cells;
use super::quantize::element;
use crate::array::Array;
use crate::plain;

// gate_up: [tokens, 2 * hidden], the result: [tokens, hidden]
pub fn forward(op: &SwiGlu<Array>) {
    let out = plain(&op.outputs);
    let [tokens, hidden] = out.dims();
    for [t, i] in cells([tokens, hidden]) {
        let (gate, up) = (element(&op.gate_up, [t, i]), element(&op.gate_up, [t, hidden + i]));
        out.set([t, i], gate * sigmoid(gate) * up);
    }
}

pub fn backward(op: &SwiGluBackward<Array>) {
    let ([tokens, hidden], grad_gate_up) = (op.grad_out.dims(), plain(&op.outputs));
    for [t, i] in cells([tokens, hidden]) {
        let (gate, up, grad) =
            (element(&op.gate_up, [t, i]), element(&op.gate_up, [t, hidden + i]), op.grad_out.get([t, i]));
        let s = sigmoid(gate);
        grad_gate_up.set([t, i], grad * up * s * (1.0 + gate * (1.0 - s)));
        grad_gate_up.set([t, hidden + i], grad * gate * s);
    }
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}
