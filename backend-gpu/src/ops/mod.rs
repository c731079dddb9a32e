//! Turns each op into launches.
//!
//! The same code runs when an op is prepared, to learn which kernels and how much workspace it needs, and when it is
//! launched, to fill in the addresses. So the two cannot disagree.

pub(crate) mod attention;
mod cached_attention;
mod elementwise;
mod experts;
pub(crate) mod gemm;
mod inspect;
mod optimizer;
mod outputs;
mod producers;
mod rope;
mod sinks;
mod thin;
mod tokens;

use fp8_core::DType;
use fp8_core::abi::{Buffer, Op, View};
use fp8_sdk::{Error, Result};

pub use self::gemm::Grouping;
use crate::launch::Launch;
use crate::own::Launcher;
use crate::{GemmConfig, Geometry};

/// What an op leaves open.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    /// Whether attention may use the matrix instructions.
    pub flash: bool,
    /// Whether the blocks of a quantizer may wait for each other, which saves a pass.
    pub meeting: bool,
    pub gemm: GemmConfig,
    /// A vendor's own kernels, which then take the op.
    pub own: Option<Launcher>,
}

impl Options {
    pub const DEFAULT: Self = Self { flash: true, meeting: true, gemm: GemmConfig::DEFAULT, own: None };
}

/// The launches of one op.
pub struct Sequence {
    pub(crate) launches: Vec<Launch>,
    pub(crate) workspace_bytes: u64,
    workspace: Buffer,
    geometry: Geometry,
    options: Options,
}

impl Sequence {
    pub(crate) fn of(op: &Op<View>, geometry: Geometry, options: Options, workspace: u64) -> Result<Self> {
        let mut sequence =
            Self { launches: Vec::new(), workspace_bytes: 0, workspace: Buffer(workspace), geometry, options };
        if op.has_key_tail() {
            return Err(Error::unsupported("this attention reads each key as one run"));
        }
        if let Some(own) = options.own {
            return own(&mut sequence, op).map(|()| sequence);
        }
        if op.outputs().is_some() || matches!(op, Op::Amax(_)) {
            producers::require_near_rows(op)?;
        }
        match op {
            Op::Fill(op) => sequence.fill(&op.out, op.value),
            Op::Cast(op) => sequence.elementwise(&op.to, &[op.from], None, 0.0),
            Op::Add(op) => sequence.elementwise(&op.out, &[op.a, op.b], None, 0.0),
            Op::Multiply(op) => sequence.multiply(op),
            Op::Amax(op) => sequence.amax(op)?,
            Op::Quantize(op) => sequence.quantize(op)?,
            Op::Dequantize(op) => sequence.dequantize(op)?,
            Op::Inspect(op) => sequence.inspect(op)?,
            Op::Gemm(op) => sequence.gemm(op)?,
            Op::ThinBackward(op) => sequence.thin_backward(op)?,
            Op::SumSquares(op) => sequence.sum_squares(op)?,
            Op::AdamW(op) => sequence.adamw(op),
            Op::Nesterov(op) => sequence.nesterov(op),
            Op::Sgd(op) => sequence.sgd(op),
            Op::Normalize(op) => sequence.normalize(op),
            Op::HeadMaxima(op) => sequence.head_maxima(op),
            Op::CrossEntropy(op) => sequence.cross_entropy(op)?,
            Op::Embedding(op) => sequence.embedding(op)?,
            Op::EmbeddingBackward(op) => sequence.embedding_backward(op)?,
            Op::RmsNorm(op) => sequence.rms_norm(op)?,
            Op::RmsNormBackward(op) => sequence.rms_norm_backward(op)?,
            Op::Rope(op) => sequence.rope(op)?,
            Op::NormRope(op) => sequence.norm_rope(op)?,
            Op::RopeBackward(op) => sequence.rope_backward(op)?,
            Op::Attention(op) if op.positions.is_some() => sequence.cached_attention(op)?,
            Op::Attention(op) => sequence.attention(op)?,
            Op::AttentionBackward(op) => sequence.attention_backward(op)?,
            Op::Sinks(op) => sequence.sinks(op)?,
            Op::SinksBackward(op) => sequence.sinks_backward(op)?,
            Op::SwiGlu(op) => sequence.swiglu(op)?,
            Op::SwiGluBackward(op) => sequence.swiglu_backward(op)?,
            Op::Route(op) => sequence.route(op)?,
            Op::RouteBackward(op) => sequence.route_backward(op)?,
            Op::Assign(op) => sequence.assign(op)?,
            Op::Dispatch(op) => sequence.dispatch(op)?,
            Op::Gather(op) => sequence.gather(op)?,
            Op::Combine(op) => sequence.combine(op)?,
            Op::CombineBackward(op) => sequence.combine_backward(op)?,
            other => return Err(Error::unsupported(format!("there is no GPU kernel for {}", other.name()))),
        }
        Ok(sequence)
    }

    /// The GPU that the launches are for.
    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// Adds a launch.
    pub fn push(&mut self, launch: Launch) {
        self.launches.push(launch);
    }

    /// Takes a packed array of f32, or of as many integers, from the workspace.
    pub fn scratch(&mut self, shape: &[u64]) -> View {
        let view = View::packed(self.workspace, self.workspace_bytes, DType::F32, shape);
        self.workspace_bytes += view.span().next_multiple_of(256);
        view
    }
}
