//! The ops of Llama3-8B.

use fp8_core::abi::{
    AdamW, Attention, AttentionBackward, Cast, CrossEntropy, Fill, Gemm, NormRope, Outputs, Quantize, RmsNorm,
    RmsNormBackward, Rope, RopeBackward, SumSquares, SwiGlu, SwiGluBackward,
};
use fp8_core::{DType, Recipe};
use fp8_host::{Result, Tensor};

use super::{Bench, List};
use crate::cases::{KEPT, Matrix, QuantizationSpec, by, fp8_recipes};

#[derive(Clone, Copy)]
struct Model {
    tokens: usize,
    width: usize,
    hidden: usize,
    heads: usize,
    kv_heads: usize,
    /// One chunk of logits.
    logits: [usize; 2],
}

const LLAMA3_8B: Model =
    Model { tokens: 8192, width: 4096, hidden: 14336, heads: 32, kv_heads: 8, logits: [2048, 128_256] };
const SMALL: Model = Model { tokens: 512, width: 576, hidden: 1536, heads: 9, kv_heads: 3, logits: [64, 49_152] };

pub fn add(list: &mut List, small: bool) {
    for add in [producers, gemms, rotations, attention, decoding, loss_and_optimizer] {
        add(list, if small { SMALL } else { LLAMA3_8B });
    }
}

fn producers(list: &mut List, Model { tokens, width, hidden, .. }: Model) {
    for recipe in [Recipe::Bf16].into_iter().chain(fp8_recipes()) {
        let (inputs, gradients) =
            (move |bench: &Bench| Matrix::Input.on(&bench.device).spec(recipe), Matrix::Gradient.spec(recipe));
        let quantized =
            [(Matrix::Input, [tokens, width]), (Matrix::Gradient, [tokens, hidden]), (Matrix::Weight, [width, hidden])];
        for (matrix, shape) in quantized.into_iter().filter(|_| recipe.is_fp8()) {
            list.add(format!("quantize/{recipe}/{}/{}", matrix.name(), by(&shape)), move |bench| {
                bench.produce(
                    Quantize::new(&bench.random(DType::BF16, &shape)?),
                    shape,
                    matrix.on(&bench.device).spec(recipe),
                )
            });
        }
        let shape = [tokens, width];
        list.add(format!("rms_norm/{recipe}/{}", by(&shape)), move |bench| {
            let (x, weight) = (bench.random(DType::BF16, &shape)?, bench.random(DType::BF16, &[width])?);
            bench.produce(
                RmsNorm::new(&x, &weight, &bench.random(DType::F32, &[tokens])?).epsilon(1e-5),
                shape,
                inputs(bench),
            )
        });
        list.add(format!("rms_norm_backward/{recipe}/{}", by(&shape)), move |bench| {
            let (matrix, vector) = (|| bench.random(DType::BF16, &shape), || bench.random(DType::BF16, &[width]));
            let (grad_out, x, residual, weight, grad_weight) = (matrix()?, matrix()?, matrix()?, vector()?, vector()?);
            let rstd = bench.random(DType::F32, &[tokens])?;
            let op = RmsNormBackward::new(&grad_out, &x, &weight, &rstd, &grad_weight).grad_residual(&residual);
            bench.produce(op, shape, gradients)
        });
        let (narrow, wide) = ([tokens, hidden], [tokens, 2 * hidden]);
        list.add(format!("swiglu/{recipe}/{}", by(&narrow)), move |bench| {
            bench.produce(SwiGlu::new(&bench.random(DType::BF16, &wide)?), narrow, inputs(bench))
        });
        list.add(format!("swiglu_backward/{recipe}/{}", by(&narrow)), move |bench| {
            let (grad_out, gate_up) = (bench.random(DType::BF16, &narrow)?, bench.random(DType::BF16, &wide)?);
            bench.produce(SwiGluBackward::new(&grad_out, &gate_up), wide, gradients)
        });
        if [Recipe::Tensorwise, Recipe::Tilewise].contains(&recipe) {
            swiglu_with_kept_input(list, recipe, [tokens, hidden], width);
        }
    }
}

