//! The producers whose rows are experts' groups.

use fp8_core::abi::{Activation, Dequantize, Dispatch, Op, Outputs, Quantize, SwiGlu, SwiGluBackward};
use fp8_core::{DType, Quantization, Recipe};
use fp8_host::Tensor;

use super::producers::{Destinations, KEPT, distinct_specs, quantize};
use super::{List, Matrix, QuantizationSpec};
use crate::compare::Tolerance;
use crate::groups::{Groups, within_groups};
use crate::rig::{Checked, Rig, transposed};

#[derive(Clone, Copy)]
struct Data {
    dtype: DType,
    groups: Groups,
    /// Of the result.
    width: usize,
    /// A NaN in the first group, or an index out of range.
    faulty: bool,
}

const UNEVEN: Data = Data { dtype: DType::BF16, groups: Groups::UNEVEN, width: 136, faulty: false };
const FAULTY: Data = Data { width: 16, faulty: true, ..UNEVEN };
const ONE_HAS_ALL: Data = Data { groups: Groups::ONE_HAS_ALL, width: 22, ..UNEVEN };
const LARGE: Data = Data { groups: Groups::LARGE, width: 272, ..UNEVEN };
/// Columns of nearly as many tiles as an H100 runs at once, and of more.
const TALL: [Groups; 2] =
    [Groups { name: "tall", lengths: &[49_000, 130] }, Groups { name: "taller", lengths: &[130, 52_000] }];

impl Data {
    fn name(self) -> String {
        format!("{}/{}/{}{}", self.dtype, self.groups.name, self.width, if self.faulty { "/non_finite" } else { "" })
    }

    fn matrix(self, rig: &mut Rig, width: usize) -> Checked<Tensor> {
        let mut values = self.groups.uneven(rig, width);
        if self.faulty {
            values[129 * width + 2] = f32::NAN;
        }
        rig.input(self.dtype, &[self.groups.rows(), width], &values)
    }
}

type Producer = fn(&mut Rig, Data, QuantizationSpec) -> Checked;

pub fn add(list: &mut List) {
    let current = |matrices: &[Matrix]| distinct_specs(matrices).into_iter().filter(|(_, spec)| !spec.delayed);
    let columns = QuantizationSpec { rows: None, ..Matrix::Input.spec(Recipe::Rowwise) };
    for (variant, spec) in current(&[Matrix::Input, Matrix::Gradient]).chain([("columns".into(), columns)]) {
        for (data, heavy) in [(UNEVEN, false), (FAULTY, false), (ONE_HAS_ALL, false), (LARGE, true)] {
            list.push(format!("quantize/grouped/{variant}/{}", data.name()), heavy, move |rig| {
                let x = data.matrix(rig, data.width)?;
                quantize(rig, &x, spec.in_groups(Some(data.groups))).map(drop)
            });
        }
    }
    for groups in TALL {
        let data = Data { groups, ..LARGE };
        list.add_heavy(format!("quantize/grouped/columns/{}", data.name()), move |rig| {
            let x = data.matrix(rig, data.width)?;
            quantize(rig, &x, columns.in_groups(Some(groups))).map(drop)
        });
    }
    for recipe in [Recipe::Tensorwise, Recipe::Rowwise] {
        list.add(format!("dequantize/grouped/{recipe}"), move |rig| dequantize(rig, recipe));
    }
    for recipe in [Recipe::Tilewise, Recipe::Rowwise, Recipe::Mxfp8] {
        list.add(format!("quantize/requantize/{recipe}"), move |rig| requantized(rig, recipe, false));
        list.add(format!("dispatch/requantize/{recipe}"), move |rig| requantized(rig, recipe, true));
    }
    let whole = Data { width: 256, ..UNEVEN };
    for (recipe, data) in [
        (Recipe::Tilewise, whole),
        (Recipe::Tilewise, UNEVEN),
        (Recipe::Rowwise, whole),
        (Recipe::Bf16, whole),
        (Recipe::Bf16, ONE_HAS_ALL),
        (Recipe::Fp32, Data { dtype: DType::F32, ..UNEVEN }),
    ] {
        list.add(format!("swiglu_backward/with_weights/{recipe}/{}", data.name()), move |rig| {
            with_weights(rig, recipe, data, Activation::SILU)
        });
    }
    list.add_heavy("swiglu_backward/with_weights/clamped", |rig| {
        with_weights(rig, Recipe::Tilewise, UNEVEN, Activation::CLAMPED)
    });

    for (op, grouped) in ["swiglu", "swiglu_backward"].into_iter().flat_map(|op| [(op, false), (op, true)]) {
        list.add(format!("{op}/from_fp8{}", if grouped { "/grouped" } else { "" }), move |rig| {
            from_fp8(rig, op != "swiglu", grouped)
        });
    }

    list.add("swiglu/with_image/grouped", with_quantized);
    // Only a width of whole tiles has both passes in one kernel.
    let recipes = [Recipe::Tilewise, Recipe::Blockwise, Recipe::Tensorwise, Recipe::Rowwise, Recipe::Mxfp8];
    let cases = recipes.into_iter().flat_map(|recipe| [false, true].map(|grouped| (recipe, whole, grouped)));
    let others = [
        (Recipe::Tilewise, UNEVEN, true),
        (Recipe::Tilewise, Data { faulty: true, ..whole }, false),
        (Recipe::Delayed, whole, false),
    ];
    for (recipe, data, grouped) in cases.chain(others) {
        let name =
            format!("swiglu_backward/with_forward{}/{recipe}/{}", if grouped { "/grouped" } else { "" }, data.name());
        list.add(name, move |rig| with_forward(rig, recipe, data, grouped));
    }

    let fused: [(&str, Matrix, Producer); 4] = [
        ("swiglu/grouped", Matrix::Input, swiglu),
        ("swiglu_backward/grouped", Matrix::Gradient, swiglu_backward),
        ("dispatch/unweighted", Matrix::Input, |rig, data, spec| dispatch(rig, data, spec, false)),
        ("dispatch/weighted", Matrix::Gradient, |rig, data, spec| dispatch(rig, data, spec, true)),
    ];
    for (op, matrix, script) in fused {
        let mut add = |variant: &str, data: Data, spec: QuantizationSpec, heavy| {
            list.push(format!("{op}/{variant}/{}", data.name()), heavy, move |rig| {
                script(rig, data, spec.in_groups(Some(data.groups)))
            });
        };
        add("plain", Data { dtype: DType::F32, ..UNEVEN }, QuantizationSpec::default(), false);
        for (variant, spec) in current(&[matrix]) {
            // One recipe with scales inside a tile, and one with scales across a group, stand for the others.
            let usual = [Recipe::Tilewise, Recipe::Rowwise].iter().any(|&recipe| spec == matrix.spec(recipe));
            for data in [UNEVEN, FAULTY, ONE_HAS_ALL, Data { width: 256, ..UNEVEN }].into_iter().filter(|_| usual) {
                add(&variant, data, spec, false);
            }
            add(&variant, LARGE, spec, true);
        }
    }
}

