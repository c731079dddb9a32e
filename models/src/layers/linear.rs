//! `Y = X Wᵀ`: the only layer that knows recipes.

use fp8_core::abi::Gemm;
use fp8_core::{Product, Products, Quantization, Scaling, Unit};
use fp8_host::Tensor;

use crate::error::Result;
use crate::layout::{Layout, Parameter};
use crate::operand::{Operand, OperandId, QuantizationSpec};
use crate::step::{KeptWeight, Step};

pub(crate) struct Linear {
    /// `[outputs, inputs]`, or a stack of them.
    pub weight: Parameter,
    /// It has a matrix for each expert, and its rows come in their groups.
    pub stacked: bool,
}

/// The operands, each only as the backward pass reads it.
pub(crate) struct Saved {
    x: Operand,
    weight: KeptWeight,
}

impl Saved {
    /// The same with another input, for a layer that recomputes it.
    pub fn with_input(mut self, x: Operand) -> Self {
        self.x = x;
        self
    }

    /// `G W + addend`
    pub fn input_gradient(self, step: &Step, grad_y: &Operand, addend: Option<&Tensor>) -> Result<Tensor> {
        PendingGemm::new(step, grad_y, step.weight_by_columns(self.weight)?, false)?.run(step, addend)
    }
}

/// `tokens weightᵀ`, which has its room and has not run.
pub(crate) struct PendingGemm {
    tokens: Tensor,
    weight: Tensor,
    groups: Option<Tensor>,
    fast: bool,
    out: Tensor,
}

impl PendingGemm {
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

    pub fn input_spec(&self, step: &Step) -> QuantizationSpec {
        let Products { forward, weight_gradient, .. } = self.gemms(step);
        self.token_spec(step, OperandId::Input(self.weight), left(forward), right(weight_gradient))
    }

    pub fn gradient_spec(&self, step: &Step) -> QuantizationSpec {
        let Products { input_gradient, weight_gradient, .. } = self.gemms(step);
        self.token_spec(step, OperandId::Gradient(self.weight), left(input_gradient), left(weight_gradient))
    }

    /// `x Wᵀ + residual`
    pub fn forward(&self, step: &mut Step, x: Operand, residual: Option<&Tensor>) -> Result<(Tensor, Saved)> {
        let (matmul, saved) = self.matmul(step, x)?;
        Ok((matmul.run(step, residual)?, saved))
    }

    /// `x Wᵀ`, for a caller that runs it with an epilogue.
    pub fn matmul(&self, step: &mut Step, x: Operand) -> Result<(PendingGemm, Saved)> {
        let Products { forward, input_gradient, .. } = self.gemms(step);
        let spec = spec(step, OperandId::Weight(self.weight), right(forward), right(input_gradient));
        let weight = step.weight_operand(self.weight, spec)?;
        let fast = forward.is_some_and(|matmul| matmul.fast_accumulation);
        let matmul = PendingGemm::new(step, &x, weight.by_rows()?, fast)?;
        Ok((matmul, Saved { x: x.keep_columns(), weight: step.keep_weight(self.weight, weight, spec) }))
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

    fn gemms(&self, step: &Step) -> Products {
        step.recipe_of(self.weight).products()
    }

    /// The spec of a matrix with a row for each token. No scale spans two experts' tokens.
    fn token_spec(
        &self,
        step: &Step,
        identity: OperandId,
        rows: Option<Quantization>,
        columns: Option<Quantization>,
    ) -> QuantizationSpec {
        if !self.stacked {
            return spec(step, identity, rows, columns);
        }
        let with_unit =
            |how: Quantization, unit: Unit| Quantization { scaling: Scaling { unit, ..how.scaling }, ..how };
        let rows = rows.map(|how| with_unit(how, how.scaling.unit.within_group()));
        let columns = columns.map(|how| with_unit(how, how.scaling.unit.transposed().within_group().transposed()));
        spec(step, identity, rows, columns)
    }
}

fn parts(prefix: &str, modules: &[(&str, usize)]) -> Vec<(String, usize)> {
    modules.iter().map(|&(name, outputs)| (format!("{prefix}.{name}.weight"), outputs)).collect()
}

fn left(matmul: Option<Product>) -> Option<Quantization> {
    matmul.map(|matmul| matmul.a)
}

fn right(matmul: Option<Product>) -> Option<Quantization> {
    matmul.map(|matmul| matmul.b)
}

/// Only the backward pass reads an operand by columns. A GEMM that is not quantized reads the plain values.
fn spec(
    step: &Step,
    identity: OperandId,
    rows: Option<Quantization>,
    columns: Option<Quantization>,
) -> QuantizationSpec {
    let training = step.is_training();
    QuantizationSpec {
        plain: rows.is_none() || training && columns.is_none(),
        rows,
        transposed: columns.filter(|_| training),
        identity: Some(identity),
    }
}
