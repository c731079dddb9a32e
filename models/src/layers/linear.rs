//! `Y = X Wᵀ`: the only layer that knows recipes.

use fp8_core::abi::Gemm;
use fp8_core::{Product, Quantization};
use fp8_host::Tensor;

use crate::error::Result;
use crate::layout::{Layout, Parameter};
use crate::operand::{Forms, Identity, Operand};
use crate::step::Step;

pub(crate) struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Parameter,
}

/// The input, in the one form that the weight gradient reads.
pub(crate) struct Saved(Operand);

impl Linear {
    /// Packs the modules `prefix.name`, each with its number of outputs, into one.
    pub fn new(layout: &mut Layout, prefix: &str, modules: &[(&str, usize)], inputs: usize) -> Self {
        let parts = modules.iter().map(|&(name, outputs)| (format!("{prefix}.{name}.weight"), outputs));
        Self { weight: layout.matrix(parts.collect(), inputs) }
    }

    pub fn input_forms(&self, step: &Step) -> Forms {
        let products = step.recipe().products();
        forms(step, Identity::Input(self.weight), left(products.forward), right(products.weight_gradient))
    }

    pub fn gradient_forms(&self, step: &Step) -> Forms {
        let products = step.recipe().products();
        forms(step, Identity::Gradient(self.weight), left(products.input_gradient), left(products.weight_gradient))
    }

    fn weight_operand(&self, step: &mut Step) -> Result<Operand> {
        let products = step.recipe().products();
        let forms = forms(step, Identity::Weight(self.weight), right(products.forward), right(products.input_gradient));
        step.weight_operand(self.weight, forms)
    }

    /// `x Wᵀ + residual`
    pub fn forward(&self, step: &mut Step, x: Operand, residual: Option<&Tensor>) -> Result<(Tensor, Saved)> {
        let (rows, weight) = (x.by_rows()?, self.weight_operand(step)?.by_rows()?);
        let fast = step.recipe().products().forward.is_some_and(|product| product.fast_accumulation);
        let y = product_of(step, &rows, &weight)?;
        step.run(Gemm::new(&rows, &weight, &y).addend(residual).fast_accumulation(fast))?;
        Ok((y, Saved(x.keep_columns())))
    }

    /// Adds `Gᵀ X` to the weight's gradient, and returns `G W`.
    pub fn backward(&self, step: &mut Step, Saved(x): Saved, grad_y: Operand) -> Result<Tensor> {
        let grad_weight = step.gradient(self.weight)?;
        step.run(Gemm::new(&grad_y.by_columns()?, &x.by_columns()?, &grad_weight).accumulate(true))?;
        drop(x);
        let (grad_y, weight) = (grad_y.by_rows()?, self.weight_operand(step)?.by_columns()?);
        let grad_x = product_of(step, &grad_y, &weight)?;
        step.run(Gemm::new(&grad_y, &weight, &grad_x))?;
        Ok(grad_x)
    }
}

/// Room for `a bᵀ`.
fn product_of(step: &Step, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let ([m, _], [n, _]) = (a.dims()?, b.dims()?);
    step.activation(&[m, n])
}

fn left(product: Option<Product>) -> Option<Quantization> {
    product.map(|product| product.a)
}

fn right(product: Option<Product>) -> Option<Quantization> {
    product.map(|product| product.b)
}

/// Only the backward pass reads an operand by columns. A product that is not quantized reads the plain values.
fn forms(step: &Step, identity: Identity, rows: Option<Quantization>, columns: Option<Quantization>) -> Forms {
    let training = step.is_training();
    Forms {
        plain: rows.is_none() || training && columns.is_none(),
        rows,
        transposed: columns.filter(|_| training),
        identity: Some(identity),
    }
}
