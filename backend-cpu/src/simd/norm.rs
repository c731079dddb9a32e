//! RMSNorm.

use std::iter::zip;

use fp8_core::abi::{RmsNorm, RmsNormBackward, View};
use rayon::prelude::*;

use super::isa::{Isa, vectorized};
use super::math::dot;
use super::runs::{add_scaled, load, store};
use super::tasks::{for_bands, par_pieces, with_scratch};
use crate::array::Array;
use crate::plain;

/// The tokens that share one partial sum of the weight's gradient.
const BAND: usize = 64;

pub fn forward(isa: Isa, op: &RmsNorm<Array>) {
    let ([tokens, width], out) = (op.x.dims(), plain(&op.outputs));
    for_bands([tokens, width], |band| {
        with_scratch([width; 2], |[x, weight]| {
            load(isa, &op.weight, [0], weight);
            for t in band {
                load(isa, &op.x, [t, 0], x);
                vectorized!(isa, {
                    let rstd = 1.0 / (dot(x, x) / width as f32 + op.epsilon as f32).sqrt();
                    op.rstd.set([t], rstd);
                    for (x, weight) in zip(&mut *x, &*weight) {
                        *x = *x * rstd * weight;
                    }
                });
                store(isa, &out, [t, 0], x);
            }
        });
    });
}

pub fn workspace_floats(op: &RmsNormBackward<View>) -> usize {
    (op.x.shape[0] as usize).div_ceil(BAND) * op.x.shape[1] as usize
}

pub fn backward(isa: Isa, op: &RmsNormBackward<Array>, workspace: &mut [f32]) {
    let ([tokens, width], grad_x) = (op.x.dims(), plain(&op.outputs));
    let partials = &mut workspace[..tokens.div_ceil(BAND) * width];
    par_pieces(tokens, BAND).zip(partials.par_chunks_mut(width)).for_each(|(band, partial)| {
        partial.fill(0.0);
        with_scratch([width; 3], |[x, grad, weight]| {
            load(isa, &op.weight, [0], weight);
            for t in band {
                load(isa, &op.x, [t, 0], x);
                load(isa, &op.grad_out, [t, 0], grad);
                let rstd = op.rstd.get([t]);
                vectorized!(isa, {
                    for ((x, grad), (partial, weight)) in zip(zip(&mut *x, &mut *grad), zip(&mut *partial, &*weight)) {
                        *x *= rstd;
                        *partial += *grad * *x;
                        *grad *= weight;
                    }
                    let mean = dot(grad, x) / width as f32;
                    for (grad, normed) in zip(&mut *grad, &*x) {
                        *grad = rstd * (*grad - normed * mean);
                    }
                });
                if let Some(residual) = &op.grad_residual {
                    load(isa, residual, [t, 0], x);
                    add_scaled(isa, grad, 1.0, x);
                }
                store(isa, &grad_x, [t, 0], grad);
            }
        });
    });
    with_scratch([width], |[total]| {
        load(isa, &op.grad_weight, [0], total);
        partials.chunks(width).for_each(|partial| add_scaled(isa, total, 1.0, partial));
        store(isa, &op.grad_weight, [0], total);
    });
}
