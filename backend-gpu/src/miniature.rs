//! The small op that stands for a real one in a self-check. It has the same types, scales and orientations.

use fp8_core::abi::{Attention, AttentionBackward, Buffer, Gemm, Op, Quantize, View};
use fp8_core::{DType, ScaleLayout, Unit};

use crate::Grouping;

/// The rows and the columns of a producer's tile, which one block takes.
pub(crate) const TILE: u64 = 128;
/// So many blocks in a row reach every die.
const MOST_TILES: u64 = 8;
/// A group of one tile, an empty one, and one of two.
pub(crate) const GROUPS: [i32; 6] = [0, 128, 128, 0, 128, 256];
/// The rows that they take.
const GROUPED: u64 = 384;
/// Two documents in [`TOKENS`], and an unused entry.
pub(crate) const DOCUMENTS: [i32; 4] = [0, 70, TOKENS as i32, TOKENS as i32];
const TOKENS: u64 = 200;
/// Shorter than both of those.
const WINDOW: u64 = 50;
/// For attention whose sequences are whole tiles, which is all that some libraries take.
const WHOLE_TILES: u64 = 256;

/// What a device checks beyond the least.
#[derive(Clone, Copy, Default)]
pub(crate) struct Miniatures {
    /// The producers whose blocks exchange data.
    pub exchanges: bool,
    /// GEMMs with 512 more columns.
    pub wide: bool,
}

/// Each view's buffer is a number of its own, and stands for its contents. GEMMs and attention always have a miniature.
pub(crate) fn miniature(op: &Op<View>, which @ Miniatures { exchanges, wide }: Miniatures) -> Option<Op<View>> {
    let table = |_| View::packed(Buffer(0), 0, DType::I32, &[DOCUMENTS.len() as u64]);
    let small: Op<View> = match op {
        Op::Gemm(op) => small_gemm(op, wide).into(),
        Op::Attention(op) if op.positions.is_none() => {
            let [q, k, v, out, log_sum_exp] = small_heads(&op.q, &op.v, op.documents.is_some());
            let small = Attention::new(q, k, v, out, log_sum_exp).scale(op.scale).documents(op.documents.map(table));
            small.window(op.window.min(WINDOW)).into()
        }
        Op::AttentionBackward(op) => {
            let [q, k, v, out, log_sum_exp] = small_heads(&op.q, &op.v, op.documents.is_some());
            AttentionBackward::new(q, k, v, out, log_sum_exp, out, q, k, v)
                .scale(op.scale)
                .documents(op.documents.map(table))
                .window(op.window.min(WINDOW))
                .into()
        }
        Op::RmsNorm(norm) if exchanges && !norm.again.is_set() && norm.x.shape[1] > TILE => small_producer(op, &norm.x),
        Op::RmsNormBackward(norm) if exchanges && norm.x.shape[1] > TILE => small_producer(op, &norm.x),
        Op::Quantize(quantize) if exchanges && exchanges_amaxes(quantize) => small_producer(op, &quantize.x),
        Op::SwiGlu(swiglu) => return miniature(&swiglu.image_alone()?.into(), which),
        _ => return None,
    };
    let mut number = 0;
    Some(small.map(|_, _, &(mut view)| {
        number += 2;
        (view.buffer, view.scales.buffer) = (Buffer(number), Buffer(if view.dtype.is_fp8() { number + 1 } else { 0 }));
        view
    }))
}

/// A matrix of this shape, or a stack of three, that is otherwise like `view`.
fn like(view: &View, [rows, columns]: [u64; 2]) -> View {
    let (transposed, last) = (!view.has_packed_rows(), view.rank as usize - 1);
    let shape = if transposed { [3, columns, rows] } else { [3, rows, columns] };
    let mut small = View::packed(Buffer(0), 0, view.dtype, &shape[2 - last..]);
    if transposed {
        small.shape.swap(last - 1, last);
        small.strides.swap(last - 1, last);
    }
    small.scales = view.signature().scales;
    small
}

