//! An embedding, blocks, a norm and the head. Models differ only in their blocks.

use fp8_host::Tensor;

use crate::error::Result;
use crate::families::ModelConfig;
use crate::layers::block::Block;
use crate::layers::core_attention::Sequences;
use crate::layers::embedding::Embedding;
use crate::layers::head::{Backward, Head, Targets};
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::spec::BlockSpec;
use crate::layout::{Layout, Parameter};
use crate::memory::{self, Trace};
use crate::operand::QuantizationSpec;
use crate::step::Step;

pub(crate) const EMBEDDING_WEIGHT: &str = "model.embed_tokens.weight";
pub(crate) const HEAD_WEIGHT: &str = "lm_head.weight";

pub(crate) struct Decoder {
    embedding: Embedding,
    pub blocks: Vec<Block>,
    norm: Norm,
    pub head: Head,
    /// The parameters of each block.
    stages: Vec<Vec<Parameter>>,
}

impl Decoder {
    pub fn new(layout: &mut Layout, config: &ModelConfig) -> Self {
        let &ModelConfig { hidden, vocab, norm_epsilon, .. } = config;
        let table = layout.matrix(vec![(EMBEDDING_WEIGHT.into(), vocab)], hidden);
        let mut routers = 0;
        let staged = |(index, spec): (usize, &BlockSpec)| {
            let first = layout.parameters().len();
            let block = Block::new(layout, &format!("model.layers.{index}"), spec, routers);
            routers += usize::from(spec.experts().is_some());
            (block, layout.parameters().skip(first).collect())
        };
        let (blocks, stages) = config.blocks.iter().enumerate().map(staged).unzip();
        Self {
            embedding: Embedding { table },
            blocks,
            stages,
            norm: Norm::new(layout, "model.norm", hidden, norm_epsilon),
            head: Head {
                weight: if config.tied { table } else { layout.matrix(vec![(HEAD_WEIGHT.into(), vocab)], hidden) },
            },
        }
    }

    /// The linear layers of all blocks.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.blocks.iter().flat_map(Block::linears)
    }

    /// The parameters of a block, or of the head, which comes after the last.
    fn stage(&self, index: usize) -> &[Parameter] {
        self.stages.get(index).map_or(std::slice::from_ref(&self.head.weight), Vec::as_slice)
    }

    /// Begins a pass.
    fn embed(&self, step: &mut Step, tokens: &Tensor) -> Result<Tensor> {
        step.enter(&[self.embedding.table], self.stage(0))?;
        self.embedding.forward(step, tokens)
    }

    /// Writes each token's loss, and adds the gradient of `scale` times their sum to the step's gradients.
    pub fn train(
        &self,
        step: &mut Step,
        tokens: &Tensor,
        sequences: Sequences,
        targets: Targets,
        scale: &Tensor,
    ) -> Result<()> {
        let mut x = self.embed(step, tokens)?;
        let mut saved = Vec::with_capacity(self.blocks.len());
        for (index, block) in self.blocks.iter().enumerate() {
            step.enter(self.stage(index), self.stage(index + 1))?;
            let (y, kept) = memory::forward(step, index, block, x, sequences)?;
            saved.push(kept);
            x = y;
        }
        let below = |index: usize| self.stages[..index].last().map_or(&[][..], Vec::as_slice);
        step.enter(&[self.head.weight], below(self.blocks.len()))?;
        let (normed, norm_saved) = self.norm.forward(step, &x, QuantizationSpec::PLAIN)?;
        let grad_normed = step.activation(&x.shape())?;
        self.head.loss(step, normed.values()?, targets, Some(Backward { scale, grad_x: &grad_normed }))?;
        drop((x, normed));

        let spec_below = |step: &Step, index| {
            self.blocks[..index].last().map_or(QuantizationSpec::PLAIN, |block| block.gradient_spec(step))
        };
        let mut grad = self.norm.backward(step, norm_saved, grad_normed, None, spec_below(step, self.blocks.len()))?;
        for (index, (block, kept)) in self.blocks.iter().zip(saved).enumerate().rev() {
            step.enter(self.stage(index), below(index))?;
            let saved = memory::recall(step, index, block, kept, sequences)?;
            grad = block.backward(step, saved, grad, spec_below(step, index))?;
        }
        step.enter(&[], &[])?;
        self.embedding.backward(step, tokens, grad.values()?)
    }

    /// What each block does with an input of this shape.
    pub fn traces(&self, step: &mut Step, shape: [usize; 2], sequences: Sequences) -> Result<Vec<Trace>> {
        let (x, grad) = (step.activation(&shape)?, step.activation(&shape)?);
        let trace = |(index, block): (_, &Block)| {
            step.enter(self.stage(index), &[])?;
            step.trace(
                |step| block.forward(step, &x, sequences),
                |step, saved| {
                    let grad = step.operand(&grad, block.gradient_spec(step))?;
                    block.backward(step, saved, grad, QuantizationSpec::PLAIN).map(drop)
                },
            )
        };
        self.blocks.iter().enumerate().map(trace).collect()
    }

    /// Writes each token's loss.
    pub fn score(&self, step: &mut Step, tokens: &Tensor, sequences: Sequences, targets: Targets) -> Result<()> {
        let normed = self.features(step, tokens, |_| sequences)?;
        self.head.loss(step, &normed, targets, None)
    }

    /// The logits that follow the last token, `[1, vocab]`. `sequences` gives each block its own past.
    pub fn predict<'a>(
        &self,
        step: &mut Step,
        tokens: &Tensor,
        sequences: impl Fn(usize) -> Sequences<'a>,
    ) -> Result<Tensor> {
        let [count] = tokens.dims()?;
        let last = self.features(step, tokens, sequences)?.slice(0, count - 1..count)?;
        self.head.logits(step, &last)
    }

    /// The head's input, with nothing kept for a backward pass.
    fn features<'a>(
        &self,
        step: &mut Step,
        tokens: &Tensor,
        sequences: impl Fn(usize) -> Sequences<'a>,
    ) -> Result<Tensor> {
        let mut x = self.embed(step, tokens)?;
        for (index, block) in self.blocks.iter().enumerate() {
            step.enter(self.stage(index), self.stage(index + 1))?;
            (x, _) = block.forward(step, &x, sequences(index))?;
        }
        step.enter(&[self.head.weight], &[])?;
        self.norm.forward(step, &x, QuantizationSpec::PLAIN)?.0.by_rows()
    }
}
