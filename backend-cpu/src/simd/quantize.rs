//! Quantizers. Each reads a scale block twice, for its amax and for its codes.

use std::iter::zip;
use std::ops::Range;

use fp8_core::abi::{Amax, Quantize};
use fp8_core::{Scale, Unit, larger_magnitude};
use rayon::prelude::*;

use super::isa::{Isa, LANES, vectorized};
use super::runs::{encode, load_as_bf16};
use super::tasks::{GRAIN, par_pieces, with_scratch};
use crate::array::{AHEAD, Array, Quantized};

/// Of the tiles in which a transposed copy is written.
const SIDE: usize = 8 * LANES;

pub fn amax(isa: Isa, op: &Amax<Array>) {
    op.amax.set_scalar(larger_magnitude(op.amax.scalar(), whole_amax(isa, &op.x)));
}

pub fn quantize(isa: Isa, op: &Quantize<Array>) {
    let outputs = &op.outputs;
    let mut by_rows = outputs.rows.iter().flat_map(Array::quantized_matrices);
    let mut transposed = outputs.transposed.iter().flat_map(Array::quantized_matrices);
    for x in op.x.matrices() {
        let copies = [by_rows.next(), transposed.next()];
        let one_scale = copies.iter().flatten().any(|quantized| quantized.scaling.unit == Unit::TENSOR);
        let own_amax = if one_scale { whole_amax(isa, &x) } else { 0.0 };
        let amax = outputs.fixed_amax.filter(|_| own_amax.is_finite()).map_or(own_amax, |fixed| fixed.scalar());
        if let Some(seen) = &outputs.seen_amax {
            seen.set_scalar(larger_magnitude(seen.scalar(), own_amax));
        }
        if let Some(quantized) = &copies[0] {
            write_quantized(isa, &x, quantized, amax);
        }
        if let Some(quantized) = &copies[1] {
            write_transposed(isa, &x, quantized, amax);
        }
    }
}

fn whole_amax(isa: Isa, x: &Array) -> f32 {
    let [rows, columns] = x.dims();
    let of_band = |band: Range<usize>| {
        with_scratch([columns], |[values]| {
            band.fold(0.0, |amax, row| {
                load_as_bf16(isa, x, [row, 0], values);
                larger_magnitude(amax, amax_of(isa, values))
            })
        })
    };
    par_pieces(rows, GRAIN.div_ceil(columns)).map(of_band).reduce(|| 0.0, larger_magnitude)
}

fn amax_of(isa: Isa, values: &[f32]) -> f32 {
    vectorized!(isa, fp8_core::amax(values))
}

/// `whole_amax` is used if the quantized tensor has one scale.
fn write_quantized(isa: Isa, x: &Array, quantized: &Quantized, whole_amax: f32) {
    let ([rows, columns], [height, width]) = (x.dims(), quantized.written_unit_size());
    let scale_of = |amax| Scale::new(amax, quantized.format, quantized.scaling.rule);
    let write_row = |row, values: &[f32], multipliers: &[f32]| {
        quantized.codes.update_run([row, 0], columns, |codes: &mut [u8]| {
            for ((values, codes), &multiplier) in zip(zip(values.chunks(width), codes.chunks_mut(width)), multipliers) {
                encode(isa, quantized.format, values, multiplier, codes);
            }
        });
    };
    quantized.clear_padding();

    if quantized.scaling.unit == Unit::TENSOR {
        let scale = scale_of(whole_amax);
        quantized.set_scale([0, 0], scale.stored);
        return par_pieces(rows, GRAIN.div_ceil(columns)).for_each(|band| {
            with_scratch([columns], |[values]| {
                for row in band {
                    load_as_bf16(isa, x, [row, 0], values);
                    write_row(row, values, &[scale.multiplier]);
                }
            });
        });
    }
    par_pieces(rows.div_ceil(height), GRAIN.div_ceil(height * columns)).for_each(|unit_rows| {
        with_scratch([columns, columns.div_ceil(width)], |[values, per_unit]| {
            for unit_row in unit_rows {
                let band = unit_row * height..rows.min((unit_row + 1) * height);
                per_unit.fill(0.0);
                for row in band.clone() {
                    load_as_bf16(isa, x, [row, 0], values);
                    for (amax, values) in zip(&mut *per_unit, values.chunks(width)) {
                        *amax = larger_magnitude(*amax, amax_of(isa, values));
                    }
                }
                // Each scale block's amax becomes its multiplier.
                for (unit_column, slot) in per_unit.iter_mut().enumerate() {
                    let scale = scale_of(*slot);
                    quantized.set_scale([unit_row, unit_column], scale.stored);
                    *slot = scale.multiplier;
                }
                for row in band {
                    if height > 1 {
                        load_as_bf16(isa, x, [row, 0], values);
                    }
                    write_row(row, values, per_unit);
                }
            }
        });
    });
}

