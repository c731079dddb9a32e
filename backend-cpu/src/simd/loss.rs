//! Cross-entropy.

use fp8_core::abi::CrossEntropy;

use super::isa::{Isa, vectorized};
use super::math::{exp, max, sum};
use super::runs::{load, store};
use super::tasks::{for_bands, with_scratch};
use crate::array::Array;

pub fn cross_entropy(isa: Isa, op: &CrossEntropy<Array>) {
    let ([tokens, classes], scale) = (op.logits.dims(), op.gradient_scale.map(|scale| scale.scalar()));
    for_bands([tokens, classes], |band| {
        with_scratch([classes], |[row]| {
            for t in band {
                if let Some(target) = op.targets.index_below([t], classes) {
                    load(isa, &op.logits, [t, 0], row);
                    op.losses.set([t], loss_and_gradient(isa, row, target, scale.unwrap_or(1.0)));
                } else {
                    row.fill(if op.targets.read::<i32, 1>([t]) < 0 { 0.0 } else { f32::NAN });
                    op.losses.set([t], row[0]);
                }
                if scale.is_some() {
                    store(isa, &op.logits, [t, 0], row);
                }
            }
        });
    });
}

/// Returns the loss, and leaves the gradient in place of the logits.
fn loss_and_gradient(isa: Isa, logits: &mut [f32], target: usize, scale: f32) -> f32 {
    vectorized!(isa, {
        let (largest, chosen) = (max(logits), logits[target]);
        for logit in &mut *logits {
            *logit = exp(*logit - largest);
        }
        let total = sum(logits);
        logits[target] -= total;
        for logit in &mut *logits {
            *logit *= scale / total;
        }
        largest - chosen + total.ln()
    })
}
