//! Turns each op into launches.
//!
//! The same code runs when an op is prepared, to learn which shaders and how much workspace it needs, and when it is
//! launched. So the two cannot disagree.

use fp8_core::abi::{Assign, Attention, Buffer, Combine, Dispatch, Gemm, Op, Outputs, Quantize, SwiGluBackward, View};
use fp8_core::{DType, ScaleLayout, Unit};
use fp8_sdk::{Error, Result};

use crate::launch::shaders::*;
use crate::launch::{Launch, Shader, THREADS, scales};
use crate::memory::ALIGNMENT;

/// The `TILE` of the GEMM and of attention.
const GEMM_TILE: u64 = 128;
pub(crate) const ATTENTION_TILE: u64 = 64;
/// The GEMM's `DEPTH`.
pub(crate) const GEMM_DEPTH: u64 = 32;
/// Enough to fill a large GPU. A sum is spread over at most so many.
const BLOCKS: u64 = 1024;
/// The fewest steps of a GEMM that are worth a block.
const LEAST_STRETCH: u64 = 512;
/// The most elements of a vector that a launch takes. Every device can bind them.
const PIECE: u64 = 1 << 24;
/// Shaders count in 32 bits, and must have room to round up.
const MAX_ELEMENTS: u64 = 1 << 31;

/// The launches of one op.
pub(crate) struct Sequence {
    pub launches: Vec<Launch>,
    pub workspace_bytes: u64,
    workspace: (Buffer, u64),
}

impl Sequence {
    pub fn of(op: &Op<View>, workspace: Option<&View>) -> Result<Self> {
        let workspace = workspace.map_or_else(Default::default, |view| (view.buffer, view.offset));
        let mut sequence = Self { launches: Vec::new(), workspace_bytes: 0, workspace };
        for piece in pieces(op) {
            piece.try_map(|name, _, view| check(name, view))?;
            sequence.add(&piece)?;
        }
        Ok(sequence)
    }