/// The ops of a layer that keeps SwiGLU's input in FP8. The first runs alone, or else after its GEMM.
fn swiglu_with_kept_input(list: &mut List, recipe: Recipe, narrow: [usize; 2], width: usize) {
    let wide = [narrow[0], 2 * narrow[1]];
    let rows =
        move |bench: &Bench| QuantizationSpec { transposed: None, ..Matrix::Input.on(&bench.device).spec(recipe) };
    list.add(format!("gemm/{recipe}/with_swiglu/gate_up"), move |bench| {
        let matmul = recipe.products().forward;
        let a = bench.operand(&[wide[0], width], matmul.map(|matmul| matmul.a), false)?;
        let b = bench.operand(&[wide[1], width], matmul.map(|matmul| matmul.b), false)?;
        let (out, quantized) = (bench.device.tensor(DType::BF16, &wide)?, bench.quantized_tensor(&wide, KEPT)?);
        let op = Gemm::new(&a, &b, &out).fast_accumulation(matmul.is_some_and(|matmul| matmul.fast_accumulation));
        bench.produce(op.swiglu(true).image(&quantized).scratch(true), narrow, rows(bench))
    });
    list.add(format!("swiglu/{recipe}/with_image/{}", by(&narrow)), move |bench| {
        let (gate_up, quantized) = (bench.random(DType::BF16, &wide)?, bench.quantized_tensor(&wide, KEPT)?);
        bench.produce(SwiGlu::new(&gate_up).image(&quantized), narrow, rows(bench))
    });
    list.add(format!("swiglu_backward/{recipe}/with_forward/{}", by(&narrow)), move |bench| {
        let (grad_out, gate_up) = (bench.random(DType::BF16, &narrow)?, bench.operand(&wide, Some(KEPT), false)?);
        let forward = Matrix::Input
            .spec(recipe)
            .transposed
            .map(|how| bench.quantized_tensor(&[narrow[1], narrow[0]], how))
            .transpose()?;
        let op = SwiGluBackward::new(&grad_out, &gate_up).forward(forward.as_ref());
        bench.produce(op, wide, Matrix::Gradient.spec(recipe))
    });
}

fn gemms(list: &mut List, Model { tokens, width, hidden, heads, kv_heads, .. }: Model) {
    let qkv = width / heads * (heads + 2 * kv_heads);
    let layers = [("qkv", qkv, width), ("out", width, width), ("gate_up", 2 * hidden, width), ("down", width, hidden)];
    for recipe in [Recipe::Bf16].into_iter().chain(fp8_recipes()).filter(|recipe| !recipe.is_delayed()) {
        // No layer has this shape, but most published speeds are of it.
        list.add(format!("gemm/{recipe}/square/{tokens}"), move |bench| {
            let (matmul, square) = (recipe.products().forward, [tokens; 2]);
            let a = bench.operand(&square, matmul.map(|matmul| matmul.a), false)?;
            let b = bench.operand(&square, matmul.map(|matmul| matmul.b), false)?;
            let (out, fast) = (bench.random(DType::BF16, &square)?, matmul.is_some_and(|p| p.fast_accumulation));
            bench.compute(Gemm::new(&a, &b, &out).fast_accumulation(fast), 2 * tokens.pow(3))
        });
        for (layer, outputs, inputs) in layers {
            let all = recipe.products();
            let gemms = [
                ("forward", all.forward, [tokens, outputs, inputs], [false, false]),
                ("input_gradient", all.input_gradient, [tokens, inputs, outputs], [false, true]),
                ("weight_gradient", all.weight_gradient, [outputs, inputs, tokens], [true, true]),
            ];
            for (name, matmul, [m, n, k], transposes) in gemms {
                list.add(format!("gemm/{recipe}/{name}/{layer}"), move |bench| {
                    let a = bench.operand(&[m, k], matmul.map(|matmul| matmul.a), transposes[0])?;
                    let b = bench.operand(&[n, k], matmul.map(|matmul| matmul.b), transposes[1])?;
                    let (out, fast) =
                        (bench.random(DType::BF16, &[m, n])?, matmul.is_some_and(|p| p.fast_accumulation));
                    let op = Gemm::new(&a, &b, &out).fast_accumulation(fast).accumulate(name == "weight_gradient");
                    bench.compute(op, 2 * m * n * k)
                });
            }
        }
    }
}

