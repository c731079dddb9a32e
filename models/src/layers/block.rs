//! `h = x + attention(norm(x))`, then `h + feed_forward(norm(h))`

use fp8_host::Tensor;

use super::attention::{self, Attention, Sequences};
use super::feed_forward::{self, FeedForward};
use super::linear::Linear;
use super::norm::{self, Norm};
use crate::error::Result;
use crate::operand::{Forms, Operand};
use crate::step::Step;

pub(crate) struct Block {
    pub attention_norm: Norm,
    pub attention: Attention,
    pub feed_forward_norm: Norm,
    pub feed_forward: FeedForward,
}

pub(crate) struct Saved {
    attention_norm: norm::Saved,
    attention: attention::Saved,
    feed_forward_norm: norm::Saved,
    feed_forward: feed_forward::Saved,
}

impl Block {
    pub fn linears(&self) -> [&Linear; 4] {
        [&self.attention.qkv, &self.attention.out, &self.feed_forward.gate_up, &self.feed_forward.down]
    }

    /// The last product reads the gradient of the block's output as images, and the residual path as it is.
    pub fn gradient_forms(&self, step: &Step) -> Forms {
        self.feed_forward.down.gradient_forms(step).and_plain()
    }

    pub fn forward(&self, step: &mut Step, x: &Tensor, sequences: Sequences) -> Result<(Tensor, Saved)> {
        let (normed, attention_norm) = self.attention_norm.forward(step, x, self.attention.qkv.input_forms(step))?;
        let (h, attention) = self.attention.forward(step, normed, x, sequences)?;

        let forms = self.feed_forward.gate_up.input_forms(step);
        let (normed, feed_forward_norm) = self.feed_forward_norm.forward(step, &h, forms)?;
        let (y, feed_forward) = self.feed_forward.forward(step, normed, &h)?;
        Ok((y, Saved { attention_norm, attention, feed_forward_norm, feed_forward }))
    }

    /// The gradient of `x`, in the `forms` that the layer below asks for.
    pub fn backward(
        &self,
        step: &mut Step,
        saved: Saved,
        grad_y: Operand,
        sequences: Sequences,
        forms: Forms,
    ) -> Result<Operand> {
        let residual = grad_y.values()?.clone();
        let grad_normed = self.feed_forward.backward(step, saved.feed_forward, grad_y)?;
        let h_forms = self.attention.out.gradient_forms(step).and_plain();
        let grad_h =
            self.feed_forward_norm.backward(step, saved.feed_forward_norm, grad_normed, Some(residual), h_forms)?;

        let residual = grad_h.values()?.clone();
        let grad_normed = self.attention.backward(step, saved.attention, grad_h, sequences)?;
        self.attention_norm.backward(step, saved.attention_norm, grad_normed, Some(residual), forms)
    }
}
