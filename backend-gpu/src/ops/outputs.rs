//! The passes of `produce.cu` that a producer's outputs need.

use fp8_core::abi::{Outputs, Scales, View};
use fp8_core::{DType, ScaleLayout, Scaling, Unit};
use fp8_sdk::{Error, Result};

use super::Sequence;
use super::gemm::matrix_stride;
use super::producers::copy;
use crate::launch::{Launch, address, address_or_null, divisor, groups, int, matrix, scales_address};

/// The scale blocks that the kernel knows, and their transposes.
const SCALE_BLOCKS: [Unit; 7] = [
    Unit::TENSOR,
    Unit::TENSOR.within_group(),
    Unit::ROW,
    Unit::COLUMN.within_group(),
    Unit::BLOCK_1X32,
    Unit::BLOCK_1X128,
    Unit::BLOCK_128X128,
];

/// What a producer's result is made of.
#[derive(Clone, Copy)]
pub(super) struct Extent<'a> {
    /// Matrices, rows and columns.
    pub shape: [u64; 3],
    pub groups: Option<&'a View>,
    /// Whether a block makes a tile in each half of the columns.
    pub twins: bool,
    /// The transposed copy of a second result, of which a block with twins makes a third tile. Not with a plain output.
    pub third: Option<View>,
}

impl<'a> Extent<'a> {
    pub fn new(shape: [u64; 3], groups: Option<&'a View>) -> Self {
        Self { shape, groups, twins: false, third: None }
    }

    fn tiles(&self) -> [u64; 3] {
        [self.shape[0], self.shape[1].div_ceil(128), self.shape[2].div_ceil(128)]
    }
}

impl From<[u64; 3]> for Extent<'_> {
    fn from(shape: [u64; 3]) -> Self {
        Self::new(shape, None)
    }
}

/// The kernel's `PASS`.
enum Pass {
    Writing,
    Measuring,
    Meeting { arrivals: u64 },
}

/// A quantized tensor, seen in the rows and columns of the result.
#[derive(Clone, Copy)]
struct QuantizedOutput {
    view: View,
    transposed: bool,
    /// Where the measuring pass leaves each scale block's amax; `None` if it needs no such pass.
    amaxes: Option<u64>,
}

impl QuantizedOutput {
    fn scaling(&self) -> Scaling {
        let own = self.view.scales.scaling;
        if self.transposed { Scaling { unit: own.unit.transposed(), ..own } } else { own }
    }

    /// The kernel's `QuantizedOutput`.
    fn argument(&self) -> [u64; 9] {
        let (view, grid) = (&self.view, self.view.scale_grid());
        let padded = match view.scales.layout {
            ScaleLayout::ALIGNED if view.scales.scaling.unit.rows == 1 => [grid.column_stride, grid.columns],
            _ => [grid.rows, grid.row_stride],
        };
        let oriented = |[rows, columns]: [u64; 2]| if self.transposed { [columns, rows] } else { [rows, columns] };
        let ([down_stride, across_stride], [down, across]) =
            (oriented([grid.row_stride, grid.column_stride]), oriented(padded));
        let ([data, stride], scales, amaxes) = (matrix(view), scales_address(&view.scales), self.amaxes.unwrap_or(0));
        [data, stride, matrix_stride(view), scales, amaxes, down_stride, across_stride, grid.len, down | across << 32]
    }
}

impl Sequence {
    /// Completes a launch that has its producer.
    pub(super) fn produce(&mut self, producer: Launch, extent: Extent, outputs: &Outputs<View>) -> Result<()> {
        self.produce_with(producer, Launch::clone, extent, outputs)
    }

    /// The same, where `repeat` gives the producer of a second pass, which may do less.
    pub(super) fn produce_with(
        &mut self,
        producer: Launch,
        repeat: impl FnOnce(&Launch) -> Launch,
        extent: Extent,
        outputs: &Outputs<View>,
    ) -> Result<()> {
        let [matrices, down, across] = extent.tiles();
        let (copies, arrivals) = self.clear_amaxes(outputs, extent.third, matrices * down * across)?;
        let measured = copies.map(|quantized| quantized.filter(|quantized| quantized.amaxes.is_some()));
        let scale_blocks = || measured.iter().flatten().map(|quantized| quantized.scaling().unit);
        // A block of the quantizer takes 32 KiB of shared memory, and a third of a multiprocessor's registers.
        let room = u64::from((self.geometry.shared_bytes / (32 << 10)).min(3) * self.geometry.multiprocessors);
        // A producer that computes has too few blocks in flight to wait for amaxes, as measured on Hopper.
        let meets = self.options.meeting
            && producer.kernel.name == "quantize"
            && (scale_blocks().all(|unit| unit.rows == 1) && across <= room.min(32)
                || scale_blocks().all(|unit| unit.columns == 1) && down <= room);
        if scale_blocks().count() == 0 {
            self.pass(producer, extent, outputs, copies, Pass::Writing)
        } else if meets {
            self.pass(producer, extent, outputs, copies, Pass::Meeting { arrivals })
        } else {
            // The plain result, if it is wanted, is cheaper to read again than the producer's inputs.
            let again = outputs.plain.as_ref().map_or_else(|| repeat(&producer), copy);
            let rest = Extent { twins: extent.twins && outputs.plain.is_none(), ..extent };
            self.pass(producer, extent, outputs, measured, Pass::Measuring)?;
            self.pass(again, rest, &Outputs { plain: None, seen_amax: None, ..*outputs }, copies, Pass::Writing)
        }
    }