/// Goes through whole scale blocks of `x`, a band of its rows in a strip of its columns, so that most are still in the
/// cache when they are read again. Large scale blocks are shared among the threads.
fn write_transposed(isa: Isa, x: &Array, quantized: &Quantized, whole_amax: f32) {
    let ([rows, columns], has_one_scale) = (x.dims(), quantized.scaling.unit == Unit::TENSOR);
    let [width, height] = if has_one_scale { [SIDE; 2] } else { quantized.written_unit_size() };
    let scale_of = |amax| Scale::new(amax, quantized.format, quantized.scaling.rule);
    quantized.clear_padding();
    if has_one_scale {
        quantized.set_scale([0, 0], scale_of(whole_amax).stored);
    }
    let multipliers_of = |band: &Range<usize>, strip: &Range<usize>| {
        if has_one_scale {
            return vec![scale_of(whole_amax).multiplier; strip.len()];
        }
        // The amaxes of a scale block's columns become its multiplier.
        let mut by_column = column_amaxes(isa, x, band, strip);
        for (block, slots) in zip(strip.start / width.., by_column.chunks_mut(width)) {
            let scale = scale_of(fp8_core::amax(slots));
            quantized.set_scale([block, band.start / height], scale.stored);
            slots.fill(scale.multiplier);
        }
        by_column
    };
    par_pieces(rows, height).for_each(|band| {
        par_pieces(columns, SIDE.next_multiple_of(width)).for_each(|strip| {
            let by_column = multipliers_of(&band, &strip);
            in_tiles(&band).for_each(|rows| {
                for (left, multipliers) in zip(strip.clone().step_by(SIDE), by_column.chunks(SIDE)) {
                    with_scratch([LANES * SIDE; 2], |room| {
                        write_tile(isa, x, quantized, rows.clone(), left, multipliers, room)
                    });
                }
            });
        });
    });
}

fn in_tiles(band: &Range<usize>) -> impl ParallelIterator<Item = Range<usize>> {
    par_pieces(band.len(), SIDE).map(|rows| band.start + rows.start..band.start + rows.end)
}

fn column_amaxes(isa: Isa, x: &Array, band: &Range<usize>, strip: &Range<usize>) -> Vec<f32> {
    let include = |mut amaxes: Vec<f32>, values: &[f32]| {
        vectorized!(isa, zip(&mut amaxes, values).for_each(|(amax, &value)| *amax = larger_magnitude(*amax, value)));
        amaxes
    };
    let of_rows = |rows: Range<usize>| {
        with_scratch([strip.len()], |[values]| {
            rows.fold(vec![0.0; strip.len()], |amaxes, row| {
                x.prefetch([row + AHEAD, strip.start], strip.len());
                load_as_bf16(isa, x, [row, strip.start], values);
                include(amaxes, values)
            })
        })
    };
    in_tiles(band).map(of_rows).reduce_with(|amaxes, others| include(amaxes, &others)).unwrap_or_default()
}

/// Up to [`SIDE`] rows of `x`, in as many columns from `left` on as there are multipliers.
fn write_tile(
    isa: Isa,
    x: &Array,
    quantized: &Quantized,
    rows: Range<usize>,
    left: usize,
    multipliers: &[f32],
    [lines, panel]: [&mut [f32]; 2],
) {
    let (width, mut codes) = (multipliers.len(), [[[0; LANES]; SIDE]; SIDE / LANES]);
    for (top, codes) in zip(rows.clone().step_by(LANES), &mut codes) {
        // The rows of the quantized tensor are far apart, so each round asks the cache for a share of them.
        for column in ((top - rows.start) / LANES..width).step_by(rows.len().div_ceil(LANES)) {
            quantized.codes.prefetch([left + column, rows.start], rows.len());
        }
        for (row, values) in zip(top..rows.end, lines.chunks_mut(SIDE)) {
            x.prefetch([row + AHEAD, left], width);
            load_as_bf16(isa, x, [row, left], &mut values[..width]);
        }
        vectorized!(isa, {
            for values in lines.chunks_mut(SIDE) {
                zip(values, multipliers).for_each(|(value, multiplier)| *value *= multiplier);
            }
        });
        isa.transpose(lines, SIDE, &mut panel.as_chunks_mut().0[..width]);
        encode(isa, quantized.format, &panel[..LANES * width], 1.0, codes.as_flattened_mut());
    }
    for column in 0..width {
        quantized.codes.update_run([left + column, rows.start], rows.len(), |line: &mut [u8]| {
            let ((whole, rest), mut parts) = (line.as_chunks_mut(), codes.iter().map(|codes| &codes[column]));
            zip(whole, &mut parts).for_each(|(to, from)| *to = *from);
            zip(rest, parts.flatten()).for_each(|(to, from)| *to = *from);
        });
    }
}
