//! Copies a GEMM's MX scales to the start of its workspace, in the order in which hipBLASLt reads them.

use fp8_backend_gpu::kernel_file;
use fp8_backend_gpu::own::{File, Launch, Sequence, int};
use fp8_core::abi::{Buffer, Gemm, Op, Scales, View};
use fp8_core::{DType, ScaleLayout, Unit};
use fp8_sdk::{Error, Result};

pub(crate) const FILES: [File; 1] = [kernel_file!("dense_scales.cu")];

/// Whether it has such scales, and whole words of them in each row.
pub(crate) fn is_needed(op: &Gemm<View>) -> bool {
    let has_mx_scales = |view: &View| {
        (view.scales.scaling.unit, view.scales.dtype(), view.scales.layout)
            == (Unit::BLOCK_1X32, DType::E8M0, ScaleLayout::ALIGNED)
    };
    [op.a, op.b].iter().all(has_mx_scales) && op.a.shape[1].is_multiple_of(128) && op.groups.is_none()
}

/// The GEMM that reads the copies at this address, and their bytes.
pub(crate) fn reading_copies(op: &Gemm<View>, address: u64) -> (Gemm<View>, u64) {
    let (mut op, mut bytes) = (*op, 0);
    for view in [&mut op.a, &mut op.b] {
        view.scales = Scales { buffer: Buffer(address), offset: bytes, layout: ScaleLayout::DENSE, ..view.scales };
        bytes += view.scale_span().next_multiple_of(256);
    }
    (op, bytes)
}

/// The launches that make the copies.
pub(crate) fn launch(sequence: &mut Sequence, op: &Op<View>) -> Result<()> {
    let Op::Gemm(op) = op else { return Err(Error::unsupported(format!("{} is no GEMM", op.name()))) };
    let room = sequence.scratch(&[reading_copies(op, 0).1 / 4]);
    let (copies, _) = reading_copies(op, room.buffer.0);
    for (from, to) in [(op.a, copies.a), (op.b, copies.b)] {
        let grid = from.scale_grid();
        sequence.push(
            Launch::new("dense_scales", &FILES, 256, true)
                .threads_in_all(int(grid.rows * grid.columns / 4)? as u64)
                .argument("from", from.scales.buffer.0 + from.scales.offset)
                .argument("to", to.scales.buffer.0 + to.scales.offset)
                .argument("block_stride", grid.column_stride)
                .argument("rows", int(grid.rows)?)
                .argument("words_per_row", int(grid.columns / 4)?),
        );
    }
    Ok(())
}