    fn add(&mut self, whole: &Op<View>) -> Result<()> {
        let of = |shader| Launch::of(shader, whole);
        if !matches!(whole, Op::Quantize(_)) && whole.outputs().is_some_and(Outputs::has_images) {
            return Err(Error::unsupported("the Vulkan backend quantizes in a pass of its own"));
        }
        let last = match whole {
            // The host lowers those of these that a single rank needs.
            Op::Quantize(Quantize { requantize: set, .. })
            | Op::Dispatch(Dispatch { requantize: set, .. })
            | Op::Combine(Combine { partial: set, .. })
                if set.is_set() =>
            {
                return Err(Error::unsupported("the Vulkan backend neither requantizes nor skips slots"));
            }
            Op::SwiGluBackward(SwiGluBackward { weights: Some(_), .. })
            | Op::Assign(Assign { destinations: Some(_), .. }) => {
                return Err(Error::unsupported("the Vulkan backend takes neither weights of rows nor destinations"));
            }
            _ if whole.has_key_tail() => {
                return Err(Error::unsupported("the Vulkan backend reads each key as one run"));
            }
            Op::Fill(op) if op.out.dtype == DType::I32 => fill(&op.out, (op.value as i32).cast_unsigned()),
            Op::Fill(op) => fill(&op.out, (op.value as f32).to_bits()),
            Op::Cast(op) => Launch::new(&ELEMENTWISE).view("a", &op.from).view("out", &op.to).threads(op.to.elements()),
            Op::Add(op) => of(&ELEMENTWISE).threads(op.out.elements()),
            Op::Multiply(op) => of(&MULTIPLY).view("a", &op.x).threads(op.out.elements()),
            Op::Quantize(op) => return self.quantize(op),
            Op::Dequantize(op) => of(&DEQUANTIZE).threads(op.out.elements()),
            Op::Amax(op) => of(&INSPECT).blocks(spread(&op.x)),
            Op::Inspect(op) if op.image.is_none() => of(&INSPECT).blocks(spread(&op.x)),
            Op::Inspect(op) => self.sum(of(&INSPECT).blocks(spread(&op.x)), spread(&op.x), &op.sums),
            Op::Gemm(op) if op.swiglu.is_set() => {
                return Err(Error::unsupported("the Vulkan backend takes SwiGLU in a pass of its own"));
            }
            Op::Gemm(op) if op.a.dtype != DType::F16 && !op.has_further_term() => self.gemm(op)?,
            Op::SumSquares(op) => self.sum(of(&SUM_OF_SQUARES).blocks(spread(&op.x)), spread(&op.x), &op.sum),
            Op::AdamW(op) => update(of(&ADAMW), &op.gradient, op.first_index)
                .number("rest1", ((1.0 - op.beta1) as f32).to_bits())
                .number("rest2", ((1.0 - op.beta2) as f32).to_bits()),
            Op::Nesterov(op) => update(of(&NESTEROV), &op.gradient, op.first_index)
                .view("first_moment", &op.momentum)
                .number("beta1", (op.beta as f32).to_bits())
                .number("rest1", ((1.0 - op.beta) as f32).to_bits()),
            Op::Sgd(op) => update(of(&SGD), &op.direction, op.first_index),
            Op::Normalize(op) if op.out.dtype != DType::F16 => {
                let rows = op.x.shape[0];
                let partials = self.scratch(&[rows, spread(&op.x).div_ceil(rows)]);
                let pass = |shader| of(shader).view("partials", &partials).blocks(partials.elements());
                self.launches.push(pass(&ROW_SQUARES));
                pass(&NORMALIZE_ROWS)
            }
            Op::HeadMaxima(op) => of(&HEAD_MAXIMA).blocks(op.maxima.elements()),
            Op::CrossEntropy(op) => of(&CROSS_ENTROPY).blocks(op.losses.elements()),
            Op::Embedding(op) => of(&EMBEDDING).threads(op.out.elements()),
            Op::EmbeddingBackward(op) => {
                let links = self.scratch(&[op.tokens.elements(), 2]);
                self.launches.push(of(&LINK_TOKENS).view("links", &links).blocks(op.tokens.elements()));
                of(&EMBEDDING_BACKWARD).view("links", &links).threads(op.grad_out.elements())
            }
            Op::RmsNorm(op) => of(&RMS_NORM).blocks(op.rstd.elements()),
            Op::RmsNormBackward(op) => {
                let (tokens, width) = (op.rstd.elements(), op.weight.elements());
                let splits = (BLOCKS * THREADS).div_ceil(width).min(tokens.isqrt() * 2);
                self.launches.push(of(&RMS_NORM_BACKWARD).blocks(tokens));
                self.sum(of(&RMS_NORM_WEIGHTS).threads(splits * width), splits, &op.grad_weight)
            }
            Op::Rope(op) => of(&ROPE).threads(op.x.elements() / 2),
            Op::Attention(op) => attention(&ATTENTION, whole, op, &op.out),
            Op::AttentionBackward(op) => {
                let forward = op.forward();
                let (deltas, wider) =
                    (self.scratch(op.log_sum_exp.dims()), if op.k.shape[3] > op.v.shape[3] { &op.k } else { &op.v });
                let pass = |shader, owned| attention(shader, whole, &forward, owned).view("deltas", &deltas);
                self.launches.extend([
                    pass(&ATTENTION_DELTAS, &op.q).threads(deltas.elements()),
                    pass(&ATTENTION_QUERIES, &op.q),
                ]);
                pass(&ATTENTION_KEYS, wider)
            }
            Op::Sinks(op) => of(&ADD_SINKS).threads(op.log_sum_exp.elements()),
            Op::SinksBackward(op) => of(&SINKS_BACKWARD).blocks(op.sinks.elements()),
            Op::SwiGlu(op) if !op.gate_up.dtype.is_fp8() && op.image.is_none() => {
                of(&SWIGLU).threads(op.gate_up.elements() / 2)
            }
            Op::SwiGluBackward(op) if !op.gate_up.dtype.is_fp8() && op.forward.is_none() => {
                of(&SWIGLU).threads(op.grad_out.elements())
            }
            Op::Route(op) => {
                let ranks = self.scratch(&[op.logits.shape[0], op.logits.shape[1] + op.clusters]);
                of(&ROUTE).view("ranks", &ranks).threads(op.logits.shape[0])
            }
            Op::RouteBackward(op) => of(&ROUTE_BACKWARD).threads(op.logits.shape[0]),
            Op::Assign(op) => {
                let experts = op.groups.shape[0];
                self.launches.extend([
                    fill(&op.slots, u32::MAX),
                    fill(&op.sources, u32::MAX),
                    of(&COUNT_PICKS).blocks(experts),
                ]);
                of(&ASSIGN).blocks(experts)
            }
            Op::Dispatch(op) => of(&DISPATCH).threads(op.sources.elements() * op.x.shape[1]),
            Op::Combine(op) => of(&COMBINE).threads(op.out.elements()),
            Op::CombineBackward(op) => of(&COMBINE_BACKWARD).blocks(op.slots.elements()),
            other => return Err(Error::unsupported(format!("there is no shader for this {}", other.name()))),
        };
        self.launches.push(last);
        Ok(())
    }

