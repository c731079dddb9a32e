//! Rotary position embeddings. The backward pass is the inverse rotation.

use fp8_core::abi::Rope;

use super::cells;
use crate::array::Array;

// x: [tokens, heads, size], table: [positions, size / 2, (cos, sin)]
pub fn rotate(op: &Rope<Array>) {
    let ([tokens, heads, _], [positions, pairs, _]) = (op.x.dims(), op.table.dims());
    let direction = if op.inverse.is_set() { -1.0 } else { 1.0 };
    for t in 0..tokens {
        let position = op.positions.map_or(Some(t % positions), |given| given.index_below([t], positions));
        for [h, pair] in cells([heads, pairs]) {
            let entry = |part| position.map_or(f32::NAN, |position| op.table.get([position, pair, part]));
            let (cos, sin) = (entry(0), direction * entry(1));
            let (i, j) = if op.interleaved.is_set() { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            let (a, b) = (op.x.get([t, h, i]), op.x.get([t, h, j]));
            op.x.set([t, h, i], a * cos - b * sin);
            op.x.set([t, h, j], b * cos + a * sin);
        }
    }
}
