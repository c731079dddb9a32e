//! Attention, on views into one packed projection as a model has them. A vendor's library takes a second to plan each
//! shape, so there are few.

use fp8_core::DType;
use fp8_core::abi::{Attention, AttentionBackward, Sinks, SinksBackward};
use fp8_host::Tensor;

use super::{FLOATS, List};
use crate::compare::Tolerance;
use crate::rig::{Checked, Rig};

#[derive(Clone, Copy)]
struct Shape {
    batch: usize,
    tokens: usize,
    heads: usize,
    kv_heads: usize,
    size: usize,
    value_size: usize,
    /// The last columns of each key, which lie apart from it. 0 for none.
    tail: usize,
    /// All heads have the same tail, and each head's values follow the rest of its keys, as in latent attention.
    latent: bool,
    /// With the sequences of a batch side by side, as `[tokens, batch, width]` has them.
    tokens_first: bool,
    /// 0 for none.
    window: u64,
}

const fn shape(batch: usize, tokens: usize, [heads, kv_heads]: [usize; 2], size: usize) -> Shape {
    Shape {
        batch,
        tokens,
        heads,
        kv_heads,
        size,
        value_size: size,
        tail: 0,
        latent: false,
        tokens_first: false,
        window: 0,
    }
}

impl Shape {
    fn name(self) -> String {
        let Self { batch, tokens, heads, kv_heads, size, value_size, .. } = self;
        let sizes = if size == value_size { size.to_string() } else { format!("{size}_and_{value_size}") };
        let order = if self.tokens_first { "/tokens_first" } else { "" };
        let window = if self.window > 0 { format!("/window_{}", self.window) } else { String::new() };
        let shared = if self.latent { "shared_" } else { "" };
        let tail = if self.tail > 0 { format!("/{shared}tail_{}", self.tail) } else { String::new() };
        format!("{batch}x{tokens}/{heads}_on_{kv_heads}_heads_of_{sizes}{tail}{order}{window}")
    }

    /// `[batch, tokens, ..row]` in its order, from what `packed` makes of a shape.
    fn tensor(self, row: &[usize], packed: impl FnOnce(&[usize]) -> Checked<Tensor>) -> Checked<Tensor> {
        match self.tokens_first {
            true => Ok(packed(&[&[self.tokens, self.batch], row].concat())?.transpose(0, 1)?),
            false => packed(&[&[self.batch, self.tokens], row].concat()),
        }
    }

    fn width(self) -> usize {
        self.heads * self.size + self.kv_heads * (self.size + self.value_size)
    }

    /// The queries, keys and values in a `[batch, tokens, width]` projection, and each head's tail.
    fn split(self, packed: &Tensor) -> Checked<([Tensor; 3], Option<Tensor>)> {
        let mut start = 0;
        let mut next = |heads: usize, size: usize| {
            start += heads * size;
            packed.slice(2, start - heads * size..start)?.reshape(&[self.batch, self.tokens, heads, size])
        };
        let (q, front) = (next(self.heads, self.size)?, self.size - self.tail);
        let tail = (self.tail > 0).then(|| next(self.kv_heads, self.tail)).transpose()?;
        if self.latent {
            let both = next(self.kv_heads, front + self.value_size)?;
            return Ok(([q, both.slice(3, 0..front)?, both.slice(3, front..front + self.value_size)?], tail));
        }
        Ok(([q, next(self.kv_heads, front)?, next(self.kv_heads, self.value_size)?], tail))
    }
}

