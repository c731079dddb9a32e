//! What quantizing has done to a matrix, a tile at a time.

use std::iter::zip;
use std::ops::Range;

use fp8_core::abi::Inspect;
use fp8_core::larger_magnitude;
use rayon::prelude::*;

use super::isa::{Isa, vectorized};
use super::math::dot;
use super::runs::{decode, load_as_bf16};
use super::tasks::{par_pieces, pieces, with_scratch};
use crate::array::{Array, Quantized};
use crate::reference::{BEYOND, add_sums};

const TILE: usize = 128;

pub fn inspect(isa: Isa, op: &Inspect<Array>) {
    let (mut amax, mut sums) = (op.amax.scalar(), [0.0; 5]);
    let mut copies = op.image.iter().flat_map(Array::quantized_matrices);
    for x in op.x.matrices() {
        let ([height, width], quantized) = (x.dims(), copies.next());
        let band = |rows: Range<usize>| {
            pieces(width, TILE)
                .map(move |columns| tile(isa, &x, quantized, op.transposed.is_set(), [rows.clone(), columns]))
        };
        for (tile_amax, terms) in par_pieces(height, TILE).flat_map_iter(band).collect::<Vec<_>>() {
            amax = larger_magnitude(amax, tile_amax);
            zip(&mut sums, terms).for_each(|(sum, term)| *sum += f64::from(term));
        }
    }
    op.amax.set_scalar(amax);
    add_sums(op, sums);
}

fn tile(
    isa: Isa,
    x: &Array,
    quantized: Option<Quantized>,
    transposed: bool,
    [rows, columns]: [Range<usize>; 2],
) -> (f32, [f32; 5]) {
    let (height, width) = (rows.len(), columns.len());
    with_scratch([height * width; 3], |[mut values, mut turned, decoded]| {
        zip(rows.clone(), values.chunks_mut(width))
            .for_each(|(row, run)| load_as_bf16(isa, x, [row, columns.start], run));
        let amax = vectorized!(isa, values.iter().copied().fold(0.0, larger_magnitude));
        let Some(quantized) = quantized else { return (amax, [0.0; 5]) };
        let [lines, along] = if transposed { [columns, rows] } else { [rows, columns] };
        if transposed {
            for (column, run) in turned.chunks_mut(height).enumerate() {
                zip(run, values[column..].iter().step_by(width)).for_each(|(to, &from)| *to = from);
            }
            std::mem::swap(&mut values, &mut turned);
        }
        let (limit, mut counts) = (quantized.format.encode(quantized.format.largest()), [0u32; 3]);
        for (line, (x, q)) in zip(lines, zip(values.chunks(along.len()), decoded.chunks_mut(along.len()))) {
            decode(isa, &quantized, [line, along.start], q);
            let codes = quantized.codes.run::<u8, 2>([line, along.start], along.len());
            counts = vectorized!(isa, move {
                let [mut nonzero, mut saturated, mut flushed] = counts;
                for ((&x, q), code) in zip(zip(x, q), codes) {
                    nonzero += u32::from(x != 0.0);
                    saturated += u32::from((code & 0x7F == limit) & (x.abs() > q.abs() * BEYOND));
                    flushed += u32::from((x != 0.0) & (*q == 0.0));
                    *q -= x;
                }
                [nonzero, saturated, flushed]
            });
        }
        let [nonzero, saturated, flushed] = counts.map(|count| count as f32);
        let [signal, noise] = [values, decoded].map(|terms| vectorized!(isa, dot(terms, terms)));
        (amax, [nonzero, saturated, flushed, signal, noise])
    })
}
