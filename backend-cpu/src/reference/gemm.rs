//! `out = a bᵀ`.

use fp8_core::abi::Gemm;

use super::{cells, quantize, sum};
use crate::array::Array;

// a: [m, k], b: [n, k], out: [m, n]
pub fn gemm(op: &Gemm<Array>) {
    let (a, b) = (rows(&op.a), rows(&op.b));
    let addend = if op.accumulate.is_set() { Some(op.out) } else { op.addend };
    for [i, j] in cells(op.out.dims()) {
        let dot = sum(a[i].len(), |k| a[i][k] * b[j][k]);
        op.out.set([i, j], dot + addend.map_or(0.0, |addend| addend.get([i, j])));
    }
}

fn rows(operand: &Array) -> Vec<Vec<f32>> {
    let ([rows, columns], quantized) = (operand.dims(), operand.quantized());
    let value = |cell| quantized.as_ref().map_or_else(|| operand.get(cell), |operand| quantize::value(operand, cell));
    (0..rows).map(|row| (0..columns).map(|column| value([row, column])).collect()).collect()
}
