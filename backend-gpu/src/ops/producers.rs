//! The ops that can write their result as quantized tensors: what each puts into `produce.cu`.

use fp8_core::abi::{Amax, Dispatch, Op, Outputs, Quantize, RmsNorm, RmsNormBackward, SwiGlu, SwiGluBackward, View};
use fp8_core::{DType, Unit};
use fp8_sdk::{Error, Result};

use super::Sequence;
use super::gemm::{matrix_stride, operand};
use super::outputs::Extent;
use crate::kernel::kernel_file;
use crate::launch::{Launch, address, address_or_null, int, matrix, require_bf16, vectors};

/// Starts a launch of `produce.cu` with one of the producers.
macro_rules! producer {
    ($name:literal, [$($file:tt),+], $vectors:expr) => {
        Launch::new(
            $name,
            &[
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
        self.produce(copy(&op.x), Extent::new(op.x.as_stack(), op.groups.as_ref()), &op.outputs)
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
            producer!("swiglu", ["operand.h", "silu.h", "producers/gate_up.h", "producers/swiglu.h"], vectors)
                .scheme("GATE_UP", op.gate_up.dtype, op.gate_up.scales)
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
        let vectors = reads_vectors(&op.gate_up, [&op.grad_out].into_iter().chain(&op.outputs.plain))?;
        let producer = producer!(
            "swiglu_backward",
            ["operand.h", "silu.h", "producers/gate_up.h", "producers/swiglu_backward.h"],
            vectors
        )
        .scheme("GATE_UP", op.gate_up.dtype, op.gate_up.scales)
        .argument("inputs.gate_up", operand(&op.gate_up))
        .argument("inputs.grad_out", matrix(&op.grad_out));
        let twins = vectors && op.grad_out.shape[1].is_multiple_of(128);
        let third = op.forward.filter(|_| twins && op.outputs.plain.is_none());
        op.forward_alone().filter(|_| third.is_none()).map_or(Ok(()), |alone| self.swiglu(&alone))?;
        let extent = Extent { twins, third, ..Extent::new(op.gate_up.as_stack(), op.groups.as_ref()) };
        self.produce(producer, extent, &op.outputs)
    }

    pub(super) fn dispatch(&mut self, op: &Dispatch<View>) -> Result<()> {
        require_bf16(&op.x)?;
        let [_, tokens, width] = op.x.as_stack();
        let producer =
            producer!("dispatch", ["producers/dispatch.h"], vectors([&op.x].into_iter().chain(&op.outputs.plain)))
                .constant("WEIGHTED", op.weights.is_some())
                .argument("inputs.x", matrix(&op.x))
                .argument("inputs.sources", address(&op.sources))
                .argument("inputs.weights", address_or_null(&op.weights))
                .argument("inputs.assignments", int(tokens.saturating_mul(op.top_k))?)
                .argument("inputs.top_k", int(op.top_k)?);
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
