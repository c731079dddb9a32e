//! The ops that read indices from device memory: embeddings, RoPE and the loss.

use fp8_core::DType;
use fp8_core::abi::{Cast, CrossEntropy, Embedding, EmbeddingBackward, Rope};

use super::{FLOATS, List, by};
use crate::compare::Tolerance;
use crate::rig::Rig;

pub fn add(list: &mut List) {
    for dtype in FLOATS {
        embeddings(list, dtype);
        rotations(list, dtype);
        losses(list, dtype);
    }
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

fn rotations(list: &mut List, dtype: DType) {
    const POSITIONS: usize = 19;
    for shape @ [tokens, heads, size] in [[7, 3, 6], [40, 6, 16], [38, 12, 64], [7, 5, 128]] {
        for variant in ["forward", "inverse", "interleaved", "positions", "out_of_range"] {
            list.add(format!("rope/{dtype}/{}/{variant}", by(&shape)), move |rig| {
                let angles = rig.normals(POSITIONS * size / 2);
                let table: Vec<f32> = angles.iter().flat_map(|angle| [angle.cos(), angle.sin()]).collect();
                let table = rig.input(DType::F32, &[POSITIONS, size / 2, 2], &table)?;
                // The queries and keys of a packed projection, without its values.
                let x = rig.normal(dtype, &[tokens, heads + 2, size])?.slice(1, 0..heads)?;
                let positions = indices(rig, tokens, POSITIONS, variant == "out_of_range");
                let positions = rig.integers(&[tokens], &positions)?;
                let op = Rope::new(&x, &table).inverse(variant == "inverse").interleaved(variant == "interleaved");
                rig.run(op.positions(matches!(variant, "positions" | "out_of_range").then_some(&positions)))?;
                rig.compare("x", &x, Tolerance::rounding(dtype))
            });
        }
    }
    // Latent attention rotates the end of each query, and copies its one rotated key to the end of every head.
    list.add(format!("rope/{dtype}/latent"), move |rig| {
        let (table, x) = (rig.normal(DType::F32, &[POSITIONS, 32, 2])?, rig.normal(dtype, &[7, 3 * 192 + 64])?);
        let q = x.slice(1, 0..3 * 192)?.reshape(&[7, 3, 192])?.slice(2, 128..192)?;
        let (key, keys) = (x.slice(1, 3 * 192..3 * 192 + 64)?.reshape(&[7, 1, 64])?, rig.output(dtype, &[7, 3, 192])?);
        rig.run(Rope::new(&q, &table).interleaved(true))?;
        rig.run(Rope::new(&key, &table).interleaved(true))?;
        rig.run(Cast::new(&key.broadcast(1, 3)?, &keys.slice(2, 128..192)?))?;
        rig.compare("x", &x, Tolerance::rounding(dtype))?;
        rig.compare("keys", &keys, Tolerance::rounding(dtype))
    });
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
