//! An embedding, blocks, a norm and the head. Models differ only in their blocks.
//!
//! Each pass takes a range of blocks, and is told which FSDP unit comes `next` after it, so as to prefetch that.

use std::ops::Range;

use fp8_host::{Result, Tensor};

use super::block::{self, Block};
use super::embedding::Embedding;
use super::head::{Backward, Head, Targets};
use super::norm::Norm;
use super::prediction::Predictor;
use super::spec::{BlockSpec, DecoderSpec};
use crate::context::{Context, MicroBatch};
use crate::exec::Kept;
use crate::params::{Layout, ParamSpec, Parameter, Role, Site};
use crate::quant::{Operand, QuantizationSpec};
use crate::recompute::Trace;

pub const EMBEDDING_WEIGHT: &str = "model.embed_tokens.weight";
pub const HEAD_WEIGHT: &str = "lm_head.weight";

pub struct Decoder {
    pub(super) embedding: Embedding,
    /// Those of the `predictors` come last.
    blocks: Vec<Block>,
    norm: Norm,
    pub(super) head: Head,
    pub(super) predictors: Vec<Predictor>,
    pub(super) prediction_loss: f64,
    width: usize,
    /// The parameters of each block, which FSDP gathers as one unit.
    units: Vec<Vec<Parameter>>,
    /// The block at which the backward pass stops, since nothing trains below it.
    first_trained: usize,
}

/// What a range of blocks has kept of one micro-batch for its backward pass.
pub struct Activations<'a> {
    batch: &'a MicroBatch,
    /// Those of them that have one.
    blocks: Range<usize>,
    /// Whether the pass began with the embedding.
    has_embedded: bool,
    kept: Vec<Kept<block::Saved<'a>>>,
}

impl Decoder {
    /// The layers, and the layout of their parameters.
    pub fn new(spec: DecoderSpec) -> (Self, Layout) {
        let DecoderSpec { vocab, hidden, norm, tied, prediction_loss, .. } = spec;
        let vocabulary = |name: &str| ParamSpec::matrix(Role::Vocabulary, vec![(name.into(), vocab)], hidden);
        let mut layout = Layout::new(spec.tuning.clone());
        layout.site = if tied || !spec.predictors.is_empty() { Site::Tied } else { Site::Embedding };
        let table = layout.add(vocabulary(EMBEDDING_WEIGHT));
        let (mut blocks, mut units, mut routers) = (Vec::new(), Vec::new(), 0);
        let mut add_block = |layout: &mut Layout, spec: &BlockSpec| {
            let (index, first) = (blocks.len(), layout.parameters().len());
            layout.site = Site::Block(index);
            blocks.push(Block::new(layout, index, spec, routers));
            units.push(layout.parameters().skip(first).collect());
            routers += usize::from(spec.experts().is_some());
            index
        };
        spec.blocks.iter().for_each(|spec| _ = add_block(&mut layout, spec));
        layout.site = Site::Head;
        let norm = Norm::new(&mut layout, "model.norm", hidden, norm);
        let head_weight = if tied { table } else { layout.add(vocabulary(HEAD_WEIGHT)) };
        let head = Head::new(&layout, head_weight);
        let add_predictor = |spec| {
            let block = add_block(&mut layout, spec);
            Predictor::new(&mut layout, block, spec)
        };
        let predictors = spec.predictors.iter().map(add_predictor).collect();
        let first_trained = (0..spec.blocks.len()).take_while(|&block| !layout.has_backward(block)).count();
        let embedding = Embedding { table, scale: spec.embedding_scale };
        let decoder =
            Self { embedding, blocks, norm, head, predictors, prediction_loss, width: hidden, units, first_trained };
        (decoder, layout)
    }

    /// The blocks between the embedding and the head.
    pub(crate) fn layers(&self) -> usize {
        self.blocks.len() - self.predictors.len()
    }

    /// The parameters of each of those.
    pub fn block_parameters(&self) -> &[Vec<Parameter>] {
        &self.units[..self.layers()]
    }

    /// The width of the residual stream.
    pub(crate) fn width(&self) -> usize {
        self.width
    }

    pub fn head_weight(&self) -> Parameter {
        self.head.weight
    }