/// Both passes of SwiGLU read an input that was kept in FP8. Without `grouped`, the spare rows are rows of NaN.
fn from_fp8(rig: &mut Rig, backward: bool, grouped: bool) -> Checked {
    let (data, groups) = (UNEVEN, UNEVEN.groups);
    let (rows, values, table) = (groups.rows(), groups.uneven(rig, 2 * data.width), groups.upload(rig)?);
    let gate_up = rig.quantized_in_groups(&[rows, 2 * data.width], KEPT, &values, Some((groups, 0)))?;
    let (grad_out, table) = (data.matrix(rig, data.width)?, grouped.then_some(&table));
    let (op, shape, matrix): (Op<_>, _, _) = match backward {
        true => {
            (SwiGluBackward::new(&grad_out, &gate_up).groups(table).into(), [rows, 2 * data.width], Matrix::Gradient)
        }
        false => (SwiGlu::new(&gate_up).groups(table).into(), [rows, data.width], Matrix::Input),
    };
    let plain = rig.output(data.dtype, &shape)?;
    let spec = Destinations::new(rig, &shape, matrix.spec(Recipe::Tilewise).in_groups(grouped.then_some(groups)))?;
    rig.run(op.with_outputs(Outputs::plain(&plain)))?;
    rig.run(op.with_outputs(spec.outputs(None)))?;
    spec.expect(rig, &plain)?;
    rig.compare("plain", &plain, Tolerance::rounding(data.dtype))
}

/// The backward pass also writes the quantized copy of the forward pass's result, which has no part in its amaxes.
fn with_forward(rig: &mut Rig, recipe: Recipe, data: Data, grouped: bool) -> Checked {
    let (groups, table) = (grouped.then_some(data.groups), data.groups.upload(rig)?);
    let (rows, table) = (if grouped { data.groups.rows() } else { 200 }, grouped.then_some(&table));
    let (narrow, wide) = ([rows, data.width], [rows, 2 * data.width]);
    let mut values = |shape: [usize; 2]| if grouped { data.groups.uneven(rig, shape[1]) } else { rig.uneven(shape) };
    let (mut gate_up, grad_out) = (values(wide), values(narrow));
    if data.faulty {
        gate_up[129 * wide[1] + 2] = f32::NAN;
    }
    let gate_up = rig.quantized_in_groups(&wide, KEPT, &gate_up, groups.map(|groups| (groups, 0)))?;
    let grad_out = rig.input(data.dtype, &narrow, &grad_out)?;
    let (result, gradient) = (rig.output(data.dtype, &narrow)?, rig.output(data.dtype, &wide)?);
    let op = SwiGluBackward::new(&grad_out, &gate_up).groups(table);
    rig.run(SwiGlu::new(&gate_up).groups(table).outputs(Outputs::plain(&result)))?;
    rig.run(op.outputs(Outputs::plain(&gradient)))?;

    let forward = QuantizationSpec { rows: None, delayed: false, ..Matrix::Input.spec(recipe) };
    let forward = Destinations::new(rig, &narrow, forward.in_groups(groups))?;
    let spec = Destinations::new(rig, &wide, Matrix::Gradient.spec(recipe).in_groups(groups))?;
    rig.run(op.outputs(spec.outputs(None)).forward(forward.transposed.as_ref()))?;
    forward.expect(rig, &result)?;
    spec.expect(rig, &gradient)
}