    /// Takes a packed array of f32, or of as many integers, from the workspace.
    fn scratch(&mut self, shape: &[u64]) -> View {
        let view = View::packed(self.workspace.0, self.workspace.1 + self.workspace_bytes, DType::F32, shape);
        self.workspace_bytes += view.span().next_multiple_of(ALIGNMENT);
        view
    }

    /// Has the `first` launch write so many `splits` of a sum, and gives the one that adds them to the vector `out`.
    fn sum(&mut self, first: Launch, splits: u64, out: &View) -> Launch {
        let partials = self.scratch(&[splits, 1, out.elements()]);
        self.launches.push(first.view("partials", &partials));
        add_partials(&partials, Some(out), out)
    }

    fn quantize(&mut self, op: &Quantize<View>) -> Result<()> {
        for (quantized, transposed) in [(op.outputs.rows, false), (op.outputs.transposed, true)] {
            let Some(quantized) = quantized else { continue };
            let (x, scaling) =
                (if transposed { swapped(&op.x, op.x.rank as usize - 2) } else { op.x }, quantized.scales.scaling);
            let ([matrices, rows, columns], block_scales) = (quantized.as_stack(), scales(&quantized));
            let (amaxes, multipliers) = (self.scratch(block_scales.dims()), self.scratch(block_scales.dims()));
            let pass = |shader| {
                let launch = Launch::of(shader, &(*op).into()).view("x", &x).view("quantized", &quantized);
                (launch.view("amaxes", &amaxes).view("multipliers", &multipliers))
                    .number("transposed", transposed)
                    .number("rule", scaling.rule.0)
                    .number("spans_group", [scaling.unit.rows, scaling.unit.columns].contains(&Unit::GROUP))
                    .number("is_whole", scaling.unit == Unit::TENSOR)
                    .threads(matrices * rows * columns.div_ceil(16))
            };
            let scales = pass(&CHOOSE_SCALES).threads(block_scales.elements());
            self.launches.extend([fill(&amaxes, 0), pass(&FIND_AMAXES), scales, pass(&WRITE_CODES)]);
        }
        Ok(())
    }

    fn gemm(&mut self, op: &Gemm<View>) -> Result<Launch> {
        let ([_, m, n], k, splits) = (op.out.as_stack(), op.a.shape[1], gemm_splits(op));
        let mut launch = Launch::new(&GEMM).view("groups", &op.groups).number("grouped_rows", op.b.rank == 3);
        for (name, flag, operand) in [("a", "a_swapped", &op.a), ("b", "b_swapped", &op.b)] {
            if matches!(operand.scales.scaling.unit.columns, 1 | 2) {
                return Err(Error::unsupported("the Vulkan GEMM needs four neighbours to share a scale"));
            }
            let turned = (!operand.has_packed_rows()).then(|| swapped(operand, operand.rank as usize - 2));
            launch = launch.view(name, turned.as_ref().unwrap_or(operand)).number(flag, turned.is_some());
        }
        let (stretch, addend) = (
            k.div_ceil(splits).next_multiple_of(GEMM_DEPTH),
            if op.accumulate.is_set() { Some(op.out) } else { op.addend },
        );
        let launch = launch.number("steps", k as u32).number("stretch", stretch as u32).blocks(gemm_tiles(op) * splits);
        if splits == 1 {
            return Ok(launch.view("addend", &addend).view("out", &op.out));
        }
        let partials = self.scratch(&[splits, m, n]);
        self.launches.push(launch.view("out", &partials));
        Ok(add_partials(&partials, addend.as_ref(), &op.out))
    }
}

