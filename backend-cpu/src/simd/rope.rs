//! Rotary position embeddings.

use std::iter::zip;

use fp8_core::abi::Rope;

use super::isa::{Isa, vectorized};
use super::runs::{load, store};
use super::tasks::{for_bands, with_scratch};
use crate::array::Array;

pub fn rotate(isa: Isa, op: &Rope<Array>) {
    let ([tokens, heads, size], [positions, pairs, _]) = (op.x.dims(), op.table.dims());
    let (table, direction) = (op.table.flattened(), if op.inverse.is_set() { -1.0 } else { 1.0 });
    for_bands([tokens, heads * size], |band| {
        with_scratch([size, pairs, pairs], |[x, cosines, sines]| {
            for t in band {
                match op.positions.map_or(Some(t % positions), |given| given.index_below([t], positions)) {
                    Some(position) => load(isa, &table, [0, position * size], x),
                    None => x.fill(f32::NAN),
                }
                for (&[cos, sin], (cosine, sine)) in zip(x.as_chunks().0, zip(&mut *cosines, &mut *sines)) {
                    (*cosine, *sine) = (cos, direction * sin);
                }
                for h in 0..heads {
                    load(isa, &op.x, [t, h, 0], x);
                    let angles = zip(&*cosines, &*sines);
                    vectorized!(isa, {
                        if op.interleaved.is_set() {
                            zip(x.as_chunks_mut().0, angles).for_each(|([a, b], angle)| turn(a, b, angle));
                        } else {
                            let (first, second) = x.split_at_mut(pairs);
                            zip(zip(first, second), angles).for_each(|((a, b), angle)| turn(a, b, angle));
                        }
                    });
                    store(isa, &op.x, [t, h, 0], x);
                }
            }
        });
    });
}

#[inline(always)]
fn turn(a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)) {
    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
}
