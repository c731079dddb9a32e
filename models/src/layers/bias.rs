//! `y + bias`, after a linear layer. It is never in FP8.

use fp8_core::abi::{Add, Fill, Gemm};
use fp8_host::Tensor;

use super::linear::Linear;
use crate::error::Result;
use crate::layout::{Layout, Parameter};
use crate::step::Step;

/// The end of a bias's name in a checkpoint.
pub(crate) const SUFFIX: &str = ".bias";

pub(crate) struct Bias(Parameter);

impl Bias {
    /// One for each module that is packed in `linear`.
    pub fn new(layout: &mut Layout, linear: &Linear) -> Self {
        let parts = layout.rows(linear.weight).iter().map(|(name, rows)| (name.replace(".weight", SUFFIX), *rows));
        Self(layout.vectors(parts.collect()))
    }

    /// Changes `y` in place.
    pub fn forward(&self, step: &Step, y: &Tensor) -> Result<()> {
        let [tokens, width] = y.dims()?;
        step.run(Add::new(y, &step.weight(self.0)?.reshape(&[1, width])?.broadcast(0, tokens)?, y))
    }

    /// Adds the sum of the rows of `grad_y` to the bias's gradient, as their GEMM with ones.
    pub fn backward(&self, step: &Step, grad_y: &Tensor) -> Result<()> {
        let [tokens, width] = grad_y.dims()?;
        let (ones, gradient) = (step.activation(&[1, tokens])?, step.gradient(self.0)?.reshape(&[1, width])?);
        step.run(Fill::new(&ones).value(1.0))?;
        step.run(Gemm::new(&ones, &grad_y.transpose(0, 1)?, &gradient).accumulate(true))
    }
}
