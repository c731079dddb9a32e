//! Ops that treat each element alone.

use std::iter::zip;

use fp8_core::abi::{Add, Cast, Dequantize, Fill, Multiply};
use rayon::prelude::*;

use super::Isa;
use super::runs::{add_scaled, decode, load, store};
use super::tasks::{GRAIN, for_bands, par_pieces, with_scratch};
use crate::array::Array;

pub fn fill(isa: Isa, op: &Fill<Array>) {
    for_runs([op.out], |[out], start, [values, _]| {
        values.fill(op.value as f32);
        store(isa, out, start, values);
    });
}

pub fn cast(isa: Isa, op: &Cast<Array>) {
    for_runs([op.from, op.to], |[from, to], start, [values, _]| {
        load(isa, from, start, values);
        store(isa, to, start, values);
    });
}

pub fn add(isa: Isa, op: &Add<Array>) {
    for_runs([op.a, op.b, op.out], |[a, b, out], start, [sums, values]| {
        load(isa, a, start, sums);
        load(isa, b, start, values);
        add_scaled(isa, sums, 1.0, values);
        store(isa, out, start, sums);
    });
}

pub fn multiply(isa: Isa, op: &Multiply<Array>) {
    let factor = op.factor as f32;
    for_runs([op.x, op.out], |[x, out], start, [values, _]| {
        load(isa, x, start, values);
        values.iter_mut().for_each(|value| *value *= factor);
        store(isa, out, start, values);
    });
    for (x, out) in zip(op.x.matrices(), op.out.matrices()).filter(|_| op.diagonal != 0.0) {
        let [rows, columns] = out.dims();
        (0..rows.min(columns)).for_each(|i| out.set([i, i], factor * x.get([i, i]) + op.diagonal as f32));
    }
}

pub fn dequantize(isa: Isa, op: &Dequantize<Array>) {
    for (x, out) in zip(op.x.quantized_matrices(), op.out.matrices()) {
        for_runs_of_matrix(out.dims(), |start, [values, _]| {
            decode(isa, &x, start, values);
            store(isa, &out, start, values);
        });
    }
}

/// Cuts arrays of one shape into matrices, and gives `task` each run's start and two scratch slices of its length.
fn for_runs<const N: usize>(arrays: [Array; N], task: impl Fn(&[Array; N], [usize; 2], [&mut [f32]; 2]) + Sync) {
    let packed = arrays.iter().all(Array::is_packed);
    let stacks = arrays.map(|array| if packed { vec![array.flattened()] } else { array.matrices() });
    par_pieces(stacks[0].len(), GRAIN.div_ceil(stacks[0][0].dims::<2>().iter().product())).for_each(|indices| {
        for matrices in indices.map(|index| std::array::from_fn(|array| stacks[array][index])) {
            let task = |start, scratch: [&mut [f32]; 2]| task(&matrices, start, scratch);
            for_runs_of_matrix(matrices[0].dims(), task);
        }
    });
}

fn for_runs_of_matrix([rows, columns]: [usize; 2], task: impl Fn([usize; 2], [&mut [f32]; 2]) + Sync) {
    par_pieces(columns, GRAIN).for_each(|columns| {
        for_bands([rows, columns.len()], |band| {
            with_scratch([columns.len(); 2], |[a, b]| band.for_each(|row| task([row, columns.start], [a, b])));
        });
    });
}
