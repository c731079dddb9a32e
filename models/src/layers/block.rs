//! `h = x + attention(norm(x))`, then `h + feed_forward(norm(h))`

use fp8_host::Tensor;

use super::linear::Linear;
use super::mixing::Sequences;
use super::norm::{self, Norm};
use crate::config::ModelConfig;
use crate::error::Result;
use crate::layout::Layout;
use crate::operand::{Forms, Operand};
use crate::step::Step;

/// A branch's backward pass, with what it saved: from the gradient of its result to that of its input.
pub(crate) type Backward<'a> = Box<dyn FnOnce(&mut Step, Operand) -> Result<Tensor> + 'a>;

/// What a block adds to the residual stream. Models differ only in these.
pub(crate) trait Branch: Send + Sync {
    fn linears(&self) -> Vec<&Linear>;

    fn input_forms(&self, step: &Step) -> Forms;

    /// The images in which it wants the gradient of its result. It gets the plain values as well.
    fn gradient_forms(&self, step: &Step) -> Forms;

    /// `residual + branch(x)`
    fn apply<'a>(
        &'a self,
        step: &mut Step,
        x: Operand,
        residual: &Tensor,
        sequences: Sequences<'a>,
    ) -> Result<(Tensor, Backward<'a>)>;
}

/// `x + branch(norm(x))`
pub(crate) struct Residual {
    norm: Norm,
    branch: Box<dyn Branch>,
}

struct ResidualSaved<'a>(norm::Saved, Backward<'a>);

impl Residual {
    pub fn new(
        layout: &mut Layout,
        norm: &str,
        config: &ModelConfig,
        branch: impl FnOnce(&mut Layout) -> Box<dyn Branch>,
    ) -> Self {
        Self { norm: Norm::new(layout, norm, config.hidden, config.norm_epsilon), branch: branch(layout) }
    }

    fn gradient_forms(&self, step: &Step) -> Forms {
        self.branch.gradient_forms(step).and_plain()
    }

    fn forward<'a>(
        &'a self,
        step: &mut Step,
        x: &Tensor,
        sequences: Sequences<'a>,
    ) -> Result<(Tensor, ResidualSaved<'a>)> {
        let (normed, norm) = self.norm.forward(step, x, self.branch.input_forms(step))?;
        let (y, backward) = self.branch.apply(step, normed, x, sequences)?;
        Ok((y, ResidualSaved(norm, backward)))
    }

    fn backward(
        &self,
        step: &mut Step,
        ResidualSaved(norm, backward): ResidualSaved,
        grad_y: Operand,
        forms: Forms,
    ) -> Result<Operand> {
        let residual = grad_y.values()?.clone();
        let grad_normed = backward(step, grad_y)?;
        self.norm.backward(step, norm, grad_normed, Some(residual), forms)
    }
}

pub(crate) struct Block {
    pub attention: Residual,
    pub feed_forward: Residual,
}

pub(crate) struct Saved<'a> {
    attention: ResidualSaved<'a>,
    feed_forward: ResidualSaved<'a>,
}

impl Block {
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.attention.branch.linears().into_iter().chain(self.feed_forward.branch.linears())
    }

    /// The last product reads the gradient of the block's output as images, and the residual path as it is.
    pub fn gradient_forms(&self, step: &Step) -> Forms {
        self.feed_forward.gradient_forms(step)
    }

    pub fn forward<'a>(&'a self, step: &mut Step, x: &Tensor, sequences: Sequences<'a>) -> Result<(Tensor, Saved<'a>)> {
        let (h, attention) = self.attention.forward(step, x, sequences)?;
        let (y, feed_forward) = self.feed_forward.forward(step, &h, sequences)?;
        Ok((y, Saved { attention, feed_forward }))
    }

    /// The gradient of `x`, in the `forms` that the layer below asks for.
    pub fn backward(&self, step: &mut Step, saved: Saved, grad_y: Operand, forms: Forms) -> Result<Operand> {
        let h_forms = self.attention.gradient_forms(step);
        let grad_h = self.feed_forward.backward(step, saved.feed_forward, grad_y, h_forms)?;
        self.attention.backward(step, saved.attention, grad_h, forms)
    }
}
