//! Times each op on the shapes of Llama3-8B, or of a small model where memory is the host's.

use std::fmt;

use fp8_core::abi::{
    AdamW, Attention, AttentionBackward, Cast, CrossEntropy, Fill, Gemm, Op, Outputs, Quantize, RmsNorm,
    RmsNormBackward, Rope, SumSquares, SwiGlu, SwiGluBackward,
};
use fp8_core::{DType, Quantization, Recipe};
use fp8_host::{Device, Result, Stream, Tensor};
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;

use crate::cases::{Images, Matrix, by, fp8_recipes};

/// About how long each benchmark is repeated for.
const SECONDS: f64 = 0.05;

/// How fast an op ran.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    /// GB/s, counting each input and output once.
    Bandwidth(f64),
    /// TFLOP/s. Causal attention counts half of its square.
    Compute(f64),
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Bandwidth(rate) | Self::Compute(rate)) = *self;
        let unit = if matches!(self, Self::Bandwidth(_)) { "GB/s" } else { "TFLOP/s" };
        let decimals = (2.0 - rate.log10().floor()).clamp(0.0, 6.0) as usize;
        f.pad(&format!("{rate:.decimals$} {unit}"))
    }
}

/// The result of a [`Benchmark`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// The median time of one run, by the device's events. On a GPU, the cache is flushed before each.
    pub seconds: f64,
    /// The work done in that time.
    pub rate: Rate,
    /// The device refused the op as it was written, and this is the time of what the host ran instead.
    pub lowered: bool,
}

type Script = dyn Fn(&Bench) -> Result<Timing> + Send + Sync;

/// One op on one shape.
pub struct Benchmark {
    name: String,
    script: Box<Script>,
}

impl Benchmark {
    /// Its name, as in `gemm/tilewise/forward/qkv`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Times it on random data. An op that the device lacks is an error of the kind `Unsupported`.
    pub fn run(&self, device: &Device) -> Result<Timing> {
        (self.script)(&Bench { device: device.clone(), stream: device.stream().with_cpu_fallback(false) })
    }
}

impl fmt::Debug for Benchmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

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

struct List(Vec<Benchmark>);

impl List {
    fn add(&mut self, name: String, script: impl Fn(&Bench) -> Result<Timing> + Send + Sync + 'static) {
        self.0.push(Benchmark { name, script: Box::new(script) });
    }
}

/// The benchmarks, at sizes that suit `device`.
pub fn benchmarks(device: &Device) -> Vec<Benchmark> {
    let (mut list, model) = (List(Vec::new()), if device.info().host_memory.is_set() { SMALL } else { LLAMA3_8B });
    for add in [producers, products, attention, loss_and_optimizer] {
        add(&mut list, model);
    }
    list.0
}

fn producers(list: &mut List, Model { tokens, width, hidden, .. }: Model) {
    for recipe in [Recipe::Bf16].into_iter().chain(fp8_recipes()) {
        let (inputs, gradients) = (Matrix::Input.images(recipe), Matrix::Gradient.images(recipe));
        let quantized =
            [(Matrix::Input, [tokens, width]), (Matrix::Gradient, [tokens, hidden]), (Matrix::Weight, [width, hidden])];
        for (matrix, shape) in quantized.into_iter().filter(|_| recipe.is_fp8()) {
            list.add(format!("quantize/{recipe}/{}/{}", matrix.name(), by(&shape)), move |bench| {
                bench.produce(Quantize::new(&bench.random(DType::BF16, &shape)?), shape, matrix.images(recipe))
            });
        }
        let shape = [tokens, width];
        list.add(format!("rms_norm/{recipe}/{}", by(&shape)), move |bench| {
            let (x, weight) = (bench.random(DType::BF16, &shape)?, bench.random(DType::BF16, &[width])?);
            bench.produce(RmsNorm::new(&x, &weight, &bench.random(DType::F32, &[tokens])?).epsilon(1e-5), shape, inputs)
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
            bench.produce(SwiGlu::new(&bench.random(DType::BF16, &wide)?), narrow, inputs)
        });
        list.add(format!("swiglu_backward/{recipe}/{}", by(&narrow)), move |bench| {
            let (grad_out, gate_up) = (bench.random(DType::BF16, &narrow)?, bench.random(DType::BF16, &wide)?);
            bench.produce(SwiGluBackward::new(&grad_out, &gate_up), wide, gradients)
        });
    }
}

