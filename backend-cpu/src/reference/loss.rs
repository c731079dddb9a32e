//! Cross-entropy.

use fp8_core::abi::CrossEntropy;

use super::log_sum_exp;
use crate::array::Array;

// logits: [tokens, classes], targets and losses: [tokens]
pub fn cross_entropy(op: &CrossEntropy<Array>) {
    let [tokens, classes] = op.logits.dims();
    for t in 0..tokens {
        let logits: Vec<f32> = (0..classes).map(|c| op.logits.get([t, c])).collect();
        let log_sum = log_sum_exp(&logits);
        let target = op.targets.index_below([t], classes);
        let without_target = if op.targets.read::<i32, 1>([t]) < 0 { 0.0 } else { f32::NAN };
        op.losses.set([t], target.map_or(without_target, |target| log_sum - logits[target]));

        let Some(scale) = op.gradient_scale.map(|scale| scale.scalar()) else { continue };
        for (c, logit) in logits.iter().enumerate() {
            let gradient = |target| ((logit - log_sum).exp() - f32::from(c == target)) * scale;
            op.logits.set([t, c], target.map_or(without_target, gradient));
        }
    }
}
