//! The ops that can write their result as quantized tensors: what each puts into `produce.cu`.

use fp8_core::abi::{Amax, Dispatch, Op, Outputs, Quantize, RmsNorm, RmsNormBackward, SwiGlu, SwiGluBackward, View};
use fp8_core::{DType, Unit};
use fp8_sdk::{Error, Result};

use super::Sequence;
use super::gemm::{matrix_stride, operand};
use super::outputs::Extent;
use crate::kernel::kernel_file;
use crate::launch::{Launch, address, address_or_null, divisor, int, matrix, require_bf16, vectors};

/// Starts a launch of `produce.cu` with one of the producers.
macro_rules! producer {
    ($name:literal, [$($file:tt),+], $vectors:expr) => {
        Launch::new(
            $name,
            &[
                kernel_file!("divisor.h"),
                kernel_file!("groups.h"),
                kernel_file!("scale.h"),
                kernel_file!("casts.h"),
                kernel_file!("producers/tile.h"),
                $(kernel_file!($file),)+
                kernel_file!("produce.cu"),
            ],
            256,
            $vectors,
        )
    };
}
pub(super) use producer;

/// The producer whose result is `x`.
pub(super) fn copy(x: &View) -> Launch {
    producer!("quantize", ["producers/copy.h"], vectors([x]))
        .dtype("X", x)
        .argument("inputs.x", matrix(x))
        .argument("inputs.matrix_stride", matrix_stride(x))
}

/// The `VECTORS` of either pass of SwiGLU. An input in FP8 must have them, or the host dequantizes it first.
fn reads_vectors<'a>(gate_up: &'a View, activations: impl Iterator<Item = &'a View> + Clone) -> Result<bool> {
    activations.clone().chain([gate_up].into_iter().filter(|view| !view.dtype.is_fp8())).try_for_each(require_bf16)?;
    let vectors = gate_up.shape[1].is_multiple_of(16) && vectors(activations.chain([gate_up]));
    if gate_up.dtype.is_fp8() && !(vectors && gate_up.scales.scaling.unit.columns.is_multiple_of(8)) {
        return Err(Error::unsupported(format!("no GPU kernel takes SwiGLU of {gate_up}")));
    }
    Ok(vectors)
}

/// Refuses a quantized input unless each run of eight values is whole, and has one scale.
fn require_whole_runs(x: &View) -> Result<&View> {
    let fits =
        !x.dtype.is_fp8() || x.shape[1].is_multiple_of(8) && x.scales.scaling.unit.stored().columns.is_multiple_of(8);
    if fits { Ok(x) } else { Err(Error::unsupported(format!("no GPU kernel requantizes {x}"))) }
}

/// Whether each row of a tile has one f32 scale, and there are no others to write.
fn has_scales_by_tile_row(quantized: &View) -> bool {
    let grid = quantized.scale_grid();
    quantized.scales.scaling.unit == Unit::BLOCK_1X128
        && quantized.scales.dtype() == DType::F32
        && grid.len == grid.rows * grid.columns
}

/// Producers step from row to row, and among a matrix's scales, in 32 bits.
pub(super) fn require_near_rows(op: &Op<View>) -> Result<()> {
    let is_near = |view: &View| {
        let ([_, rows, _], scales) = (view.as_stack(), if view.dtype.is_fp8() { view.scale_grid().len } else { 0 });
        rows == 1 || (matrix(view)[1] * view.dtype.bytes()).max(scales) < 1 << 32
    };
    let check = |name, _, view: &View| match view.rank < 2 || is_near(view) {
        true => Ok(()),
        false => Err(Error::unsupported(format!("`{name}` has rows that are 4 GiB apart, or as many scales"))),
    };
    op.try_map(check).map(drop)
}

impl Sequence {
    pub(super) fn amax(&mut self, op: &Amax<View>) -> Result<()> {
        self.produce(copy(&op.x), op.x.as_stack().into(), &Outputs { seen_amax: Some(op.amax), ..Outputs::default() })
    }

    pub(super) fn quantize(&mut self, op: &Quantize<View>) -> Result<()> {
        let producer = match op.requantize.is_set() {
            true => producer!("requantize", ["operand.h", "producers/activations.h", "producers/requantize.h"], true)
                .scheme("INPUT", op.x.dtype, op.x.scales)
                .argument("inputs.x", operand(require_whole_runs(&op.x)?)),
            false => copy(&op.x),
        };
        self.produce(producer, Extent::new(op.x.as_stack(), op.groups.as_ref()), &op.outputs)
    }

