//! An embedding, blocks, a norm and the head. Models differ only in their blocks.

use std::ops::Range;

use fp8_host::{Result, Tensor};

use super::block::{self, Block};
use super::embedding::Embedding;
use super::head::{Backward, Head, Targets};
use super::norm::Norm;
use super::spec::DecoderSpec;
use crate::context::{Context, MicroBatch};
use crate::exec::Kept;
use crate::params::{Layout, ParamSpec, Parameter, Role};
use crate::quant::{Operand, QuantizationSpec};
use crate::recompute::Trace;

pub const EMBEDDING_WEIGHT: &str = "model.embed_tokens.weight";
pub const HEAD_WEIGHT: &str = "lm_head.weight";

pub struct Decoder {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: Norm,
    head: Head,
    /// The parameters of each block, which FSDP gathers as one unit.
    units: Vec<Vec<Parameter>>,
}

/// What a range of blocks has kept of one micro-batch for its backward pass.
pub struct Activations<'a> {
    batch: &'a MicroBatch,
    blocks: Range<usize>,
    kept: Vec<Kept<block::Saved<'a>>>,
}

impl Decoder {
    /// The layers, and the layout of their parameters.
    pub fn new(DecoderSpec { vocab, hidden, norm_epsilon, tied, blocks: specs }: DecoderSpec) -> (Self, Layout) {
        let vocabulary = |name: &str| ParamSpec::matrix(Role::Vocabulary, vec![(name.into(), vocab)], hidden);
        let mut layout = Layout::default();
        let table = layout.add(vocabulary(EMBEDDING_WEIGHT));
        let (mut blocks, mut units, mut routers) = (Vec::new(), Vec::new(), 0);
        for (index, spec) in specs.iter().enumerate() {
            let first = layout.parameters().len();
            blocks.push(Block::new(&mut layout, index, spec, routers));
            units.push(layout.parameters().skip(first).collect());
            routers += usize::from(spec.experts().is_some());
        }
        let norm = Norm::new(&mut layout, "model.norm", hidden, norm_epsilon);
        let head_weight = if tied { table } else { layout.add(vocabulary(HEAD_WEIGHT)) };
        let head = Head::new(&layout, head_weight);
        (Self { embedding: Embedding { table }, blocks, norm, head, units }, layout)
    }

    /// The parameters of each block.
    pub fn block_parameters(&self) -> &[Vec<Parameter>] {
        &self.units
    }

    pub fn head_weight(&self) -> Parameter {
        self.head.weight
    }

    /// Writes each token's loss, and adds the gradient of `scale` times their sum to the step's gradients.
    pub fn train(&self, ctx: &mut Context, batch: &MicroBatch, targets: &Targets, scale: &Tensor) -> Result<()> {
        let x = self.embed(ctx, batch)?;
        let (y, activations) = self.forward(ctx, batch, 0..self.blocks.len(), x)?;
        let grad_y = self.loss(ctx, y, targets, scale)?;
        let grad_x = self.backward(ctx, activations, grad_y)?;
        self.embed_backward(ctx, batch, grad_x)
    }

    /// The input of the first block.
    pub fn embed(&self, ctx: &mut Context, batch: &MicroBatch) -> Result<Tensor> {
        ctx.params.enter(&[self.embedding.table], self.unit(0))?;
        self.embedding.forward(ctx, &batch.tokens)
    }