pub fn add(list: &mut List) {
    let latent = Shape { value_size: 128, tail: 64, latent: true, ..shape(2, 70, [2, 2], 192) };
    let training: [(Shape, f64, &[i32]); _] = [
        (shape(2, 3, [4, 2], 16), 0.0, &[]),
        (shape(2, 48, [4, 2], 16), 0.0, &[]),
        (shape(1, 130, [3, 1], 64), 0.0, &[]),
        (shape(1, 136, [2, 1], 128), 0.0, &[]),
        (Shape { tokens_first: true, ..shape(3, 70, [2, 1], 64) }, 0.0, &[]),
        (Shape { value_size: 16, tail: 8, ..shape(1, 40, [2, 2], 24) }, 0.3, &[]),
        (latent, 0.1, &[]),
        (Shape { value_size: 128, tail: 64, ..shape(1, 40, [4, 2], 192) }, 0.0, &[]),
        (Shape { value_size: 128, ..shape(1, 270, [2, 1], 192) }, 0.0, &[]),
        // Documents of one token and of none, that end with a tile and within one, and that span several.
        (shape(2, 330, [3, 1], 64), 0.0, &[0, 1, 64, 64, 135, 330, 340, 659, 660, 660, 660]),
        (shape(1, 136, [2, 1], 128), 0.0, &[0, 128, 136]),
        (shape(2, 20, [2, 1], 10), 0.0, &[0, 7, 20, 21, 40, 40]),
        (latent, 0.1, &[0, 70, 75, 140]),
        // Windows that hide whole tiles, that are shorter than some documents, and that lie within a tile.
        (Shape { window: 50, ..shape(1, 330, [2, 1], 128) }, 0.0, &[]),
        (Shape { window: 140, ..shape(1, 400, [2, 1], 64) }, 0.0, &[0, 30, 31, 400]),
        (Shape { window: 3, ..shape(2, 20, [2, 1], 10) }, 0.0, &[]),
        (Shape { window: 50, ..shape(1, 136, [2, 1], 256) }, 0.0, &[]),
    ];
    // Scores so far apart that a kernel must rescale its sums when a higher one comes, or overflow.
    for steep in [shape(1, 270, [2, 1], 64), shape(1, 136, [2, 1], 128)] {
        let name = format!("attention/{}/{}/steep", DType::BF16, steep.name());
        list.add(name, move |rig| train(rig, DType::BF16, steep, 12.0, &[], false));
    }
    // A query then sees no key at all in some of the tiles that its block meets.
    let masked = Shape { window: 70, ..shape(1, 400, [2, 1], 64) };
    list.add(format!("attention/{}/{}/documents/steep", DType::BF16, masked.name()), move |rig| {
        train(rig, DType::BF16, masked, 32.0, &[0, 30, 200, 400], false)
    });
    // A block that owns keys meets more tiles of queries than it can plan ahead.
    let shared = shape(1, 100, [9, 1], 128);
    list.push(format!("attention_backward/{}/{}", DType::BF16, shared.name()), true, move |rig| {
        train(rig, DType::BF16, shared, 0.0, &[], true)
    });
    for dtype in FLOATS {
        for (shape, scale, documents) in training {
            for (op, backward) in [("attention", false), ("attention_backward", true)] {
                let name =
                    format!("{op}/{dtype}/{}{}", shape.name(), if documents.is_empty() { "" } else { "/documents" });
                list.push(name, shape.window > 0 && shape.size >= 128, move |rig| {
                    train(rig, dtype, shape, scale, documents, backward)
                });
            }
        }
        let decoding: [(&str, Shape, &[i32]); _] = [
            ("prompt", Shape { window: 3, ..shape(1, 40, [4, 2], 16) }, &[0, 1, 2, 3, 4, 38, 39, 20, 21]),
            ("one_query", shape(2, 160, [6, 2], 64), &[0, 130]),
            ("prompt", shape(1, 40, [4, 2], 16), &[20, 21, 22, 23, 24, 25, 26, 27, 28]),
            ("full_cache", shape(1, 300, [4, 1], 128), &[299]),
            ("one_query", Shape { window: 9, ..shape(1, 40, [2, 1], 256) }, &[30]),
            // A GPU splits these keys, and some splits get none.
            ("long_cache", shape(1, 2100, [1, 1], 64), &[2099, 1]),
            ("long_cache", Shape { window: 1030, ..shape(1, 1200, [1, 1], 10) }, &[1150, 1200]),
            ("latent", Shape { value_size: 128, ..shape(1, 40, [2, 2], 192) }, &[30, 31]),
            ("out_of_range", shape(1, 40, [4, 2], 16), &[3, 40, -1, 0, i32::MAX, 7, 39, 1, i32::MIN]),
        ];
        for (variant, shape, positions) in decoding {
            list.add(format!("attention/{dtype}/{}/{variant}", shape.name()), move |rig| {
                decode(rig, dtype, shape, positions)
            });
        }
        for shape in [shape(2, 70, [3, 1], 80), Shape { tokens_first: true, ..shape(2, 5, [2, 1], 10) }] {
            for (op, backward) in [("sinks", false), ("sinks_backward", true)] {
                list.add(format!("{op}/{dtype}/{}", shape.name()), move |rig| sinks(rig, dtype, shape, backward));
            }
        }
    }
}

/// Fused kernels round the weights, and the scores' gradients, to the activations' type.
fn tolerance(dtype: DType) -> Tolerance {
    Tolerance::rounding(dtype).at_least(if dtype == DType::BF16 { 4e-2 } else { 1e-4 })
}

