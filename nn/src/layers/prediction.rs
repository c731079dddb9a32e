//! DeepSeek-V3's multi-token prediction (MTP): `h' = norm(block([norm(embedding) | norm(h)] Wᵀ))`
//!
//! Each layer joins a token's state with the embedding of the token that this state has predicted, and the decoder's own
//! head predicts the one after that. As in the published checkpoints, the embedding comes first, and `h` is what the head read.

use std::ops::Range;
use std::slice;

use fp8_core::DType;
use fp8_core::abi::Multiply;
use fp8_host::{Result, Tensor};

use super::decoder::{Activations, Decoder};
use super::head::{Backward, Targets};
use super::linear::{self, Linear};
use super::norm::{self, Norm};
use super::spec::BlockSpec;
use crate::context::{Context, MicroBatch};
use crate::params::{Layout, Parameter};
use crate::quant::QuantizationSpec;

/// What one such layer reads and predicts.
pub struct Lookahead {
    /// i32, `[tokens]`: for each token, the one that is as many places on as the layer is deep.
    pub tokens: Tensor,
    pub targets: Targets,
}

/// All of such a layer but its block, which is one of the decoder's.
pub(super) struct Predictor {
    block: usize,
    embedding_norm: Norm,
    state_norm: Norm,
    projection: Linear,
    norm: Norm,
}

struct Saved<'a> {
    embedding_norm: norm::Saved,
    state_norm: norm::Saved,
    projection: linear::Saved,
    block: Activations<'a>,
    norm: norm::Saved,
}

impl Predictor {
    /// The one around the `block` with this index.
    pub fn new(layout: &mut Layout, block: usize, &BlockSpec { hidden, norm, .. }: &BlockSpec) -> Self {
        let module = format!("model.layers.{block}");
        let [embedding_norm, state_norm, norm] = ["enorm", "hnorm", "shared_head.norm"]
            .map(|name| Norm::new(layout, &format!("{module}.{name}"), hidden, norm));
        let projection = Linear::new(layout, &module, &[("eh_proj", hidden)], 2 * hidden);
        Self { block, embedding_norm, state_norm, projection, norm }
    }

    /// The FSDP unit of its projection.
    pub fn unit(&self) -> &[Parameter] {
        slice::from_ref(&self.projection.weight)
    }

    fn blocks(&self) -> Range<usize> {
        self.block..self.block + 1
    }

    /// The next state.
    fn forward<'a>(
        &self,
        ctx: &mut Context,
        (decoder, batch): (&'a Decoder, &'a MicroBatch),
        [embedding, state]: [&Tensor; 2],
        next: &[Parameter],
    ) -> Result<(Tensor, Saved<'a>)> {
        ctx.params.enter(self.unit(), decoder.first_unit(&self.blocks(), false))?;
        let [tokens, width] = state.dims()?;
        let joined = ctx.exec.activation(&[tokens, 2 * width])?;
        let embedding_norm = self.embedding_norm.forward_into(ctx, embedding, &joined.slice(1, 0..width)?)?;
        let state_norm = self.state_norm.forward_into(ctx, state, &joined.slice(1, width..2 * width)?)?;
        let joined = ctx.exec.operand(&{ joined }, self.projection.input_spec(ctx))?;
        let (x, projection) = self.projection.forward(ctx, joined, None)?;
        let (y, block) = decoder.forward(ctx, batch, self.blocks(), Some(x), next)?;
        let (normed, norm) = self.norm.forward(ctx, &y, QuantizationSpec::PLAIN)?;
        Ok((normed.by_rows()?, Saved { embedding_norm, state_norm, projection, block, norm }))
    }

    /// From the gradient of the next state to those of the embedding and of the state, to which it adds the `addend`.
    fn backward(
        &self,
        ctx: &mut Context,
        (decoder, saved): (&Decoder, Saved),
        [grad_next, addend]: [Tensor; 2],
        next: &[Parameter],
    ) -> Result<[Tensor; 2]> {
        let ([_, width], plain) = (addend.dims()?, QuantizationSpec::PLAIN);
        let grad_y = self.norm.backward(ctx, saved.norm, grad_next, None, decoder.gradient_spec(ctx, self.blocks()))?;
        let grad_x = decoder.backward(ctx, saved.block, grad_y, self.unit())?.expect("the block was given its input");
        ctx.params.enter(self.unit(), next)?;
        let grad_x = ctx.exec.operand(&{ grad_x }, self.projection.gradient_spec(ctx))?;
        let grad_joined = self.projection.backward(ctx, saved.projection, grad_x, None)?;
        let (left, right) = (grad_joined.slice(1, 0..width)?, grad_joined.slice(1, width..2 * width)?);
        let grad_embedding = self.embedding_norm.backward(ctx, saved.embedding_norm, left, None, plain)?;
        let grad_state = self.state_norm.backward(ctx, saved.state_norm, right, Some(addend), plain)?;
        Ok([grad_embedding.by_rows()?, grad_state.by_rows()?])
    }
}

