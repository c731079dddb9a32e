//! Faults that other FP8 trainers shipped, each as a small input with its right answer.

use std::fmt::Debug;

use fp8_core::abi::{Amax, CrossEntropy, Dequantize, Embedding, Fill, Gemm, Outputs, Quantize, RmsNorm};
use fp8_core::{DType, E8M0, Flavor, Format, Quantization, Recipe, Role, ScaleRule, Unit};
use fp8_host::{ErrorKind, Tensor};

use super::producers::{Destinations, e4m3, quantize};
use super::{List, Matrix, QuantizationSpec, fp8_recipes};
use crate::compare::Tolerance;
use crate::quantized::places;
use crate::rig::{Checked, Rig, Stop};

const TENSORWISE: Quantization = e4m3(Unit::TENSOR, ScaleRule::ANY);
const STRIPS: Quantization = e4m3(Unit::BLOCK_1X128, ScaleRule::POWER_OF_TWO);
const MX: Quantization = e4m3(Unit::BLOCK_1X32, ScaleRule::MX_CEIL);

pub fn add(list: &mut List) {
    list.add("faults/the_other_flavors_maximum", |rig| {
        expect_codes(rig, [1.0, 0.5, -0.25, 0.0], [0x7E, 0x76, 0xEE, 0x00], [0x7F, 0x77, 0xEF, 0x00])
    });
    list.add("faults/negative_zero", |rig| {
        expect_codes(rig, [1.0, -1e-9, -0.0], [0x7E, 0x80, 0x80], [0x7F, 0x00, 0x00])
    });
    list.add("faults/e8m0_extremes", e8m0_extremes);
    list.add("faults/subnormal_scale", subnormal_scale);
    list.add("faults/mx_floor_along_both_axes", |rig| mx_rule(rig, ScaleRule::MX_FLOOR, [(127, 448.0), (128, 480.0)]));
    list.add("faults/mx_ceil_along_both_axes", |rig| mx_rule(rig, ScaleRule::MX_CEIL, [(128, 512.0), (129, 512.0)]));
    list.add("faults/partial_block", partial_block);
    list.add("faults/strided_gradient", strided_gradient);
    list.add("faults/ignored_targets", ignored_targets);
    for recipe in fp8_recipes().filter(|recipe| !recipe.is_delayed()) {
        list.add(format!("faults/zero_and_tiny_amax/{recipe}"), move |rig| tiny_amax(rig, recipe));
        list.add(format!("faults/nan_in_each_position/{recipe}"), move |rig| nan_in_each_position(rig, recipe));
        list.add(format!("faults/untuned_width/{recipe}"), move |rig| untuned_width(rig, recipe));
        list.add(format!("faults/scale_padding/{recipe}"), move |rig| layer_of_ones(rig, recipe, [5, 160, 16]));
        list.add(format!("faults/three_tokens/{recipe}"), move |rig| layer_of_ones(rig, recipe, [3, 16, 16]));
    }
    list.add_heavy("faults/a_thousand_launches", thousand_launches);
    list.add_heavy("faults/32_bit_offsets", far_row);
}

pub fn require(holds: bool, why: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(Stop::Wrong(why())) }
}

fn all_equal<T: PartialEq + Debug>(what: &str, found: impl IntoIterator<Item = T>, answer: T) -> Checked {
    let wrong = found.into_iter().find(|found| *found != answer);
    wrong.map_or(Ok(()), |wrong| Err(Stop::Wrong(format!("{what}: {wrong:?} is not {answer:?}"))))
}

fn by_flavor<T>(rig: &Rig, [ocp, fnuz]: [T; 2]) -> T {
    if rig.device().info().flavor == Flavor::FNUZ { fnuz } else { ocp }
}

fn format(rig: &Rig) -> Format {
    Role::E4M3.format(rig.device().info().flavor)
}

fn constant(rig: &mut Rig, shape: &[usize], value: f32) -> Checked<Tensor> {
    rig.input(DType::BF16, shape, &vec![value; shape.iter().product()])
}