fn gemm_tiles(op: &Gemm<View>) -> u64 {
    let [matrices, m, n] = op.out.as_stack();
    matrices * m.div_ceil(GEMM_TILE) * n.div_ceil(GEMM_TILE)
}

/// The blocks that share a sum. A small result of a long one, as a weight's gradient is, would leave most of a GPU idle.
pub(crate) fn gemm_splits(op: &Gemm<View>) -> u64 {
    if op.groups.is_some() { 1 } else { (BLOCKS / gemm_tiles(op)).min(op.a.shape[1] / LEAST_STRETCH).max(1) }
}

/// An op on vectors, which may be as long as all of a model's weights, as ops on parts of them.
fn pieces(op: &Op<View>) -> impl Iterator<Item = Op<View>> {
    let length = match op {
        Op::Fill(op) => op.out.dims(),
        Op::Cast(op) => op.to.dims(),
        Op::Add(op) => op.out.dims(),
        Op::SumSquares(op) => op.x.dims(),
        Op::AdamW(op) => op.weight.dims(),
        Op::Nesterov(op) => op.gradient.dims(),
        Op::Sgd(op) => op.weight.dims(),
        _ => &[],
    };
    let length = if let &[length] = length { length } else { 1 };
    (0..length).step_by(PIECE as usize).map(move |start| {
        let piece = op.map(|_, _, &(mut view)| {
            if length > PIECE && view.dims() == [length] {
                view.offset += start * view.strides[0] * view.dtype.bytes();
                view.shape[0] = PIECE.min(length - start);
            }
            view
        });
        match piece {
            Op::AdamW(op) => op.first_index(op.first_index.wrapping_add(start)).into(),
            Op::Nesterov(op) => op.first_index(op.first_index.wrapping_add(start)).into(),
            Op::Sgd(op) => op.first_index(op.first_index.wrapping_add(start)).into(),
            _ => piece,
        }
    })
}

fn check(name: &str, view: &View) -> Result<()> {
    let (unit, layout) = (view.scales.scaling.unit.stored(), view.scales.layout);
    let usual = [unit.rows, unit.columns].iter().all(|size| size.count_ones() <= 1) && layout == ScaleLayout::DENSE;
    match view.elements() <= MAX_ELEMENTS {
        false => {
            Err(Error::unsupported(format!("`{name}` has more than the {MAX_ELEMENTS} elements that a shader counts")))
        }
        true if view.dtype.is_fp8() && !usual => Err(Error::unsupported(format!(
            "shaders need the scales of `{name}` dense, in scale blocks of a power of two"
        ))),
        true => Ok(()),
    }
}

/// The blocks that share a reduction.
fn spread(x: &View) -> u64 {
    x.elements().div_ceil(16 * THREADS).min(BLOCKS)
}

/// With this axis and the next exchanged.
fn swapped(view: &View, axis: usize) -> View {
    let mut view = *view;
    view.shape.swap(axis, axis + 1);
    view.strides.swap(axis, axis + 1);
    view
}

/// An optimizer's launch.
fn update(launch: Launch, gradient: &View, first_index: u64) -> Launch {
    let launch = launch.number("index_low", first_index as u32).number("index_high", (first_index >> 32) as u32);
    launch.view("gradient", gradient).threads(gradient.elements())
}

fn fill(out: &View, bits: u32) -> Launch {
    Launch::new(&ELEMENTWISE).view("out", out).number("value", bits).threads(out.elements())
}

fn add_partials(partials: &View, addend: Option<&View>, out: &View) -> Launch {
    Launch::new(&ADD_PARTIALS)
        .view("partials", partials)
        .view("addend", addend)
        .view("out", out)
        .threads(out.elements())
}

/// A pass whose blocks each own a tile of a view like `owned`.
fn attention(shader: &'static Shader, op: &Op<View>, forward: &Attention<View>, owned: &View) -> Launch {
    let [batch, tokens, heads, size] = owned.shape;
    let slabs = size.div_ceil(ATTENTION_TILE);
    Launch::of(shader, &op.map(|_, _, view| if view.rank == 4 { swapped(view, 1) } else { *view }))
        .number("scale", forward.score_scale().to_bits())
        .number("slabs", slabs as u32)
        .blocks(batch * heads * tokens.div_ceil(ATTENTION_TILE) * slabs)
}
