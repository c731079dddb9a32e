//! `y + bias`, after a linear layer. It is never in FP8.

use fp8_core::abi::{Add, Fill, Gemm};
use fp8_host::{Result, Tensor};

use super::linear::Linear;
use crate::context::Context;
use crate::params::{Layout, ParamSpec, Parameter, Role};

pub(crate) struct Bias(Parameter);

impl Bias {
    /// One for each module that is packed in `linear`.
    pub fn new(layout: &mut Layout, linear: &Linear) -> Self {
        let parts = layout[linear.weight].parts.iter().map(|(name, rows)| (name.replace(".weight", ".bias"), *rows));
        Self(layout.add(ParamSpec::vector(Role::Bias, parts.collect(), 0.0)))
    }

    /// Changes `y` in place.
    pub fn forward(&self, ctx: &Context, y: &Tensor) -> Result<()> {
        let [tokens, width] = y.dims()?;
        ctx.exec.run(Add::new(y, &ctx.params.weight(self.0)?.reshape(&[1, width])?.broadcast(0, tokens)?, y))
    }

    /// Adds the sum of the rows of `grad_y` to the bias's gradient, as their GEMM with ones.
    pub fn backward(&self, ctx: &Context, grad_y: &Tensor) -> Result<()> {
        let [tokens, width] = grad_y.dims()?;
        let (ones, gradient) = (ctx.exec.activation(&[1, tokens])?, ctx.params.gradient(self.0)?.reshape(&[1, width])?);
        ctx.exec.run(Fill::new(&ones).value(1.0))?;
        ctx.exec.run(Gemm::new(&ones, &grad_y.transpose(0, 1)?, &gradient).accumulate(true))
    }
}
