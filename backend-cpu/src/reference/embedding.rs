//! Looking tokens up.

use std::collections::BTreeMap;

use fp8_core::abi::{Embedding, EmbeddingBackward};

use super::cells;
use crate::array::Array;

// tokens: [tokens], table: [vocabulary, width], out: [tokens, width]
pub fn forward(op: &Embedding<Array>) {
    let [vocabulary, _] = op.table.dims();
    for [t, i] in cells(op.out.dims()) {
        let token = op.tokens.index_below([t], vocabulary);
        op.out.set([t, i], token.map_or(f32::NAN, |token| op.table.get([token, i])));
    }
}

pub fn backward(op: &EmbeddingBackward<Array>) {
    let [vocabulary, _] = op.grad_table.dims();
    let mut sums = BTreeMap::new();
    for [t, i] in cells(op.grad_out.dims()) {
        if let Some(token) = op.tokens.index_below([t], vocabulary) {
            *sums.entry([token, i]).or_insert_with(|| op.grad_table.get([token, i])) += op.grad_out.get([t, i]);
        }
    }
    for (cell, sum) in sums {
        op.grad_table.set(cell, sum);
    }
}
