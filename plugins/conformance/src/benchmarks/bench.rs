//! Random operands, and the stopwatch.

use fp8_core::abi::{Cast, Fill, Gemm, Op, Outputs, Quantize, SwiGlu};
use fp8_core::{DType, Quantization};
use fp8_host::{Device, Result, Stream, Tensor};
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;

use super::{Rate, Timing};
use crate::cases::QuantizationSpec;

/// About how long each benchmark is repeated for.
const SECONDS: f64 = 0.15;

pub struct Bench {
    pub device: Device,
    pub stream: Stream,
}

impl Bench {
    /// Normal numbers: one block from the host, doubled on the device. A GPU runs faster on zeros, which draw less power.
    pub fn random(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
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

    pub fn constant(&self, shape: &[usize], value: f64) -> Result<Tensor> {
        let tensor = self.device.tensor(DType::F32, shape)?;
        self.stream.run(Fill::new(&tensor).value(value)).map(|()| tensor)
    }

    pub fn integers(&self, shape: &[usize], values: &[i32]) -> Result<Tensor> {
        let tensor = self.device.tensor(DType::I32, shape)?;
        self.stream.upload(&tensor, values).map(|()| tensor)
    }

    pub fn quantized_tensor(&self, shape: &[usize], Quantization { role, scaling }: Quantization) -> Result<Tensor> {
        self.device.quantized(role.format(self.device.info().flavor), shape, scaling)
    }

    /// A matrix or a stack of them: quantized, or else BF16 and perhaps a transposed view.
    pub fn operand(&self, shape: &[usize], quantization: Option<Quantization>, transposed: bool) -> Result<Tensor> {
        match quantization {
            Some(quantization) => {
                let (x, quantized) = (self.random(DType::BF16, shape)?, self.quantized_tensor(shape, quantization)?);
                self.stream.run(Quantize::new(&x).outputs(Outputs { rows: Some(&quantized), ..Outputs::default() }))?;
                Ok(quantized)
            }
            None if transposed => {
                let (mut swapped, rows) = (shape.to_vec(), shape.len() - 2);
                swapped.swap(rows, rows + 1);
                self.random(DType::BF16, &swapped)?.transpose(rows, rows + 1)
            }
            None => self.random(DType::BF16, shape),
        }
    }

    /// Times a producer with the outputs that a training step asks of it.
    pub fn produce<'a>(
        &self,
        op: impl Into<Op<&'a Tensor>>,
        [m, n]: [usize; 2],
        spec: QuantizationSpec,
    ) -> Result<Timing> {
        let op = op.into();
        let wants_plain = match op {
            Op::Quantize(_) | Op::SwiGlu(SwiGlu { image: Some(_), .. }) => false,
            Op::Gemm(Gemm { image: Some(_), .. }) => false,
            Op::RmsNormBackward(_) => true,
            _ => spec.transposed.is_none(),
        };
        let plain = wants_plain.then(|| self.device.tensor(DType::BF16, &[m, n])).transpose()?;
        let rows = spec.rows.map(|quantization| self.quantized_tensor(&[m, n], quantization)).transpose()?;
        let transposed =
            spec.transposed.map(|quantization| self.quantized_tensor(&[n, m], quantization)).transpose()?;
        let amax = || spec.delayed.then(|| self.constant(&[1], 8.0)).transpose();
        let owned = [plain, rows, transposed, amax()?, amax()?];
        let [plain, rows, transposed, fixed_amax, seen_amax] = owned.each_ref().map(Option::as_ref);
        let outputs = Outputs { plain, rows, transposed, fixed_amax, seen_amax };
        let op = op.map(|_, _, tensor| *tensor).with_outputs(outputs);
        let used = spec.groups.map(|groups| groups.lengths.iter().sum());
        match (op, used) {
            (Op::Gemm(gemm), _) => self.compute(op, 4 * used.unwrap_or(m) * n * gemm.a.shape()[1]),
            (_, Some(used)) => self.grouped_bandwidth(&[op], m, used),
            (_, None) => self.bandwidth(op, &[]),
        }
    }

    /// Of the `rows` of grouped matrices, only those that are `used` count.
    pub fn grouped_bandwidth(&self, ops: &[Op<&Tensor>], rows: usize, used: usize) -> Result<Timing> {
        let mut bytes = 0;
        for op in ops {
            op.map(|_, _, tensor| {
                let elements = tensor.elements();
                let counted = if tensor.shape().contains(&rows) { elements / rows * used } else { elements };
                bytes += counted as u64 * tensor.dtype().bytes();
            });
        }
        self.time(ops, |seconds| Rate::Bandwidth(bytes as f64 / seconds / 1e9))
    }

    /// `updated` are the views that are both read and written, and so count twice.
    pub fn bandwidth<'a>(&self, op: impl Into<Op<&'a Tensor>>, updated: &[&Tensor]) -> Result<Timing> {
        let size = |tensor: &Tensor| tensor.view().elements() * tensor.dtype().bytes();
        let (op, mut bytes) = (op.into(), updated.iter().copied().map(size).sum::<u64>());
        op.map(|_, _, tensor| bytes += size(tensor));
        self.time(&[op], |seconds| Rate::Bandwidth(bytes as f64 / seconds / 1e9))
    }

    pub fn compute<'a>(&self, op: impl Into<Op<&'a Tensor>>, flops: usize) -> Result<Timing> {
        self.time(&[op.into()], |seconds| Rate::Compute(flops as f64 / seconds / 1e12))
    }

    fn time(&self, ops: &[Op<&Tensor>], rate: impl Fn(f64) -> Rate) -> Result<Timing> {
        let flush = (!self.device.info().host_memory.is_set()).then(|| self.constant(&[64 << 20], 0.0)).transpose()?;
        let times = |runs: usize| -> Result<Vec<f64>> {
            let run = |_| {
                flush.iter().try_for_each(|flush| self.stream.run(Fill::new(flush)))?;
                let start = self.stream.event()?;
                ops.iter().try_for_each(|&op| self.stream.run(op))?;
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
        let mut times = times(((SECONDS / estimate) as usize).clamp(3, 1001))?;
        times.sort_by(f64::total_cmp);
        let seconds = times[times.len() / 2];
        Ok(Timing { seconds, rate: rate(seconds), lowered: self.stream.detours() != before })
    }
}
