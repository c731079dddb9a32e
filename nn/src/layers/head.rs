//! The output projection with its loss. Its logits exist one chunk of tokens at a time.
//!
//! The forward GEMM is never in FP8, where it would cost a pretrained model 1% of its loss. The two backward GEMMs are
//! if the recipe's own are, and always with block scales: under one scale for a token, most probabilities would be zero.

use fp8_core::abi::{CrossEntropy, Embedding, Fill, Gemm};
use fp8_core::{DType, Quantization, Role, ScaleRule, Scaling, Unit};
use fp8_host::{Result, Tensor};

use super::prediction::Lookahead;
use crate::context::Context;
use crate::params::{self, Layout, ParamSpec, Parameter};
use crate::quant::{Operand, QuantizationSpec};

/// Enough tokens for the GEMMs to run at full speed.
const CHUNK_TOKENS: usize = 4096;
/// A vocabulary of at most so many tokens takes twice as many, since its GEMMs have few tiles to share out.
const SMALL_VOCABULARY: usize = 1 << 16;
/// A head with less than this share of the linear layers' weights takes chunks of half the size. They are a little slower,
/// and their memory saves the blocks more time than that.
const MINOR_SHARE: f64 = 0.08;
/// A CPU is at full speed with far fewer, and shares its memory.
const HOST_CHUNK_BYTES: usize = 128 << 20;

/// How the backward GEMMs read the weight and the input.
const TILES: Quantization =
    Quantization { role: Role::E4M3, scaling: Scaling { unit: Unit::BLOCK_128X128, rule: ScaleRule::POWER_OF_TWO } };
/// How they read the gradient of the logits. Most targets have nearly the same gradient, which a power of two would round the
/// same way for all, by up to 6%. This rule keeps a block's largest value exact, and a device without it takes BF16.
const STRIPS: Quantization =
    Quantization { role: Role::E4M3, scaling: Scaling { unit: Unit::BLOCK_1X128, rule: ScaleRule::ANY } };

pub(crate) struct Head {
    /// `[vocab, width]`: the embedding's own table, if they are tied.
    pub weight: Parameter,
    /// The most tokens whose logits exist at once.
    chunk_tokens: usize,
}

/// What a batch is scored against.
pub struct Targets {
    /// i32, `[tokens]`.
    pub ids: Tensor,
    /// f32, `[tokens]`: receives each token's loss.
    pub losses: Tensor,
    /// Present if tokens may lack a target, as those of a prompt do. The `ids` and `losses` are then in its order.
    pub order: Option<TargetsFirst>,
    /// In training, one for each layer of multi-token prediction.
    pub lookaheads: Vec<Lookahead>,
}

/// An order of the tokens in which those with a target come first, so that the others skip the head.
pub struct TargetsFirst {
    /// i32, `[tokens]`: the token in each row.
    pub tokens: Tensor,
    /// i32, `[tokens]`: the row of each token, or the number of tokens for one without a target.
    pub rows: Tensor,
    /// The tokens with a target.
    pub count: usize,
}

/// Asks for the backward pass along with the forward one.
#[derive(Clone, Copy)]
pub(crate) struct Backward<'a> {
    /// One f32: the weight of each token's loss.
    pub scale: &'a Tensor,
    /// Receives the gradient of the head's input.
    pub grad_x: &'a Tensor,
}

impl Head {
    /// `layout` has the blocks already.
    pub fn new(layout: &Layout, weight: Parameter) -> Self {
        let dense = layout.linears().map(|linear| &layout[linear]).filter(|linear| linear.role == params::Role::Linear);
        let is_minor =
            (layout[weight].elements() as f64) < MINOR_SHARE * dense.map(ParamSpec::elements).sum::<usize>() as f64;
        let usual = if layout[weight].shape[0] <= SMALL_VOCABULARY { 2 * CHUNK_TOKENS } else { CHUNK_TOKENS };
        Self { weight, chunk_tokens: if is_minor { CHUNK_TOKENS / 2 } else { usual } }
    }

    /// The logits of every row of `x`, in f32.
    pub fn logits(&self, ctx: &mut Context, x: &Tensor) -> Result<Tensor> {
        let weight = ctx.params.operand(self.weight, QuantizationSpec::PLAIN)?.by_rows()?;
        let ([tokens, _], [vocab, _]) = (x.dims()?, weight.dims()?);
        let logits = ctx.exec.tensor(DType::F32, &[tokens, vocab])?;
        ctx.exec.run(Gemm::new(x, &weight, &logits))?;
        Ok(logits)
    }

