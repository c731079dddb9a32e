//! The statistics of a quantized matrix.

use fp8_core::abi::Inspect;
use fp8_core::{DType, Quantization, Recipe};
use fp8_host::Tensor;

use super::{FLOATS, List, Matrix, by};
use crate::compare::Tolerance;
use crate::groups::{Groups, within_groups};
use crate::rig::{Checked, Rig, transposed};

pub fn add(list: &mut List) {
    let operands = [
        (Recipe::Tensorwise, Matrix::Gradient, DType::BF16, &[3, 130][..]),
        (Recipe::Rowwise, Matrix::Input, DType::BF16, &[131, 160]),
        (Recipe::Tilewise, Matrix::Gradient, DType::BF16, &[131, 136]),
        (Recipe::Tilewise, Matrix::Weight, DType::F32, &[2, 35, 130]),
        (Recipe::Mxfp8, Matrix::Weight, DType::BF16, &[2, 40, 72]),
    ];
    for (recipe, matrix, dtype, shape) in operands {
        let spec = matrix.spec(recipe);
        for (side, how) in [("rows", spec.rows), ("transposed", spec.transposed)] {
            let (Some(how), name) = (how, format!("inspect/{recipe}/{}/{side}", matrix.name())) else { continue };
            let turned = side == "transposed";
            list.add(format!("{name}/{dtype}/{}", by(shape)), move |rig| uneven(rig, dtype, shape, how, turned, None));
            if matrix != Matrix::Weight {
                const SHAPE: &[usize] = &[Groups::UNEVEN.rows(), 40];
                let how = within_groups(how, turned);
                list.add(format!("{name}/groups"), move |rig| {
                    uneven(rig, dtype, SHAPE, how, turned, Some(Groups::UNEVEN))
                });
            }
        }
    }
    for (dtype, planted) in FLOATS.into_iter().flat_map(|dtype| [-9.0, f32::NAN, f32::INFINITY].map(|x| (dtype, x))) {
        list.add(format!("inspect/no_image/{dtype}/{planted}"), move |rig| {
            let values = [rig.normals(300), vec![planted], rig.normals(89)].concat();
            let (x, amax, sums) = (rig.matrix(dtype, [3, 130], 1, &values)?, rig.scalar(5.0)?, start(rig)?);
            rig.run(Inspect::new(&x, &amax, &sums))?;
            rig.expect("amax", &amax, &[planted.abs()], Tolerance::EXACT)?;
            rig.expect("sums", &sums, &[1.0], Tolerance::EXACT)
        });
    }
    list.add("inspect/known_answer", |rig| {
        let Some(how) = Matrix::Input.spec(Recipe::Mxfp8).rows else { return Ok(()) };
        // With a scale of 1, the largest value of the format is its own quantized copy.
        let largest = how.role.format(rig.device().info().flavor).largest();
        let quantized = rig.quantized(&[1, 5], how, &[largest, -largest, 0.0, 0.0, 16.0])?;
        let x = rig.input(DType::BF16, &[1, 5], &[largest, -largest - 32.0, 0.0, 0.5, 17.0])?;
        let (amax, sums) = (rig.scalar(0.0)?, start(rig)?);
        rig.run(Inspect::new(&x, &amax, &sums).image(&quantized))?;
        let signal = largest.powi(2) + (largest + 32.0).powi(2) + 0.25 + 289.0;
        rig.expect("sums", &sums, &[4.0, 1.0, 1.0, signal, 1025.25].map(|sum| sum + 1.0), Tolerance::EXACT)
    });
}

/// Sums that hold something already.
fn start(rig: &mut Rig) -> Checked<Tensor> {
    rig.input(DType::F32, &[5], &[1.0; 5])
}

/// Some values are so small that they flush, and the quantized tensor is of values that have since grown by a tenth.
fn uneven(
    rig: &mut Rig,
    dtype: DType,
    shape: &[usize],
    how: Quantization,
    turned: bool,
    groups: Option<Groups>,
) -> Checked {
    let (last, mut quantized_shape) = (shape.len() - 1, shape.to_vec());
    let mut values = match groups {
        Some(groups) => groups.uneven(rig, shape[last]),
        None => rig.uneven([shape[..last].iter().product(), shape[last]]),
    };
    values.iter_mut().step_by(7).for_each(|value| *value *= 1e-11);
    let x = rig.input(dtype, shape, &values.iter().map(|value| value * 1.1).collect::<Vec<_>>())?;
    if turned {
        values = transposed(&values, [shape[last - 1], shape[last]]);
        quantized_shape.swap(last - 1, last);
    }
    let quantized =
        rig.quantized_in_groups(&quantized_shape, how, &values, groups.map(|groups| (groups, turned.into())))?;
    let (amax, sums, table) = (rig.scalar(0.5)?, start(rig)?, groups.map(|groups| groups.upload(rig)).transpose()?);
    rig.run(Inspect::new(&x, &amax, &sums).image(&quantized).transposed(turned).groups(table.as_ref()))?;
    rig.compare("amax", &amax, Tolerance::EXACT)?;
    rig.compare("counts", &sums.slice(0, 0..3)?, Tolerance::EXACT)?;
    rig.compare("energies", &sums.slice(0, 3..5)?, Tolerance::rounding(DType::F32).at_most(0.0))
}
