//! A GEMM that goes on to SwiGLU. Its sums are exact in any order, so every quantized tensor has one right answer.

use fp8_core::Recipe;
use fp8_core::abi::{Activation, Gemm, Outputs, SwiGlu};
use fp8_host::Tensor;

use super::producers::Destinations;
use super::{ACTIVATIONS, KEPT, List, Matrix, QuantizationSpec, by};
use crate::compare::Tolerance;
use crate::groups::{Groups, within_groups};
use crate::rig::{Checked, Rig};

#[derive(Clone, Copy)]
struct Layer {
    recipe: Recipe,
    /// Tokens, hidden and width.
    shape: [usize; 3],
    groups: Option<Groups>,
    /// A NaN in the second token.
    non_finite: bool,
    activation: Activation,
    /// Of a thin term; 0 for none.
    rank: usize,
}

/// What the backward pass reads of the GEMM.
#[derive(Clone, Copy, PartialEq)]
enum Kept {
    Out,
    Quantized,
    Nothing,
}

pub fn add(list: &mut List) {
    for &recipe in Recipe::ALL {
        let dense =
            |shape| Layer { recipe, shape, groups: None, non_finite: false, activation: Activation::SILU, rank: 0 };
        let grouped = |groups: Groups, [hidden, width]: [usize; 2]| Layer {
            groups: Some(groups),
            ..dense([groups.rows(), hidden, width])
        };
        let tuned = recipe == Recipe::Tilewise;
        let layers = [
            (dense([144, 128, 144]), false),
            (dense([3, 20, 40]), !tuned),
            (Layer { non_finite: true, ..dense([16, 128, 32]) }, !tuned),
            (grouped(Groups::UNEVEN, [128, 32]), !tuned),
            (dense([592, 384, 272]), true),
            (grouped(Groups::LARGE, [640, 144]), true),
            (dense([16, 128, 2048]), true),
        ];
        for (layer, heavy) in layers.into_iter().take(if tuned { 7 } else { 5 }) {
            let kind = layer.groups.map_or(if layer.non_finite { "non_finite" } else { "dense" }, |groups| groups.name);
            list.push(format!("gemm/{recipe}/with_swiglu/{kind}/{}", by(&layer.shape)), heavy, move |rig| {
                layer.check(rig)
            });
        }
        let with_thin_terms = [(dense([144, 128, 144]), 32), (grouped(Groups::UNEVEN, [128, 32]), 8)];
        for (layer, rank) in with_thin_terms.into_iter().filter(|_| tuned) {
            let name = format!("gemm/{recipe}/with_swiglu/thin_{rank}/{}", by(&layer.shape));
            list.push(name, true, move |rig| Layer { rank, ..layer }.check(rig));
        }
        for (name, activation) in ACTIVATIONS.into_iter().filter(|_| tuned) {
            let layer = Layer { activation, ..dense([16, 128, 144]) };
            list.push(format!("gemm/{recipe}/with_swiglu/{name}"), activation != Activation::GELU, move |rig| {
                layer.check(rig)
            });
        }
    }
}

/// Whole numbers up to 7, times a power of two that goes by the row and its block. The largest of a format is 7 or 15
/// times such a power, so on OCP's scales no value is rounded.
fn small_numbers(rig: &mut Rig, [rows, columns]: [usize; 2]) -> Vec<f32> {
    let (sizes, numbers) = (rig.indices(rows, 2), rig.indices(rows * columns, 15));
    let size = |row: usize| 0.5f32.powi(2 + sizes[row] + (row / 128 % 3) as i32);
    numbers.iter().enumerate().map(|(i, &number)| (number - 7) as f32 * size(i / columns)).collect()
}

impl Layer {
    fn operands(self, rig: &mut Rig) -> Checked<[Tensor; 2]> {
        let (Self { recipe, shape: [tokens, hidden, width], groups, .. }, dtype) = (self, self.recipe.activations());
        let stack = [groups.map_or(1, |groups| groups.lengths.len()), 2 * hidden, width];
        let (mut a, b) = (small_numbers(rig, [tokens, width]), small_numbers(rig, [stack[0] * stack[1], width]));
        groups.inspect(|groups| groups.pad(&mut a));
        if self.non_finite {
            a[width] = f32::NAN;
        }
        let (shape, stack) = ([tokens, width], &stack[usize::from(groups.is_none())..]);
        let Some(matmul) = recipe.products().forward else {
            return Ok([rig.input(dtype, &shape, &a)?, rig.input(dtype, stack, &b)?]);
        };
        let how = if groups.is_some() { within_groups(matmul.a, false) } else { matmul.a };
        let a = rig.quantized_in_groups(&shape, how, &a, groups.map(|groups| (groups, 0)))?;
        Ok([a, rig.quantized(stack, matmul.b, &b)?])
    }

