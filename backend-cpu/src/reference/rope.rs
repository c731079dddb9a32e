//! Rotary position embeddings, alone or after QK-norm. The backward pass is the inverse rotation.

use fp8_core::abi::{NormRope, Rope, RopeBackward};

use super::{cells, sum};
use crate::array::Array;
use crate::plain;

// x: [tokens, heads, size], table: [positions, size / 2, (cos, sin)]
pub fn rotate(op: &Rope<Array>) {
    let [tokens, heads, _] = op.x.dims();
    let rotation = Rotation {
        inverse: op.inverse.is_set(),
        interleaved: op.interleaved.is_set(),
        ..Rotation::by(op.table, op.positions)
    };
    for [t, h] in cells([tokens, heads]) {
        for (i, value) in rotation.of(head(&op.x, t, h), t).into_iter().enumerate() {
            op.x.set([t, h, i], value);
        }
    }
}

// weight: [(queries, keys), size]
pub fn norm_and_rotate(op: &NormRope<Array>) {
    let ([tokens, heads, size], rotation) = (op.x.dims(), Rotation::by(op.table, op.positions));
    for [t, h] in cells([tokens, heads]) {
        let (x, norm) = (head(&op.x, t, h), usize::from(h as u64 >= op.query_heads));
        let rstd = rstd(&x, op.epsilon);
        let normed = (0..size).map(|i| x[i] * rstd * op.weight.get([norm, i])).collect();
        for (i, value) in rotation.of(normed, t).into_iter().enumerate() {
            op.out.set([t, h, i], value);
        }
    }
}

// The result: [tokens, heads * size]
pub fn backward(op: &RopeBackward<Array>) {
    let ([tokens, heads, size], result) = (op.grad_out.dims(), plain(&op.outputs));
    let rotation = Rotation { inverse: true, ..Rotation::by(op.table, op.positions) };
    let mut weight_sums = [vec![0f64; size], vec![0f64; size]];
    for [t, h] in cells([tokens, heads]) {
        let (mut grad, is_rotated) = (head(&op.grad_out, t, h), (h as u64) < op.rotated_heads);
        if is_rotated {
            grad = rotation.of(grad, t);
        }
        if is_rotated && let Some((x, weight)) = op.x.zip(op.weight) {
            let (x, norm) = (head(&x, t, h), usize::from(h as u64 >= op.query_heads));
            let rstd = rstd(&x, op.epsilon);
            (0..size).for_each(|i| weight_sums[norm][i] += f64::from(grad[i] * x[i] * rstd));
            let grad_normed = |i: usize| grad[i] * weight.get([norm, i]);
            let mean = sum(size, |i| grad_normed(i) * x[i] * rstd) / size as f32;
            grad = (0..size).map(|i| rstd * (grad_normed(i) - x[i] * rstd * mean)).collect();
        }
        (0..size).for_each(|i| result.set([t, h * size + i], grad[i]));
    }
    if let Some(grad_bias) = op.grad_bias {
        (0..heads * size).for_each(|i| grad_bias.set([i], grad_bias.get([i]) + sum(tokens, |t| result.get([t, i]))));
    }
    let Some(grad_weight) = op.grad_weight else { return };
    for [norm, i] in cells([2, size]) {
        grad_weight.set([norm, i], grad_weight.get([norm, i]) + weight_sums[norm][i] as f32);
    }
}

struct Rotation {
    table: Array,
    positions: Option<Array>,
    inverse: bool,
    interleaved: bool,
}

impl Rotation {
    fn by(table: Array, positions: Option<Array>) -> Self {
        Self { table, positions, inverse: false, interleaved: false }
    }

    /// A head of token `t`, rotated.
    fn of(&self, mut head: Vec<f32>, t: usize) -> Vec<f32> {
        let [rows, pairs, _] = self.table.dims();
        let position = self.positions.map_or(Some(t % rows), |given| given.index_below([t], rows));
        for pair in 0..pairs {
            let entry = |part| position.map_or(f32::NAN, |position| self.table.get([position, pair, part]));
            let (cos, sin) = (entry(0), if self.inverse { -entry(1) } else { entry(1) });
            let (i, j) = if self.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[j] * cos + head[i] * sin);
        }
        head
    }
}

fn head(heads: &Array, t: usize, h: usize) -> Vec<f32> {
    let [.., size] = heads.dims::<3>();
    (0..size).map(|i| heads.get([t, h, i])).collect()
}

fn rstd(x: &[f32], epsilon: f64) -> f32 {
    1.0 / (sum(x.len(), |i| x[i] * x[i]) / x.len() as f32 + epsilon as f32).sqrt()
}
