//! Launches AMD's own GEMM, `mfma_gemm.cu`, and says what it takes.

use std::fmt;
use std::sync::LazyLock;

use fp8_backend_gpu::own::{
    File, GEMM_HEADERS, Launch, Launcher, Sequence, gemm_has_vectors, int, matrix, operand, packed_axis_last,
    stored_addend, vectors,
};
use fp8_backend_gpu::{Grouping, kernel_file};
use fp8_core::abi::{GROUP_ALIGNMENT, Gemm, Op, Outputs, View};
use fp8_core::{DType, ScaleLayout, Unit};
use fp8_sdk::{Error, Result};

pub(crate) const FILES: [File; 6] = [
    kernel_file!("schedule.h"),
    kernel_file!("buffers.h"),
    kernel_file!("gemm_layout.h"),
    kernel_file!("gemm_loader.h"),
    kernel_file!("gemm_epilogue.h"),
    kernel_file!("mfma_gemm.cu"),
];
const THREADS: u32 = 512;
const TILE_N: u32 = 256;
/// The kernel finds what lies in a tile's rows, or among a matrix's scales, with an offset of 31 bits.
const MAX_STRIDE_BYTES: u64 = 1 << 22;
const MAX_SCALES: u64 = 1 << 28;

/// The rows of a tile. Both give the same bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MfmaGemm {
    /// Reads the least for each result.
    Rows256,
    /// Multiplies less of the padding of small groups.
    Rows128,
}

impl MfmaGemm {
    /// The first is taken wherever nothing is timed.
    pub const ALL: [Self; 2] = [Self::Rows256, Self::Rows128];

    /// For `Plan::with_own`.
    pub fn launcher(self) -> Launcher {
        match self {
            Self::Rows256 => launch::<256>,
            Self::Rows128 => launch::<128>,
        }
    }
}

impl fmt::Display for MfmaGemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Rows256 { "256x256" } else { "128x256" })
    }
}

fn launch<const TILE_M: u32>(sequence: &mut Sequence, op: &Op<View>) -> Result<()> {
    static ALL_FILES: LazyLock<Vec<File>> = LazyLock::new(|| [&GEMM_HEADERS[..], &FILES].concat());
    let Op::Gemm(op) = op else { return Err(Error::unsupported(format!("{} is no GEMM", op.name()))) };
    require_layouts(op)?;
    require_epilogue(op)?;

    // The kernel's `start_in_grid` says why tall tiles need more rows.
    let [matrices, mut rows, columns] = op.out.as_stack();
    if Grouping::of(op) == Grouping::Rows && u64::from(TILE_M) > GROUP_ALIGNMENT {
        rows += op.b.shape[0] * GROUP_ALIGNMENT;
    }
    int(rows)?;
    let mut launch = Launch::new("mfma_gemm", &ALL_FILES, THREADS, true)
        .constant("TILE_M", TILE_M)
        .constant("TILE_N", TILE_N)
        .constant("ADDEND", op.accumulate.is_set() || op.addend.is_some())
        .constant("SWIGLU", op.swiglu.is_set())
        .constant("ACTIVATION", op.activation.0 as u32)
        .constant("PLAIN", op.outputs.plain.is_some())
        .blocks(matrices * rows.div_ceil(TILE_M.into()) * columns.div_ceil(TILE_N.into()));
    launch = sequence.with_gemm_operands(launch, op)?;
    for (constant, field, copy) in [("INPUT_COPY", "input_copy", op.image), ("ROWS", "rows", op.outputs.rows)] {
        let (dtype, scales) = copy.map(|copy| (copy.dtype, copy.scales)).unwrap_or_default();
        launch = launch.scheme(constant, dtype, scales).argument(field, copy.as_ref().map_or([0; 8], operand));
    }
    sequence.push(launch.argument("plain", op.outputs.plain.as_ref().map_or([0; 2], matrix)));
    Ok(())
}

fn require_layouts(op: &Gemm<View>) -> Result<()> {
    // Only the end of its rows bounds a matrix, so they must not overlap.
    let has_near_rows = |view: &View| {
        let (stride, [.., length]) = (matrix(view)[1], view.as_stack());
        length <= stride && stride * view.dtype.bytes() <= MAX_STRIDE_BYTES
    };
    let has_plain_scales = |view: &View| {
        let (grid, layout) = (view.scale_grid(), view.scales.layout);
        grid.len <= MAX_SCALES && (layout == ScaleLayout::ALIGNED || view.scales.dtype() == DType::F32)
    };
    let written = [stored_addend(op), op.image, op.outputs.rows, op.outputs.plain].into_iter().flatten();
    let mut views = [op.a, op.b, op.out].into_iter().chain(written).map(packed_axis_last);
    match gemm_has_vectors(op)
        && views.all(|view| has_near_rows(&view) && (!view.dtype.is_fp8() || has_plain_scales(&view)))
    {
        true => Ok(()),
        false => {
            Err(Error::unsupported("AMD's own GEMM takes rows that are aligned to 16 bytes and at most 4 MiB apart"))
        }
    }
}

/// The host runs any other SwiGLU apart.
fn require_epilogue(op: &Gemm<View>) -> Result<()> {
    let Outputs { plain, rows, transposed, fixed_amax, seen_amax } = op.outputs;
    // The epilogue writes no padding of scales.
    let lies_in_tile = |copy: &View| {
        let grid = copy.scale_grid();
        [Unit::BLOCK_1X32, Unit::BLOCK_1X128].contains(&copy.scales.scaling.unit)
            && grid.len == grid.rows * grid.columns
    };
    // A GEMM that is kept may be recomputed without SwiGLU by another kernel, whose sums would round otherwise.
    let fits = op.scratch.is_set()
        && op.out.dtype == DType::BF16
        && op.out.shape[1].is_multiple_of(TILE_N.into())
        && vectors(&plain)
        && [transposed, fixed_amax, seen_amax].iter().all(Option::is_none)
        && rows.iter().chain(&op.image).all(lies_in_tile);
    match fits || !op.swiglu.is_set() {
        true => Ok(()),
        false => Err(Error::unsupported("the epilogue takes whole tiles, and scale blocks that lie in a row of one")),
    }
}
