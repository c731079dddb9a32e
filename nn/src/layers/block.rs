//! `h = x + attention(norm(x))`, then `h + feed_forward(norm(h))`

use fp8_host::{Result, Tensor};

use super::attention::GroupedQueryAttention;
use super::experts::Experts;
use super::feed_forward::FeedForward;
use super::latent_attention::LatentAttention;
use super::norm::{self, Norm};
use super::spec::{AttentionSpec, BlockSpec, FeedForwardSpec};
use crate::context::{Context, MicroBatch};
use crate::params::Layout;
use crate::quant::{Operand, QuantizationSpec};

/// A branch's backward pass, with what it saved: from the gradient of its result to that of its input.
pub(crate) type Backward<'a> = Box<dyn FnOnce(&mut Context, Operand) -> Result<Tensor> + 'a>;

/// What a block adds to the residual stream. Models differ only in these.
pub(crate) trait Branch: Send + Sync {
    fn input_spec(&self, ctx: &Context) -> QuantizationSpec;

    /// How it wants the gradient of its result quantized. It gets the plain values as well.
    fn gradient_spec(&self, ctx: &Context) -> QuantizationSpec;

    /// `residual + branch(x)`
    fn apply<'a>(
        &'a self,
        ctx: &mut Context,
        x: Operand,
        residual: &Tensor,
        batch: &'a MicroBatch,
    ) -> Result<(Tensor, Backward<'a>)>;
}

/// `x + branch(norm(x))`
struct Residual {
    norm: Norm,
    branch: Box<dyn Branch>,
}

struct ResidualSaved<'a>(norm::Saved, Backward<'a>);

impl Residual {
    fn gradient_spec(&self, ctx: &Context) -> QuantizationSpec {
        self.branch.gradient_spec(ctx).and_plain()
    }

    fn forward<'a>(
        &'a self,
        ctx: &mut Context,
        x: &Tensor,
        batch: &'a MicroBatch,
    ) -> Result<(Tensor, ResidualSaved<'a>)> {
        let (normed, norm) = self.norm.forward(ctx, x, self.branch.input_spec(ctx))?;
        let (y, backward) = self.branch.apply(ctx, normed, x, batch)?;
        Ok((y, ResidualSaved(norm, backward)))
    }

    fn backward(
        &self,
        ctx: &mut Context,
        ResidualSaved(norm, backward): ResidualSaved,
        grad_y: Operand,
        spec: QuantizationSpec,
    ) -> Result<Operand> {
        let residual = grad_y.values()?.clone();
        let grad_normed = backward(ctx, grad_y)?;
        self.norm.backward(ctx, norm, grad_normed, Some(residual), spec)
    }
}

pub(crate) struct Block {
    attention: Residual,
    feed_forward: Residual,
}

pub(crate) struct Saved<'a> {
    attention: ResidualSaved<'a>,
    feed_forward: ResidualSaved<'a>,
}

impl BlockSpec {
    /// The parameters of one such block.
    pub fn layout(&self) -> Layout {
        let mut layout = Layout::default();
        Block::new(&mut layout, 0, self, 0);
        layout
    }
}

impl Block {
    /// Adds the parameters of the block with this `index` to the layout, under Hugging Face's names. `router` is the
    /// number of blocks with experts before it.
    pub fn new(layout: &mut Layout, index: usize, spec: &BlockSpec, router: usize) -> Self {
        let (&BlockSpec { hidden, norm_epsilon, .. }, module) = (spec, format!("model.layers.{index}"));
        let (self_attn, mlp) = (format!("{module}.self_attn"), format!("{module}.mlp"));

        let norm = Norm::new(layout, &format!("{module}.input_layernorm"), hidden, norm_epsilon);
        let branch: Box<dyn Branch> = match spec.attention {
            AttentionSpec::GroupedQuery(spec) => {
                let mut attention = GroupedQueryAttention::new(layout, &self_attn, hidden, spec, index);
                if spec.qkv_bias {
                    attention = attention.with_bias(layout);
                }
                if spec.qk_norm {
                    attention = attention.with_head_norms(layout, &self_attn, norm_epsilon);
                }
                Box::new(attention)
            }
            AttentionSpec::Latent(spec) => Box::new(LatentAttention::new(layout, &self_attn, hidden, spec, index)),
        };
        let attention = Residual { norm, branch };

        let norm = Norm::new(layout, &format!("{module}.post_attention_layernorm"), hidden, norm_epsilon);
        let branch: Box<dyn Branch> = match spec.feed_forward {
            FeedForwardSpec::Dense { intermediate } => Box::new(FeedForward::new(layout, &mlp, hidden, intermediate)),
            FeedForwardSpec::Experts(spec) => Box::new(Experts::new(layout, &mlp, hidden, spec, router)),
        };
        Self { attention, feed_forward: Residual { norm, branch } }
    }

    /// The last GEMM reads the gradient of the block's output quantized, and the residual path as it is.
    pub fn gradient_spec(&self, ctx: &Context) -> QuantizationSpec {
        self.feed_forward.gradient_spec(ctx)
    }

    pub fn forward<'a>(&'a self, ctx: &mut Context, x: &Tensor, batch: &'a MicroBatch) -> Result<(Tensor, Saved<'a>)> {
        let (h, attention) = self.attention.forward(ctx, x, batch)?;
        let (y, feed_forward) = self.feed_forward.forward(ctx, &h, batch)?;
        Ok((y, Saved { attention, feed_forward }))
    }

    /// The gradient of `x`, by the `spec` of the layer below.
    pub fn backward(
        &self,
        ctx: &mut Context,
        saved: Saved,
        grad_y: Operand,
        spec: QuantizationSpec,
    ) -> Result<Operand> {
        let h_spec = self.attention.gradient_spec(ctx);
        let grad_h = self.feed_forward.backward(ctx, saved.feed_forward, grad_y, h_spec)?;
        self.attention.backward(ctx, saved.attention, grad_h, spec)
    }
}
