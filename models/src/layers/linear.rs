//! `Y = X Wᵀ`: the only layer that knows recipes.

use fp8_core::abi::Gemm;
use fp8_core::{Product, Products, Quantization, Scaling, Unit};
use fp8_host::Tensor;

use crate::error::Result;
use crate::layout::{Layout, Parameter};
use crate::operand::{Forms, Identity, Operand};
use crate::step::{KeptWeight, Step};

pub(crate) struct Linear {
    /// `[outputs, inputs]`, or a stack of them.
    pub weight: Parameter,
    /// It has a matrix for each expert, and its rows come in their groups.
    pub stacked: bool,
}

/// The operands, each in the one form that the backward pass reads.
pub(crate) struct Saved {
    x: Operand,
    weight: KeptWeight,
}

impl Saved {
    /// The same with another input, for a layer that makes it anew.
    pub fn with_input(mut self, x: Operand) -> Self {
        self.x = x;
        self
    }

    /// `G W + addend`
    pub fn input_gradient(self, step: &Step, grad_y: &Operand, addend: Option<&Tensor>) -> Result<Tensor> {
        Pending::new(step, grad_y, step.weight_by_columns(self.weight)?, false)?.run(step, addend)
    }
}

/// `tokens weightᵀ`, which has its room and has not run.
pub(crate) struct Pending {
    tokens: Tensor,
    weight: Tensor,
    groups: Option<Tensor>,
    fast: bool,
    out: Tensor,
}

impl Pending {
    fn new(step: &Step, tokens: &Operand, weight: Tensor, fast: bool) -> Result<Self> {
        let rows = tokens.by_rows()?;
        let ([m, _], [_, n, _]) = (rows.dims()?, weight.view().as_stack());
        Ok(Self { out: step.activation(&[m, n as usize])?, tokens: rows, weight, groups: tokens.groups.clone(), fast })
    }

    pub fn op(&self) -> Gemm<&Tensor> {
        Gemm::new(&self.tokens, &self.weight, &self.out).groups(self.groups.as_ref()).fast_accumulation(self.fast)
    }

    /// Frees the operands.
    pub fn into_out(self) -> Tensor {
        self.out
    }

    fn run(self, step: &Step, addend: Option<&Tensor>) -> Result<Tensor> {
        step.run(self.op().addend(addend))?;
        Ok(self.into_out())
    }
}

impl Linear {
    /// Packs the modules `prefix.name`, each with its number of outputs, into one.
    pub fn new(layout: &mut Layout, prefix: &str, modules: &[(&str, usize)], inputs: usize) -> Self {
        Self { weight: layout.matrix(parts(prefix, modules), inputs), stacked: false }
    }

    /// The same for each of `count` experts, whose modules are `prefix.number.name`.
    pub fn stack(layout: &mut Layout, prefix: &str, count: usize, modules: &[(&str, usize)], inputs: usize) -> Self {
        let parts = (0..count).flat_map(|expert| parts(&format!("{prefix}.{expert}"), modules));
        Self { weight: layout.stack(count, parts.collect(), inputs), stacked: true }
    }

    pub fn input_forms(&self, step: &Step) -> Forms {
        let Products { forward, weight_gradient, .. } = self.products(step);
        self.token_forms(step, Identity::Input(self.weight), left(forward), right(weight_gradient))
    }

    pub fn gradient_forms(&self, step: &Step) -> Forms {
        let Products { input_gradient, weight_gradient, .. } = self.products(step);
        self.token_forms(step, Identity::Gradient(self.weight), left(input_gradient), left(weight_gradient))
    }

    /// `x Wᵀ + residual`
    pub fn forward(&self, step: &mut Step, x: Operand, residual: Option<&Tensor>) -> Result<(Tensor, Saved)> {
        let (product, saved) = self.product(step, x)?;
        Ok((product.run(step, residual)?, saved))
    }

    /// `x Wᵀ`, for a caller that runs it with an epilogue.
    pub fn product(&self, step: &mut Step, x: Operand) -> Result<(Pending, Saved)> {
        let Products { forward, input_gradient, .. } = self.products(step);
        let forms = forms(step, Identity::Weight(self.weight), right(forward), right(input_gradient));
        let weight = step.weight_operand(self.weight, forms)?;
        let fast = forward.is_some_and(|product| product.fast_accumulation);
        let product = Pending::new(step, &x, weight.by_rows()?, fast)?;
        Ok((product, Saved { x: x.keep_columns(), weight: step.keep_weight(self.weight, weight, forms) }))
    }

    /// Adds `Gᵀ X` to the weight's gradient, and returns `G W + addend`.
    pub fn backward(&self, step: &mut Step, saved: Saved, grad_y: Operand, addend: Option<&Tensor>) -> Result<Tensor> {
        self.add_to_gradient(step, &saved.x.by_columns()?, &grad_y)?;
        saved.with_input(Operand::default()).input_gradient(step, &grad_y.keep_rows(), addend)
    }

    /// Adds `Gᵀ X` to the weight's gradient.
    pub fn add_to_gradient(&self, step: &mut Step, x_by_columns: &Tensor, grad_y: &Operand) -> Result<()> {
        step.add_to_gradient(self.weight, &grad_y.by_columns()?, x_by_columns, grad_y.groups.as_ref())
    }

    fn products(&self, step: &Step) -> Products {
        step.recipe_of(self.weight).products()
    }

    /// The forms of a matrix with a row for each token. No scale spans two experts' tokens.
    fn token_forms(
        &self,
        step: &Step,
        identity: Identity,
        rows: Option<Quantization>,
        columns: Option<Quantization>,
    ) -> Forms {
        if !self.stacked {
            return forms(step, identity, rows, columns);
        }
        let with_unit =
            |how: Quantization, unit: Unit| Quantization { scaling: Scaling { unit, ..how.scaling }, ..how };
        let rows = rows.map(|how| with_unit(how, how.scaling.unit.within_group()));
        let columns = columns.map(|how| with_unit(how, how.scaling.unit.transposed().within_group().transposed()));
        forms(step, identity, rows, columns)
    }
}

fn parts(prefix: &str, modules: &[(&str, usize)]) -> Vec<(String, usize)> {
    modules.iter().map(|&(name, outputs)| (format!("{prefix}.{name}.weight"), outputs)).collect()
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
