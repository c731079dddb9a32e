//! One row of a table for each token.

use fp8_core::abi::{self, EmbeddingBackward};
use fp8_host::Tensor;

use crate::error::Result;
use crate::layout::Parameter;
use crate::step::Step;

pub(crate) struct Embedding {
    /// `[vocab, width]`.
    pub table: Parameter,
}

impl Embedding {
    pub fn forward(&self, step: &Step, tokens: &Tensor) -> Result<Tensor> {
        let table = step.weight(self.table)?;
        let ([count], [_, width]) = (tokens.dims()?, table.dims()?);
        let y = step.activation(&[count, width])?;
        step.run(abi::Embedding::new(tokens, &table, &y))?;
        Ok(y)
    }

    pub fn backward(&self, step: &mut Step, tokens: &Tensor, grad_y: &Tensor) -> Result<()> {
        step.start_gradient(self.table)?;
        step.run(EmbeddingBackward::new(tokens, grad_y, &step.gradient(self.table)?))
    }
}