impl Decoder {
    /// Both passes of the head and of all these layers: from the last block's normed `state` to its gradient.
    ///
    /// The embedding and the head each serve all depths in one FSDP unit. It begins in the embedding's.
    pub(super) fn loss_at_every_depth(
        &self,
        ctx: &mut Context,
        (state, batch): (Tensor, &MicroBatch),
        targets: &Targets,
        scale: &Tensor,
        next: &[Parameter],
    ) -> Result<Tensor> {
        let (predictors, ahead) = (&self.predictors, &targets.lookaheads);
        assert_eq!(predictors.len(), ahead.len(), "each layer has its targets");
        let unit_at = |depth: usize| predictors.get(depth).map_or(self.head_unit(), Predictor::unit);
        let unit_below = |depth: usize, otherwise| {
            depth.checked_sub(1).map_or(otherwise, |below| self.last_unit(&predictors[below].blocks(), false))
        };

        let embeddings: Vec<_> =
            ahead.iter().map(|ahead| self.embedding.forward(ctx, &ahead.tokens)).collect::<Result<_>>()?;
        let (mut states, mut kept) = (vec![state], Vec::new());
        for (depth, (predictor, embedding)) in predictors.iter().zip(embeddings).enumerate() {
            let (state, saved) =
                predictor.forward(ctx, (self, batch), [&embedding, &states[depth]], unit_at(depth + 1))?;
            states.push(state);
            kept.push(saved);
        }

        ctx.params.enter(self.head_unit(), unit_below(predictors.len(), next))?;
        let further_scale = ctx.exec.tensor(DType::F32, &[1])?;
        ctx.exec.run(Multiply::new(scale, &further_scale).factor(self.prediction_loss / predictors.len() as f64))?;
        let scored = [(targets, scale)].into_iter().chain(ahead.iter().map(|ahead| (&ahead.targets, &further_scale)));
        let mut grad_states = Vec::new();
        for (state, (targets, scale)) in states.into_iter().zip(scored) {
            let grad_x = ctx.exec.activation(&state.shape())?;
            self.head.loss(ctx, &state, targets, Some(Backward { scale, grad_x: &grad_x }))?;
            grad_states.push(grad_x);
        }

        let (mut grad, mut grad_embeddings) = (grad_states.pop().expect("the first state is there"), Vec::new());
        for (depth, (saved, of_head)) in kept.into_iter().zip(grad_states).enumerate().rev() {
            let [grad_embedding, grad_state] =
                predictors[depth].backward(ctx, (self, saved), [grad, of_head], unit_below(depth, &[]))?;
            grad_embeddings.push((&ahead[depth].tokens, grad_embedding));
            grad = grad_state;
        }
        ctx.params.enter(&[], next)?;
        grad_embeddings.into_iter().try_for_each(|(tokens, grad)| self.embedding.backward(ctx, tokens, &grad))?;
        Ok(grad)
    }
}
