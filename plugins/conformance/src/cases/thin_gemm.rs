//! A GEMM with a thin term, as a layer with an adapter has it, and that term's backward pass.

use fp8_core::abi::{Gemm, ThinBackward};
use fp8_core::{DType, Recipe};

use super::{List, Matrix, by};
use crate::compare::Tolerance;
use crate::rig::{Checked, Rig};

pub fn add(list: &mut List) {
    // Each is the rows, the columns, the depth and the rank.
    let problems = [
        (Recipe::Tilewise, [144, 392, 272, 48], false),
        (Recipe::Tilewise, [144, 136, 144, 16], true),
        (Recipe::Rowwise, [272, 520, 144, 136], false),
        (Recipe::Bf16, [40, 264, 72, 72], true),
        (Recipe::Tensorwise, [19, 30, 32, 3], false),
    ];
    for (recipe, sizes, backward) in problems {
        let name = format!("gemm/{recipe}/thin/{}/{}", if backward { "input_gradient" } else { "forward" }, by(&sizes));
        list.push(name, recipe != Recipe::Tilewise, move |rig| check(rig, recipe, sizes, backward));
    }
    for (dtype, sizes) in [(DType::F32, [300, 584, 16]), (DType::BF16, [33, 72, 8]), (DType::F32, [20, 30, 24])] {
        list.add(format!("thin_backward/{dtype}/{}", by(&sizes)), move |rig| gradients(rig, dtype, sizes));
    }
}

/// The matrices are columns of wider ones, as those of one module among several are. `grad_b` has this `dtype`.
fn gradients(rig: &mut Rig, dtype: DType, [m, n, rank]: [usize; 3]) -> Checked {
    let mut matrix = |shape: [usize; 2]| {
        let values = rig.normals(shape[0] * shape[1]);
        rig.matrix(DType::BF16, shape, 8, &values)
    };
    let (grad_out, a, b) = (matrix([m, n])?, matrix([m, rank])?, matrix([n, rank])?);
    let (grad_a, grad_b) = (rig.output_matrix(DType::BF16, [m, rank], 8)?, rig.normal(dtype, &[n, rank])?);
    rig.run(ThinBackward::new(&grad_out, &a, &b, &grad_a, &grad_b))?;
    rig.compare("grad_a", &grad_a, Tolerance::rounding(DType::BF16))?;
    rig.compare(
        "grad_b",
        &grad_b,
        Tolerance::rounding_twice(dtype).at_least(if dtype == DType::BF16 { 2e-2 } else { 1e-4 }),
    )
}

/// The forward pass has an addend, and in the `backward` pass the second factor is a transposed view.
fn check(rig: &mut Rig, recipe: Recipe, [m, n, k, rank]: [usize; 4], backward: bool) -> Checked {
    let products = Matrix::Input.on(&rig.tested).products(recipe);
    let product = if backward { products.input_gradient } else { products.forward };
    let mut operand = |rows: usize, side: usize| {
        let values = rig.normals(rows * k);
        match product {
            Some(product) => rig.quantized(&[rows, k], [product.a, product.b][side], &values),
            None => rig.input(DType::BF16, &[rows, k], &values),
        }
    };
    let (a, b) = (operand(m, 0)?, operand(n, 1)?);
    let (thin_a, out) = (rig.normal(DType::BF16, &[m, rank])?, rig.output(DType::BF16, &[m, n])?);
    let (thin_b, addend) = match backward {
        true => (rig.normal(DType::BF16, &[rank, n])?.transpose(0, 1)?, None),
        false => (rig.normal(DType::BF16, &[n, rank])?, Some(rig.normal(DType::BF16, &[m, n])?)),
    };
    let op = Gemm::new(&a, &b, &out).fast_accumulation(product.is_some_and(|product| product.fast_accumulation));
    rig.run(op.thin_a(&thin_a).thin_b(&thin_b).addend(addend.as_ref()))?;
    rig.compare("out", &out, Tolerance::rounding_twice(DType::BF16).at_least(2e-2))
}
