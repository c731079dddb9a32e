//! The ops that write quantized tensors, with the quantized copies of every recipe, and the op that reads them back.

use fp8_core::abi::{Activation, Dequantize, Op, Outputs, Quantize, RmsNorm, RmsNormBackward, SwiGlu, SwiGluBackward};
use fp8_core::{DType, Quantization, Recipe, Role, ScaleRule, Scaling, Unit, larger_magnitude, widen_bf16};
use fp8_host::Tensor;

use super::{ACTIVATIONS, FLOATS, List, Matrix, QuantizationSpec, by, fp8_recipes};
use crate::compare::Tolerance;
use crate::groups::Groups;
use crate::rig::{Checked, Rig, as_bf16, transposed};

/// Below the data's amax, so that some values saturate.
const FIXED_AMAX: f32 = 3.3;
const AMAX_SEEN_BEFORE: f32 = 0.25;

/// The data of a case.
#[derive(Clone, Copy)]
struct Data {
    dtype: DType,
    /// Of the result.
    shape: [usize; 2],
    /// Columns on each side of the rows.
    margin: usize,
    non_finite: bool,
}

const fn data(shape: [usize; 2], margin: usize) -> Data {
    Data { dtype: DType::BF16, shape, margin, non_finite: false }
}

const SHAPES: [Data; 6] = [
    data([3, 8], 0),
    data([3, 130], 0),
    data([40, 136], 8),
    data([131, 160], 0),
    data([33, 576], 0),
    data([130, 512], 0),
];
/// For the norms, whose tiles share their rows' sums: many short rows, long ones, and one that no GPU holds at once.
const MANY_TILES: [(Recipe, Data); 3] = [
    (Recipe::Tensorwise, data([8_200, 576], 0)),
    (Recipe::Tilewise, data([1_100, 4_104], 0)),
    (Recipe::Bf16, data([3, 160_000], 0)),
];
/// Kernels have a form without bounds checks for this.
const WHOLE_TILES: Data = data([256, 256], 8);
const NON_FINITE: Data = Data { non_finite: true, ..data([130, 136], 0) };
const IN_F32: Data = Data { dtype: DType::F32, ..data([130, 136], 0) };

impl Data {
    fn name(self) -> String {
        format!("{}/{}{}", self.dtype, by(&self.shape), if self.non_finite { "/non_finite" } else { "" })
    }

    fn matrix(self, rig: &mut Rig, columns: usize) -> Checked<Tensor> {
        let shape = [self.shape[0], columns];
        let mut values = rig.uneven(shape);
        if shape[0] > 5 {
            values[5 * columns..6 * columns].fill(0.0);
        }
        if self.non_finite {
            (values[columns + 2], values[shape[0] * columns - 1]) = (f32::NAN, f32::INFINITY);
        }
        rig.matrix(self.dtype, shape, self.margin, &values)
    }
}

type Producer = fn(&mut Rig, Data, QuantizationSpec) -> Checked;

pub fn add(list: &mut List) {
    quantizers(list);
    dequantizers(list);
    swiglu_with_quantized_outputs(list);
    activations(list);
    for (recipe, data) in [(Recipe::Tilewise, data([130, 512], 0)), (Recipe::Tensorwise, NON_FINITE)] {
        let spec = QuantizationSpec { rows: None, ..Matrix::Input.spec(recipe) };
        list.add(format!("rms_norm/again/{recipe}/{}", data.name()), move |rig| rms_norm_again(rig, data, spec));
    }
    let fused: [(&str, Matrix, Producer); 4] = [
        ("rms_norm", Matrix::Input, rms_norm),
        ("rms_norm_backward", Matrix::Gradient, rms_norm_backward),
        ("swiglu", Matrix::Input, swiglu),
        ("swiglu_backward", Matrix::Gradient, swiglu_backward),
    ];
    for (op, matrix, script) in fused {
        let mut add = |variant: &str, data: Data, spec| {
            list.add(format!("{op}/{variant}/{}", data.name()), move |rig| script(rig, data, spec));
        };
        for (variant, spec) in
            [("plain".into(), QuantizationSpec::default())].into_iter().chain(distinct_specs(&[matrix]))
        {
            SHAPES.into_iter().chain([NON_FINITE]).for_each(|data| add(&variant, data, spec));
        }
        add("tilewise", WHOLE_TILES, matrix.spec(Recipe::Tilewise));
        if matrix == Matrix::Input {
            let free = Matrix::FreeInput.spec(Recipe::Tilewise);
            add("tilewise/free_input", WHOLE_TILES, free);
            add("tilewise/free_input/rows_only", WHOLE_TILES, QuantizationSpec { transposed: None, ..free });
        }
        add("plain", data([3, 4104], 0), QuantizationSpec::default());
        add("plain", IN_F32, QuantizationSpec::default());
        add("tilewise", IN_F32, matrix.spec(Recipe::Tilewise));
        for recipe in
            [Recipe::Tensorwise, Recipe::Tilewise, Recipe::Mxfp8].into_iter().filter(|_| matrix == Matrix::Input)
        {
            add(
                &format!("{recipe}/rows_only"),
                data([1, 576], 0),
                QuantizationSpec { transposed: None, ..matrix.spec(recipe) },
            );
        }
        for (recipe, data) in MANY_TILES.into_iter().filter(|_| op.starts_with("rms_norm")) {
            list.add_heavy(format!("{op}/{recipe}/{}", data.name()), move |rig| {
                script(rig, data, matrix.on(&rig.tested).spec(recipe))
            });
        }
    }
}