    pub(crate) fn head_unit(&self) -> &[Parameter] {
        std::slice::from_ref(&self.head.weight)
    }

    /// The FSDP unit with which a pass over some `blocks` begins.
    pub(crate) fn first_unit(&self, blocks: &Range<usize>, embeds: bool) -> &[Parameter] {
        if embeds {
            std::slice::from_ref(&self.embedding.table)
        } else {
            self.units[blocks.clone()].first().map_or(&[], Vec::as_slice)
        }
    }

    /// The same for their backward pass.
    pub(crate) fn last_unit(&self, blocks: &Range<usize>, has_head: bool) -> &[Parameter] {
        match has_head {
            true if self.predictors.is_empty() => self.head_unit(),
            true => std::slice::from_ref(&self.embedding.table),
            false => self.units[self.with_backward(blocks)].last().map_or(&[], Vec::as_slice),
        }
    }

    /// Those of some `blocks` that the backward pass comes to.
    fn with_backward(&self, blocks: &Range<usize>) -> Range<usize> {
        self.first_trained.clamp(blocks.start, blocks.end)..blocks.end
    }

    /// Takes `x` through some `blocks`. Without it, the pass begins with the embedding.
    pub fn forward<'a>(
        &'a self,
        ctx: &mut Context,
        batch: &'a MicroBatch,
        blocks: Range<usize>,
        x: Option<Tensor>,
        next: &[Parameter],
    ) -> Result<(Tensor, Activations<'a>)> {
        let unit = |index: usize| if index < blocks.end { &self.units[index][..] } else { next };
        let (exec, has_embedded, mut kept) = (ctx.exec.clone(), x.is_none(), Vec::with_capacity(blocks.len()));
        let mut x = match x {
            Some(x) => x,
            None => {
                ctx.params.enter(&[self.embedding.table], unit(blocks.start))?;
                self.embedding.forward(ctx, &batch.tokens)?
            }
        };
        for index in blocks.clone() {
            ctx.params.enter(unit(index), unit(index + 1))?;
            (index..blocks.end).take(2).try_for_each(|block| ctx.params.prefetch_masters(block, false))?;
            x = exec.before_backward(index >= self.first_trained, || -> Result<_> {
                let (y, saved) = exec.checkpoint(index, x, |x| self.blocks[index].forward(ctx, x, batch))?;
                kept.extend(exec.has_backward().then_some(saved));
                Ok(y)
            })?;
            if let [.., before, _] = &mut kept[..] {
                before.release()?;
            }
        }
        kept.last_mut().map_or(Ok(()), Kept::release)?;
        Ok((x, Activations { batch, blocks: self.with_backward(&blocks), has_embedded, kept }))
    }

    /// Both passes of all that follows the last block: from the result `y` of a forward pass to its gradient. It writes each
    /// token's loss, and adds the gradient of `scale` times their sum to the step's gradients.
    pub fn loss(
        &self,
        ctx: &mut Context,
        (y, below): (Tensor, &Activations),
        targets: &Targets,
        scale: &Tensor,
        next: &[Parameter],
    ) -> Result<Operand> {
        let then = if below.blocks.is_empty() { next } else { self.last_unit(&below.blocks, false) };
        ctx.params.enter(self.last_unit(&below.blocks, true), self.predictors.first().map_or(then, Predictor::unit))?;
        let (normed, saved) = self.norm.forward(ctx, &{ y }, QuantizationSpec::PLAIN)?;
        let normed = { normed }.by_rows()?;
        let grad_normed = if self.predictors.is_empty() {
            let grad_x = ctx.exec.activation(&normed.shape())?;
            self.head.loss(ctx, &{ normed }, targets, Some(Backward { scale, grad_x: &grad_x }))?;
            grad_x
        } else {
            self.loss_at_every_depth(ctx, (normed, below.batch), targets, scale, then)?
        };
        self.norm.backward(ctx, saved, grad_normed, None, self.gradient_spec(ctx, below.blocks.clone()))
    }

    /// The gradient of the result of a forward pass, as its backward pass takes it.
    pub fn gradient(&self, ctx: &Context, activations: &Activations, values: &Tensor) -> Result<Operand> {
        ctx.exec.operand(values, self.gradient_spec(ctx, activations.blocks.clone()))
    }

    /// Takes that back through the blocks. Gives the gradient of their input, unless the embedding has taken it. Where
    /// nothing trains below, nothing reads that, and it has other values.
    pub fn backward(
        &self,
        ctx: &mut Context,
        activations: Activations,
        mut grad: Operand,
        next: &[Parameter],
    ) -> Result<Option<Tensor>> {
        let (exec, Activations { batch, blocks, has_embedded, mut kept }) = (ctx.exec.clone(), activations);
        for index in blocks.clone().rev() {
            let (block, below) = (&self.blocks[index], blocks.start..index);
            let then = if below.is_empty() && !has_embedded { next } else { self.last_unit(&below, false) };
            ctx.params.enter(&self.units[index], then)?;
            for (block, kept) in blocks.clone().zip(&mut kept).rev().take(2) {
                kept.prefetch(&exec)?;
                ctx.params.prefetch_masters(block, true)?;
            }
            let saved =
                exec.recompute(index, kept.pop().expect("each block has kept"), |x| block.forward(ctx, x, batch))?;
            let spec = self.gradient_spec(ctx, below);
            grad = exec.with_gradients(index, || block.backward(ctx, saved, grad, spec))?;
        }
        if !has_embedded {
            return grad.values().cloned().map(Some);
        }
        ctx.params.enter(&[], next)?;
        self.embedding.backward(ctx, &batch.tokens, grad.values()?).map(|()| None)
    }

    /// What each block does with an input of this shape. Those of other pipeline stages do nothing.
    pub fn traces(&self, ctx: &mut Context, batch: &MicroBatch, shape: [usize; 2]) -> Result<Vec<Trace>> {
        let exec = ctx.exec.clone();
        let (x, grad) = (exec.activation(&shape)?, exec.activation(&shape)?);
        let trace = |(index, block): (_, &Block)| {
            if ctx.mesh().pipeline_rank_of(index) != ctx.mesh().pipeline.rank() {
                return Ok(Trace::default());
            }
            ctx.params.enter(&self.units[index], &[])?;
            let has_backward = index >= self.first_trained;
            let mut trace = exec.trace(
                ctx,
                |ctx| exec.before_backward(has_backward, || block.forward(ctx, &x, batch)),
                |ctx, saved| {
                    if !has_backward {
                        return Ok(());
                    }
                    let grad = exec.operand(&grad, block.gradient_spec(ctx))?;
                    block.backward(ctx, saved, grad, QuantizationSpec::PLAIN).map(drop)
                },
            )?;
            if index < self.layers() {
                trace.lendable_bytes = ctx.params.lendable_bytes(index);
            }
            Ok(trace)
        };
        self.blocks.iter().enumerate().map(trace).collect()
    }

    /// Writes each token's loss, given the result `y` of the last block.
    pub(crate) fn score(&self, ctx: &mut Context, y: &Tensor, targets: &Targets) -> Result<()> {
        let normed = self.features(ctx, y)?;
        self.head.loss(ctx, &normed, targets, None)
    }

    /// The logits that follow the last token, `[1, vocab]`, on a rank that has all the blocks.
    pub fn predict(&self, ctx: &mut Context, batch: &MicroBatch) -> Result<Tensor> {
        let ([count], (y, _)) = (batch.tokens.dims()?, self.forward(ctx, batch, 0..self.layers(), None, &[])?);
        let last = self.features(ctx, &y)?.slice(0, count - 1..count)?;
        self.head.logits(ctx, &last)
    }

    /// The head's input.
    fn features(&self, ctx: &mut Context, y: &Tensor) -> Result<Tensor> {
        ctx.params.enter(self.head_unit(), &[])?;
        self.norm.forward(ctx, y, QuantizationSpec::PLAIN)?.0.by_rows()
    }

    /// How some `blocks` want the gradient of their result.
    pub(super) fn gradient_spec(&self, ctx: &Context, blocks: Range<usize>) -> QuantizationSpec {
        self.blocks[blocks].last().map_or(QuantizationSpec::PLAIN, |block| block.gradient_spec(ctx))
    }
}
