//! To FP8 and back.

use std::iter::zip;

use fp8_core::abi::{Amax, Dequantize, Quantize};
use fp8_core::{Scale, Unit, larger_magnitude, round_to_bf16, widen_bf16};

use super::cells;
use crate::array::{Array, Quantized};

pub fn amax(op: &Amax<Array>) {
    raise(&op.amax, &op.x);
}

pub fn quantize(op: &Quantize<Array>) {
    let fixed_amax = op.outputs.fixed_amax.map(|amax| amax.scalar());
    for (x, quantized) in zip(op.x.matrices(), op.outputs.rows.iter().flat_map(Array::quantized_matrices)) {
        write_quantized(&x, &quantized, fixed_amax);
    }
    for (x, quantized) in zip(op.x.matrices(), op.outputs.transposed.iter().flat_map(Array::quantized_matrices)) {
        write_quantized(&x.transposed(), &quantized, fixed_amax);
    }
    if let Some(seen_amax) = &op.outputs.seen_amax {
        raise(seen_amax, &op.x);
    }
}

pub fn dequantize(op: &Dequantize<Array>) {
    for (x, out) in zip(op.x.quantized_matrices(), op.out.matrices()) {
        for cell in cells(out.dims()) {
            out.set(cell, value(&x, cell));
        }
    }
}

/// An element of a matrix that may be quantized.
pub fn element(x: &Array, cell: [usize; 2]) -> f32 {
    x.quantized().map_or_else(|| x.get(cell), |x| value(&x, cell))
}

/// What an element of a quantized matrix stands for.
pub fn value(x: &Quantized, [row, column]: [usize; 2]) -> f32 {
    let [height, width] = x.unit_size();
    x.format.decode(x.codes.read([row, column])) * x.scale([row / height, column / width])
}

fn write_quantized(x: &Array, quantized: &Quantized, fixed_amax: Option<f32>) {
    let ([rows, columns], [height, width]) = (x.dims(), quantized.written_unit_size());
    quantized.clear_padding();
    for block in cells([rows.div_ceil(height), columns.div_ceil(width)]) {
        let (top, left) = (block[0] * height, block[1] * width);
        let members = || cells([height.min(rows - top), width.min(columns - left)]).map(|[i, j]| [top + i, left + j]);

        let amax = members().map(|cell| as_bf16(x, cell)).fold(0.0, larger_magnitude);
        let amax = fixed_amax.filter(|_| quantized.scaling.unit == Unit::TENSOR && amax.is_finite()).unwrap_or(amax);
        let scale = Scale::new(amax, quantized.format, quantized.scaling.rule);
        quantized.set_scale(block, scale.stored);
        for cell in members() {
            quantized.codes.write(cell, quantized.format.encode(as_bf16(x, cell) * scale.multiplier));
        }
    }
}

fn raise(amax: &Array, x: &Array) {
    amax.set_scalar(cells(x.dims()).map(|cell| as_bf16(x, cell)).fold(amax.scalar(), larger_magnitude));
}

pub fn as_bf16(x: &Array, cell: [usize; 2]) -> f32 {
    widen_bf16(round_to_bf16(x.get(cell)))
}