    /// Takes `x` through some `blocks`.
    pub fn forward<'a>(
        &'a self,
        ctx: &mut Context,
        batch: &'a MicroBatch,
        blocks: Range<usize>,
        mut x: Tensor,
    ) -> Result<(Tensor, Activations<'a>)> {
        let (exec, mut kept) = (ctx.exec.clone(), Vec::with_capacity(blocks.len()));
        for index in blocks.clone() {
            ctx.params.enter(self.unit(index), self.unit(index + 1))?;
            let (y, saved) = exec.checkpoint(index, x, |x| self.blocks[index].forward(ctx, x, batch))?;
            kept.push(saved);
            x = y;
        }
        Ok((x, Activations { batch, blocks, kept }))
    }

    /// Both passes of the last norm and the head: from the last block's result to its gradient.
    pub fn loss(&self, ctx: &mut Context, y: Tensor, targets: &Targets, scale: &Tensor) -> Result<Operand> {
        ctx.params.enter(&[self.head.weight], self.unit_below(self.blocks.len()))?;
        let (normed, saved) = self.norm.forward(ctx, &y, QuantizationSpec::PLAIN)?;
        let grad_normed = ctx.exec.activation(&y.shape())?;
        self.head.loss(ctx, normed.values()?, targets, Some(Backward { scale, grad_x: &grad_normed }))?;
        drop((y, normed));
        self.norm.backward(ctx, saved, grad_normed, None, self.gradient_spec_below(ctx, self.blocks.len()))
    }

    /// Takes the gradient of their result back through the blocks of a [`forward`](Self::forward) pass.
    pub fn backward(&self, ctx: &mut Context, activations: Activations, mut grad: Operand) -> Result<Operand> {
        let (exec, Activations { batch, blocks, kept }) = (ctx.exec.clone(), activations);
        for (index, kept) in blocks.zip(kept).rev() {
            let block = &self.blocks[index];
            ctx.params.enter(self.unit(index), self.unit_below(index))?;
            let saved = exec.recompute(index, kept, |x| block.forward(ctx, x, batch))?;
            grad = block.backward(ctx, saved, grad, self.gradient_spec_below(ctx, index))?;
        }
        Ok(grad)
    }

    pub fn embed_backward(&self, ctx: &mut Context, batch: &MicroBatch, grad: Operand) -> Result<()> {
        ctx.params.enter(&[], &[])?;
        self.embedding.backward(ctx, &batch.tokens, grad.values()?)
    }

    /// What each block does with an input of this shape.
    pub fn traces(&self, ctx: &mut Context, batch: &MicroBatch, shape: [usize; 2]) -> Result<Vec<Trace>> {
        let exec = ctx.exec.clone();
        let (x, grad) = (exec.activation(&shape)?, exec.activation(&shape)?);
        let trace = |(index, block): (_, &Block)| {
            ctx.params.enter(self.unit(index), &[])?;
            exec.trace(
                ctx,
                |ctx| block.forward(ctx, &x, batch),
                |ctx, saved| {
                    let grad = exec.operand(&grad, block.gradient_spec(ctx))?;
                    block.backward(ctx, saved, grad, QuantizationSpec::PLAIN).map(drop)
                },
            )
        };
        self.blocks.iter().enumerate().map(trace).collect()
    }

    /// Writes each token's loss.
    pub fn score(&self, ctx: &mut Context, batch: &MicroBatch, targets: &Targets) -> Result<()> {
        let normed = self.features(ctx, batch)?;
        self.head.loss(ctx, &normed, targets, None)
    }

    /// The logits that follow the last token, `[1, vocab]`.
    pub fn predict(&self, ctx: &mut Context, batch: &MicroBatch) -> Result<Tensor> {
        let [count] = batch.tokens.dims()?;
        let last = self.features(ctx, batch)?.slice(0, count - 1..count)?;
        self.head.logits(ctx, &last)
    }

    /// The head's input, with nothing kept for a backward pass.
    fn features(&self, ctx: &mut Context, batch: &MicroBatch) -> Result<Tensor> {
        let mut x = self.embed(ctx, batch)?;
        for index in 0..self.blocks.len() {
            (x, _) = self.forward(ctx, batch, index..index + 1, x)?;
        }
        ctx.params.enter(&[self.head.weight], &[])?;
        self.norm.forward(ctx, &x, QuantizationSpec::PLAIN)?.0.by_rows()
    }

    /// The parameters of a block, or of the head, which comes after the last.
    fn unit(&self, index: usize) -> &[Parameter] {
        self.units.get(index).map_or(std::slice::from_ref(&self.head.weight), Vec::as_slice)
    }

    fn unit_below(&self, index: usize) -> &[Parameter] {
        self.units[..index].last().map_or(&[], Vec::as_slice)
    }

    /// How the layer below a block wants the gradient of its result.
    fn gradient_spec_below(&self, ctx: &Context, index: usize) -> QuantizationSpec {
        self.blocks[..index].last().map_or(QuantizationSpec::PLAIN, |block| block.gradient_spec(ctx))
    }
}
