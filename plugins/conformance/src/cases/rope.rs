//! RoPE, alone or after QK-norm, and the backward pass of both.

use fp8_core::abi::{Cast, NormRope, Rope, RopeBackward};
use fp8_core::{DType, Recipe};
use fp8_host::Tensor;

use super::producers::Destinations;
use super::tokens::indices;
use super::{FLOATS, List, Matrix, by};
use crate::compare::Tolerance;
use crate::rig::{Checked, Rig};

const POSITIONS: usize = 19;
const EPSILON: f64 = 1e-2;

/// A packed projection, `[tokens, query heads + 2 * key heads, size]`.
#[derive(Clone, Copy)]
struct Projection {
    dtype: DType,
    /// Tokens, query heads, key heads and their size.
    shape: [usize; 4],
    /// Without them the tokens count through the table. With them, whether some are out of its range.
    positions: Option<bool>,
    /// Only the first half of each head is rotated.
    half: bool,
}

const fn projection(shape: [usize; 4], positions: Option<bool>) -> Projection {
    Projection { dtype: DType::BF16, shape, positions, half: false }
}

/// Some have a tile with both keys and values, and the last two are not for the fused kernels.
const PROJECTIONS: [Projection; 10] = [
    projection([133, 2, 1, 128], None),
    projection([256, 1, 1, 128], None),
    projection([38, 4, 1, 64], Some(false)),
    projection([9, 3, 3, 32], Some(true)),
    projection([40, 4, 2, 16], Some(false)),
    projection([9, 2, 1, 256], Some(false)),
    Projection { half: true, ..projection([10, 3, 1, 128], Some(false)) },
    Projection { half: true, ..projection([7, 2, 1, 32], Some(true)) },
    projection([7, 2, 1, 24], None),
    Projection { dtype: DType::F32, ..projection([7, 2, 1, 16], Some(false)) },
];

pub fn add(list: &mut List) {
    FLOATS.into_iter().for_each(|dtype| rotations(list, dtype));
    for projection in PROJECTIONS {
        list.add(format!("norm_rope/{}", projection.name()), move |rig| projection.forward(rig));
        for (variant, normed) in [("alone", false), ("normed", true)] {
            let others = [Recipe::Bf16, Recipe::Tensorwise, Recipe::Delayed, Recipe::Rowwise, Recipe::Mxfp8];
            let others = others.into_iter().filter(|_| normed && projection.shape[3] == 64);
            for recipe in others.chain([Recipe::Tilewise]) {
                let name = format!("rope_backward/{variant}/{recipe}/{}", projection.name());
                list.add(name, move |rig| projection.backward(rig, [normed, false], recipe));
            }
            if projection.positions != Some(true) {
                let name = format!("rope_backward/{variant}/bias/{}", projection.name());
                list.add(name, move |rig| projection.backward(rig, [normed, true], Recipe::Tilewise));
            }
        }
    }
}

fn table(rig: &mut Rig, size: usize) -> Checked<Tensor> {
    let angles = rig.normals(POSITIONS * size / 2);
    let table: Vec<f32> = angles.iter().flat_map(|angle| [angle.cos(), angle.sin()]).collect();
    rig.input(DType::F32, &[POSITIONS, size / 2, 2], &table)
}