/// The quantized copies of these matrices in every recipe, each under the first name that has them.
pub fn distinct_specs(matrices: &[Matrix]) -> Vec<(String, QuantizationSpec)> {
    let mut found: Vec<(String, QuantizationSpec)> = Vec::new();
    for recipe in fp8_recipes() {
        for matrix in matrices.iter().chain(matrices.contains(&Matrix::Input).then_some(&Matrix::FreeInput)) {
            if found.iter().all(|(_, spec)| *spec != matrix.spec(recipe)) {
                found.push((format!("{recipe}/{}", matrix.name()), matrix.spec(recipe)));
            }
        }
    }
    found
}

/// The quantized outputs of one run.
pub struct Destinations {
    pub rows: Option<Tensor>,
    pub transposed: Option<Tensor>,
    fixed_amax: Option<Tensor>,
    seen_amax: Option<Tensor>,
    groups: Option<Groups>,
}

impl Destinations {
    pub fn new(rig: &mut Rig, shape: &[usize], spec: QuantizationSpec) -> Checked<Self> {
        let mut swapped = shape.to_vec();
        swapped.swap(shape.len() - 2, shape.len() - 1);
        Ok(Self {
            rows: spec.rows.map(|quantization| rig.quantized_tensor(shape, quantization)).transpose()?,
            transposed: spec.transposed.map(|quantization| rig.quantized_tensor(&swapped, quantization)).transpose()?,
            fixed_amax: spec.delayed.then(|| rig.scalar(FIXED_AMAX)).transpose()?,
            seen_amax: spec.delayed.then(|| rig.scalar(AMAX_SEEN_BEFORE)).transpose()?,
            groups: spec.groups,
        })
    }

    pub fn outputs<'a>(&'a self, plain: Option<&'a Tensor>) -> Outputs<&'a Tensor> {
        let (rows, transposed) = (self.rows.as_ref(), self.transposed.as_ref());
        Outputs { plain, rows, transposed, fixed_amax: self.fixed_amax.as_ref(), seen_amax: self.seen_amax.as_ref() }
    }

    /// Checks that these are the quantized copies of `plain`, bit for bit.
    pub fn expect(&self, rig: &Rig, plain: &Tensor) -> Checked {
        let (values, [_, rows, columns]) = (rig.read(plain)?, plain.view().as_stack().map(|length| length as usize));
        let fixed_amax = self.fixed_amax.as_ref().map(|_| FIXED_AMAX);
        if let Some(quantized) = &self.rows {
            rig.expect_quantized("rows", quantized, &values, fixed_amax, self.groups.map(|groups| (groups, 0)))?;
        }
        if let Some(quantized) = &self.transposed {
            rig.expect_quantized(
                "transposed",
                quantized,
                &transposed(&values, [rows, columns]),
                fixed_amax,
                self.groups.map(|groups| (groups, 1)),
            )?;
        }
        let amax = values.into_iter().map(as_bf16).fold(AMAX_SEEN_BEFORE, larger_magnitude);
        self.seen_amax.iter().try_for_each(|seen| rig.expect("seen_amax", seen, &[amax], Tolerance::EXACT))
    }
}

