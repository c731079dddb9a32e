//! What quantizing has done to a matrix.

use std::iter::zip;

use fp8_core::abi::Inspect;
use fp8_core::larger_magnitude;

use super::cells;
use super::quantize::{as_bf16, value};
use crate::array::Array;

/// By this factor a value must exceed its quantized copy to count as saturated, so that the rounding of a scale does
/// not.
pub const BEYOND: f32 = 1.0 + 1.0 / 128.0;

pub fn inspect(op: &Inspect<Array>) {
    let (matrices, mut sums) = (op.x.matrices(), [0.0; 5]);
    let values = matrices.iter().flat_map(|x| cells(x.dims()).map(|cell| as_bf16(x, cell)));
    op.amax.set_scalar(values.fold(op.amax.scalar(), larger_magnitude));
    for (matrix, quantized) in zip(&matrices, op.image.iter().flat_map(Array::quantized_matrices)) {
        let matrix = if op.transposed.is_set() { matrix.transposed() } else { *matrix };
        for cell in cells(matrix.dims()) {
            let (x, q) = (as_bf16(&matrix, cell), value(&quantized, cell));
            let at_limit = quantized.format.decode(quantized.codes.read(cell)).abs() == quantized.format.largest();
            let counts = [x != 0.0, at_limit && x.abs() > q.abs() * BEYOND, x != 0.0 && q == 0.0];
            let terms = counts.map(f64::from).into_iter().chain([x, x - q].map(|term| f64::from(term).powi(2)));
            zip(&mut sums, terms).for_each(|(sum, term)| *sum += term);
        }
    }
    add_sums(op, sums);
}

pub fn add_sums(op: &Inspect<Array>, sums: [f64; 5]) {
    zip(0.., sums).for_each(|(index, sum)| op.sums.set([index], op.sums.get([index]) + sum as f32));
}
