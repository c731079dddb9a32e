//! The gradient's norm, and AdamW.

use std::iter::zip;
use std::ops::Range;

use fp8_core::abi::{AdamW, SumSquares};
use fp8_core::{DType, round_stochastically, widen_bf16};
use rayon::prelude::*;

use super::isa::{Isa, vectorized};
use super::math::dot;
use super::runs::load;
use super::tasks::{GRAIN, par_pieces, with_scratch};
use crate::array::{Array, Number};
use crate::reference::Step;

pub fn sum_squares(isa: Isa, op: &SumSquares<Array>) {
    let [len] = op.x.dims();
    let of_piece = |piece: Range<usize>| {
        with_scratch([piece.len()], |[values]| {
            load(isa, &op.x, [piece.start], values);
            f64::from(vectorized!(isa, dot(values, values)))
        })
    };
    let partials: Vec<f64> = par_pieces(len, GRAIN).map(of_piece).collect();
    op.sum.set_scalar(op.sum.scalar() + partials.iter().sum::<f64>() as f32);
}

pub fn adamw(isa: Isa, op: &AdamW<Array>) {
    let (Some(step), [len]) = (Step::new(op), op.weight.dims()) else { return };
    par_pieces(len, GRAIN).for_each(|piece| match op.weight.dtype() {
        DType::BF16 => update(isa, op, step, piece, widen_bf16, round_stochastically),
        _ => update(isa, op, step, piece, |value| value, |value, _| value),
    });
}

fn update<T: Number>(
    isa: Isa,
    op: &AdamW<Array>,
    step: Step,
    piece: Range<usize>,
    widen: impl Fn(T) -> f32,
    round: impl Fn(f32, u16) -> T,
) {
    let (start, len) = ([piece.start], piece.len());
    let gradient = op.gradient.run::<T, 1>(start, len);
    let apply = |w: &mut [T], m: &mut [T], v: &mut [T]| {
        vectorized!(isa, move {
            for ((i, &gradient), (w, (m, v))) in zip(zip(piece, gradient), zip(w, zip(m, v))) {
                let (next, noise) = (step.update([widen(*w), widen(*m), widen(*v)], widen(gradient)), step.noise(i));
                (*w, *m, *v) = (round(next[0], noise[0]), round(next[1], noise[1]), round(next[2], noise[2]));
            }
        });
    };
    op.weight.update_run(start, len, |w| {
        op.first_moment.update_run(start, len, |m| op.second_moment.update_run(start, len, |v| apply(w, m, v)));
    });
}