fn products(list: &mut List, Model { tokens, width, hidden, heads, kv_heads, .. }: Model) {
    let qkv = width / heads * (heads + 2 * kv_heads);
    let layers = [("qkv", qkv, width), ("out", width, width), ("gate_up", 2 * hidden, width), ("down", width, hidden)];
    for recipe in [Recipe::Bf16].into_iter().chain(fp8_recipes()).filter(|recipe| !recipe.is_delayed()) {
        for (layer, outputs, inputs) in layers {
            let all = recipe.products();
            let products = [
                ("forward", all.forward, [tokens, outputs, inputs], [false, false]),
                ("input_gradient", all.input_gradient, [tokens, inputs, outputs], [false, true]),
                ("weight_gradient", all.weight_gradient, [outputs, inputs, tokens], [true, true]),
            ];
            for (name, product, [m, n, k], transposes) in products {
                list.add(format!("gemm/{recipe}/{name}/{layer}"), move |bench| {
                    let a = bench.operand([m, k], product.map(|product| product.a), transposes[0])?;
                    let b = bench.operand([n, k], product.map(|product| product.b), transposes[1])?;
                    let (out, fast) =
                        (bench.random(DType::BF16, &[m, n])?, product.is_some_and(|p| p.fast_accumulation));
                    let op = Gemm::new(&a, &b, &out).fast_accumulation(fast).accumulate(name == "weight_gradient");
                    bench.compute(op, 2 * m * n * k)
                });
            }
        }
    }
}

fn attention(list: &mut List, Model { tokens, width, heads, kv_heads, .. }: Model) {
    let (size, all_heads) = (width / heads, heads + 2 * kv_heads);
    let projection = move |bench: &Bench| -> Result<[Tensor; 3]> {
        let packed = bench.random(DType::BF16, &[1, tokens, all_heads, size])?;
        let part = |start, count| packed.slice(2, start..start + count);
        Ok([part(0, heads)?, part(heads, kv_heads)?, part(heads + kv_heads, kv_heads)?])
    };
    list.add(format!("rope/{}", by(&[tokens, heads + kv_heads, size])), move |bench| {
        let x = bench.random(DType::BF16, &[tokens, all_heads, size])?.slice(1, 0..heads + kv_heads)?;
        let table = bench.constant(&[tokens, size / 2, 2], std::f64::consts::FRAC_1_SQRT_2)?;
        bench.bandwidth(Rope::new(&x, &table), &[&x])
    });
    for name in ["attention", "attention_backward"] {
        list.add(format!("{name}/{}", by(&[tokens, heads, size])), move |bench| {
            let ([q, k, v], flops) = (projection(bench)?, 2 * heads * tokens * tokens * size);
            let (out, sums) = (bench.random(DType::BF16, &q.shape())?, bench.constant(&[1, heads, tokens], 0.0)?);
            let forward = Attention::new(&q, &k, &v, &out, &sums);
            if name == "attention" {
                return bench.compute(forward, flops);
            }
            bench.stream.run(forward)?;
            let (grad_out, [grad_q, grad_k, grad_v]) = (bench.random(DType::BF16, &q.shape())?, projection(bench)?);
            bench.compute(
                AttentionBackward::new(&q, &k, &v, &out, &sums, &grad_out, &grad_q, &grad_k, &grad_v),
                flops * 5 / 2,
            )
        });
    }
}