fn rotations(list: &mut List, Model { tokens, width, heads, kv_heads, .. }: Model) {
    let (size, rotated, all_heads) = (width / heads, heads + kv_heads, heads + 2 * kv_heads);
    let projection = move |bench: &Bench| bench.random(DType::BF16, &[tokens, all_heads, size]);
    let table = move |bench: &Bench| bench.constant(&[tokens, size / 2, 2], std::f64::consts::FRAC_1_SQRT_2);
    let weight = move |bench: &Bench| bench.random(DType::BF16, &[2, size]);
    list.add(format!("rope/{}", by(&[tokens, rotated, size])), move |bench| {
        let x = projection(bench)?.slice(1, 0..rotated)?;
        bench.bandwidth(Rope::new(&x, &table(bench)?), &[&x])
    });
    list.add(format!("norm_rope/{}", by(&[tokens, rotated, size])), move |bench| {
        let (x, out) =
            (projection(bench)?.slice(1, 0..rotated)?, bench.device.tensor(DType::BF16, &[tokens, rotated, size])?);
        bench.bandwidth(NormRope::new(&x, &weight(bench)?, &table(bench)?, &out).query_heads(heads as u64), &[])
    });
    for (variant, normed) in [("alone", false), ("normed", true)] {
        list.add(format!("rope_backward/{variant}/{}", by(&[tokens, all_heads, size])), move |bench| {
            let (grad_out, x, table) = (projection(bench)?, projection(bench)?.slice(1, 0..rotated)?, table(bench)?);
            let (weight, grad_weight) = (weight(bench)?, weight(bench)?);
            let op = RopeBackward::new(&grad_out, &table).rotated_heads(rotated as u64);
            let op =
                if normed { op.x(&x).weight(&weight).grad_weight(&grad_weight).query_heads(heads as u64) } else { op };
            bench.produce(op, [tokens, all_heads * size], Matrix::Gradient.spec(Recipe::Tilewise))
        });
    }
}

/// The model's own, and latent attention with as many heads.
fn attention(list: &mut List, Model { tokens, width, heads, kv_heads, .. }: Model) {
    for (variant, kv_heads, [size, value_size]) in [("", kv_heads, [width / heads; 2]), ("latent/", heads, [192, 128])]
    {
        let projection = move |bench: &Bench| -> Result<[Tensor; 3]> {
            let (keys, values) = (heads * size, (heads + kv_heads) * size);
            let packed = bench.random(DType::BF16, &[tokens, values + kv_heads * value_size])?;
            let part =
                |start, count, size| packed.slice(1, start..start + count * size)?.reshape(&[1, tokens, count, size]);
            Ok([part(0, heads, size)?, part(keys, kv_heads, size)?, part(values, kv_heads, value_size)?])
        };
        for name in ["attention", "attention_backward"] {
            list.add(format!("{name}/{variant}{}", by(&[tokens, heads, size])), move |bench| {
                let ([q, k, v], result) =
                    (projection(bench)?, || bench.random(DType::BF16, &[1, tokens, heads, value_size]));
                let (out, log_sum_exp) = (result()?, bench.constant(&[1, heads, tokens], 0.0)?);
                let forward = Attention::new(&q, &k, &v, &out, &log_sum_exp);
                if name == "attention" {
                    return bench.compute(forward, heads * tokens * tokens * (size + value_size));
                }
                bench.stream.run(forward)?;
                let (grad_out, [grad_q, grad_k, grad_v]) = (result()?, projection(bench)?);
                bench.compute(
                    AttentionBackward::new(&q, &k, &v, &out, &log_sum_exp, &grad_out, &grad_q, &grad_k, &grad_v),
                    heads * tokens * tokens * (3 * size + 2 * value_size),
                )
            });
        }
    }
}