fn with_quantized(rig: &mut Rig) -> Checked {
    let data = Data { width: 128, ..UNEVEN };
    let (gate_up, groups) = (data.matrix(rig, 2 * data.width)?, data.groups.upload(rig)?);
    let quantized = rig.quantized_tensor(&gate_up.shape(), KEPT)?;
    produce(rig, SwiGlu::new(&gate_up).groups(&groups).image(&quantized), data, QuantizationSpec::default())?;
    rig.expect_quantized("image", &quantized, &rig.read(&gate_up)?, None, Some((data.groups, 0)))
}

/// A reader needs no groups, since a group's scale is stored for each block of its rows.
fn dequantize(rig: &mut Rig, recipe: Recipe) -> Checked {
    let (Data { groups, width, .. }, rows) = (UNEVEN, UNEVEN.groups.rows());
    let Some(quantization) = Matrix::Input.spec(recipe).transposed else { return Ok(()) };
    let values = transposed(&groups.uneven(rig, width), [rows, width]);
    let x = rig.quantized_in_groups(&[width, rows], within_groups(quantization, true), &values, Some((groups, 1)))?;
    let out = rig.output(DType::BF16, &[width, rows])?;
    rig.run(Dequantize::new(&x, &out))?;
    rig.compare("out", &out, Tolerance::EXACT)
}

/// Rows that travel to another rank have their scales side by side, whatever the device prefers. There they are quantized
/// again, as they are or by expert.
fn requantized(rig: &mut Rig, recipe: Recipe, dispatched: bool) -> Checked {
    let (Data { groups, width, .. }, rows, tokens) = (UNEVEN, UNEVEN.groups.rows(), 90);
    let spec = Matrix::Input.on(&rig.tested).spec(recipe);
    let Some(Quantization { role, scaling }) = spec.rows else { return Ok(()) };
    let scales = scaling.unit.count(1, width as u64).1 * scaling.rule.dtype().bytes();
    let (codes, scales) = (rig.bytes(tokens * width.next_multiple_of(16))?, rig.bytes(tokens * scales as usize)?);
    let sent = codes.with_dense_scales(&scales, role.format(rig.device().info().flavor), &[tokens, width], scaling)?;
    let (x, values) = (rig.normal(DType::BF16, &[tokens, width])?, rig.output(DType::BF16, &[tokens, width])?);
    rig.run(Quantize::new(&x).outputs(Outputs { rows: Some(&sent), ..Outputs::default() }))?;
    rig.run(Dequantize::new(&sent, &values))?;
    rig.compare("values", &values, Tolerance::EXACT)?;
    if !dispatched {
        let destinations = Destinations::new(rig, &[tokens, width], spec)?;
        rig.run(Quantize::new(&sent).requantize(true).outputs(destinations.outputs(None)))?;
        return destinations.expect(rig, &values);
    }
    let mut sources = vec![-1; rows];
    groups.ranges().for_each(|rows| sources[rows.clone()].copy_from_slice(&rig.indices(rows.len(), tokens)));
    let (sources, table) = (rig.integers(&[rows], &sources)?, groups.upload(rig)?);
    let op = Dispatch::new(&sent, &sources, &table).top_k(1u64).requantize(true);
    produce(rig, op, UNEVEN, spec.in_groups(Some(groups)))
}