    pub(super) fn rms_norm(&mut self, op: &RmsNorm<View>) -> Result<()> {
        require_bf16(&op.x)?;
        let again = op.again.is_set();
        let sums = if again { [0, address(&op.rstd)] } else { self.row_sums(&op.x, &op.rstd) };
        let vectors = vectors([&op.x, &op.weight].into_iter().chain(&op.outputs.plain));
        let producer = |summing: bool| {
            producer!("rms_norm", ["producers/row_sums.h", "producers/rms_norm.h"], vectors)
                .constant("SUMMING", summing)
                .dtype("WEIGHT", &op.weight)
                .argument("inputs.sums", sums)
                .argument("inputs.x", matrix(&op.x))
                .argument("inputs.weight", address(&op.weight))
                .argument("inputs.epsilon", op.epsilon as f32)
        };
        self.produce_with(producer(!again), |_| producer(false), op.x.as_stack().into(), &op.outputs)
    }

    pub(super) fn rms_norm_backward(&mut self, op: &RmsNormBackward<View>) -> Result<()> {
        require_bf16(&op.x)?;
        let [_, tokens, width] = op.x.as_stack();
        let (means, partials) = (self.scratch(&[tokens]), self.scratch(&[tokens.div_ceil(128), width]));
        let sums = self.row_sums(&op.x, &means);
        let views = [&op.grad_out, &op.x, &op.weight].into_iter().chain(&op.grad_residual).chain(&op.outputs.plain);
        let vectors = vectors(views);
        let producer = |summing: bool| {
            producer!(
                "rms_norm_backward",
                ["producers/row_sums.h", "producers/column_sums.h", "producers/rms_norm_backward.h"],
                vectors
            )
            .constant("SUMMING", summing)
            .dtype("WEIGHT", &op.weight)
            .constant("RESIDUAL", op.grad_residual.is_some())
            .argument("inputs.sums", sums)
            .argument("inputs.grad_out", matrix(&op.grad_out))
            .argument("inputs.x", matrix(&op.x))
            .argument("inputs.grad_residual", op.grad_residual.as_ref().map_or([0; 2], matrix))
            .argument("inputs.weight", address(&op.weight))
            .argument("inputs.rstd", address(&op.rstd))
            .argument("inputs.partials", address(&partials))
        };
        self.produce_with(producer(true), |_| producer(false), op.x.as_stack().into(), &op.outputs)?;
        self.add_partials(&partials, &op.grad_weight)
    }

    /// The kernel's `RowSums` for a norm of `x`.
    fn row_sums(&mut self, x: &View, statistics: &View) -> [u64; 2] {
        let [_, rows, columns] = x.as_stack();
        let shares = self.scratch(&[rows.next_multiple_of(128), columns.div_ceil(128)]);
        self.fill(&shares, 0.0);
        [address(&shares), address(statistics)]
    }

    pub(super) fn swiglu(&mut self, op: &SwiGlu<View>) -> Result<()> {
        let (tokens, hidden) = (op.gate_up.shape[0], op.gate_up.shape[1] / 2);
        let vectors = reads_vectors(&op.gate_up, op.outputs.plain.iter())?;
        let fused =
            op.image.filter(|quantized| vectors && hidden.is_multiple_of(128) && has_scales_by_tile_row(quantized));
        op.image_alone().filter(|_| fused.is_none()).map_or(Ok(()), |alone| self.quantize(&alone))?;
        let producer = |quantized: Option<View>| {
            let [data, stride, _, _, scales, down_stride, across_stride, _] =
                quantized.as_ref().map_or([0; 8], operand);
            let (dtype, rule) =
                quantized.map(|quantized| (quantized.dtype, quantized.scales.scaling.rule)).unwrap_or_default();
            producer!("swiglu", ["operand.h", "activation.h", "producers/activations.h", "producers/swiglu.h"], vectors)
                .scheme("INPUT", op.gate_up.dtype, op.gate_up.scales)
                .constant("ACTIVATION", op.activation.0 as u32)
                .constant("INPUT_COPY", dtype.0)
                .constant("INPUT_COPY_RULE", rule.0)
                .argument("inputs.gate_up", operand(&op.gate_up))
                .argument("inputs.input_copy", [data, stride])
                .argument("inputs.scales", scales)
                .argument("inputs.down_stride", down_stride)
                .argument("inputs.across_stride", across_stride)
        };
        let extent = Extent::new([1, tokens, hidden], op.groups.as_ref());
        self.produce_with(producer(fused), |_| producer(None), extent, &op.outputs)
    }

