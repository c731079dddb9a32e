//! `out = a bᵀ`. Operands are decoded and scaled to f32 as they are packed, so one kernel serves every format.
//!
//! A task owns a block of the output and its f32 accumulators, and walks along `k`: it packs a block of `b` for the
//! second-level cache, and runs a few rows of `a` at a time over it.

use std::iter::zip;
use std::ops::Range;

use fp8_core::abi::Gemm;
use rayon::prelude::*;

use super::isa::{Isa, LANES, Panels, TILE_ROWS};
use super::runs::{add_scaled, decode, load, store};
use super::tasks::{par_pieces, pieces, with_scratch};
use crate::array::{AHEAD, Array, Quantized};
use crate::reference::factors;

/// The most rows and columns of a task's block.
const BLOCK: [usize; 2] = [768, 256];
/// The steps along `k` that are packed at once.
const DEPTH: usize = 256;
/// The rows of `a` that are decoded at once.
const STRIP: usize = 8 * TILE_ROWS;
/// The scratch that [`Operand::pack`] needs.
pub const PACK_SCRATCH: usize = LANES * DEPTH;

pub fn gemm(isa: Isa, op: &Gemm<Array>) {
    let ([m, n], [height, width]) = (op.out.dims(), block_size(op.out.dims()));
    let terms: Vec<_> = factors(op).map(|[a, b]| (Operand::new(&a), Operand::new(&b), a.dims::<2>()[1])).collect();
    let addend = if op.accumulate.is_set() { Some(op.out) } else { op.addend };
    par_pieces(n, width).flat_map(|columns| par_pieces(m, height).map(move |rows| (rows, columns.clone()))).for_each(
        |(rows, columns)| {
            let lengths = [height * width, STRIP * DEPTH, width * DEPTH, PACK_SCRATCH];
            with_scratch(lengths, |[acc, strip, panels, spare]| {
                let stretches = terms.iter().flat_map(|(a, b, k)| pieces(*k, DEPTH).map(move |steps| (a, b, steps)));
                for (number, (a, b, steps)) in stretches.enumerate() {
                    let panels = b.pack(isa, columns.clone(), steps.clone(), panels, spare);
                    for (local, acc) in zip(pieces(rows.len(), STRIP), acc.chunks_mut(STRIP * width)) {
                        let strides =
                            a.decode_strip(isa, rows.start + local.start..rows.start + local.end, &steps, strip);
                        let matmul = PackedGemm { a: strip, strides, rows: local.len(), b: panels, add: number > 0 };
                        matmul.run(isa, acc, width);
                    }
                }
                for (row, acc) in zip(rows, acc.chunks_mut(width)) {
                    let (start, acc) = ([row, columns.start], &mut acc[..columns.len()]);
                    op.out.prefetch([row + AHEAD, columns.start], acc.len());
                    if let Some(addend) = &addend {
                        addend.prefetch([row + AHEAD, columns.start], acc.len());
                        load(isa, addend, start, &mut spare[..acc.len()]);
                        add_scaled(isa, acc, 1.0, spare);
                    }
                    store(isa, &op.out, start, acc);
                }
            });
        },
    );
}

/// Even blocks, as large as keeps the threads equally busy: each block packs its operands anew.
fn block_size([m, n]: [usize; 2]) -> [usize; 2] {
    let (threads, mut down, across) = (rayon::current_num_threads(), m.div_ceil(BLOCK[0]), n.div_ceil(BLOCK[1]));
    while !(down * across).is_multiple_of(threads) && down * across < 8 * threads && m / down > 2 * STRIP {
        down += 1;
    }
    [m.div_ceil(down).next_multiple_of(TILE_ROWS), n.div_ceil(across).next_multiple_of(LANES)]
}

/// `a bᵀ` on packed operands. It works in whole tiles, so `a` and the accumulators have room for `rows` rounded up to
/// one.
pub struct PackedGemm<'a> {
    pub a: &'a [f32],
    /// From row to row, and from step to step.
    pub strides: [usize; 2],
    pub rows: usize,
    pub b: Panels<'a>,
    /// Adds to the accumulators instead of overwriting them.
    pub add: bool,
}