    /// Zeroes what the tiles will raise atomically: scales that come from a fixed amax, the amaxes of scale blocks that
    /// are larger than a tile, and with those a count of arrivals for each tile, whose address is returned.
    fn clear_amaxes(
        &mut self,
        outputs: &Outputs<View>,
        third: Option<View>,
        tiles: u64,
    ) -> Result<([Option<QuantizedOutput>; 3], u64)> {
        let mut copies = [(outputs.rows, false), (outputs.transposed, true), (third, true)]
            .map(|(view, transposed)| view.map(|view| QuantizedOutput { view, transposed, amaxes: None }));
        let mut amaxes = 0;
        for (quantized, fixed_amax) in copies.iter_mut().zip([outputs.fixed_amax, outputs.fixed_amax, None]) {
            let Some(quantized) = quantized else { continue };
            let (scales, [matrices, rows, columns]) = (quantized.view.scales, quantized.view.as_stack());
            let unit = scales.scaling.unit;
            let fixed = unit == Unit::TENSOR && fixed_amax.is_some() && scales.dtype() == DType::F32;
            if !(SCALE_BLOCKS.contains(&unit) || SCALE_BLOCKS.contains(&unit.transposed())) {
                return Err(Error::unsupported(format!("no GPU kernel quantizes to {}", quantized.view)));
            }
            if fixed {
                self.fill(
                    &View::packed(scales.buffer, scales.offset, DType::F32, &[quantized.view.scale_span() / 4]),
                    0.0,
                );
            } else if [unit.rows, unit.columns].iter().any(|size| matches!(*size, 0 | Unit::GROUP)) {
                quantized.amaxes = Some(amaxes * 4);
                let (down, across) = unit.count(rows, columns);
                amaxes += matrices * down * across;
            }
        }
        if amaxes == 0 {
            return Ok((copies, 0));
        }
        let all = self.scratch(&[(amaxes + tiles).next_multiple_of(8)]);
        self.fill(&all, 0.0);
        for start in copies.iter_mut().flatten().filter_map(|quantized| quantized.amaxes.as_mut()) {
            *start += address(&all);
        }
        Ok((copies, address(&all) + amaxes * 4))
    }

    fn pass(
        &mut self,
        mut launch: Launch,
        extent: Extent,
        outputs: &Outputs<View>,
        copies: [Option<QuantizedOutput>; 3],
        pass: Pass,
    ) -> Result<()> {
        let [matrices, rows, columns] = extent.shape;
        let [_, down, across] = extent.tiles();
        let blocks_across = across >> u32::from(extent.twins);
        // Twins that are measured or written plain spill without the branch at the edge, which holds the compiler back.
        let spills = extent.twins && (matches!(pass, Pass::Measuring) || outputs.plain.is_some());
        let whole = rows.is_multiple_of(128) && columns.is_multiple_of(128) && !spills;
        let (pass, arrivals) = match pass {
            Pass::Writing => (0u32, 0),
            Pass::Measuring => (1, 0),
            Pass::Meeting { arrivals } => (2, arrivals),
        };
        for (name, quantized) in ["ROWS", "TRANSPOSED", "THIRD"].into_iter().zip(&copies) {
            let scheme = |quantized: QuantizedOutput| {
                (quantized.view.dtype, Scales { scaling: quantized.scaling(), ..quantized.view.scales })
            };
            let (dtype, scales) = quantized.map(scheme).unwrap_or_default();
            launch = launch.scheme(name, dtype, scales);
        }
        self.push(
            launch
                .constant("PASS", pass)
                .constant("PLAIN", outputs.plain.is_some())
                .constant("FIXED_AMAX", outputs.fixed_amax.is_some())
                .constant("SEEN_AMAX", outputs.seen_amax.is_some())
                .constant("TWINS", extent.twins)
                .constant("WHOLE", whole)
                .blocks(matrices * down * blocks_across)
                .argument("plain", outputs.plain.as_ref().map_or([0; 2], matrix))
                .argument("copies", copies.map(|quantized| quantized.map_or([0; 9], |quantized| quantized.argument())))
                .argument("fixed_amax", address_or_null(&outputs.fixed_amax))
                .argument("seen_amax", address_or_null(&outputs.seen_amax))
                .argument("arrivals", arrivals)
                .argument("groups", groups(extent.groups))
                .argument("matrices", int(matrices)?)
                .argument("rows", int(rows)?)
                .argument("columns", int(columns)?)
                .argument("blocks_down", divisor(down)?)
                .argument("blocks_across", divisor(blocks_across)?),
        );
        Ok(())
    }
}