/// What one new token takes, which is to read the weights and the cache.
fn decoding(list: &mut List, Model { tokens, width, hidden, heads, kv_heads, .. }: Model) {
    let size = width / heads;
    let layers = [("qkv", width + 2 * kv_heads * size, width), ("gate_up", 2 * hidden, width), ("down", width, hidden)];
    for (layer, outputs, inputs) in layers {
        list.add(format!("gemm/decode/{layer}"), move |bench| {
            let matrix = |rows, columns| bench.random(DType::BF16, &[rows, columns]);
            let (x, weight, y, gated) =
                (matrix(1, inputs)?, matrix(outputs, inputs)?, matrix(1, outputs)?, matrix(1, hidden)?);
            let gemm = Gemm::new(&x, &weight, &y);
            let with_swiglu = gemm.swiglu(true).scratch(true).outputs(Outputs::plain(&gated));
            bench.bandwidth(if layer == "gate_up" { with_swiglu } else { gemm }, &[])
        });
    }
    for keys in [tokens / 8, tokens] {
        list.add(format!("attention/decode/{}", by(&[keys, heads, size])), move |bench| {
            let (query, cache) = ([1, 1, heads, size], [1, keys, kv_heads, size]);
            let [q, out, k, v] = [query, query, cache, cache].map(|shape| bench.random(DType::BF16, &shape));
            let (q, out, k, v, position) = (q?, out?, k?, v?, bench.device.tensor(DType::I32, &[1, 1])?);
            bench.stream.run(Fill::new(&position).value((keys - 1) as f64))?;
            let log_sum_exp = bench.constant(&[1, heads, 1], 0.0)?;
            bench.bandwidth(Attention::new(&q, &k, &v, &out, &log_sum_exp).positions(&position), &[])
        });
    }
}

fn loss_and_optimizer(list: &mut List, Model { width, hidden, logits: shape, .. }: Model) {
    for (variant, recipe) in [("", Recipe::Bf16), ("quantized/", Recipe::Tilewise)] {
        list.add(format!("cross_entropy/{variant}{}", by(&shape)), move |bench| {
            let (logits, targets) = (bench.random(DType::BF16, &shape)?, bench.device.tensor(DType::I32, &shape[..1])?);
            bench.stream.run(Fill::new(&targets).value(7.0))?;
            let (losses, scale) = (bench.constant(&shape[..1], 0.0)?, bench.constant(&[1], 1.0)?);
            let op = CrossEntropy::new(&logits, &targets, &losses).gradient_scale(&scale);
            if recipe.is_fp8() {
                bench.produce(op, shape, Matrix::Gradient.spec(recipe))
            } else {
                bench.bandwidth(op, &[&logits])
            }
        });
    }
    let len = 2 * hidden * width;
    for dtype in [DType::BF16, DType::F32] {
        list.add(format!("cast/{dtype}_to_bf16/{len}"), move |bench| {
            bench.bandwidth(Cast::new(&bench.random(dtype, &[len])?, &bench.device.tensor(DType::BF16, &[len])?), &[])
        });
        list.add(format!("sum_squares/{dtype}/{len}"), move |bench| {
            bench.bandwidth(SumSquares::new(&bench.random(dtype, &[len])?, &bench.constant(&[1], 0.0)?), &[])
        });
        list.add(format!("adamw/{dtype}/{len}"), move |bench| {
            let vector = || bench.random(dtype, &[len]);
            let (weight, gradient, first, second) = (vector()?, vector()?, vector()?, vector()?);
            bench.stream.run(Fill::new(&second).value(1.0))?;
            let (step, total) = (bench.constant(&[4], 0.01)?, bench.constant(&[1], 1.0)?);
            let op = AdamW::new(&weight, &gradient, &first, &second, &step, &total);
            bench.bandwidth(op.beta1(0.9).beta2(0.95).epsilon(1e-8).decay(0.1).clip(1.0), &[&weight, &first, &second])
        });
    }
}
