//! The ops that read quantized views: dequantize and GEMM.

use fp8_core::abi::{Dequantize, Gemm, View};
use fp8_core::{DType, Unit};
use fp8_sdk::{Error, Result};

use super::Sequence;
use crate::GemmConfig;
use crate::kernel::{File, kernel_file};
use crate::launch::{Launch, address, groups, int, matrix, require_bf16, scales_address, vectors};

/// What the groups of a GEMM divide. Kernels know these as `DENSE`, `GROUPED_ROWS` and `GROUPED_K`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    /// There are no groups.
    Dense,
    /// The rows of `a` and `out`.
    Rows,
    /// The axis that is summed.
    K,
}

impl Grouping {
    /// That of a valid op.
    pub fn of(op: &Gemm<View>) -> Self {
        match (op.groups, op.b.rank) {
            (None, _) => Self::Dense,
            (Some(_), 3) => Self::Rows,
            (Some(_), _) => Self::K,
        }
    }
}

/// The stride from one matrix of a stack to the next.
pub(crate) fn matrix_stride(view: &View) -> u64 {
    if view.rank == 3 { view.strides[0] } else { 0 }
}

/// A kernel's `Operand`.
pub fn operand(view: &View) -> [u64; 8] {
    let (grid, last) = (view.scale_grid(), view.rank as usize - 1);
    let (scales, strides) = (scales_address(&view.scales), view.strides);
    [
        address(view),
        strides[last - 1],
        strides[last],
        matrix_stride(view),
        scales,
        grid.row_stride,
        grid.column_stride,
        grid.len,
    ]
}

impl Sequence {
    pub(super) fn dequantize(&mut self, op: &Dequantize<View>) -> Result<()> {
        let [matrices, rows, columns] = op.x.as_stack();
        let blocks_per_matrix = (int(rows * columns.div_ceil(8))? as u64).div_ceil(256);
        self.push(
            Launch::new(
                "dequantize",
                &[kernel_file!("operand.h"), kernel_file!("dequantize.cu")],
                256,
                vectors([&op.out]),
            )
            .scheme("X", op.x.dtype, op.x.scales)
            .dtype("OUT", &op.out)
            .blocks(matrices * blocks_per_matrix)
            .argument("x", operand(&op.x))
            .argument("out", matrix(&op.out))
            .argument("out_matrix_stride", matrix_stride(&op.out))
            .argument("rows", int(rows)?)
            .argument("columns", int(columns)?)
            .argument("blocks_per_matrix", int(blocks_per_matrix)?),
        );
        Ok(())
    }

    pub(super) fn gemm(&mut self, op: &Gemm<View>) -> Result<()> {
        if op.swiglu.is_set() || op.has_further_term() {
            return Err(Error::unsupported("the portable GEMM leaves SwiGLU and further terms to passes of their own"));
        }
        const FILES: &[File] = &[
            kernel_file!("operand.h"),
            kernel_file!("groups.h"),
            kernel_file!("tiles.h"),
            kernel_file!("gemm.h"),
            kernel_file!("gemm.cu"),
        ];
        let [matrices, m, n] = op.out.as_stack();
        let config @ GemmConfig { tile: [tile_m, tile_n], waves: [_, waves_across] } = self.options.gemm;
        let launch = Launch::new("gemm", FILES, config.threads(self.geometry), gemm_has_vectors(op))
            .constant("TILE_M", tile_m)
            .constant("TILE_N", tile_n)
            .constant("WAVES_ACROSS", waves_across)
            .constant("FAST", op.fast_accumulation.is_set())
            .blocks(matrices * m.div_ceil(tile_m.into()) * n.div_ceil(tile_n.into()));
        self.push(self.with_gemm_operands(launch, op)?);
        Ok(())
    }

    /// The [`gemm_operands`] of a GEMM that this GPU's matrix units take.
    pub fn with_gemm_operands(&self, launch: Launch, op: &Gemm<View>) -> Result<Launch> {
        self.require_tiles(op)?;
        gemm_operands(launch, op)
    }

    /// Refuses what the matrix units cannot take. The host then runs an FP8 GEMM in BF16.
    fn require_tiles(&self, op: &Gemm<View>) -> Result<()> {
        if !op.a.dtype.is_fp8() {
            return require_bf16(&op.a);
        }
        let mx = |view: &View| view.scale_grid().unit == Unit::BLOCK_1X32 && view.scales.dtype() == DType::E8M0;
        match [op.a, op.b].iter().all(has_scales_by_steps) || self.geometry.mx && [op.a, op.b].iter().all(mx) {
            true => Ok(()),
            false => Err(Error::unsupported(format!("this GPU's matrix units cannot scale {} by {}", op.a, op.b))),
        }
    }
}

/// Adds the constants and the first arguments that all kernels over `gemm.h` take.
pub fn gemm_operands(launch: Launch, op: &Gemm<View>) -> Result<Launch> {
    let ([matrices, m, n], k) = (op.out.as_stack(), op.a.shape[1]);
    let addend = if op.accumulate.is_set() { Some(op.out) } else { op.addend };
    Ok(launch
        .constant("GROUPING", Grouping::of(op) as u32)
        .scheme("A", op.a.dtype, op.a.scales)
        .scheme("B", op.b.dtype, op.b.scales)
        .constant("A_TRANSPOSED", !op.a.has_packed_rows())
        .constant("B_TRANSPOSED", !op.b.has_packed_rows())
        .dtype("OUT", &op.out)
        .argument("a", operand(&op.a))
        .argument("b", operand(&op.b))
        .argument("out", matrix(&op.out))
        .argument("addend", addend.as_ref().map_or([0; 2], matrix))
        .argument("out_matrix_stride", matrix_stride(&op.out))
        .argument("groups", groups(op.groups.as_ref()))
        .argument("matrices", int(matrices)?)
        .argument("m", int(m)?)
        .argument("n", int(n)?)
        .argument("k", int(k)?))
}

/// Whether a quantized operand's scales are f32, and change at most from one step of 128 along K to the next.
pub fn has_scales_by_steps(view: &View) -> bool {
    let Unit { rows, columns } = view.scales.scaling.unit;
    let known = matches!(rows, 0 | 1 | 128 | Unit::GROUP) && matches!(columns, 0 | 128 | Unit::GROUP);
    known && view.scales.scaling.rule.dtype() == DType::F32
}

/// A GEMM's `VECTORS`.
pub fn gemm_has_vectors(op: &Gemm<View>) -> bool {
    let floats = [op.a, op.b, op.out].into_iter().chain(op.addend).filter(|view| !view.dtype.is_fp8());
    vectors(&floats.map(packed_axis_last).collect::<Vec<_>>())
}

/// What is stored of a GEMM's addend. Of a bias, whose rows are all the same one, that is one row.
pub fn stored_addend(op: &Gemm<View>) -> Option<View> {
    let one_row = |bias: View| View::packed(bias.buffer, bias.offset, bias.dtype, &[1, bias.shape[1]]);
    op.addend.map(|addend| if addend.strides[0] == 0 { one_row(addend) } else { addend })
}

/// A matrix as it lies in memory.
pub fn packed_axis_last(mut view: View) -> View {
    if !view.has_packed_rows() {
        let last = view.rank as usize - 1;
        view.shape.swap(last - 1, last);
        view.strides.swap(last - 1, last);
    }
    view
}
