//! `h = x + attention(norm(x))`, then `h + feed_forward(norm(h))`

use fp8_host::Tensor;

use super::attention::GroupedQueryAttention;
use super::core_attention::Sequences;
use super::experts::Experts;
use super::feed_forward::FeedForward;
use super::latent_attention::LatentAttention;
use super::linear::Linear;
use super::norm::{self, Norm};
use super::spec::{AttentionSpec, BlockSpec, FeedForwardSpec};
use crate::error::Result;
use crate::layout::Layout;
use crate::operand::{Operand, QuantizationSpec};
use crate::step::Step;

/// A branch's backward pass, with what it saved: from the gradient of its result to that of its input.
pub(crate) type Backward<'a> = Box<dyn FnOnce(&mut Step, Operand) -> Result<Tensor> + 'a>;

/// What a block adds to the residual stream. Models differ only in these.
pub(crate) trait Branch: Send + Sync {
    fn linears(&self) -> Vec<&Linear>;

    fn input_spec(&self, step: &Step) -> QuantizationSpec;

    /// How it wants the gradient of its result quantized. It gets the plain values as well.
    fn gradient_spec(&self, step: &Step) -> QuantizationSpec;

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
    fn gradient_spec(&self, step: &Step) -> QuantizationSpec {
        self.branch.gradient_spec(step).and_plain()
    }

    fn forward<'a>(
        &'a self,
        step: &mut Step,
        x: &Tensor,
        sequences: Sequences<'a>,
    ) -> Result<(Tensor, ResidualSaved<'a>)> {
        let (normed, norm) = self.norm.forward(step, x, self.branch.input_spec(step))?;
        let (y, backward) = self.branch.apply(step, normed, x, sequences)?;
        Ok((y, ResidualSaved(norm, backward)))
    }

    fn backward(
        &self,
        step: &mut Step,
        ResidualSaved(norm, backward): ResidualSaved,
        grad_y: Operand,
        spec: QuantizationSpec,
    ) -> Result<Operand> {
        let residual = grad_y.values()?.clone();
        let grad_normed = backward(step, grad_y)?;
        self.norm.backward(step, norm, grad_normed, Some(residual), spec)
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
    /// Adds the parameters of the block `module` to the layout, under Hugging Face's names. `router` is the number of
    /// blocks with experts before it.
    pub fn new(layout: &mut Layout, module: &str, spec: &BlockSpec, router: usize) -> Self {
        let &BlockSpec { hidden, norm_epsilon, .. } = spec;
        let (self_attn, mlp) = (format!("{module}.self_attn"), format!("{module}.mlp"));

        let norm = Norm::new(layout, &format!("{module}.input_layernorm"), hidden, norm_epsilon);
        let branch: Box<dyn Branch> = match spec.attention {
            AttentionSpec::GroupedQuery(spec) => {
                let mut attention = GroupedQueryAttention::new(layout, &self_attn, hidden, spec);
                if spec.qkv_bias {
                    attention = attention.with_bias(layout);
                }
                if spec.qk_norm {
                    attention = attention.with_head_norms(layout, &self_attn, norm_epsilon);
                }
                Box::new(attention)
            }
            AttentionSpec::Latent(spec) => Box::new(LatentAttention::new(layout, &self_attn, hidden, spec)),
        };
        let attention = Residual { norm, branch };

        let norm = Norm::new(layout, &format!("{module}.post_attention_layernorm"), hidden, norm_epsilon);
        let branch: Box<dyn Branch> = match spec.feed_forward {
            FeedForwardSpec::Dense { intermediate } => Box::new(FeedForward::new(layout, &mlp, hidden, intermediate)),
            FeedForwardSpec::Experts(spec) => Box::new(Experts::new(layout, &mlp, hidden, spec, router)),
        };
        Self { attention, feed_forward: Residual { norm, branch } }
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.attention.branch.linears().into_iter().chain(self.feed_forward.branch.linears())
    }

    /// The last GEMM reads the gradient of the block's output quantized, and the residual path as it is.
    pub fn gradient_spec(&self, step: &Step) -> QuantizationSpec {
        self.feed_forward.gradient_spec(step)
    }

    pub fn forward<'a>(&'a self, step: &mut Step, x: &Tensor, sequences: Sequences<'a>) -> Result<(Tensor, Saved<'a>)> {
        let (h, attention) = self.attention.forward(step, x, sequences)?;
        let (y, feed_forward) = self.feed_forward.forward(step, &h, sequences)?;
        Ok((y, Saved { attention, feed_forward }))
    }

    /// The gradient of `x`, by the `spec` of the layer below.
    pub fn backward(&self, step: &mut Step, saved: Saved, grad_y: Operand, spec: QuantizationSpec) -> Result<Operand> {
        let h_spec = self.attention.gradient_spec(step);
        let grad_h = self.feed_forward.backward(step, saved.feed_forward, grad_y, h_spec)?;
        self.attention.backward(step, saved.attention, grad_h, spec)
    }
}