    pub(super) fn swiglu_backward(&mut self, op: &SwiGluBackward<View>) -> Result<()> {
        let ([_, rows, hidden], quantized) = (op.grad_out.as_stack(), op.forward.filter(|view| view.dtype.is_fp8()));
        let mut plain_forward = op.forward.filter(|_| quantized.is_none());
        let vectors =
            reads_vectors(&op.gate_up, [&op.grad_out].into_iter().chain(&op.outputs.plain).chain(&plain_forward))?;
        let twins = vectors && hidden.is_multiple_of(128);
        let third = quantized.filter(|_| twins && op.outputs.plain.is_none());
        // A quantized copy of the forward pass's result that is no third tile has a pass of its own.
        let apart = quantized.filter(|_| third.is_none());
        if let Some(alone) = op.forward_alone().filter(|_| apart.is_some()) {
            self.swiglu(&alone)?;
        } else if apart.is_some() {
            let room = self.scratch(&[(rows * hidden).div_ceil(2)]);
            plain_forward = Some(View::packed(room.buffer, room.offset, DType::BF16, &[rows, hidden]));
        }
        let partials = op.weights.map(|_| self.scratch(&[hidden.div_ceil(128), rows]));
        let producer = producer!(
            "swiglu_backward",
            ["operand.h", "activation.h", "producers/activations.h", "producers/swiglu_backward.h"],
            vectors
        )
        .scheme("INPUT", op.gate_up.dtype, op.gate_up.scales)
        .constant("WEIGHTED", op.weights.is_some())
        .constant("ACTIVATION", op.activation.0 as u32)
        .constant("PLAIN_FORWARD", plain_forward.is_some())
        .argument("inputs.gate_up", operand(&op.gate_up))
        .argument("inputs.grad_out", matrix(&op.grad_out))
        .argument("inputs.forward", plain_forward.as_ref().map_or([0; 2], matrix))
        .argument("inputs.weights", address_or_null(&op.weights))
        .argument("inputs.sources", address_or_null(&op.sources))
        .argument("inputs.partials", address_or_null(&partials))
        .argument("inputs.assignments", int(op.weights.map_or(0, |weights| weights.elements()))? as u64);
        let extent = Extent { twins, third, ..Extent::new(op.gate_up.as_stack(), op.groups.as_ref()) };
        self.produce(producer, extent, &op.outputs)?;

        if let Some(plain) = plain_forward.filter(|_| apart.is_some()) {
            let outputs = Outputs { transposed: apart, ..Outputs::default() };
            self.quantize(&Quantize::new(plain).groups(op.groups).outputs(outputs))?;
        }
        match (partials, op.sources, op.grad_weights) {
            (Some(partials), Some(sources), Some(grad_weights)) => {
                self.grad_weights(&partials, &sources, &grad_weights)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn dispatch(&mut self, op: &Dispatch<View>) -> Result<()> {
        let floats = [&op.x].into_iter().filter(|x| !x.dtype.is_fp8()).chain(&op.outputs.plain);
        floats.clone().try_for_each(require_bf16)?;
        let ([_, tokens, width], vectors) = (require_whole_runs(&op.x)?.as_stack(), vectors(floats));
        if op.requantize.is_set() && !vectors {
            return Err(Error::unsupported("no GPU kernel requantizes into rows that are not aligned"));
        }
        let producer = producer!("dispatch", ["operand.h", "producers/activations.h", "producers/dispatch.h"], vectors)
            .scheme("INPUT", op.x.dtype, op.x.scales)
            .constant("WEIGHTED", op.weights.is_some())
            .argument("inputs.x", operand(&op.x))
            .argument("inputs.sources", address(&op.sources))
            .argument("inputs.weights", address_or_null(&op.weights))
            .argument("inputs.assignments", int(tokens.saturating_mul(op.top_k))?)
            .argument("inputs.top_k", divisor(op.top_k)?);
        self.produce(producer, Extent::new([1, op.sources.elements(), width], Some(&op.groups)), &op.outputs)
    }
}

#[cfg(test)]
mod tests {
    use fp8_core::abi::Buffer;

    use super::*;

    #[test]
    fn rows_that_32_bits_cannot_step_between_are_refused() {
        let is_taken = |rows, stride| {
            let mut x = View::packed(Buffer(0), 0, DType::BF16, &[rows, 8]);
            x.strides[0] = stride;
            require_near_rows(&Amax::new(x, View::packed(Buffer(0), 0, DType::F32, &[1])).into()).is_ok()
        };
        assert_eq!([is_taken(2, (1 << 31) - 1), is_taken(2, 1 << 31), is_taken(1, 1 << 40)], [true, false, true]);
    }
}