/// Quantizes `x` on the device, and checks the quantized tensors.
pub fn quantize(rig: &mut Rig, x: &Tensor, spec: QuantizationSpec) -> Checked<Destinations> {
    let destinations = Destinations::new(rig, &x.shape(), spec)?;
    let groups = spec.groups.map(|groups| groups.upload(rig)).transpose()?;
    rig.run(Quantize::new(x).groups(groups.as_ref()).outputs(destinations.outputs(None)))?;
    destinations.expect(rig, x).map(|()| destinations)
}

pub const fn e4m3(unit: Unit, rule: ScaleRule) -> Quantization {
    Quantization { role: Role::E4M3, scaling: Scaling { unit, rule } }
}

/// How a trainer keeps SwiGLU's input.
pub const KEPT: Quantization = e4m3(Unit::BLOCK_1X128, ScaleRule::POWER_OF_TWO);

fn quantizers(list: &mut List) {
    let mut add = |variant: &str, data: Data, spec| {
        list.add(format!("quantize/{variant}/{}", data.name()), move |rig| {
            let x = data.matrix(rig, data.shape[1])?;
            quantize(rig, &x, spec).map(drop)
        });
    };
    for (variant, spec) in distinct_specs(&[Matrix::Input, Matrix::Weight, Matrix::Gradient]) {
        for data in SHAPES.into_iter().chain([data([260, 40], 0), data([5, 40], 3), NON_FINITE]) {
            add(&variant, data, spec);
        }
    }
    for (variant, spec) in distinct_specs(&[Matrix::Weight]) {
        add(&variant, WHOLE_TILES, spec);
        add(&format!("{variant}/master"), IN_F32, spec);
        add(&format!("{variant}/rows_only"), data([130, 136], 0), QuantizationSpec { transposed: None, ..spec });
        add(&format!("{variant}/transposed_only"), data([130, 136], 0), QuantizationSpec { rows: None, ..spec });
    }
    let others = [
        ("column", e4m3(Unit::COLUMN, ScaleRule::POWER_OF_TWO)),
        ("128x1", e4m3(Unit::BLOCK_128X1, ScaleRule::POWER_OF_TWO)),
        ("32x1", e4m3(Unit::BLOCK_32X1, ScaleRule::MX_CEIL)),
        ("mx_e5m2", Quantization { role: Role::E5M2, ..e4m3(Unit::BLOCK_1X32, ScaleRule::MX_FLOOR) }),
    ];
    for (variant, quantization) in others {
        add(variant, data([131, 160], 0), QuantizationSpec { rows: Some(quantization), ..QuantizationSpec::default() });
    }

    for recipe in [Recipe::Tensorwise, Recipe::Rowwise, Recipe::Tilewise] {
        list.add(format!("quantize/{recipe}/stack"), move |rig| {
            let values = rig.uneven([3 * 130, 40]);
            let x = rig.input(DType::BF16, &[3, 130, 40], &values)?;
            quantize(rig, &x, Matrix::Weight.spec(recipe)).map(drop)
        });
    }
    for (variant, spec) in [
        ("tilewise", Matrix::Input.spec(Recipe::Tilewise)),
        ("tilewise/free_input", Matrix::FreeInput.spec(Recipe::Tilewise)),
        ("mxfp8", Matrix::Input.spec(Recipe::Mxfp8)),
    ] {
        list.add(format!("quantize/{variant}/amaxes_at_each_step"), move |rig| {
            // In every binade: its ends, and the mantissas around those of 448 and 240.
            let amaxes = (0..255).flat_map(|exponent| [0, 0x60, 0x61, 0x70, 0x71, 0x7F].map(|low| exponent << 7 | low));
            let values: Vec<f32> = amaxes.flat_map(|bits| [widen_bf16(bits); 8]).collect();
            let x = rig.input(DType::BF16, &[values.len() / 8, 8], &values)?;
            quantize(rig, &x, spec).map(drop)
        });
    }
    for matrix in [Matrix::Input, Matrix::Gradient] {
        list.add(format!("quantize/delayed/{}/every_finite_bf16", matrix.name()), move |rig| {
            let values: Vec<f32> = (0..=u16::MAX).map(widen_bf16).filter(|value| value.is_finite()).collect();
            let x = rig.input(DType::BF16, &[255, 256], &values)?;
            quantize(rig, &x, matrix.spec(Recipe::Delayed)).map(drop)
        });
    }
}

