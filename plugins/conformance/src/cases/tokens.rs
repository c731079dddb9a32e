//! The ops that read indices from device memory: embeddings and the loss.

use fp8_core::abi::{CrossEntropy, Embedding, EmbeddingBackward};
use fp8_core::{DType, Recipe, ScaleRule, Unit};

use super::producers::{Destinations, e4m3};
use super::{FLOATS, List, Matrix, QuantizationSpec, by};
use crate::compare::Tolerance;
use crate::rig::Rig;

pub fn add(list: &mut List) {
    for dtype in FLOATS {
        embeddings(list, dtype);
        losses(list, dtype);
    }
    quantized_gradients(list);
}

/// Indices below `limit`, with its ends among them. If `stray`, also some outside.
pub fn indices(rig: &mut Rig, count: usize, limit: usize, stray: bool) -> Vec<i32> {
    let mut indices = rig.indices(count, limit);
    (indices[0], indices[count - 1]) = (0, limit as i32 - 1);
    if stray {
        indices[1..5].copy_from_slice(&[limit as i32, -1, i32::MAX, i32::MIN]);
    }
    indices
}

pub fn suffix(stray: bool) -> &'static str {
    if stray { "/out_of_range" } else { "" }
}

fn embeddings(list: &mut List, dtype: DType) {
    let shapes = [([3, 11, 8], false), ([300, 7, 130], false), ([40, 300, 576], false), ([9, 11, 136], true)];
    for (table_type, (shape, stray)) in FLOATS.into_iter().flat_map(|table| shapes.map(|shape| (table, shape))) {
        let [count, vocabulary, width] = shape;
        let variant = format!("{dtype}/{table_type}_table/{}{}", by(&shape), suffix(stray));
        list.add(format!("embedding/{variant}"), move |rig| {
            let tokens = indices(rig, count, vocabulary, stray);
            let (tokens, table) = (rig.integers(&[count], &tokens)?, rig.normal(table_type, &[vocabulary, width])?);
            let out = rig.output(dtype, &[count, width])?;
            rig.run(Embedding::new(&tokens, &table, &out))?;
            rig.compare("out", &out, Tolerance::EXACT)
        });
        list.add(format!("embedding_backward/{variant}"), move |rig| {
            let tokens = indices(rig, count, vocabulary, stray);
            let (tokens, grad_out) = (rig.integers(&[count], &tokens)?, rig.normal(dtype, &[count, width])?);
            let grad_table = rig.normal(table_type, &[vocabulary, width])?;
            rig.run(EmbeddingBackward::new(&tokens, &grad_out, &grad_table))?;
            rig.compare("grad_table", &grad_table, Tolerance::rounding(table_type))
        });
    }
}

fn losses(list: &mut List, dtype: DType) {
    let variants = [
        ("gradient", [3, 8], 0),
        ("gradient", [40, 130], 0),
        ("gradient", [9, 257], 3),
        ("gradient", [3, 49_152], 0),
        ("loss_only", [40, 136], 8),
        ("out_of_range", [9, 136], 0),
        ("far_from_zero", [9, 576], 0),
        ("non_finite", [9, 576], 0),
    ];
    for (variant, shape @ [tokens, classes], margin) in variants {
        list.add(format!("cross_entropy/{dtype}/{}/{variant}", by(&shape)), move |rig| {
            let shift = if variant == "far_from_zero" { 100.0 } else { 0.0 };
            let offset = |i: usize| if (i / classes).is_multiple_of(2) { shift } else { -2.0 * shift };
            let mut logits: Vec<f32> =
                rig.normals(tokens * classes).iter().zip(0..).map(|(x, i)| 3.0 * x + offset(i)).collect();
            let mut targets = indices(rig, tokens, classes, variant == "out_of_range");
            targets[tokens - 2] = -100;
            if variant == "non_finite" {
                // A NaN must show, and a class that is ruled out must not.
                (logits[classes + 77], logits[1]) = (f32::NAN, f32::NEG_INFINITY);
            }
            let (logits, targets) = (rig.matrix(dtype, shape, margin, &logits)?, rig.integers(&[tokens], &targets)?);
            let (losses, scale) = (rig.output(DType::F32, &[tokens])?, rig.scalar(0.37)?);
            let with_gradient = variant != "loss_only";
            rig.run(CrossEntropy::new(&logits, &targets, &losses).gradient_scale(with_gradient.then_some(&scale)))?;
            rig.compare("losses", &losses, Tolerance::rounding(DType::F32))?;
            rig.compare("logits", &logits, if with_gradient { Tolerance::rounding(dtype) } else { Tolerance::EXACT })
        });
    }
}

/// The quantized gradient is exactly that of the gradient that the same op leaves in the logits.
fn quantized_gradients(list: &mut List) {
    let exact_amax = Some(e4m3(Unit::BLOCK_1X128, ScaleRule::ANY));
    let any_scale = QuantizationSpec { rows: exact_amax, transposed: exact_amax, ..QuantizationSpec::default() };
    let [tilewise, delayed] = [Recipe::Tilewise, Recipe::Delayed].map(|recipe| Matrix::Gradient.spec(recipe));
    let cases = [
        ("any_scale", any_scale, DType::BF16, [131, 272], false),
        ("any_scale", any_scale, DType::BF16, [128, 256], true),
        ("any_scale", any_scale, DType::BF16, [9, 257], true),
        ("any_scale", any_scale, DType::F32, [9, 136], false),
        ("tilewise", tilewise, DType::BF16, [9, 17_000], false),
        ("delayed", delayed, DType::BF16, [131, 272], false),
    ];
    for (variant, spec, dtype, shape @ [tokens, classes], stray) in cases {
        list.add(format!("cross_entropy/quantized/{variant}/{dtype}/{}{}", by(&shape), suffix(stray)), move |rig| {
            let values: Vec<f32> = rig.normals(tokens * classes).iter().map(|x| 3.0 * x).collect();
            let mut targets = indices(rig, tokens, classes, stray);
            targets[tokens - 2] = -100;
            let (targets, scale) = (rig.integers(&[tokens], &targets)?, rig.scalar(0.37)?);
            let (gradient, logits) = (rig.input(dtype, &shape, &values)?, rig.input(dtype, &shape, &values)?);
            let (expected, losses) = (rig.output(DType::F32, &[tokens])?, rig.output(DType::F32, &[tokens])?);
            let quantized = Destinations::new(rig, &shape, spec)?;
            rig.run(CrossEntropy::new(&gradient, &targets, &expected).gradient_scale(&scale))?;
            rig.run(
                CrossEntropy::new(&logits, &targets, &losses).gradient_scale(&scale).outputs(quantized.outputs(None)),
            )?;
            rig.expect("losses", &losses, &rig.read(&expected)?, Tolerance::EXACT)?;
            quantized.expect(rig, &gradient)
        });
    }
}