/// Experts keep no result, so the gradient of each row's weight comes from SwiGLU's backward pass.
fn with_weights(rig: &mut Rig, recipe: Recipe, data: Data, activation: Activation) -> Checked {
    const TOP_K: usize = 3;
    let (groups, rows) = (data.groups, data.groups.rows());
    let (narrow, wide, tokens) = ([rows, data.width], [rows, 2 * data.width], rows.div_ceil(TOP_K));
    let mut sources = vec![-1; rows];
    groups.ranges().flatten().for_each(|row| sources[row] = (rows - 1 - row) as i32);
    let (sources, table) = (rig.integers(&[rows], &sources)?, groups.upload(rig)?);
    let gate_up = groups.uneven(rig, wide[1]);
    let gate_up = match recipe.is_fp8() {
        true => rig.quantized_in_groups(&wide, KEPT, &gate_up, Some((groups, 0)))?,
        false => rig.input(data.dtype, &wide, &gate_up)?,
    };
    let (grad_out, weights) = (data.matrix(rig, data.width)?, rig.normal(DType::F32, &[tokens, TOP_K])?);
    let (result, gradient) = (rig.output(data.dtype, &narrow)?, rig.output(data.dtype, &wide)?);
    let grad_weights = rig.output(DType::F32, &[tokens, TOP_K])?;
    let op = SwiGluBackward::new(&grad_out, &gate_up).groups(&table).weights(&weights).sources(&sources);
    let op = op.grad_weights(&grad_weights).activation(activation);
    rig.run(op.outputs(Outputs::plain(&gradient)).forward(&result))?;
    if recipe.is_fp8() {
        let forward = QuantizationSpec { rows: None, ..Matrix::Input.spec(recipe) };
        let forward = Destinations::new(rig, &narrow, forward.in_groups(Some(groups)))?;
        let spec = Destinations::new(rig, &wide, Matrix::Gradient.spec(recipe).in_groups(Some(groups)))?;
        rig.run(op.outputs(spec.outputs(None)).forward(forward.transposed.as_ref()))?;
        forward.expect(rig, &result)?;
        spec.expect(rig, &gradient)?;
    }
    // The weights may be applied to values that have been rounded.
    let twice_rounded = Tolerance::rounding_twice(data.dtype);
    rig.compare("forward", &result, twice_rounded)?;
    rig.compare("plain", &gradient, twice_rounded)?;
    let of_sums = twice_rounded.at_least(if data.dtype == DType::BF16 { 2e-2 } else { 0.0 }).cancelling();
    rig.compare("grad_weights", &grad_weights, of_sums)
}

/// Runs a producer for its values, which must be near the reference's, and then for the outputs that a training step
/// asks of it. The quantized tensors must be exactly those of the values.
fn produce<'a>(rig: &mut Rig, op: impl Into<Op<&'a Tensor>>, data: Data, spec: QuantizationSpec) -> Checked {
    let (op, shape) = (op.into(), [data.groups.rows(), data.width]);
    let plain = rig.output(data.dtype, &shape)?;
    rig.run(op.map(|_, _, tensor| *tensor).with_outputs(Outputs::plain(&plain)))?;
    if spec.rows.is_some() {
        let destinations = Destinations::new(rig, &shape, spec)?;
        let outputs = destinations.outputs(spec.transposed.is_none().then_some(&plain));
        rig.run(op.map(|_, _, tensor| *tensor).with_outputs(outputs))?;
        destinations.expect(rig, &plain)?;
    }
    rig.expect_untouched("the spare rows", &plain.slice(0, data.groups.starts().len()..shape[0])?)?;
    rig.compare("plain", &plain, Tolerance::rounding(data.dtype))
}

fn swiglu(rig: &mut Rig, data: Data, spec: QuantizationSpec) -> Checked {
    let (gate_up, groups) = (data.matrix(rig, 2 * data.width)?, data.groups.upload(rig)?);
    produce(rig, SwiGlu::new(&gate_up).groups(&groups), data, spec)
}

fn swiglu_backward(rig: &mut Rig, data: Data, spec: QuantizationSpec) -> Checked {
    let (grad_out, gate_up) = (data.matrix(rig, data.width / 2)?, data.matrix(rig, data.width)?);
    let groups = data.groups.upload(rig)?;
    produce(rig, SwiGluBackward::new(&grad_out, &gate_up).groups(&groups), data, spec)
}

fn dispatch(rig: &mut Rig, data: Data, spec: QuantizationSpec, weighted: bool) -> Checked {
    let (tokens, top_k) = (90, 3);
    let mut sources = vec![-1; data.groups.rows()];
    for rows in data.groups.ranges() {
        sources[rows.clone()].copy_from_slice(&rig.indices(rows.len(), tokens * top_k));
    }
    if data.faulty {
        sources[127..130].copy_from_slice(&[i32::MIN, (tokens * top_k) as i32, i32::MAX]);
    }
    let x = rig.uneven([tokens, data.width]);
    let x = rig.matrix(data.dtype, [tokens, data.width], 8, &x)?;
    let (sources, groups) = (rig.integers(&[sources.len()], &sources)?, data.groups.upload(rig)?);
    let weights = rig.normal(DType::F32, &[tokens, top_k])?;
    let op = Dispatch::new(&x, &sources, &groups).top_k(top_k as u64).weights(weighted.then_some(&weights));
    produce(rig, op, data, spec)
}