fn dequantizers(list: &mut List) {
    let operands = [
        (Recipe::Tensorwise, Matrix::Gradient),
        (Recipe::Rowwise, Matrix::Input),
        (Recipe::Tilewise, Matrix::Input),
        (Recipe::Tilewise, Matrix::Weight),
        (Recipe::Mxfp8, Matrix::Input),
    ];
    for ((recipe, matrix), dtype) in operands.into_iter().flat_map(|operand| FLOATS.map(|dtype| (operand, dtype))) {
        let Some(quantization) = matrix.spec(recipe).rows else { continue };
        for shape in [&[3, 130][..], &[131, 160], &[2, 5, 136]] {
            list.add(format!("dequantize/{recipe}/{}/{dtype}/{}", matrix.name(), by(shape)), move |rig| {
                let columns = shape[shape.len() - 1];
                let values = rig.uneven([shape.iter().product::<usize>() / columns, columns]);
                let (x, out) = (rig.quantized(shape, quantization, &values)?, rig.output(dtype, shape)?);
                rig.run(Dequantize::new(&x, &out))?;
                rig.compare("out", &out, Tolerance::EXACT)
            });
        }
    }
}

/// Runs a producer with its plain output, which must be near the reference's, and without. Both times the quantized
/// tensors must be exactly those of that output.
fn produce<'a>(rig: &mut Rig, op: impl Into<Op<&'a Tensor>>, data: Data, spec: QuantizationSpec) -> Checked {
    let (op, plain) = (op.into(), rig.output_matrix(data.dtype, data.shape, data.margin)?);
    let wanted: &[_] = if spec == QuantizationSpec::default() { &[Some(&plain)] } else { &[Some(&plain), None] };
    for &wanted in wanted {
        let destinations = Destinations::new(rig, &data.shape, spec)?;
        rig.run(op.map(|_, _, tensor| *tensor).with_outputs(destinations.outputs(wanted)))?;
        destinations.expect(rig, &plain)?;
    }
    rig.compare("plain", &plain, Tolerance::rounding(data.dtype))
}

/// Weights and their gradients are BF16 or f32 whatever the activations are.
fn weight_type(data: Data) -> DType {
    FLOATS[data.shape[0] % 2]
}

fn rms_norm(rig: &mut Rig, data: Data, spec: QuantizationSpec) -> Checked {
    let [tokens, width] = data.shape;
    let (x, weight) = (data.matrix(rig, width)?, rig.normal(weight_type(data), &[width])?);
    let rstd = rig.output(DType::F32, &[tokens])?;
    produce(rig, RmsNorm::new(&x, &weight, &rstd).epsilon(1e-2), data, spec)?;
    rig.compare("rstd", &rstd, Tolerance::rounding(DType::F32))
}

/// A norm that has its `rstd` gives the bits of the run that left it.
fn rms_norm_again(rig: &mut Rig, data: Data, spec: QuantizationSpec) -> Checked {
    let [tokens, width] = data.shape;
    let (x, weight) = (data.matrix(rig, width)?, rig.normal(weight_type(data), &[width])?);
    let (rstd, plain) = (rig.output(DType::F32, &[tokens])?, rig.output(data.dtype, &data.shape)?);
    let (op, spec) = (RmsNorm::new(&x, &weight, &rstd).epsilon(1e-2), Destinations::new(rig, &data.shape, spec)?);
    rig.run(op.outputs(Outputs::plain(&plain)))?;
    rig.run(op.again(true).outputs(spec.outputs(None)))?;
    spec.expect(rig, &plain)?;
    rig.compare("rstd", &rstd, Tolerance::rounding(DType::F32))
}

fn rms_norm_backward(rig: &mut Rig, data: Data, spec: QuantizationSpec) -> Checked {
    let ([tokens, width], finite, dtype) = (data.shape, Data { non_finite: false, ..data }, weight_type(data));
    let (grad_out, x) = (data.matrix(rig, width)?, finite.matrix(rig, width)?);
    let mean_square = |row: &[f32]| row.iter().map(|value| value * value).sum::<f32>() / width as f32;
    let rstd: Vec<f32> = rig.read(&x)?.chunks(width).map(|row| 1.0 / (mean_square(row) + 1e-2).sqrt()).collect();
    let (rstd, weight) = (rig.input(DType::F32, &[tokens], &rstd)?, rig.normal(dtype, &[width])?);
    let grad_weight = rig.normal(dtype, &[width])?;
    let residual = (width != 160).then(|| finite.matrix(rig, width)).transpose()?;
    let op = RmsNormBackward::new(&grad_out, &x, &weight, &rstd, &grad_weight).grad_residual(residual.as_ref());
    produce(rig, op, data, spec)?;
    // It may have been added to twice, and so rounded twice.
    let twice = if dtype == DType::BF16 { 1e-2 } else { 0.0 };
    rig.compare("grad_weight", &grad_weight, Tolerance::rounding(dtype).at_least(twice))
}

