//! The three GEMMs of a layer of experts in every recipe, and the faults that others shipped in them.

use fp8_core::abi::Gemm;
use fp8_core::{DType, Product, Recipe};
use fp8_host::Tensor;

use super::producers::quantize;
use super::{List, Matrix, by};
use crate::compare::Tolerance;
use crate::groups::{Groups, within_groups};
use crate::rig::{Checked, Rig, transposed};

#[derive(Clone, Copy)]
struct Layer {
    recipe: Recipe,
    groups: Groups,
    /// The two lengths of a GEMM that are not its tokens.
    widths: [usize; 2],
}

pub fn add(list: &mut List) {
    // Under `delayed`, experts are scaled as under `tensorwise`.
    for &recipe in Recipe::ALL.iter().filter(|recipe| !recipe.is_delayed()) {
        let tuned = matches!(recipe, Recipe::Tilewise | Recipe::Rowwise | Recipe::Bf16);
        let problems = [(Groups::UNEVEN, [136, 160]), (Groups::ONE_HAS_ALL, [20, 130]), (Groups::LARGE, [648, 272])];
        for (groups, widths) in problems.into_iter().take(if tuned { 3 } else { 2 }) {
            let (layer, large) = (Layer { recipe, groups, widths }, groups == Groups::LARGE);
            let name = |matmul: &str| format!("gemm/{recipe}/grouped/{matmul}/{}/{}", groups.name, by(&widths));
            list.push(name("forward"), large, move |rig| {
                layer.by_token(rig, Matrix::Input.on(&rig.tested).products(recipe).forward, false)
            });
            list.push(name("input_gradient"), large, move |rig| {
                layer.by_token(rig, recipe.products().input_gradient, true)
            });
            let sums = [(DType::BF16, true), (DType::F32, true), (DType::BF16, false), (DType::F32, false)];
            for (dtype, accumulate) in sums.into_iter().take(if groups == Groups::UNEVEN { sums.len() } else { 1 }) {
                let suffix = if accumulate { "/accumulate" } else { "" };
                list.push(format!("{}/{dtype}{suffix}", name("weight_gradient")), large, move |rig| {
                    layer.over_tokens(rig, dtype, accumulate)
                });
            }
        }

        let faults: [(&str, &[usize]); 7] = [
            ("empty_experts", &[16, 0, 0, 16]),
            ("empty_first_expert", &[0, 16]),
            ("empty_last_expert", &[16, 0]),
            ("only_empty_experts", &[0, 0, 0]),
            ("work_sized_by_the_mean_group", &[1000, 24]),
            ("rows_past_the_last_group", &[16, 16]),
            ("more_groups_than_multiprocessors", &[128; 300]),
        ];
        for (name, lengths) in faults.into_iter().filter(|_| recipe != Recipe::Fp32) {
            let layer = Layer { recipe, groups: Groups { name, lengths }, widths: [16, 16] };
            let heavy = lengths.len() == 300 || !tuned && name != "empty_experts";
            list.push(format!("faults/{name}/{recipe}"), heavy, move |rig| layer.of_constants(rig));
        }
    }
}

/// FP8 matrix units keep about 14 bits of a sum, and a GEMM may be rounded before it is added.
fn tolerance(dtype: DType, matmul: Option<Product>, accumulate: bool) -> Tolerance {
    Tolerance::rounding(dtype).at_least(match matmul {
        _ if accumulate && dtype == DType::BF16 => 2e-2,
        Some(matmul) if matmul.fast_accumulation => 2e-2,
        Some(_) => 1e-2,
        None => 0.0,
    })
}

impl Layer {
    /// Each group's rows times its own matrix. Plain matrices are transposed views if `backward`.
    fn by_token(self, rig: &mut Rig, matmul: Option<Product>, backward: bool) -> Checked {
        let (Self { groups, widths: [n, k], .. }, dtype) = (self, self.recipe.activations());
        let (m, experts) = (groups.rows(), groups.lengths.len());
        let (a, b) = (groups.uneven(rig, k), rig.uneven([experts * n, k]));
        let (a, b) = match matmul {
            Some(matmul) => (
                rig.quantized_in_groups(&[m, k], within_groups(matmul.a, false), &a, Some((groups, 0)))?,
                rig.quantized(&[experts, n, k], matmul.b, &b)?,
            ),
            None if backward => {
                (rig.input(dtype, &[m, k], &a)?, rig.input(dtype, &[experts, k, n], &b)?.transpose(1, 2)?)
            }
            None => (rig.input(dtype, &[m, k], &a)?, rig.input(dtype, &[experts, n, k], &b)?),
        };
        let (table, out) = (groups.upload(rig)?, rig.output(dtype, &[m, n])?);
        let fast = matmul.is_some_and(|matmul| matmul.fast_accumulation);
        rig.run(Gemm::new(&a, &b, &out).groups(&table).fast_accumulation(fast))?;
        rig.compare("out", &out, tolerance(dtype, matmul, false))
    }

