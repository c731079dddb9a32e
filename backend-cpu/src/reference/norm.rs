//! RMSNorm.

use fp8_core::abi::{RmsNorm, RmsNormBackward};

use super::sum;
use crate::array::Array;
use crate::plain;

// x and the result: [tokens, width], weight: [width], rstd: [tokens]
pub fn forward(op: &RmsNorm<Array>) {
    let ([tokens, width], out) = (op.x.dims(), plain(&op.outputs));
    for t in 0..tokens {
        let mean_square = sum(width, |i| op.x.get([t, i]).powi(2)) / width as f32;
        let rstd = 1.0 / (mean_square + op.epsilon as f32).sqrt();
        op.rstd.set([t], rstd);
        for i in 0..width {
            out.set([t, i], op.x.get([t, i]) * rstd * op.weight.get([i]));
        }
    }
}

pub fn backward(op: &RmsNormBackward<Array>) {
    let ([tokens, width], grad_x) = (op.x.dims(), plain(&op.outputs));
    let normed = |t, i| op.x.get([t, i]) * op.rstd.get([t]);
    let grad_normed = |t, i| op.grad_out.get([t, i]) * op.weight.get([i]);
    for t in 0..tokens {
        let mean = sum(width, |i| grad_normed(t, i) * normed(t, i)) / width as f32;
        for i in 0..width {
            let residual = op.grad_residual.map_or(0.0, |residual| residual.get([t, i]));
            grad_x.set([t, i], op.rstd.get([t]) * (grad_normed(t, i) - normed(t, i) * mean) + residual);
        }
    }
    for i in 0..width {
        op.grad_weight.set([i], op.grad_weight.get([i]) + sum(tokens, |t| op.grad_out.get([t, i]) * normed(t, i)));
    }
}
