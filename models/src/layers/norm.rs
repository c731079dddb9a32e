//! `weight * x / sqrt(mean(x²) + epsilon)`

use fp8_core::DType;
use fp8_core::abi::{Outputs, RmsNorm, RmsNormBackward};
use fp8_host::Tensor;

use crate::error::Result;
use crate::layout::{Layout, Parameter};
use crate::operand::{Operand, QuantizationSpec};
use crate::step::Step;

pub(crate) struct Norm {
    weight: Parameter,
    epsilon: f64,
}

pub(crate) struct Saved {
    x: Tensor,
    rstd: Tensor,
}

impl Norm {
    pub fn new(layout: &mut Layout, module: &str, width: usize, epsilon: f32) -> Self {
        Self { weight: layout.vector(format!("{module}.weight"), width), epsilon: epsilon.into() }
    }

    pub fn forward(&self, step: &Step, x: &Tensor, spec: QuantizationSpec) -> Result<(Operand, Saved)> {
        let [tokens, width] = x.dims()?;
        let (weight, rstd) = (step.weight(self.weight)?, step.tensor(DType::F32, &[tokens])?);
        let y = step.produce(RmsNorm::new(x, &weight, &rstd).epsilon(self.epsilon), &[tokens, width], spec)?;
        Ok((y, Saved { x: x.clone(), rstd }))
    }

    /// The gradient of `x`, including `grad_residual`, which reached it past the norm.
    pub fn backward(
        &self,
        step: &Step,
        Saved { x, rstd }: Saved,
        grad_y: Tensor,
        grad_residual: Option<Tensor>,
        spec: QuantizationSpec,
    ) -> Result<Operand> {
        let (weight, grad_weight) = (step.weight(self.weight)?, step.gradient(self.weight)?);
        let op = RmsNormBackward::new(&grad_y, &x, &weight, &rstd, &grad_weight).grad_residual(grad_residual.as_ref());
        step.produce(op, &x.shape(), spec)
    }

    /// Writes the gradient of `x` to `grad_x`, which is part of a wider matrix.
    pub fn backward_into(&self, step: &Step, Saved { x, rstd }: Saved, grad_y: &Tensor, grad_x: &Tensor) -> Result<()> {
        let (weight, grad_weight) = (step.weight(self.weight)?, step.gradient(self.weight)?);
        step.run(RmsNormBackward::new(grad_y, &x, &weight, &rstd, &grad_weight).outputs(Outputs::plain(grad_x)))
    }
}
