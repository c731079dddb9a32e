//! The gradient's norm, AdamW, and the ops of Muon.

use std::iter::zip;
use std::ops::Range;

use fp8_core::abi::{AdamW, Nesterov, Normalize, Sgd, SumSquares};
use fp8_core::{DType, round_stochastically, round_to_bf16, widen_bf16};
use rayon::prelude::*;

use super::isa::{Isa, vectorized};
use super::math::dot;
use super::runs::{load, store};
use super::tasks::{GRAIN, par_pieces, with_scratch};
use crate::array::{Array, Number};
use crate::reference::{Step, normalizer};

/// A type that an optimizer's vectors have.
trait State: Number {
    fn widen(self) -> f32;
    fn nearest(value: f32) -> Self;
    fn stochastic(value: f32, noise: u16) -> Self;
}

impl State for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn nearest(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn stochastic(value: f32, _: u16) -> Self {
        value
    }
}

/// The bits of a BF16.
impl State for u16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        widen_bf16(self)
    }

    #[inline(always)]
    fn nearest(value: f32) -> Self {
        round_to_bf16(value)
    }

    #[inline(always)]
    fn stochastic(value: f32, noise: u16) -> Self {
        round_stochastically(value, noise)
    }
}

/// Calls `$update` on each piece of the op's vectors, in the type of this one of them.
macro_rules! in_pieces {
    ($update:ident, $isa:expr, $op:ident.$vector:ident) => {
        if let Some(step) = Step::new(&$op.step, &$op.sum_squares, $op.first_index) {
            par_pieces($op.$vector.dims::<1>()[0], GRAIN).for_each(|piece| match $op.$vector.dtype() {
                DType::BF16 => $update::<u16>($isa, *$op, step, piece),
                _ => $update::<f32>($isa, *$op, step, piece),
            });
        }
    };
}

pub fn sum_squares(isa: Isa, op: &SumSquares<Array>) {
    op.sum.set_scalar(op.sum.scalar() + sum_of_squares(isa, &op.x, op.x.dims::<1>()[0], |column| [column]));
}

/// Of so many elements along the last axis, each of which is `at` its index.
fn sum_of_squares<const N: usize>(isa: Isa, x: &Array, len: usize, at: impl Fn(usize) -> [usize; N] + Sync) -> f32 {
    let of_piece = |piece: Range<usize>| {
        with_scratch([piece.len()], |[values]| {
            load(isa, x, at(piece.start), values);
            f64::from(vectorized!(isa, dot(values, values)))
        })
    };
    let partials: Vec<f64> = par_pieces(len, GRAIN).map(of_piece).collect();
    partials.iter().sum::<f64>() as f32
}

pub fn normalize(isa: Isa, op: &Normalize<Array>) {
    let [rows, width] = op.x.dims();
    for row in 0..rows {
        let multiplier = normalizer(op, sum_of_squares(isa, &op.x, width, |column| [row, column]));
        par_pieces(width, GRAIN).for_each(|piece| {
            with_scratch([piece.len()], |[values]| {
                load(isa, &op.x, [row, piece.start], values);
                values.iter_mut().for_each(|value| *value *= multiplier);
                store(isa, &op.out, [row, piece.start], values);
            });
        });
    }
}

pub fn adamw(isa: Isa, op: &AdamW<Array>) {
    in_pieces!(adamw_piece, isa, op.weight);
}

pub fn nesterov(isa: Isa, op: &Nesterov<Array>) {
    in_pieces!(nesterov_piece, isa, op.gradient);
}

pub fn sgd(isa: Isa, op: &Sgd<Array>) {
    in_pieces!(sgd_piece, isa, op.weight);
}

fn adamw_piece<T: State>(isa: Isa, op: AdamW<Array>, step: Step, piece: Range<usize>) {
    let (start, len) = ([piece.start], piece.len());
    let gradient = op.gradient.run::<T, 1>(start, len);
    let apply = |w: &mut [T], m: &mut [T], v: &mut [T]| {
        vectorized!(isa, move {
            for ((i, gradient), (w, (m, v))) in zip(zip(piece, gradient), zip(w, zip(m, v))) {
                let (next, noise) = (step.adamw(&op, [w.widen(), m.widen(), v.widen()], gradient.widen()), step.noise(i));
                *w = T::stochastic(next[0], noise[0]);
                *m = T::stochastic(next[1], noise[1]);
                *v = T::stochastic(next[2], noise[2]);
            }
        });
    };
    op.weight.update_run(start, len, |w| {
        op.first_moment.update_run(start, len, |m| op.second_moment.update_run(start, len, |v| apply(w, m, v)));
    });
}

fn nesterov_piece<T: State>(isa: Isa, op: Nesterov<Array>, step: Step, piece: Range<usize>) {
    let (start, len) = ([piece.start], piece.len());
    let apply = |g: &mut [T], m: &mut [T]| {
        vectorized!(isa, move {
            for (i, (g, m)) in zip(piece, zip(g, m)) {
                let [momentum, ahead] = step.nesterov(&op, m.widen(), g.widen());
                (*m, *g) = (T::stochastic(momentum, step.noise(i)[1]), T::nearest(ahead));
            }
        });
    };
    op.gradient.update_run(start, len, |g| op.momentum.update_run(start, len, |m| apply(g, m)));
}

fn sgd_piece<T: State>(isa: Isa, op: Sgd<Array>, step: Step, piece: Range<usize>) {
    let (start, len) = ([piece.start], piece.len());
    let direction = op.direction.run::<T, 1>(start, len);
    op.weight.update_run(start, len, |w: &mut [T]| {
        vectorized!(isa, move {
            for (i, (w, direction)) in zip(piece, zip(w, direction)) {
                *w = T::stochastic(step.descend(op.decay, w.widen(), direction.widen()), step.noise(i)[0]);
            }
        });
    });
}
