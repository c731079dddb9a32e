//! `gain * x / sqrt(mean(x²) + epsilon)`

use fp8_core::DType;
use fp8_core::abi::{Add, Fill, Outputs, RmsNorm, RmsNormBackward};
use fp8_host::{Result, Tensor};

use super::spec::NormSpec;
use crate::context::Context;
use crate::params::{Layout, ParamSpec, Parameter, Role};
use crate::quant::{Operand, QuantizationSpec};

/// What a norm multiplies by: its weight, or one more than that.
pub(super) struct Gain {
    pub weight: Parameter,
    zero_centered: bool,
}

impl Gain {
    pub fn new(layout: &mut Layout, parts: Vec<(String, usize)>, NormSpec { zero_centered, .. }: NormSpec) -> Self {
        let weight = layout.add(ParamSpec::vector(Role::Norm, parts, if zero_centered { 0.0 } else { 1.0 }));
        Self { weight, zero_centered }
    }

    pub fn values(&self, ctx: &Context) -> Result<Tensor> {
        let weight = ctx.params.weight(self.weight)?;
        if !self.zero_centered {
            return Ok(weight);
        }
        // BF16 would round small weights away.
        let gain = ctx.exec.tensor(DType::F32, &weight.shape())?;
        ctx.exec.run(Fill::new(&gain).value(1.0))?;
        ctx.exec.run(Add::new(&gain, &weight, &gain)).map(|()| gain)
    }
}

pub(crate) struct Norm {
    gain: Gain,
    epsilon: f64,
}

pub(crate) struct Saved {
    x: Tensor,
    rstd: Tensor,
}

impl Norm {
    pub fn new(layout: &mut Layout, module: &str, width: usize, spec: NormSpec) -> Self {
        Self { gain: Gain::new(layout, vec![(format!("{module}.weight"), width)], spec), epsilon: spec.epsilon.into() }
    }

    pub fn forward(&self, ctx: &Context, x: &Tensor, spec: QuantizationSpec) -> Result<(Operand, Saved)> {
        let [tokens, width] = x.dims()?;
        let (weight, rstd) = (self.gain.values(ctx)?, ctx.exec.tensor(DType::F32, &[tokens])?);
        let y = ctx.exec.produce(RmsNorm::new(x, &weight, &rstd).epsilon(self.epsilon), &[tokens, width], spec)?;
        Ok((y, Saved { x: x.clone(), rstd }))
    }

    /// Writes the result to `y`, which is part of a wider matrix.
    pub fn forward_into(&self, ctx: &Context, x: &Tensor, y: &Tensor) -> Result<Saved> {
        let (weight, rstd) = (self.gain.values(ctx)?, ctx.exec.tensor(DType::F32, &[x.dims::<2>()?[0]])?);
        ctx.exec.run(RmsNorm::new(x, &weight, &rstd).epsilon(self.epsilon).outputs(Outputs::plain(y)))?;
        Ok(Saved { x: x.clone(), rstd })
    }

    /// The gradient of `x`, including `grad_residual`, which reached it past the norm.
    pub fn backward(
        &self,
        ctx: &Context,
        Saved { x, rstd }: Saved,
        grad_y: Tensor,
        grad_residual: Option<Tensor>,
        spec: QuantizationSpec,
    ) -> Result<Operand> {
        let (weight, grad_weight) = (self.gain.values(ctx)?, ctx.params.gradient_or_scratch(self.gain.weight)?);
        let op = RmsNormBackward::new(&grad_y, &x, &weight, &rstd, &grad_weight).grad_residual(grad_residual.as_ref());
        ctx.exec.produce(op, &x.shape(), spec)
    }

    /// Writes the gradient of `x` to `grad_x`, which is part of a wider matrix.
    pub fn backward_into(
        &self,
        ctx: &Context,
        Saved { x, rstd }: Saved,
        grad_y: &Tensor,
        grad_x: &Tensor,
    ) -> Result<()> {
        let (weight, grad_weight) = (self.gain.values(ctx)?, ctx.params.gradient_or_scratch(self.gain.weight)?);
        ctx.exec.run(RmsNormBackward::new(grad_y, &x, &weight, &rstd, &grad_weight).outputs(Outputs::plain(grad_x)))
    }
}