    /// Writes each token's loss, and with `backward` also runs that pass.
    pub fn loss(&self, ctx: &mut Context, x: &Tensor, targets: &Targets, backward: Option<Backward>) -> Result<()> {
        let Some(order) = &targets.order else { return self.in_chunks(ctx, x, targets, backward) };
        // A table's rows are gathered by the op that embeds tokens.
        let ([tokens, width], sorted) = (x.dims()?, ctx.exec.activation(&x.shape())?);
        ctx.exec.run(Embedding::new(&order.tokens, x, &sorted))?;
        ctx.exec.run(Fill::new(&targets.losses))?;
        let Some(Backward { scale, grad_x }) = backward else { return self.in_chunks(ctx, &sorted, targets, None) };

        let grad_sorted = ctx.exec.activation(&[tokens + 1, width])?;
        ctx.exec.run(Fill::new(&grad_sorted.slice(0, tokens..tokens + 1)?))?;
        self.in_chunks(ctx, &sorted, targets, Some(Backward { scale, grad_x: &grad_sorted }))?;
        ctx.exec.run(Embedding::new(&order.rows, &grad_sorted, grad_x))
    }

    /// Both passes run chunk by chunk, so that no logit is kept.
    fn in_chunks(&self, ctx: &mut Context, x: &Tensor, targets: &Targets, backward: Option<Backward>) -> Result<()> {
        let layout = ctx.exec.device().info().scale_layout;
        let has_strips = layout.of(STRIPS.scaling) == layout;
        let in_fp8 = backward.is_some() && has_strips && ctx.params.gemms_of(self.weight).weight_gradient.is_some();
        let trains = ctx.params.trains(self.weight);
        let spec = QuantizationSpec { transposed: in_fp8.then_some(TILES), ..QuantizationSpec::PLAIN };
        let weight = ctx.params.operand(self.weight, spec)?;
        let (by_rows, by_columns) =
            (weight.by_rows()?, ctx.params.by_columns(ctx.params.keep(self.weight, weight, spec))?);

        let ([tokens, _], [vocab, _]) = (x.dims()?, by_rows.dims()?);
        let chunk = fitting_tokens(ctx, vocab, x.dtype()).min(self.chunk_tokens);
        // Only whole chunks are skipped, so that their shapes are planned. One always runs, to start the gradient.
        let finer = chunk.min(CHUNK_TOKENS) / 2;
        let (chunk, scored) = targets.order.as_ref().map_or((chunk, tokens), |order| (finer, order.count.max(1)));
        for start in (0..scored).step_by(chunk) {
            let end = tokens.min(start + chunk);
            let part = |tensor: &Tensor| tensor.slice(0, start..end);
            let (x, logits) = (part(x)?, ctx.exec.aligned_matrix(x.dtype(), [end - start, vocab])?);
            ctx.exec.run(Gemm::new(&x, &by_rows, &logits))?;
            let (ids, losses) = (part(&targets.ids)?, part(&targets.losses)?);
            let loss = CrossEntropy::new(&logits, &ids, &losses);
            let Some(Backward { scale, grad_x }) = backward else {
                ctx.exec.run(loss)?;
                continue;
            };
            let grad_logits = gradient(ctx, loss.gradient_scale(scale), in_fp8, trains)?;
            ctx.exec.run(Gemm::new(&grad_logits.by_rows()?, &by_columns, &part(grad_x)?))?;
            if trains {
                let x = ctx.exec.operand(&x, spec)?;
                ctx.params.add_to_gradient(self.weight, &grad_logits.by_columns()?, &x.by_columns()?, None)?;
            }
        }
        Ok(())
    }
}

/// Runs the loss, which writes the gradient of the logits straight to FP8, or else over the logits. Only a head that
/// `trains` reads it by columns.
fn gradient(ctx: &Context, loss: CrossEntropy<&Tensor>, in_fp8: bool, trains: bool) -> Result<Operand> {
    if !in_fp8 {
        return ctx.exec.run(loss).map(|()| Operand { plain: Some(loss.logits.clone()), ..Operand::default() });
    }
    ctx.exec.produce(
        loss,
        &loss.logits.shape(),
        QuantizationSpec { rows: Some(STRIPS), transposed: trains.then_some(STRIPS), ..Default::default() },
    )
}

/// Those whose logits the device can spare the memory for. It is a power of two, so that usual batches divide into equal chunks.
fn fitting_tokens(ctx: &Context, vocab: usize, dtype: DType) -> usize {
    let info = ctx.exec.device().info();
    let budget = if info.host_memory.is_set() { HOST_CHUNK_BYTES } else { info.total_memory as usize / 32 };
    let fitting = budget / (vocab * dtype.bytes() as usize);
    1 << fitting.max(16).ilog2()
}
