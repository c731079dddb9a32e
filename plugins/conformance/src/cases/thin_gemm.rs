//! A GEMM with a thin term, as a layer with an adapter has it.

use fp8_core::abi::Gemm;
use fp8_core::{DType, Recipe};

use super::{List, by};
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
}

/// The forward pass has an addend, and in the `backward` pass the second factor is a transposed view.
fn check(rig: &mut Rig, recipe: Recipe, [m, n, k, rank]: [usize; 4], backward: bool) -> Checked {
    let product = if backward { recipe.products().input_gradient } else { recipe.products().forward };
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