    fn thin_term(self, rig: &mut Rig) -> Checked<[Tensor; 2]> {
        let Self { shape: [tokens, hidden, _], rank, .. } = self;
        Self { recipe: Recipe::Bf16, shape: [tokens, hidden, rank], ..self }.operands(rig)
    }

    fn check(self, rig: &mut Rig) -> Checked {
        let (Self { recipe, shape: [tokens, hidden, _], groups, .. }, dtype) = (self, self.recipe.activations());
        let ([a, b], table) = (self.operands(rig)?, groups.map(|groups| groups.upload(rig)).transpose()?);
        let fast = recipe.products().forward.is_some_and(|matmul| matmul.fast_accumulation);
        let (wide, narrow) = ([tokens, 2 * hidden], [tokens, hidden]);

        let (out, plain) = (rig.output(dtype, &wide)?, rig.output_matrix(dtype, narrow, 8)?);
        let matmul = Gemm::new(&a, &b, &out).groups(table.as_ref()).fast_accumulation(fast).swiglu(true);
        let thin = (self.rank > 0).then(|| self.thin_term(rig)).transpose()?;
        let matmul = thin.as_ref().map_or(matmul, |[a, b]| matmul.thin_a(a).thin_b(b)).activation(self.activation);
        rig.run(matmul.outputs(Outputs::plain(&plain)))?;
        rig.compare("out", &out, Tolerance::rounding(dtype).at_least(if thin.is_some() { 2e-2 } else { 0.0 }))?;
        let apart = rig.output(dtype, &narrow)?;
        rig.run(SwiGlu::new(&out).groups(table.as_ref()).activation(self.activation).outputs(Outputs::plain(&apart)))?;
        rig.expect("plain", &plain, &rig.read(&apart)?, Tolerance::EXACT)?;

        // The ways in which trainers ask for it. A step that measures health wants the plain result too.
        let both = Matrix::Input.spec(recipe).in_groups(groups);
        let (rows, transposed) =
            (QuantizationSpec { transposed: None, ..both }, QuantizationSpec { rows: None, ..both });
        let mut runs = vec![(Kept::Quantized, rows, false)];
        if self.activation == Activation::SILU {
            runs.extend([(Kept::Out, both, false), (Kept::Nothing, rows, false), (Kept::Quantized, rows, true)]);
        }
        if recipe == Recipe::Tilewise && self.activation == Activation::SILU {
            runs.extend([(Kept::Out, both, true), (Kept::Out, rows, false), (Kept::Out, transposed, false)]);
        }
        if recipe == Recipe::Tilewise && Matrix::Input.on(&rig.tested) == Matrix::FreeInput {
            let free = Matrix::FreeInput.spec(recipe).in_groups(groups);
            runs.push((Kept::Quantized, QuantizationSpec { transposed: None, ..free }, false));
            runs.extend((self.activation == Activation::SILU).then_some((Kept::Out, free, false)));
        }
        for (kept, spec, measured) in runs {
            let (again, destinations) = (rig.output(dtype, &wide)?, Destinations::new(rig, &narrow, spec)?);
            let quantized = (kept == Kept::Quantized).then(|| rig.quantized_tensor(&wide, KEPT)).transpose()?;
            let values = (measured || both.rows.is_none()).then(|| rig.output(dtype, &narrow)).transpose()?;
            let mut op = matmul.image(quantized.as_ref()).scratch(kept != Kept::Out);
            op.out = &again;
            rig.run(op.outputs(destinations.outputs(values.as_ref())))?;
            destinations.expect(rig, &plain)?;
            if let Some(values) = values {
                rig.expect("plain, beside quantized tensors", &values, &rig.read(&plain)?, Tolerance::EXACT)?;
            }
            if let Some(quantized) = quantized {
                rig.expect_quantized("image", &quantized, &rig.read(&out)?, None, groups.map(|groups| (groups, 0)))?;
            } else if kept == Kept::Out {
                rig.expect("out, beside quantized tensors", &again, &rig.read(&out)?, Tolerance::EXACT)?;
            }
        }
        Ok(())
    }
}
