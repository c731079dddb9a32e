//! Moving tokens to their experts' rows, and back.

use fp8_core::abi::{Combine, CombineBackward, Dispatch};

use super::{cells, sum};
use crate::array::Array;
use crate::plain;

// x: [tokens, width], sources: [rows], the result: [rows, width]
pub fn dispatch(op: &Dispatch<Array>) {
    let out = plain(&op.outputs);
    for [row, i] in cells(out.dims()) {
        out.set([row, i], source(op, row).map_or_else(|filler| filler, |(t, weight)| weight * op.x.get([t, i])));
    }
}

/// A row's token and the factor on it, or else the value that fills the row.
pub fn source(op: &Dispatch<Array>, row: usize) -> Result<(usize, f32), f32> {
    let ([tokens, _], top_k) = (op.x.dims(), op.top_k as usize);
    match op.sources.index_below([row], tokens * top_k) {
        Some(assignment) => Ok((
            assignment / top_k,
            op.weights.map_or(1.0, |weights| weights.get([assignment / top_k, assignment % top_k])),
        )),
        None if op.sources.read::<i32, 1>([row]) < 0 => Err(0.0),
        None => Err(f32::NAN),
    }
}

// rows: [rows, width], slots and weights: [tokens, top_k], out: [tokens, width]
pub fn combine(op: &Combine<Array>) {
    let [_, top_k] = op.slots.dims();
    for [t, i] in cells(op.out.dims()) {
        let weight = |k| op.weights.map_or(1.0, |weights| weights.get([t, k]));
        let picked = sum(top_k, |k| weight(k) * slotted(&op.rows, &op.slots, [t, k], i));
        op.out.set([t, i], op.addend.map_or(0.0, |addend| addend.get([t, i])) + picked);
    }
}

pub fn combine_backward(op: &CombineBackward<Array>) {
    let [_, width] = op.rows.dims();
    for assignment @ [t, _] in cells(op.slots.dims()) {
        op.grad_weights
            .set(assignment, sum(width, |i| op.grad_out.get([t, i]) * slotted(&op.rows, &op.slots, assignment, i)));
    }
}

fn slotted(rows: &Array, slots: &Array, assignment: [usize; 2], column: usize) -> f32 {
    slots.index_below(assignment, rows.dims::<2>()[0]).map_or(f32::NAN, |row| rows.get([row, column]))
}