fn rotations(list: &mut List, dtype: DType) {
    for shape @ [tokens, heads, size] in [[7, 3, 6], [40, 6, 16], [38, 12, 64], [7, 5, 128]] {
        for variant in ["forward", "inverse", "interleaved", "positions", "out_of_range"] {
            list.add(format!("rope/{dtype}/{}/{variant}", by(&shape)), move |rig| {
                let table = table(rig, size)?;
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

/// The rows of `plain` have been added to `sums`. In BF16, their sum may have been rounded before that.
fn expect_sums(rig: &Rig, sums: &Tensor, mut before: Vec<f32>, plain: &Tensor) -> Checked {
    for row in rig.read(plain)?.chunks(before.len()) {
        before.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
    let rounded = if sums.dtype() == DType::BF16 { 1e-2 } else { 0.0 };
    rig.expect("grad_bias", sums, &before, Tolerance::rounding(sums.dtype()).at_least(rounded).cancelling())
}

impl Projection {
    fn name(self) -> String {
        let positions = self.positions.map_or("", |stray| if stray { "/out_of_range" } else { "/positions" });
        format!("{}/{}{positions}{}", self.dtype, by(&self.shape), if self.half { "/half" } else { "" })
    }

    fn heads(self, rig: &mut Rig) -> Checked<Tensor> {
        let [tokens, queries, keys, size] = self.shape;
        let values = rig.uneven([tokens, (queries + 2 * keys) * size]);
        rig.input(self.dtype, &[tokens, queries + 2 * keys, size], &values)
    }

    fn table(self, rig: &mut Rig) -> Checked<Tensor> {
        table(rig, if self.half { self.shape[3] / 2 } else { self.shape[3] })
    }

    fn positions(self, rig: &mut Rig) -> Checked<Option<Tensor>> {
        let positions = self.positions.map(|stray| indices(rig, self.shape[0], POSITIONS, stray));
        positions.map(|positions| rig.integers(&[positions.len()], &positions)).transpose()
    }

    /// Near one, as a norm's is, and BF16 or f32 whatever the activations are.
    fn weight(self, rig: &mut Rig) -> Checked<Tensor> {
        let values: Vec<f32> = rig.normals(2 * self.shape[3]).iter().map(|value| 1.0 + value / 4.0).collect();
        rig.input(FLOATS[self.shape[0] % 2], &[2, self.shape[3]], &values)
    }

    /// What lies between the norm and the rotation may be rounded too.
    fn tolerance(self) -> Tolerance {
        Tolerance::rounding(self.dtype).at_least(if self.dtype == DType::BF16 { 2e-2 } else { 0.0 })
    }

    fn forward(self, rig: &mut Rig) -> Checked {
        let [tokens, queries, keys, size] = self.shape;
        let (x, out) =
            (self.heads(rig)?.slice(1, 0..queries + keys)?, rig.output(self.dtype, &[tokens, queries + keys, size])?);
        let (weight, table, positions) = (self.weight(rig)?, self.table(rig)?, self.positions(rig)?);
        let op = NormRope::new(&x, &weight, &table, &out).query_heads(queries as u64).epsilon(EPSILON);
        rig.run(op.positions(positions.as_ref()))?;
        rig.compare("out", &out, self.tolerance())
    }

    /// With the plain output and without. Both times the quantized ones must be exactly those of that output.
    fn backward(self, rig: &mut Rig, [normed, biased]: [bool; 2], recipe: Recipe) -> Checked {
        let ([tokens, queries, keys, size], spec) = (self.shape, Matrix::Gradient.spec(recipe));
        let (grad_out, x) = (self.heads(rig)?, self.heads(rig)?.slice(1, 0..queries + keys)?);
        let (weight, table, positions) = (self.weight(rig)?, self.table(rig)?, self.positions(rig)?);
        let (grad_weight, plain) = (self.weight(rig)?, rig.output(self.dtype, &[tokens, (queries + 2 * keys) * size])?);
        let mut op =
            RopeBackward::new(&grad_out, &table).rotated_heads((queries + keys) as u64).positions(positions.as_ref());
        if normed {
            op = op.x(&x).weight(&weight).grad_weight(&grad_weight).query_heads(queries as u64).epsilon(EPSILON);
        }
        let grad_bias = biased.then(|| rig.normal(weight.dtype(), &plain.shape()[1..])).transpose()?;
        let op = op.grad_bias(grad_bias.as_ref());
        for wanted in [Some(&plain), None].into_iter().take(if recipe.is_fp8() { 2 } else { 1 }) {
            let quantized = Destinations::new(rig, &plain.shape(), spec)?;
            let before = grad_bias.as_ref().map(|sums| rig.read(sums)).transpose()?;
            rig.run(op.outputs(quantized.outputs(wanted)))?;
            quantized.expect(rig, &plain)?;
            grad_bias.iter().zip(before).try_for_each(|(sums, before)| expect_sums(rig, sums, before, &plain))?;
        }
        rig.compare("plain", &plain.reshape(&[plain.elements() / size, size])?, self.tolerance())?;
        let rounded = if [self.dtype, weight.dtype()].contains(&DType::BF16) { 2e-2 } else { 0.0 };
        let tolerance = Tolerance::rounding(weight.dtype()).at_least(rounded);
        // The reference rounds the rotation of a half head, and the terms of this sum cancel.
        rig.compare("grad_weight", &grad_weight, if biased && self.half { tolerance.cancelling() } else { tolerance })
    }
}