/// The code and scale of each element of `x`, quantized on the device.
fn quantized_elements(rig: &mut Rig, x: &Tensor, quantization: Quantization) -> Checked<Vec<(u8, f32)>> {
    let quantized = rig.quantized_tensor(&x.shape(), quantization)?;
    rig.run(Quantize::new(x).outputs(Outputs { rows: Some(&quantized), ..Outputs::default() }))?;
    rig.read_elements(&quantized)
}

fn expect_codes<const N: usize>(rig: &mut Rig, values: [f32; N], ocp: [u8; N], fnuz: [u8; N]) -> Checked {
    let x = rig.input(DType::BF16, &[1, N], &values)?;
    let codes: Vec<u8> = quantized_elements(rig, &x, TENSORWISE)?.iter().map(|element| element.0).collect();
    all_equal("the codes", [&codes[..]], &by_flavor(rig, [ocp, fnuz]))
}

fn tiny_amax(rig: &mut Rig, recipe: Recipe) -> Checked {
    for first in [0.0, 2f32.powi(-125)] {
        let x = rig.input(DType::BF16, &[1, 2], &[first, 0.0])?;
        let spec = quantize(rig, &x, Matrix::Input.spec(recipe))?;
        for quantized in spec.rows.iter().chain(&spec.transposed) {
            let elements = rig.read_elements(quantized)?;
            let fine = elements.iter().all(|element| element.1.is_finite()) && elements[1].0 == 0;
            require(fine, || format!("the codes and scales of [{first:e}, 0] are {elements:?}"))?;
        }
    }
    Ok(())
}

fn nan_in_each_position(rig: &mut Rig, recipe: Recipe) -> Checked {
    let values: Vec<f32> =
        (0..33 * 160).map(|i| if i / 160 == i % 160 && i % 160 < 32 { f32::NAN } else { 1.0 }).collect();
    let x = rig.input(DType::BF16, &[33, 160], &values)?;
    let spec = quantize(rig, &x, Matrix::Input.spec(recipe))?;
    spec.rows.iter().try_for_each(|quantized| {
        let elements = rig.read_elements(quantized)?;
        all_equal("whether a NaN's scale is NaN", (0..32).map(|row| elements[row * 160].1.is_nan()), true)
    })
}

fn e8m0_extremes(rig: &mut Rig) -> Checked {
    let (x, out) = (rig.quantized(&[1, 96], MX, &[0.0; 96])?, rig.output(DType::F32, &[1, 96])?);
    let mut quantized = rig.read_quantized(&x)?;
    for (i, (code, scale_index)) in places(x.view()).enumerate() {
        (quantized.codes[code], quantized.scales[scale_index]) =
            (format(rig).encode(1.0), E8M0([0, 254, 255][i / 32]).decode());
    }
    rig.write_quantized(&x, &quantized)?;
    rig.run(Dequantize::new(&x, &out))?;
    let answer = [2f64.powi(-127) as f32, 2f32.powi(127), f32::NAN].map(|value| [value; 32]);
    rig.expect("out", &out, answer.as_flattened(), Tolerance::EXACT)
}

fn subnormal_scale(rig: &mut Rig) -> Checked {
    let values = [1.0, 2f64.powi(-127), 1.0, 1.0].map(|scale| [(scale * f64::from(format(rig).largest())) as f32; 32]);
    let x = rig.input(DType::BF16, &[1, 128], values.as_flattened())?;
    let elements = quantized_elements(rig, &x, MX)?;
    all_equal("the scales", [[0, 32, 64, 96].map(|column| E8M0::encode(elements[column].1).0)], [127, 0, 127, 127])
}

