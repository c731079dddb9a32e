//! Quantizers. A transposed image is the image by rows of a transposed BF16 copy.

use std::iter::zip;

use fp8_core::abi::{Amax, Quantize, View};
use fp8_core::{Scale, Unit, larger_magnitude};
use rayon::prelude::*;

use super::isa::{Isa, LANES, vectorized};
use super::runs::{encode, load, load_as_bf16, store};
use super::tasks::{GRAIN, par_pieces, pieces, with_scratch};
use crate::array::{Array, Quantized};

pub fn workspace_floats(op: &Quantize<View>) -> usize {
    let [_, rows, columns] = op.x.as_stack();
    op.outputs.transposed.map_or(0, |_| (rows * columns).div_ceil(2) as usize)
}

pub fn amax(isa: Isa, op: &Amax<Array>) {
    op.amax.set_scalar(larger_magnitude(op.amax.scalar(), whole_amax(isa, &op.x)));
}

pub fn quantize(isa: Isa, op: &Quantize<Array>, workspace: &mut [f32]) {
    let outputs = &op.outputs;
    let mut by_rows = outputs.rows.iter().flat_map(Array::quantized_matrices);
    let mut transposed = outputs.transposed.iter().flat_map(Array::quantized_matrices);
    for x in op.x.matrices() {
        let images = [by_rows.next(), transposed.next()];
        let one_scale = images.iter().flatten().any(|image| image.scaling.unit == Unit::TENSOR);
        let own_amax = if one_scale { whole_amax(isa, &x) } else { 0.0 };
        let amax = outputs.fixed_amax.filter(|_| own_amax.is_finite()).map_or(own_amax, |fixed| fixed.scalar());
        if let Some(seen) = &outputs.seen_amax {
            seen.set_scalar(larger_magnitude(seen.scalar(), own_amax));
        }
        if let Some(image) = &images[0] {
            write_image(isa, &x, image, amax);
        }
        if let Some(image) = &images[1] {
            // SAFETY: nothing else here uses the workspace.
            let copy = unsafe { Array::bf16_in(workspace, image.codes.dims()) };
            transpose(isa, &x, &copy);
            write_image(isa, &copy, image, amax);
        }
    }
}

fn whole_amax(isa: Isa, x: &Array) -> f32 {
    let [rows, columns] = x.dims();
    let of_band = |band: std::ops::Range<usize>| {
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

/// `whole_amax` is used if the image has one scale.
fn write_image(isa: Isa, x: &Array, image: &Quantized, whole_amax: f32) {
    let ([rows, columns], [height, width]) = (x.dims(), image.written_unit_size());
    let scale_of = |amax| Scale::new(amax, image.format, image.scaling.rule);
    let write_row = |row, values: &[f32], multipliers: &[f32]| {
        image.codes.update_run([row, 0], columns, |codes: &mut [u8]| {
            for ((values, codes), &multiplier) in zip(zip(values.chunks(width), codes.chunks_mut(width)), multipliers) {
                encode(isa, image.format, values, multiplier, codes);
            }
        });
    };
    image.clear_padding();

    if image.scaling.unit == Unit::TENSOR {
        let scale = scale_of(whole_amax);
        image.set_scale([0, 0], scale.stored);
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
                // Each unit's amax becomes its multiplier.
                for (unit_column, slot) in per_unit.iter_mut().enumerate() {
                    let scale = scale_of(*slot);
                    image.set_scale([unit_row, unit_column], scale.stored);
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

/// Goes through tiles small enough for the first-level cache, and wide enough to use whole lines on both sides.
fn transpose(isa: Isa, from: &Array, to: &Array) {
    const SIDE: usize = 4 * LANES;
    let [rows, columns] = from.dims();
    par_pieces(rows, SIDE).for_each(|band| {
        with_scratch([SIDE * SIDE, SIDE * SIDE, SIDE], |[tile, panels, line]| {
            for strip in pieces(columns, SIDE) {
                for (row, values) in zip(band.clone(), tile.chunks_mut(SIDE)) {
                    load(isa, from, [row, strip.start], &mut values[..strip.len()]);
                }
                let panels = panels.as_chunks_mut::<LANES>().0;
                for (rows, panel) in zip(tile.chunks(LANES * SIDE), panels.chunks_mut(SIDE)) {
                    isa.transpose(rows, SIDE, panel);
                }
                for (step, column) in strip.enumerate() {
                    for (lanes, panel) in zip(line.as_chunks_mut().0, panels.chunks(SIDE)) {
                        *lanes = panel[step];
                    }
                    store(isa, to, [column, band.start], &line[..band.len()]);
                }
            }
        });
    });
}
