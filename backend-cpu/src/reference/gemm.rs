//! `out = a bᵀ`.

use fp8_core::abi::Gemm;

use super::{cells, quantize, sum};
use crate::array::Array;

// a: [m, k], b: [n, k], out: [m, n]
pub fn gemm(op: &Gemm<Array>) {
    let terms: Vec<_> = factors(op).map(|pair| pair.each_ref().map(rows)).collect();
    let addend = if op.accumulate.is_set() { Some(op.out) } else { op.addend };
    for [i, j] in cells(op.out.dims()) {
        let dot: f32 = terms.iter().map(|[a, b]| sum(a[i].len(), |k| a[i][k] * b[j][k])).sum();
        op.out.set([i, j], dot + addend.map_or(0.0, |addend| addend.get([i, j])));
    }
}

/// The operands of the GEMM, and those of any thin term.
pub fn factors(op: &Gemm<Array>) -> impl Iterator<Item = [Array; 2]> {
    [[op.a, op.b]].into_iter().chain(op.thin_a.zip(op.thin_b).map(<[_; 2]>::from))
}

fn rows(operand: &Array) -> Vec<Vec<f32>> {
    let ([rows, columns], quantized) = (operand.dims(), operand.quantized());
    let value = |cell| quantized.as_ref().map_or_else(|| operand.get(cell), |operand| quantize::value(operand, cell));
    (0..rows).map(|row| (0..columns).map(|column| value([row, column])).collect()).collect()
}
