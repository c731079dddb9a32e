//! The kernels that a training step spends its time in, on the shapes of a 135M model. GEMMs count FLOPs as elements.

use criterion::{Criterion, Throughput, criterion_main};
use fp8_backend_cpu as _;
use fp8_core::abi::{
    AdamW, Attention, AttentionBackward, CrossEntropy, Fill, Gemm, Op, Outputs, Quantize, RmsNorm, SwiGlu,
};
use fp8_core::{DType, Quantization, Recipe};
use fp8_host::{Backend, Device, Result, Tensor};

const TOKENS: usize = 1024;
const WIDTH: usize = 576;
const HIDDEN: usize = 1536;

struct Bench {
    criterion: Criterion,
    device: Device,
}

impl Bench {
    fn time<'a>(&mut self, name: &str, elements: usize, op: impl Into<Op<&'a Tensor>>) {
        let (op, stream) = (op.into(), self.device.stream());
        let mut group = self.criterion.benchmark_group(op.name());
        group.throughput(Throughput::Elements(elements as u64));
        group.bench_function(name, |bencher| bencher.iter(|| stream.run(op).expect("the CPU has every op")));
    }

    fn filled(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.device.tensor(dtype, shape)?;
        let values: Vec<f32> = (0..tensor.elements()).map(|i| (i as f32).sin()).collect();
        self.device.stream().upload_f32(&tensor, &values).map(|()| tensor)
    }

    fn constant(&self, dtype: DType, shape: &[usize], value: f64) -> Result<Tensor> {
        let tensor = self.device.tensor(dtype, shape)?;
        self.device.stream().run(Fill::new(&tensor).value(value)).map(|()| tensor)
    }

    fn operand(&self, shape: [usize; 2], quantization: Option<Quantization>) -> Result<Tensor> {
        let plain = self.filled(DType::BF16, &shape)?;
        let Some(Quantization { role, scaling }) = quantization else { return Ok(plain) };
        let quantized = self.device.quantized(role.format(self.device.info().flavor), &shape, scaling)?;
        self.device
            .stream()
            .run(Quantize::new(&plain).outputs(Outputs { rows: Some(&quantized), ..Outputs::default() }))?;
        Ok(quantized)
    }

    fn linear(&mut self, recipe: Recipe) -> Result<()> {
        let matmul = recipe.products().forward;
        let x = self.operand([TOKENS, WIDTH], matmul.map(|matmul| matmul.a))?;
        let w = self.operand([HIDDEN, WIDTH], matmul.map(|matmul| matmul.b))?;
        let y = self.filled(DType::BF16, &[TOKENS, HIDDEN])?;
        self.time(recipe.name(), 2 * TOKENS * WIDTH * HIDDEN, Gemm::new(&x, &w, &y));
        if let Some(matmul) = matmul {
            let (rows, transposed) =
                (self.operand([TOKENS, HIDDEN], Some(matmul.a))?, self.operand([HIDDEN, TOKENS], Some(matmul.b))?);
            let outputs = Outputs { rows: Some(&rows), transposed: Some(&transposed), ..Outputs::default() };
            self.time(recipe.name(), y.elements(), Quantize::new(&y).outputs(outputs));
        }
        Ok(())
    }

    fn attention(&mut self) -> Result<()> {
        let heads = |count| self.filled(DType::BF16, &[TOKENS / 256, 256, count, 64]);
        let (q, k, v, out, grad_out) = (heads(9)?, heads(3)?, heads(3)?, heads(9)?, heads(9)?);
        let (grad_q, grad_k, grad_v) = (heads(9)?, heads(3)?, heads(3)?);
        let (sums, flops) = (self.filled(DType::F32, &[TOKENS / 256, 9, 256])?, 2 * TOKENS * 256 * WIDTH);
        self.time("bf16", flops, Attention::new(&q, &k, &v, &out, &sums));
        self.time(
            "bf16",
            flops * 5 / 2,
            AttentionBackward::new(&q, &k, &v, &out, &sums, &grad_out, &grad_q, &grad_k, &grad_v),
        );
        Ok(())
    }

    fn rows(&mut self) -> Result<()> {
        let (wide, narrow) =
            (self.filled(DType::BF16, &[TOKENS, 2 * HIDDEN])?, self.filled(DType::BF16, &[TOKENS, HIDDEN])?);
        self.time("bf16", narrow.elements(), SwiGlu::new(&wide).outputs(Outputs::plain(&narrow)));

        let (x, weight) = (wide.slice(1, 0..HIDDEN)?, self.filled(DType::F32, &[HIDDEN])?);
        let per_token = self.filled(DType::F32, &[TOKENS])?;
        self.time("bf16", x.elements(), RmsNorm::new(&x, &weight, &per_token).outputs(Outputs::plain(&narrow)));

        let (targets, scale) = (self.constant(DType::I32, &[TOKENS], 7.0)?, self.constant(DType::F32, &[1], 1.0)?);
        self.time("bf16", wide.elements(), CrossEntropy::new(&wide, &targets, &per_token).gradient_scale(&scale));
        Ok(())
    }

    fn adamw(&mut self, dtype: DType) -> Result<()> {
        let vector = || self.constant(dtype, &[WIDTH * HIDDEN], 0.5);
        let (weight, gradient, first, second) = (vector()?, vector()?, vector()?, vector()?);
        let (step, total) = (self.constant(DType::F32, &[4], 0.01)?, self.constant(DType::F32, &[1], 1.0)?);
        let op = AdamW::new(&weight, &gradient, &first, &second, &step, &total).beta1(0.9).beta2(0.95).epsilon(1e-8);
        self.time(&dtype.to_string(), weight.elements(), op);
        Ok(())
    }

    /// What the host and the ABI cost per op: a dry run does all but the launch itself.
    fn overhead(&mut self) -> Result<()> {
        self.device = self.device.dry_run();
        let quantization = Recipe::Tilewise.products().forward.map(|matmul| matmul.a);
        let (x, y) = (self.operand([16, 16], quantization)?, self.filled(DType::BF16, &[16, 16])?);
        let (addend, stream) = (self.filled(DType::BF16, &[16, 16])?, self.device.stream());
        let run = || stream.run(Gemm::new(&x, &x, &y).addend(&addend)).map(|()| stream.device().take_calls());
        self.criterion.bench_function("host/run", |bencher| bencher.iter(run));
        Ok(())
    }
}

fn run_all() -> Result<()> {
    let device = Backend::named("cpu")?.open(0, &Default::default())?;
    let mut bench = Bench { criterion: Criterion::default().configure_from_args(), device };
    for recipe in [Recipe::Bf16, Recipe::Tensorwise, Recipe::Tilewise, Recipe::Mxfp8] {
        bench.linear(recipe)?;
    }
    bench.attention()?;
    bench.rows()?;
    bench.adamw(DType::F32)?;
    bench.adamw(DType::BF16)?;
    bench.overhead()
}

fn kernels() {
    run_all().expect("the benchmarks' tensors can be made");
}

criterion_main!(kernels);
