//! Llama3, assembled from the layers under Hugging Face's names.

use fp8_host::Tensor;

use crate::config::ModelConfig;
use crate::error::Result;
use crate::layers::attention::{Attention, Sequences};
use crate::layers::block::Block;
use crate::layers::embedding::Embedding;
use crate::layers::feed_forward::FeedForward;
use crate::layers::head::{Backward, Head, Targets};
use crate::layers::norm::Norm;
use crate::layout::Layout;
use crate::operand::Forms;
use crate::step::Step;

pub(crate) const HEAD_WEIGHT: &str = "lm_head.weight";

pub(crate) struct Llama {
    embedding: Embedding,
    pub blocks: Vec<Block>,
    norm: Norm,
    head: Head,
}

impl Llama {
    pub fn new(layout: &mut Layout, config: &ModelConfig) -> Self {
        let &ModelConfig { hidden, intermediate, vocab, norm_epsilon, .. } = config;
        let table = layout.matrix(vec![("model.embed_tokens.weight".into(), vocab)], hidden);
        let block = |index| {
            let module = |name| format!("model.layers.{index}.{name}");
            Block {
                attention_norm: Norm::new(layout, &module("input_layernorm"), hidden, norm_epsilon),
                attention: Attention::new(layout, &module("self_attn"), config),
                feed_forward_norm: Norm::new(layout, &module("post_attention_layernorm"), hidden, norm_epsilon),
                feed_forward: FeedForward::new(layout, &module("mlp"), hidden, intermediate),
            }
        };
        Self {
            embedding: Embedding { table },
            blocks: (0..config.layers).map(block).collect(),
            norm: Norm::new(layout, "model.norm", hidden, norm_epsilon),
            head: Head {
                weight: if config.tied { table } else { layout.matrix(vec![(HEAD_WEIGHT.into(), vocab)], hidden) },
            },
        }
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
        let mut x = self.embedding.forward(step, tokens)?;
        let mut saved = Vec::with_capacity(self.blocks.len());
        for block in &self.blocks {
            let (y, kept) = block.forward(step, &x, sequences)?;
            saved.push(kept);
            x = y;
        }
        let (normed, norm_saved) = self.norm.forward(step, &x, Forms::PLAIN)?;
        let grad_normed = step.activation(&x.shape())?;
        self.head.loss(step, normed.values()?, targets, Some(Backward { scale, grad_x: &grad_normed }))?;
        drop((x, normed));

        let forms_below =
            |step: &Step, index| self.blocks[..index].last().map_or(Forms::PLAIN, |block| block.gradient_forms(step));
        let mut grad = self.norm.backward(step, norm_saved, grad_normed, None, forms_below(step, self.blocks.len()))?;
        for (index, (block, saved)) in self.blocks.iter().zip(saved).enumerate().rev() {
            grad = block.backward(step, saved, grad, sequences, forms_below(step, index))?;
        }
        self.embedding.backward(step, tokens, grad.values()?)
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
        let mut x = self.embedding.forward(step, tokens)?;
        for (index, block) in self.blocks.iter().enumerate() {
            (x, _) = block.forward(step, &x, sequences(index))?;
        }
        self.norm.forward(step, &x, Forms::PLAIN)?.0.by_rows()
    }
}