/// The answers are the scale's byte and the value, in each flavor.
fn mx_rule(rig: &mut Rig, rule: ScaleRule, answers: [(u8, f32); 2]) -> Checked {
    let (x, mx) = (constant(rig, &[32, 32], 500.0)?, Some(e4m3(Unit::BLOCK_1X32, rule)));
    let spec = quantize(rig, &x, QuantizationSpec { rows: mx, transposed: mx, ..QuantizationSpec::default() })?;
    spec.rows.iter().chain(&spec.transposed).try_for_each(|quantized| {
        let meaning = |(code, scale)| (E8M0::encode(scale).0, format(rig).decode(code) * scale);
        all_equal("scale and value", rig.read_elements(quantized)?.into_iter().map(meaning), by_flavor(rig, answers))
    })
}

fn partial_block(rig: &mut Rig) -> Checked {
    let x = rig.input(DType::BF16, &[1, 256], &[vec![1.0; 130], vec![1e30; 126]].concat())?.slice(1, 0..130)?;
    let elements = quantized_elements(rig, &x, STRIPS)?;
    all_equal("code and scale", elements, by_flavor(rig, [(0x78, 2f32.powi(-8)), (0x78, 2f32.powi(-7))]))
}

fn untuned_width(rig: &mut Rig, recipe: Recipe) -> Checked {
    let (x, gain, rstd) = (constant(rig, &[1, 136], 1.0)?, constant(rig, &[136], 3.0)?, rig.output(DType::F32, &[1])?);
    let spec = Destinations::new(rig, &[1, 136], Matrix::Input.spec(recipe))?;
    rig.run(RmsNorm::new(&x, &gain, &rstd).outputs(spec.outputs(None)))?;
    spec.rows.iter().chain(&spec.transposed).try_for_each(|quantized| {
        let values = rig.read_elements(quantized)?.into_iter().map(|(code, scale)| format(rig).decode(code) * scale);
        all_equal("the value in thousandths", values.map(|value| (value * 1e3).round()), 3000.0)
    })
}

/// All three GEMMs of a layer, from the device's own quantized copies, written over poison.
fn layer_of_ones(rig: &mut Rig, recipe: Recipe, [tokens, inputs, outputs]: [usize; 3]) -> Checked {
    let mut operands = |matrix: Matrix, shape: [usize; 2]| -> Checked<[Tensor; 2]> {
        let plain = constant(rig, &shape, 1.0)?;
        let spec = quantize(rig, &plain, matrix.spec(recipe))?;
        Ok([spec.rows.unwrap_or(plain.clone()), spec.transposed.unwrap_or(plain.transpose(0, 1)?)])
    };
    let [x, x_t] = operands(Matrix::Input, [tokens, inputs])?;
    let [w, w_t] = operands(Matrix::Weight, [outputs, inputs])?;
    let [g, g_t] = operands(Matrix::Gradient, [tokens, outputs])?;
    for (name, a, b, sum) in [("y", x, w, inputs), ("dx", g, w_t, outputs), ("dw", g_t, x_t, tokens)] {
        let out = rig.output(DType::BF16, &[a.shape()[0], b.shape()[0]])?;
        rig.run(Gemm::new(&a, &b, &out))?;
        rig.expect(name, &out, &[sum as f32], Tolerance::EXACT)?;
    }
    Ok(())
}

/// The same quantized copies as of a packed copy, or a refusal.
fn strided_gradient(rig: &mut Rig) -> Checked {
    let gradient = rig.normal(DType::BF16, &[40, 16])?.transpose(0, 1)?;
    match quantize(rig, &gradient, Matrix::Gradient.spec(Recipe::Tilewise)) {
        Err(Stop::Host(error)) if error.kind() == ErrorKind::Invalid => Ok(()),
        other => other.map(drop),
    }
}

fn ignored_targets(rig: &mut Rig) -> Checked {
    let (logits, targets) = (constant(rig, &[2, 4], 0.0)?, rig.integers(&[2], &[-1, 2])?);
    let (losses, scale) = (rig.output(DType::F32, &[2])?, rig.scalar(1.0)?);
    rig.run(CrossEntropy::new(&logits, &targets, &losses).gradient_scale(&scale))?;
    rig.expect("losses", &losses, &[0.0, 4f32.ln()], Tolerance::rounding(DType::F32))?;
    rig.expect("logits", &logits, &[0.0, 0.0, 0.0, 0.0, 0.25, 0.25, -0.75, 0.25], Tolerance::EXACT)
}

