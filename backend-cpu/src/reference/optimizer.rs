//! The gradient's norm, and AdamW.

use fp8_core::abi::{AdamW, SumSquares};
use fp8_core::{DType, RoundingNoise, round_stochastically};

use super::sum;
use crate::array::Array;

pub fn sum_squares(op: &SumSquares<Array>) {
    let [len] = op.x.dims();
    op.sum.set_scalar(op.sum.scalar() + sum(len, |i| op.x.get([i]).powi(2)));
}

pub fn adamw(op: &AdamW<Array>) {
    let Some(step) = Step::new(op) else { return };
    let ([len], state) = (op.weight.dims(), [op.weight, op.first_moment, op.second_moment]);
    for i in 0..len {
        let updated = step.update(state.map(|array| array.get([i])), op.gradient.get([i]));
        for ((array, value), noise) in state.iter().zip(updated).zip(step.noise(i)) {
            match array.dtype() {
                DType::BF16 => array.write([i], round_stochastically(value, noise)),
                _ => array.set([i], value),
            }
        }
    }
}

/// What all the elements of one update share.
#[derive(Clone, Copy)]
pub struct Step {
    clip_factor: f32,
    /// Each beta, and one minus it.
    betas: [[f32; 2]; 2],
    corrections: [f32; 2],
    rate: f32,
    decay: f32,
    epsilon: f32,
    seed: u32,
    first_index: u64,
}

impl Step {
    /// `None` if the gradient is not finite, and the step is skipped.
    pub fn new(op: &AdamW<Array>) -> Option<Self> {
        let norm = Some(op.sum_squares.scalar()).filter(|sum| sum.is_finite())?.sqrt();
        Some(Self {
            clip_factor: if op.clip == 0.0 { 1.0 } else { (op.clip as f32 / (norm + 1e-6)).min(1.0) },
            betas: [op.beta1, op.beta2].map(|beta| [beta as f32, (1.0 - beta) as f32]),
            corrections: [op.step.get([1]), op.step.get([2])],
            rate: op.step.get([0]),
            decay: op.decay as f32,
            epsilon: op.epsilon as f32,
            seed: op.step.read::<i32, 1>([3]) as u32,
            first_index: op.first_index,
        })
    }

    /// The next weight and moments.
    #[inline(always)]
    pub fn update(&self, [w, m, v]: [f32; 3], gradient: f32) -> [f32; 3] {
        let g = gradient * self.clip_factor;
        let m = self.betas[0][0] * m + self.betas[0][1] * g;
        let v = self.betas[1][0] * v + self.betas[1][1] * g * g;
        let direction = (m / self.corrections[0]) / ((v / self.corrections[1]).sqrt() + self.epsilon);
        [w * (1.0 - self.rate * self.decay) - self.rate * direction, m, v]
    }

    /// The noise that rounds the weight and the moments of element `i`.
    #[inline(always)]
    pub fn noise(&self, i: usize) -> [u16; 3] {
        let noise = RoundingNoise::new(self.seed, self.first_index.wrapping_add(i as u64));
        [noise.weight, noise.first_moment, noise.second_moment]
    }
}
