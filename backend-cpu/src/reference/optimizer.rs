//! The gradient's norm, AdamW, and the ops of Muon and QK-clip.

use fp8_core::abi::{AdamW, HeadMaxima, Nesterov, Normalize, Sgd, SumSquares};
use fp8_core::{DType, RoundingNoise, round_stochastically};

use super::{cells, sum};
use crate::array::Array;

pub fn sum_squares(op: &SumSquares<Array>) {
    let [len] = op.x.dims();
    op.sum.set_scalar(op.sum.scalar() + sum(len, |i| op.x.get([i]).powi(2)));
}

pub fn adamw(op: &AdamW<Array>) {
    let Some(step) = Step::new(&op.step, &op.sum_squares, op.first_index) else { return };
    let ([len], state) = (op.weight.dims(), [op.weight, op.first_moment, op.second_moment]);
    for i in 0..len {
        let updated = step.adamw(op, state.map(|array| array.get([i])), op.gradient.get([i]));
        for ((array, value), noise) in state.iter().zip(updated).zip(step.noise(i)) {
            set_state(array, i, value, noise);
        }
    }
}

pub fn nesterov(op: &Nesterov<Array>) {
    let Some(step) = Step::new(&op.step, &op.sum_squares, op.first_index) else { return };
    for i in 0..op.gradient.dims::<1>()[0] {
        let ([momentum, ahead], [_, noise, _]) =
            (step.nesterov(op, op.momentum.get([i]), op.gradient.get([i])), step.noise(i));
        set_state(&op.momentum, i, momentum, noise);
        op.gradient.set([i], ahead);
    }
}

pub fn sgd(op: &Sgd<Array>) {
    let Some(step) = Step::new(&op.step, &op.sum_squares, op.first_index) else { return };
    for i in 0..op.weight.dims::<1>()[0] {
        set_state(&op.weight, i, step.descend(op.decay, op.weight.get([i]), op.direction.get([i])), step.noise(i)[0]);
    }
}

fn set_state(array: &Array, i: usize, value: f32, noise: u16) {
    match array.dtype() {
        DType::BF16 => array.write([i], round_stochastically(value, noise)),
        _ => array.set([i], value),
    }
}

pub fn normalize(op: &Normalize<Array>) {
    let [rows, width] = op.x.dims();
    for row in 0..rows {
        let multiplier = normalizer(op, sum(width, |column| op.x.get([row, column]).powi(2)));
        (0..width).for_each(|column| op.out.set([row, column], multiplier * op.x.get([row, column])));
    }
}

/// What a row with this sum of squares is multiplied by.
pub fn normalizer(op: &Normalize<Array>, sum_squares: f32) -> f32 {
    op.factor as f32 / sum_squares.sqrt().max(op.epsilon as f32)
}

pub fn head_maxima(op: &HeadMaxima<Array>) {
    for sequence in op.log_sum_exp.matrices() {
        for [head, query] in cells(sequence.dims()) {
            op.maxima.set([head], op.maxima.get([head]).max(op.factor as f32 * sequence.get([head, query])));
        }
    }
}

/// What all the elements of one update share.
#[derive(Clone, Copy)]
pub struct Step {
    gradient_norm: f32,
    corrections: [f32; 2],
    rate: f32,
    seed: u32,
    first_index: u64,
}

impl Step {
    /// `None` if the gradient is not finite, and the step is skipped.
    pub fn new(step: &Array, sum_squares: &Array, first_index: u64) -> Option<Self> {
        Some(Self {
            gradient_norm: Some(sum_squares.scalar()).filter(|sum| sum.is_finite())?.sqrt(),
            corrections: [step.get([1]), step.get([2])],
            rate: step.get([0]),
            seed: step.read::<i32, 1>([3]) as u32,
            first_index,
        })
    }

    /// The next weight and moments.
    #[inline(always)]
    pub fn adamw(&self, op: &AdamW<Array>, [w, m, v]: [f32; 3], gradient: f32) -> [f32; 3] {
        let g = self.clipped(op.clip, gradient);
        let m = average(op.beta1, m, g);
        let v = op.beta2 as f32 * v + (1.0 - op.beta2) as f32 * g * g;
        let direction = (m / self.corrections[0]) / ((v / self.corrections[1]).sqrt() + op.epsilon as f32);
        [self.descend(op.decay, w, direction), m, v]
    }

    /// The next momentum, and what the gradient becomes.
    #[inline(always)]
    pub fn nesterov(&self, op: &Nesterov<Array>, m: f32, gradient: f32) -> [f32; 2] {
        let g = self.clipped(op.clip, gradient);
        let m = average(op.beta, m, g);
        [m, average(op.beta, m, g)]
    }

    /// The next weight.
    #[inline(always)]
    pub fn descend(&self, decay: f64, w: f32, direction: f32) -> f32 {
        w * (1.0 - self.rate * decay as f32) - self.rate * direction
    }

    #[inline(always)]
    fn clipped(&self, clip: f64, gradient: f32) -> f32 {
        gradient * if clip == 0.0 { 1.0 } else { (clip as f32 / (self.gradient_norm + 1e-6)).min(1.0) }
    }

    /// The noise that rounds the weight and the moments of element `i`.
    #[inline(always)]
    pub fn noise(&self, i: usize) -> [u16; 3] {
        let noise = RoundingNoise::new(self.seed, self.first_index.wrapping_add(i as u64));
        [noise.weight, noise.first_moment, noise.second_moment]
    }
}

#[inline(always)]
fn average(beta: f64, old: f32, new: f32) -> f32 {
    beta as f32 * old + (1.0 - beta) as f32 * new
}
