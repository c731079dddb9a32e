//! Causal attention with grouped queries.

use fp8_core::abi::{Attention, AttentionBackward};

use super::{cells, log_sum_exp, sum};
use crate::array::Array;
use crate::{documents, score_scale, window_start};

/// One head of `[batch, tokens, heads, size]`, as `[tokens, size]`.
fn head(array: &Array, b: usize, h: usize) -> Array {
    array.at(0, b).at(1, h)
}

/// The dot product of row `i` of `a` and row `j` of `b`.
fn dot(a: &Array, i: usize, b: &Array, j: usize) -> f32 {
    sum(a.dims::<2>()[1], |d| a.get([i, d]) * b.get([j, d]))
}

/// One head of the keys, or of their gradient, as a row for each token: that of `front`, and then that of the `tail`.
struct Keys {
    front: Array,
    tail: Option<Array>,
}

impl Keys {
    fn of(front: &Array, tail: Option<Array>, b: usize, h: usize) -> Self {
        Self { front: head(front, b, h), tail: tail.map(|tail| head(&tail, b, h)) }
    }

    /// The part that has column `d`, and the column there.
    fn find(&self, d: usize) -> (&Array, usize) {
        let [_, start] = self.front.dims();
        self.tail.as_ref().filter(|_| d >= start).map_or((&self.front, d), |tail| (tail, d - start))
    }

    fn get(&self, [j, d]: [usize; 2]) -> f32 {
        let (part, d) = self.find(d);
        part.get([j, d])
    }

    fn set(&self, [j, d]: [usize; 2], value: f32) {
        let (part, d) = self.find(d);
        part.set([j, d], value);
    }

    /// The dot product of key `j` and query `i`.
    fn dot(&self, j: usize, q: &Array, i: usize) -> f32 {
        sum(q.dims::<2>()[1], |d| q.get([i, d]) * self.get([j, d]))
    }
}

/// Each query of a sequence, after the first key of its document.
fn visible(table: Option<Array>, b: usize, queries: usize) -> impl Iterator<Item = (usize, usize)> {
    documents::of(table, b, queries).into_iter().flat_map(|document| document.clone().map(move |i| (document.start, i)))
}

// q, out: [batch, queries, heads, size], k, v: [batch, keys, kv_heads, size], log_sum_exp: [batch, heads, queries]
pub fn forward(op: &Attention<Array>) {
    let ([batch, queries, heads, size], [_, keys, kv_heads, value_size]) = (op.q.dims(), op.v.dims());
    let (scale, group) = (score_scale(op.scale, size), heads / kv_heads);
    for [b, h] in cells([batch, heads]) {
        let (q, out) = (head(&op.q, b, h), head(&op.out, b, h));
        let (k, v) = (Keys::of(&op.k, op.k_tail, b, h / group), head(&op.v, b, h / group));
        for (first, i) in visible(op.documents, b, queries) {
            let last = op.positions.map_or(Some(i), |positions| positions.index_below([b, i], keys));
            let first = first.max(window_start(op.window, last.unwrap_or(0)));
            let scores = match last {
                Some(last) => (first..=last).map(|j| k.dot(j, &q, i) * scale).collect(),
                None => vec![f32::NAN],
            };
            let log_sum = log_sum_exp(&scores);
            let weights: Vec<f32> = scores.iter().map(|score| (score - log_sum).exp()).collect();
            op.log_sum_exp.set([b, h, i], log_sum);
            for d in 0..value_size {
                out.set([i, d], sum(weights.len(), |j| weights[j] * v.get([first + j, d])));
            }
        }
    }
}

pub fn backward(op: &AttentionBackward<Array>) {
    let ([batch, tokens, heads, size], [_, _, kv_heads, value_size]) = (op.q.dims(), op.v.dims());
    let (scale, group) = (score_scale(op.scale, size), heads / kv_heads);
    for [b, kv_head] in cells([batch, kv_heads]) {
        let (k, v) = (Keys::of(&op.k, op.k_tail, b, kv_head), head(&op.v, b, kv_head));
        let (mut grad_k, mut grad_v) = (vec![vec![0.0; size]; tokens], vec![vec![0.0; value_size]; tokens]);
        for h in kv_head * group..(kv_head + 1) * group {
            let [q, out, grad_out, grad_q] = [op.q, op.out, op.grad_out, op.grad_q].map(|array| head(&array, b, h));
            for (first, i) in visible(op.documents, b, tokens) {
                let first = first.max(window_start(op.window, i));
                // The softmax's gradient subtracts the weighted mean of `grad_out . v`, which is `grad_out . out`.
                let mean = dot(&grad_out, i, &out, i);
                let mut grad_scores = Vec::new();
                for j in first..=i {
                    let weight = (k.dot(j, &q, i) * scale - op.log_sum_exp.get([b, h, i])).exp();
                    let grad_score = weight * (dot(&grad_out, i, &v, j) - mean) * scale;
                    (0..size).for_each(|d| grad_k[j][d] += f64::from(grad_score * q.get([i, d])));
                    (0..value_size).for_each(|d| grad_v[j][d] += f64::from(weight * grad_out.get([i, d])));
                    grad_scores.push(grad_score);
                }
                (0..size)
                    .for_each(|d| grad_q.set([i, d], sum(i + 1 - first, |j| grad_scores[j] * k.get([first + j, d]))));
            }
        }
        let (keys, values) = (Keys::of(&op.grad_k, op.grad_k_tail, b, kv_head), head(&op.grad_v, b, kv_head));
        cells([tokens, size]).for_each(|[j, d]| keys.set([j, d], grad_k[j][d] as f32));
        cells([tokens, value_size]).for_each(|[j, d]| values.set([j, d], grad_v[j][d] as f32));
    }
}
