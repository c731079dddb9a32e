//! Ops on arrays of any shape and strides.

use std::iter::zip;

use fp8_core::DType;
use fp8_core::abi::{Add, Cast, Fill, Multiply};

use super::cells;
use crate::array::Array;

pub fn fill(op: &Fill<Array>) {
    for out in op.out.matrices() {
        for cell in cells(out.dims()) {
            if out.dtype() == DType::I32 { out.write(cell, op.value as i32) } else { out.set(cell, op.value as f32) }
        }
    }
}

pub fn cast(op: &Cast<Array>) {
    for (from, to) in zip(op.from.matrices(), op.to.matrices()) {
        for cell in cells(to.dims()) {
            if to.dtype() == DType::I32 {
                to.write::<i32, 2>(cell, from.read(cell))
            } else {
                to.set(cell, from.get(cell))
            }
        }
    }
}

pub fn add(op: &Add<Array>) {
    for ((a, b), out) in zip(zip(op.a.matrices(), op.b.matrices()), op.out.matrices()) {
        for cell in cells(out.dims()) {
            out.set(cell, a.get(cell) + b.get(cell));
        }
    }
}

pub fn multiply(op: &Multiply<Array>) {
    for (x, out) in zip(op.x.matrices(), op.out.matrices()) {
        for cell in cells(out.dims()) {
            let product = op.factor as f32 * x.get(cell);
            out.set(
                cell,
                if cell[0] == cell[1] && op.diagonal != 0.0 { product + op.diagonal as f32 } else { product },
            );
        }
    }
}