/// A race shows as a result that changes.
fn thousand_launches(rig: &mut Rig) -> Checked {
    let ([m, n, k], stream) = ([260, 272, 640], rig.device().stream().with_cpu_fallback(false));
    let (x, gain, w) = (rig.normal(DType::BF16, &[m, k])?, rig.normal(DType::BF16, &[k])?, rig.uneven([n, k]));
    let w = rig.quantized(&[n, k], e4m3(Unit::BLOCK_128X128, ScaleRule::POWER_OF_TWO), &w)?;
    let (rows, transposed) = (rig.quantized_tensor(&[m, k], STRIPS)?, rig.quantized_tensor(&[k, m], STRIPS)?);
    let (rstd, y) = (rig.output(DType::F32, &[m])?, rig.output(DType::BF16, &[m, n])?);
    let launch = || -> Checked<_> {
        let outputs = Outputs { rows: Some(&rows), transposed: Some(&transposed), ..Outputs::default() };
        stream.run(RmsNorm::new(&x, &gain, &rstd).outputs(outputs))?;
        stream.run(Gemm::new(&rows, &w, &y))?;
        Ok([stream.download::<u8>(&y.bytes())?, stream.download(&transposed.bytes())?])
    };
    let first = launch()?;
    (2..=1000)
        .try_for_each(|count| require(launch()? == first, || format!("launch {count} gave other bytes than the first")))
}

/// Row 16,744 of Llama3's logits starts at element 2,147,518,464, past what an i32 holds.
fn far_row(rig: &mut Rig) -> Checked {
    const ROW: usize = 16_744;
    const WIDTH: usize = 128_256;
    let (device, stream) = (rig.device().clone(), rig.device().stream().with_cpu_fallback(false));
    let x = device.tensor(DType::BF16, &[ROW + 1, WIDTH])?;
    let last = x.slice(0, ROW..ROW + 1)?;
    stream.run(Fill::new(&x).value(1.0))?;
    rig.expect("the filled row", &last, &[1.0], Tolerance::EXACT)?;
    let values: Vec<f32> = (0..WIDTH).map(|column| if column == 5 { 3.0 } else { 2.0 }).collect();
    stream.upload_f32(&last, &values)?;

    let (token, out, amax) =
        (rig.integers(&[1], &[ROW as i32])?, rig.output(DType::BF16, &[1, WIDTH])?, rig.scalar(0.0)?);
    stream.run(Embedding::new(&token, &x, &out))?;
    rig.expect("the embedding", &out, &values, Tolerance::EXACT)?;
    stream.run(Amax::new(&x, &amax))?;
    rig.expect("amax", &amax, &[3.0], Tolerance::EXACT)?;

    let (targets, losses) =
        (rig.integers(&[ROW + 1], &[vec![-1; ROW], vec![5]].concat())?, rig.output(DType::F32, &[ROW + 1])?);
    stream.run(CrossEntropy::new(&x, &targets, &losses))?;
    let loss = (1.0 + (WIDTH - 1) as f32 / std::f32::consts::E).ln();
    rig.expect("the loss", &losses.slice(0, ROW..ROW + 1)?, &[loss], Tolerance::rounding(DType::F32))?;

    let quantized = device.quantized(format(rig), &[ROW + 1, WIDTH], STRIPS.scaling)?;
    stream.run(Quantize::new(&x).outputs(Outputs { rows: Some(&quantized), ..Outputs::default() }))?;
    stream.run(Fill::new(&last))?;
    stream.run(Dequantize::new(&quantized, &x))?;
    rig.expect("the dequantized row", &last, &values, Tolerance::EXACT)
}