fn loss_and_optimizer(list: &mut List, Model { width, hidden, logits: shape, .. }: Model) {
    list.add(format!("cross_entropy/{}", by(&shape)), move |bench| {
        let (logits, targets) = (bench.random(DType::BF16, &shape)?, bench.device.tensor(DType::I32, &shape[..1])?);
        bench.stream.run(Fill::new(&targets).value(7.0))?;
        let (losses, scale) = (bench.constant(&shape[..1], 0.0)?, bench.constant(&[1], 1.0)?);
        bench.bandwidth(CrossEntropy::new(&logits, &targets, &losses).gradient_scale(&scale), &[&logits])
    });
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

struct Bench {
    device: Device,
    stream: Stream,
}

impl Bench {
    /// Normal numbers: one block from the host, doubled on the device. A GPU runs faster on zeros, which draw less power.
    fn random(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.device.tensor(dtype, shape)?;
        let (flat, len) = (tensor.flatten()?, tensor.elements());
        let block: Vec<f32> =
            Pcg64Mcg::seed_from_u64(len as u64).sample_iter(StandardNormal).take(len.min(8 * 8191)).collect();
        self.stream.upload_f32(&flat.slice(0, 0..block.len())?, &block)?;
        let mut done = block.len();
        while done < len {
            let count = done.min(len - done);
            self.stream.run(Cast::new(&flat.slice(0, 0..count)?, &flat.slice(0, done..done + count)?))?;
            done += count;
        }
        Ok(tensor)
    }

    fn constant(&self, shape: &[usize], value: f64) -> Result<Tensor> {
        let tensor = self.device.tensor(DType::F32, shape)?;
        self.stream.run(Fill::new(&tensor).value(value)).map(|()| tensor)
    }

    fn image(&self, shape: [usize; 2], Quantization { role, scaling }: Quantization) -> Result<Tensor> {
        self.device.quantized(role.format(self.device.info().flavor), &shape, scaling)
    }

    fn operand(
        &self,
        [rows, columns]: [usize; 2],
        quantization: Option<Quantization>,
        transposed: bool,
    ) -> Result<Tensor> {
        match quantization {
            Some(quantization) => {
                let (x, image) =
                    (self.random(DType::BF16, &[rows, columns])?, self.image([rows, columns], quantization)?);
                self.stream.run(Quantize::new(&x).outputs(Outputs { rows: Some(&image), ..Outputs::default() }))?;
                Ok(image)
            }
            None if transposed => self.random(DType::BF16, &[columns, rows])?.transpose(0, 1),
            None => self.random(DType::BF16, &[rows, columns]),
        }
    }

    /// Times a producer with the outputs that a training step asks of it.
    fn produce<'a>(&self, op: impl Into<Op<&'a Tensor>>, [m, n]: [usize; 2], images: Images) -> Result<Timing> {
        let op = op.into();
        let wants_plain = match op {
            Op::Quantize(_) => false,
            Op::RmsNormBackward(_) => true,
            _ => images.transposed.is_none(),
        };
        let plain = wants_plain.then(|| self.device.tensor(DType::BF16, &[m, n])).transpose()?;
        let rows = images.rows.map(|quantization| self.image([m, n], quantization)).transpose()?;
        let transposed = images.transposed.map(|quantization| self.image([n, m], quantization)).transpose()?;
        let amax = || images.delayed.then(|| self.constant(&[1], 8.0)).transpose();
        let owned = [plain, rows, transposed, amax()?, amax()?];
        let [plain, rows, transposed, fixed_amax, seen_amax] = owned.each_ref().map(Option::as_ref);
        let outputs = Outputs { plain, rows, transposed, fixed_amax, seen_amax };
        self.bandwidth(op.map(|_, _, tensor| *tensor).with_outputs(outputs), &[])
    }

    /// `updated` are the views that are both read and written, and so count twice.
    fn bandwidth<'a>(&self, op: impl Into<Op<&'a Tensor>>, updated: &[&Tensor]) -> Result<Timing> {
        let size = |tensor: &Tensor| tensor.view().elements() * tensor.dtype().bytes();
        let (op, mut bytes) = (op.into(), updated.iter().copied().map(size).sum::<u64>());
        op.map(|_, _, tensor| bytes += size(tensor));
        self.time(op, |seconds| Rate::Bandwidth(bytes as f64 / seconds / 1e9))
    }

    fn compute<'a>(&self, op: impl Into<Op<&'a Tensor>>, flops: usize) -> Result<Timing> {
        self.time(op.into(), |seconds| Rate::Compute(flops as f64 / seconds / 1e12))
    }

    fn time(&self, op: Op<&Tensor>, rate: impl Fn(f64) -> Rate) -> Result<Timing> {
        let flush = (!self.device.info().host_memory.is_set()).then(|| self.constant(&[64 << 20], 0.0)).transpose()?;
        let times = |runs: usize| -> Result<Vec<f64>> {
            let run = |_| {
                flush.iter().try_for_each(|flush| self.stream.run(Fill::new(flush)))?;
                let start = self.stream.event()?;
                self.stream.run(op)?;
                Ok((start, self.stream.event()?))
            };
            (0..runs)
                .map(run)
                .collect::<Result<Vec<_>>>()?
                .iter()
                .map(|(start, end)| end.seconds_since(start))
                .collect()
        };
        let before = self.stream.detours();
        let estimate = times(2)?[1];
        let mut times = times(((SECONDS / estimate) as usize).clamp(3, 101))?;
        times.sort_by(f64::total_cmp);
        let seconds = times[times.len() / 2];
        Ok(Timing { seconds, rate: rate(seconds), lowered: self.stream.detours() != before })
    }
}