impl PackedGemm<'_> {
    pub fn run(&self, isa: Isa, acc: &mut [f32], sums_stride: usize) {
        let Self { a, strides, rows, b, add } = *self;
        for row in (0..rows).step_by(TILE_ROWS) {
            let mut done = 0;
            while done < b.count {
                let rest = Panels { lanes: &b.lanes[done * b.stride..], count: b.count - done, ..b };
                let acc = &mut acc[row * sums_stride + done * LANES..];
                done += isa.tiles(&a[row * strides[0]..], strides, rest, acc, sums_stride, add);
            }
        }
    }
}

/// A matrix whose columns a GEMM sums over.
pub enum Operand {
    Quantized(Quantized),
    /// Packed along its rows.
    Plain(Array),
    /// Packed along its columns; this is its transpose.
    Transposed(Array),
}

impl Operand {
    pub fn new(matrix: &Array) -> Self {
        match matrix.quantized() {
            Some(quantized) => Self::Quantized(quantized),
            None if matrix.has_packed_rows() => Self::Plain(*matrix),
            None => Self::Transposed(matrix.transposed()),
        }
    }

    /// Reads along the axis that is packed. Callers go on to the next lines, in runs too short for the cache to foresee.
    pub fn load(&self, isa: Isa, row: usize, step: usize, values: &mut [f32]) {
        match self {
            Self::Quantized(Quantized { codes: matrix, .. }) | Self::Plain(matrix) => {
                matrix.prefetch([row + AHEAD, step], values.len());
            }
            Self::Transposed(transpose) => transpose.prefetch([step + AHEAD, row], values.len()),
        }
        match self {
            Self::Quantized(matrix) => decode(isa, matrix, [row, step], values),
            Self::Plain(matrix) => load(isa, matrix, [row, step], values),
            Self::Transposed(transpose) => load(isa, transpose, [step, row], values),
        }
    }

    /// Decodes a block in whichever order is cheapest, with zeros up to a whole tile, and returns its strides.
    fn decode_strip(&self, isa: Isa, rows: Range<usize>, steps: &Range<usize>, strip: &mut [f32]) -> [usize; 2] {
        let (len, padded) = (rows.len(), rows.len().next_multiple_of(TILE_ROWS));
        if let Self::Transposed(_) = self {
            for (step, values) in zip(steps.clone(), strip.chunks_mut(STRIP)) {
                self.load(isa, rows.start, step, &mut values[..len]);
                values[len..padded].fill(0.0);
            }
            return [1, STRIP];
        }
        for (row, values) in zip(rows, strip.chunks_mut(DEPTH)) {
            self.load(isa, row, steps.start, &mut values[..steps.len()]);
        }
        strip[len * DEPTH..padded * DEPTH].fill(0.0);
        [DEPTH, 1]
    }

    /// Packs a block into `memory`, with zeros in the lanes past its last row.
    pub fn pack<'a>(
        &self,
        isa: Isa,
        rows: Range<usize>,
        steps: Range<usize>,
        memory: &'a mut [f32],
        spare: &mut [f32],
    ) -> Panels<'a> {
        let (count, depth) = (rows.len().div_ceil(LANES), steps.len());
        let lanes = &mut memory.as_chunks_mut::<LANES>().0[..count * depth];
        if let Self::Transposed(_) = self {
            for local in pieces(rows.len(), PACK_SCRATCH) {
                let line = &mut spare[..local.len().next_multiple_of(LANES)];
                line.fill(0.0);
                for step in 0..depth {
                    self.load(isa, rows.start + local.start, steps.start + step, &mut line[..local.len()]);
                    for (panel, values) in zip(local.start / LANES.., line.as_chunks().0) {
                        lanes[panel * depth + step] = *values;
                    }
                }
            }
        } else {
            for (local, panel) in zip(pieces(rows.len(), LANES), lanes.chunks_mut(depth)) {
                spare[local.len() * DEPTH..PACK_SCRATCH].fill(0.0);
                for part in pieces(depth, DEPTH) {
                    for (row, values) in zip(local.clone(), spare.chunks_mut(DEPTH)) {
                        self.load(isa, rows.start + row, steps.start + part.start, &mut values[..part.len()]);
                    }
                    isa.transpose(spare, DEPTH, &mut panel[part]);
                }
            }
        }
        Panels { lanes, count, stride: depth, depth }
    }
}
