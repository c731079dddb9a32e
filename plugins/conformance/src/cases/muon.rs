//! What Newton-Schulz and QK-clip are made of.

use fp8_core::DType;
use fp8_core::abi::{Gemm, HeadMaxima, Normalize};

use super::{List, by};
use crate::compare::Tolerance;
use crate::rig::{Checked, Rig};

pub fn add(list: &mut List) {
    let types = [[DType::BF16, DType::F16], [DType::F32, DType::BF16]];
    for ([from, to], shape) in types.into_iter().flat_map(|types| [[3, 20_000], [2, 131]].map(|shape| (types, shape))) {
        list.add(format!("normalize/{from}_to_{to}/{}", by(&shape)), move |rig| {
            // The first row is all zeros, as the gradient of an expert without tokens is.
            let values = [vec![0.0; shape[1]], rig.normals((shape[0] - 1) * shape[1])].concat();
            let (x, out) = (rig.input(from, &shape, &values)?, rig.output(to, &shape)?);
            rig.run(Normalize::new(&x, &out).factor(1.2).epsilon(1e-7))?;
            rig.compare("out", &out, Tolerance::rounding(to))
        });
    }
    list.add("head_maxima/2x3x1500", |rig| {
        let mut values = rig.normals(2 * 3 * 1500);
        (values[7], values[2 * 3 * 1500 - 1]) = (f32::NAN, 9.0);
        let log_sum_exp = rig.input(DType::F32, &[2, 3, 1500], &values)?;
        let maxima = rig.input(DType::F32, &[3], &[0.0, 50.0, 1.0])?;
        rig.run(HeadMaxima::new(&log_sum_exp, &maxima).factor(0.5))?;
        rig.compare("maxima", &maxima, Tolerance::EXACT)
    });
    // Hopper computes half of a result whose side is a multiple of 256.
    for (dtype, sizes @ [_, side, _]) in [
        (DType::F16, [2, 512, 128]),
        (DType::BF16, [2, 128, 128]),
        (DType::F16, [3, 768, 256]),
        (DType::BF16, [1, 512, 128]),
    ] {
        for (name, is_tall) in [("wide", false), ("tall", true)] {
            let name = format!("gemm/{dtype}/symmetric/{name}/{}", by(&sizes));
            list.push(name, side > 512 || side > 128 && dtype == DType::BF16, move |rig| {
                gram(rig, dtype, sizes, is_tall)
            });
        }
    }
    for (dtype, count, side) in [(DType::F16, 2, 256), (DType::BF16, 3, 128), (DType::F16, 3, 768)] {
        let name = format!("gemm/{dtype}/symmetric/quadratic/{count}x{side}");
        list.push(name, side > 256, move |rig| quadratic(rig, dtype, count, side));
    }
}

/// A polynomial in each of a stack of symmetric matrices, whose three terms are about as large as each other.
fn quadratic(rig: &mut Rig, dtype: DType, count: usize, side: usize) -> Checked {
    let entry = |index: usize| {
        let (matrix, row, column) = (index / side / side, index / side % side, index % side);
        (((row * column + row + column + matrix) * 7919 % 257) as f32 - 128.0) / 1024.0
    };
    let x = rig.input(dtype, &[count * side, side], &Vec::from_iter((0..count * side * side).map(entry)))?;
    let table: Vec<_> = (0..count).flat_map(|matrix| [(matrix * side) as i32, side as i32]).collect();
    let (groups, out) = (rig.integers(&[count, 2], &table)?, rig.output(dtype, &[count * side, side])?);
    let stack = x.reshape(&[count, side, side])?;
    rig.run(Gemm::new(&x, &stack, &out).groups(&groups).symmetric(true).linear(-3.35).diagonal(3.4445))?;
    rig.compare("out", &out, Tolerance::rounding_twice(dtype).at_least(if dtype == DType::F16 { 3e-3 } else { 2e-2 }))
}

/// The Gram matrix of each of a stack: that of its rows, added to the result, or of its columns if it `is_tall`.
fn gram(rig: &mut Rig, dtype: DType, [count, side, depth]: [usize; 3], is_tall: bool) -> Checked {
    let [rows, columns] = if is_tall { [depth, side] } else { [side, depth] };
    let table: Vec<_> = (0..count).flat_map(|matrix| [(matrix * rows) as i32, rows as i32]).collect();
    let (groups, x) = (rig.integers(&[count, 2], &table)?, rig.normal(dtype, &[count * rows, columns])?);
    let (out, [a, b]) = match is_tall {
        true => (rig.output(dtype, &[count, side, side])?, [x.transpose(0, 1)?, x.transpose(0, 1)?]),
        false => (rig.normal(dtype, &[count * side, side])?, [x.clone(), x.reshape(&[count, rows, columns])?]),
    };
    rig.run(Gemm::new(&a, &b, &out).groups(&groups).symmetric(true).accumulate(!is_tall))?;
    rig.compare("out", &out, Tolerance::rounding_twice(dtype).at_least(if dtype == DType::F16 { 3e-3 } else { 2e-2 }))
}