fn train(rig: &mut Rig, dtype: DType, shape: Shape, scale: f64, documents: &[i32], backward: bool) -> Checked {
    let Shape { batch, tokens, heads, value_size, .. } = shape;
    let ([q, k, v], mut k_tail) = shape.split(&shape.tensor(&[shape.width()], |sizes| rig.normal(dtype, sizes))?)?;
    if let Some(tail) = k_tail.as_mut().filter(|_| shape.latent) {
        *tail = tail.slice(2, 0..1)?.broadcast(2, shape.kv_heads)?;
    }
    let out = shape.tensor(&[heads, value_size], |sizes| rig.output(dtype, sizes))?;
    let log_sum_exp = rig.output(DType::F32, &[batch, heads, tokens])?;
    let documents = (!documents.is_empty()).then(|| rig.integers(&[documents.len()], documents)).transpose()?;
    let op = Attention::new(&q, &k, &v, &out, &log_sum_exp).k_tail(k_tail.as_ref()).window(shape.window);
    rig.run(op.scale(scale).documents(documents.as_ref()))?;
    if !backward {
        rig.compare("out", &out, tolerance(dtype))?;
        return rig.compare("log_sum_exp", &log_sum_exp, Tolerance::rounding(DType::F32).at_least(2e-3));
    }
    let grad_out = shape.tensor(&[heads, value_size], |sizes| rig.normal(dtype, sizes))?;
    let ([grad_q, grad_k, grad_v], grad_k_tail) =
        shape.split(&shape.tensor(&[shape.width()], |sizes| rig.output(dtype, sizes))?)?;
    let op = AttentionBackward::new(&q, &k, &v, &out, &log_sum_exp, &grad_out, &grad_q, &grad_k, &grad_v);
    let op = op.k_tail(k_tail.as_ref()).grad_k_tail(grad_k_tail.as_ref());
    rig.run(op.scale(scale).documents(documents.as_ref()).window(shape.window))?;
    // A query with few keys has a small gradient, but the rounding of `out` reaches it in full.
    rig.compare("grad_q", &grad_q, tolerance(dtype).cancelling())?;
    rig.compare("grad_k", &grad_k, tolerance(dtype))?;
    grad_k_tail.iter().try_for_each(|gradient| rig.compare("grad_k_tail", gradient, tolerance(dtype)))?;
    rig.compare("grad_v", &grad_v, tolerance(dtype))
}

/// `shape.tokens` is the length of a cache, which holds NaNs past each sequence's last position.
fn decode(rig: &mut Rig, dtype: DType, shape: Shape, positions: &[i32]) -> Checked {
    let (Shape { batch, tokens: keys, heads, kv_heads, size, value_size, .. }, queries) =
        (shape, positions.len() / shape.batch);
    let mut cache = |size: usize| {
        let mut values = rig.normals(batch * keys * kv_heads * size);
        for (sequence, positions) in values.chunks_mut(keys * kv_heads * size).zip(positions.chunks(queries)) {
            let last = positions.iter().map(|&position| position as usize).filter(|&position| position < keys).max();
            sequence[last.map_or(0, |last| last + 1) * kv_heads * size..].fill(f32::NAN);
        }
        rig.input(dtype, &[batch, keys, kv_heads, size], &values)
    };
    let (k, v) = (cache(size)?, cache(value_size)?);
    let q = rig.normal(dtype, &[batch, queries, heads + 2 * kv_heads, size])?.slice(2, 0..heads)?;
    let (positions, out) =
        (rig.integers(&[batch, queries], positions)?, rig.output(dtype, &[batch, queries, heads, value_size])?);
    let log_sum_exp = rig.output(DType::F32, &[batch, heads, queries])?;
    rig.run(Attention::new(&q, &k, &v, &out, &log_sum_exp).positions(&positions).window(shape.window))?;
    rig.compare("out", &out, tolerance(dtype))?;
    rig.compare("log_sum_exp", &log_sum_exp, Tolerance::rounding(DType::F32).at_least(2e-3))
}

/// The sinks are a part of a longer vector, as a rank's are, and BF16 or f32 whatever the activations are.
fn sinks(rig: &mut Rig, dtype: DType, shape: Shape, backward: bool) -> Checked {
    let (Shape { batch, tokens, heads, size, .. }, own_type) = (shape, FLOATS[shape.heads % 2]);
    let out = shape.tensor(&[heads, size], |sizes| rig.normal(dtype, sizes))?;
    let sinks = rig.normal(own_type, &[heads + 1])?.slice(0, 1..heads + 1)?;
    let mut logarithms = rig.normals(batch * heads * tokens);
    // Their exponentials are beyond f32.
    (logarithms[1], logarithms[2]) = (200.0, -200.0);
    let log_sum_exp = rig.input(DType::F32, &[batch, heads, tokens], &logarithms)?;
    rig.run(Sinks::new(&sinks, &out, &log_sum_exp))?;
    if !backward {
        rig.compare("out", &out, Tolerance::rounding(dtype))?;
        return rig.compare("log_sum_exp", &log_sum_exp, Tolerance::rounding(DType::F32));
    }
    let grad_out = shape.tensor(&[heads, size], |sizes| rig.normal(dtype, sizes))?;
    let grad_sinks = rig.normal(own_type, &[heads])?;
    rig.run(SinksBackward::new(&sinks, &out, &log_sum_exp, &grad_out, &grad_sinks))?;
    rig.compare("grad_sinks", &grad_sinks, Tolerance::rounding(own_type).at_least(1e-2))
}