fn small_gemm(op: &Gemm<View>, wide: bool) -> Gemm<View> {
    let ([_, m, n], k, grouping) = (op.out.as_stack(), op.a.shape[1], Grouping::of(op));
    // Sizes that are no multiple of 8 take other code.
    let m = if grouping == Grouping::Rows { GROUPED } else { 144 + m % 8 };
    let n = if op.swiglu.is_set() { 2 * TILE } else { 144 + n % 8 } + if wide { 4 * TILE } else { 0 };
    // With MX scales, hipBLASLt takes only whole steps of K.
    let has_untiled_mx = op.a.scales.dtype() == DType::E8M0 && op.a.scales.layout != ScaleLayout::TILED;
    let k = if grouping == Grouping::K || has_untiled_mx && k.is_multiple_of(128) { GROUPED } else { 272 + k % 8 };
    let mut small = op.symmetric(false).linear(0.0).diagonal(0.0);
    (small.a, small.b, small.out) = (like(&op.a, [m, k]), like(&op.b, [n, k]), like(&op.out, [m, n]));
    small.image = op.image.map(|image| like(&image, [m, n]));
    small.outputs.plain = op.outputs.plain.map(|plain| like(&plain, [m, n / 2]));
    small.outputs.rows = op.outputs.rows.map(|rows| like(&rows, [m, n / 2]));
    small.outputs.transposed = op.outputs.transposed.map(|transposed| like(&transposed, [n / 2, m]));
    small.addend = op.addend.map(|addend| {
        let mut like_out = small.out;
        like_out.strides[0] *= u64::from(addend.strides[0] != 0);
        like_out
    });
    small.groups = op.groups.map(|_| View::packed(Buffer(0), 0, DType::I32, &[3, 2]));
    small
}

/// The views of attention's forward pass, with the sizes of these queries' and values' heads.
fn small_heads(q: &View, v: &View, has_documents: bool) -> [View; 5] {
    let tokens = if q.shape[1].is_multiple_of(128) && !has_documents { WHOLE_TILES } else { TOKENS };
    let heads = |count, like: &View| View::packed(Buffer(0), 0, like.dtype, &[1, tokens, count, like.shape[3]]);
    [heads(2, q), heads(1, q), heads(1, v), heads(2, v), View::packed(Buffer(0), 0, DType::F32, &[1, 2, tokens])]
}

/// Whether a tile needs the amaxes of others.
fn exchanges_amaxes(op: &Quantize<View>) -> bool {
    let spans_tiles = |copy: &View| {
        let (unit, [_, rows, columns]) = (copy.scales.scaling.unit, copy.as_stack());
        let spans = |(size, length)| matches!(size, 0 | Unit::GROUP) && length > TILE;
        [(unit.rows, rows), (unit.columns, columns)].into_iter().any(spans)
    };
    !op.requantize.is_set() && op.outputs.rows.iter().chain(&op.outputs.transposed).any(spans_tiles)
}

/// A norm or a quantizer of `x`. It has no more tiles than the real one, whose number decides whether blocks meet.
fn small_producer(op: &Op<View>, x: &View) -> Op<View> {
    let [_, rows, columns] = x.as_stack();
    // Whole tiles take other code than a ragged last one, and so do sizes that are no multiple of 8.
    let last_tile = |size: u64| if size.is_multiple_of(TILE) { TILE } else { 16 + size % 8 };
    let shrink = |size: u64| (size.div_ceil(TILE).min(MOST_TILES) - 1) * TILE + last_tile(size);
    let (rows, columns) = (if op.output_groups().is_some() { GROUPED } else { shrink(rows) }, shrink(columns));
    op.map(|name, _, view| {
        let packed = |dtype, shape: &[u64]| View::packed(Buffer(0), 0, dtype, shape);
        match name {
            "groups" => packed(DType::I32, &[3, 2]),
            "fixed_amax" | "seen_amax" => view.signature(),
            "weight" | "grad_weight" => packed(view.dtype, &[columns]),
            "rstd" => packed(view.dtype, &[rows]),
            "transposed" => like(view, [columns, rows]),
            _ => like(view, [rows, columns]),
        }
    })
}
