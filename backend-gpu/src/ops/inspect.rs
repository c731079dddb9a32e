//! The statistics of a quantized matrix.

use fp8_core::DType;
use fp8_core::abi::{Inspect, View};
use fp8_sdk::Result;

use super::Sequence;
use super::gemm::operand;
use crate::kernel::kernel_file;
use crate::launch::{Launch, address, groups, int, vectors};

const TILE: [u64; 2] = [32, 64];

impl Sequence {
    pub(super) fn inspect(&mut self, op: &Inspect<View>) -> Result<()> {
        let [matrices, rows, columns] = op.x.as_stack();
        let tiles = matrices * rows.div_ceil(TILE[0]) * columns.div_ceil(TILE[1]);
        // The grid depends on the shape alone, so the order of the sums is the same on every device.
        let blocks = tiles.div_ceil(4).min(2048);
        let partials = self.scratch(&[blocks, op.sums.elements()]);
        let (format, scales) =
            op.image.map_or((DType::E4M3FN, Default::default()), |quantized| (quantized.dtype, quantized.scales));
        let files = &[kernel_file!("operand.h"), kernel_file!("groups.h"), kernel_file!("inspect.cu")];
        self.push(
            Launch::new("inspect", files, 256, vectors([&op.x]))
                .dtype("X", &op.x)
                .scheme("INPUT_COPY", format, scales)
                .constant("HAS_QUANTIZED", op.image.is_some())
                .constant("TRANSPOSED", op.transposed.is_set())
                .constant("GROUPED", op.groups.is_some())
                .blocks(blocks)
                .argument("x", operand(&op.x))
                .argument("quantized", op.image.as_ref().map(operand).unwrap_or_default())
                .argument("groups", groups(op.groups.as_ref()))
                .argument("amax", address(&op.amax))
                .argument("partials", address(&partials))
                .argument("rows", int(rows)?)
                .argument("columns", int(columns)?)
                .argument("tiles", int(tiles)?)
                .argument("blocks", int(blocks)?),
        );
        op.image.map_or(Ok(()), |_| self.add_partials(&partials, &op.sums))
    }
}
