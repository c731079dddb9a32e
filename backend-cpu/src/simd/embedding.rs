//! Looking tokens up.

use fp8_core::abi::{Embedding, EmbeddingBackward};
use rayon::prelude::*;

use super::Isa;
use super::runs::{add_scaled, load, store};
use super::tasks::{for_bands, with_scratch};
use crate::array::Array;

pub fn forward(isa: Isa, op: &Embedding<Array>) {
    let [vocabulary, width] = op.table.dims();
    for_bands(op.out.dims(), |band| {
        with_scratch([width], |[row]| {
            for t in band {
                match op.tokens.index_below([t], vocabulary) {
                    Some(token) => load(isa, &op.table, [token, 0], row),
                    None => row.fill(f32::NAN),
                }
                store(isa, &op.out, [t, 0], row);
            }
        });
    });
}

/// Sorting the uses by token gives each row of the table to one task.
pub fn backward(isa: Isa, op: &EmbeddingBackward<Array>) {
    let ([tokens], [vocabulary, width]) = (op.tokens.dims(), op.grad_table.dims());
    let mut uses: Vec<_> = (0..tokens).filter_map(|t| Some((op.tokens.index_below([t], vocabulary)?, t))).collect();
    uses.sort_unstable();
    uses.par_chunk_by(|a, b| a.0 == b.0).for_each(|uses| {
        with_scratch([width; 2], |[sums, row]| {
            load(isa, &op.grad_table, [uses[0].0, 0], sums);
            for &(_, t) in uses {
                load(isa, &op.grad_out, [t, 0], row);
                add_scaled(isa, sums, 1.0, row);
            }
            store(isa, &op.grad_table, [uses[0].0, 0], sums);
        });
    });
}