fn swiglu(rig: &mut Rig, data: Data, spec: QuantizationSpec) -> Checked {
    let gate_up = data.matrix(rig, 2 * data.shape[1])?;
    produce(rig, SwiGlu::new(&gate_up), data, spec)
}

/// Inputs are large enough for many to be clamped.
fn activations(list: &mut List) {
    let sizes = [(Recipe::Tilewise, data([40, 256], 0)), (Recipe::Bf16, data([7, 130], 0)), (Recipe::Fp32, IN_F32)];
    for ((name, activation), (recipe, data)) in ACTIVATIONS.into_iter().flat_map(|one| sizes.map(|size| (one, size))) {
        let gate_up = move |rig: &mut Rig, columns: usize| {
            let mut values: Vec<_> = rig.normals(data.shape[0] * columns).iter().map(|value| 5.0 * value).collect();
            values[columns + 2] = f32::NAN;
            rig.input(data.dtype, &[data.shape[0], columns], &values)
        };
        // One activation stands for both in the quantizing kernels, and the other in those without vectors.
        let heavy = recipe == if activation == Activation::GELU { Recipe::Bf16 } else { Recipe::Tilewise };
        list.push(format!("swiglu/{name}/{recipe}/{}", data.name()), heavy, move |rig| {
            let gate_up = gate_up(rig, 2 * data.shape[1])?;
            produce(rig, SwiGlu::new(&gate_up).activation(activation), data, Matrix::Input.spec(recipe))
        });
        list.push(format!("swiglu_backward/{name}/{recipe}/{}", data.name()), heavy, move |rig| {
            let (grad_out, gate_up) = (data.matrix(rig, data.shape[1] / 2)?, gate_up(rig, data.shape[1])?);
            let op = SwiGluBackward::new(&grad_out, &gate_up).activation(activation);
            produce(rig, op, data, Matrix::Gradient.spec(recipe))
        });
    }
}

/// SwiGLU also quantizes its input, in one pass or two, and with or without whole scale blocks and padded scales.
fn swiglu_with_quantized_outputs(list: &mut List) {
    let whole = data([132, 256], 8);
    let cases = [
        (Recipe::Tilewise, whole),
        (Recipe::Tilewise, Data { non_finite: true, ..whole }),
        (Recipe::Tilewise, WHOLE_TILES),
        (Recipe::Tilewise, data([3, 128], 0)),
        (Recipe::Tilewise, data([40, 136], 0)),
        (Recipe::Tensorwise, whole),
    ];
    for (recipe, data) in cases {
        list.add(format!("swiglu/with_image/{recipe}/{}", data.name()), move |rig| {
            let gate_up = data.matrix(rig, 2 * data.shape[1])?;
            let (quantized, plain) =
                (rig.quantized_tensor(&gate_up.shape(), KEPT)?, rig.output(data.dtype, &data.shape)?);
            let rows = Destinations::new(
                rig,
                &data.shape,
                QuantizationSpec { transposed: None, ..Matrix::Input.on(&rig.tested).spec(recipe) },
            )?;
            rig.run(SwiGlu::new(&gate_up).outputs(Outputs::plain(&plain)))?;
            rig.run(SwiGlu::new(&gate_up).image(&quantized).outputs(rows.outputs(None)))?;
            rows.expect(rig, &plain)?;
            rig.expect_quantized("image", &quantized, &rig.read(&gate_up)?, None, None)
        });
    }
}

fn swiglu_backward(rig: &mut Rig, data: Data, spec: QuantizationSpec) -> Checked {
    let (grad_out, gate_up) = (data.matrix(rig, data.shape[1] / 2)?, data.matrix(rig, data.shape[1])?);
    produce(rig, SwiGluBackward::new(&grad_out, &gate_up), data, spec)
}