    /// Each group's sum over its tokens.
    fn over_tokens(self, rig: &mut Rig, dtype: DType, accumulate: bool) -> Checked {
        let (Self { groups, widths: [m, n], .. }, matmul) = (self, self.recipe.products().weight_gradient);
        let k = groups.rows();
        let mut operand = |side: usize, width: usize| -> Checked<Tensor> {
            let values = groups.uneven(rig, width);
            let Some(matmul) = matmul else {
                return Ok(rig.input(self.recipe.activations(), &[k, width], &values)?.transpose(0, 1)?);
            };
            let quantization = within_groups([matmul.a, matmul.b][side], true);
            rig.quantized_in_groups(&[width, k], quantization, &transposed(&values, [k, width]), Some((groups, 1)))
        };
        let (a, b, shape) = (operand(0, m)?, operand(1, n)?, [groups.lengths.len(), m, n]);
        let before: Vec<f32> = rig.normals(shape.iter().product()).iter().map(|value| value * 50.0).collect();
        let out = if accumulate { rig.input(dtype, &shape, &before)? } else { rig.output(dtype, &shape)? };
        let table = groups.upload(rig)?;
        rig.run(Gemm::new(&a, &b, &out).groups(&table).accumulate(accumulate))?;
        rig.compare("out", &out, tolerance(dtype, matmul, accumulate))
    }

    /// All three GEMMs from the device's own quantized copies. Group `g` of the input holds `g % 7 + 1`, weights and
    /// gradients hold ones, and spare rows and outputs hold NaN.
    fn of_constants(self, rig: &mut Rig) -> Checked {
        let Self { recipe, groups, widths: [width, _] } = self;
        let (rows, experts, table) = (groups.rows(), groups.lengths.len(), groups.upload(rig)?);
        let level = |group: usize| (group % 7 + 1) as f32;
        let filled = |value: &dyn Fn(usize) -> f32| {
            let mut values = vec![0.0; rows * width];
            for (group, rows) in groups.ranges().enumerate() {
                values[rows.start * width..rows.end * width].fill(value(group));
            }
            groups.pad(&mut values);
            values
        };
        let mut operands = |matrix: Matrix, shape: &[usize], values: &[f32]| -> Checked<[Tensor; 2]> {
            let (plain, grouped) =
                (rig.input(DType::BF16, shape, values)?, (matrix != Matrix::Weight).then_some(groups));
            let swapped = plain.transpose(shape.len() - 2, shape.len() - 1)?;
            if !recipe.is_fp8() {
                return Ok([plain, swapped]);
            }
            let spec = quantize(rig, &plain, matrix.spec(recipe).in_groups(grouped))?;
            Ok([spec.rows.unwrap_or(plain), spec.transposed.unwrap_or(swapped)])
        };
        let [x, x_t] = operands(Matrix::Input, &[rows, width], &filled(&level))?;
        let [w, w_t] = operands(Matrix::Weight, &[experts, width, width], &vec![1.0; experts * width * width])?;
        let [g, g_t] = operands(Matrix::Gradient, &[rows, width], &filled(&|_| 1.0))?;

        let near = Tolerance::rounding(DType::BF16).at_most(0.0);
        let y = filled(&|group| level(group) * width as f32);
        for (name, a, b, answer) in [("y", x, w, y), ("dx", g, w_t, filled(&|_| width as f32))] {
            let out = rig.output(DType::BF16, &[rows, width])?;
            rig.run(Gemm::new(&a, &b, &out).groups(&table))?;
            rig.expect(name, &out, &answer, near)?;
        }
        let shape = [experts, width, width];
        let fives = rig.input(DType::BF16, &shape, &vec![5.0; experts * width * width])?;
        for (out, before) in [(rig.output(DType::BF16, &shape)?, 0.0), (fives, 5.0)] {
            rig.run(Gemm::new(&g_t, &x_t, &out).groups(&table).accumulate(before > 0.0))?;
            let sum = |group: usize| vec![before + level(group) * groups.lengths[group] as f32; width * width];
            rig.expect("dw", &out, &(0..experts).flat_map(sum).collect::<Vec<_>>(), near)?;
        }
        Ok(())
    }
}
