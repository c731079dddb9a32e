//! What layers are given to work with: buffers, weights, gradients and a queue of ops.

use std::collections::HashMap;

use fp8_core::abi::{Cast, Op, Outputs, Quantize};
use fp8_core::{DType, Quantization, Recipe};
use fp8_host::{Stream, Tensor};

use crate::delayed::Amaxes;
use crate::error::{Error, Result};
use crate::layout::{Layout, Parameter};
use crate::operand::{Forms, Operand};

/// A stretch of work in which the weights do not change: a training step, an evaluation, or a generation.
pub(crate) struct Step<'a> {
    stream: &'a Stream,
    recipe: Recipe,
    layout: &'a Layout,
    weights: &'a Tensor,
    gradients: Option<&'a Tensor>,
    amaxes: Option<Amaxes<'a>>,
    /// Weights in the forms that products read, made at their first use.
    prepared: HashMap<Parameter, Operand>,
}

impl<'a> Step<'a> {
    /// A step without a backward pass.
    pub fn new(stream: &'a Stream, recipe: Recipe, layout: &'a Layout, weights: &'a Tensor) -> Self {
        Self { stream, recipe, layout, weights, gradients: None, amaxes: None, prepared: HashMap::new() }
    }

    /// The same step with a backward pass, which adds to the flat buffer `gradients`.
    pub fn training(self, gradients: &'a Tensor, amaxes: Option<Amaxes<'a>>) -> Self {
        Self { gradients: Some(gradients), amaxes, ..self }
    }

    pub fn is_training(&self) -> bool {
        self.gradients.is_some()
    }

    pub fn recipe(&self) -> Recipe {
        self.recipe
    }

    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    pub fn run<'t>(&self, op: impl Into<Op<&'t Tensor>>) -> Result<()> {
        Ok(self.stream.run(op)?)
    }

    /// A new tensor, whose contents are unspecified.
    pub fn tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Ok(self.stream.device().tensor(dtype, shape)?)
    }

    /// A new tensor of the type that values have between ops.
    pub fn activation(&self, shape: &[usize]) -> Result<Tensor> {
        self.tensor(self.recipe.activations(), shape)
    }

    /// A parameter, in the precision of the state.
    pub fn weight(&self, parameter: Parameter) -> Result<Tensor> {
        self.layout.view(self.weights, parameter)
    }

    /// Where a parameter's gradient is summed.
    pub fn gradient(&self, parameter: Parameter) -> Result<Tensor> {
        let gradients = self.gradients.ok_or_else(|| Error::Run("a backward pass ran outside training".into()))?;
        self.layout.view(gradients, parameter)
    }

    /// A matrix of weights, ready for products. It is prepared once, however many micro-batches use it.
    pub fn weight_operand(&mut self, parameter: Parameter, forms: Forms) -> Result<Operand> {
        if let Some(operand) = self.prepared.get(&parameter) {
            return Ok(operand.clone());
        }
        let mut weight = self.weight(parameter)?;
        if forms.plain && weight.dtype() != self.recipe.activations() {
            let cast = self.activation(&weight.shape())?;
            self.run(Cast::new(&weight, &cast))?;
            weight = cast;
        }
        let operand = self.operand(&weight, forms)?;
        self.prepared.insert(parameter, operand.clone());
        Ok(operand)
    }

    /// A matrix that exists already, in `forms`.
    pub fn operand(&self, values: &Tensor, forms: Forms) -> Result<Operand> {
        let images = match forms.has_images() {
            true => self.produce(Quantize::new(values), values.dims()?, Forms { plain: false, ..forms })?,
            false => Operand::default(),
        };
        Ok(Operand { plain: forms.plain.then(|| values.clone()), ..images })
    }

    /// Runs an op whose result is a matrix of `shape`, and has it write that result straight to `forms`.
    pub fn produce<'t>(&self, op: impl Into<Op<&'t Tensor>>, [m, n]: [usize; 2], forms: Forms) -> Result<Operand> {
        let device = self.stream.device();
        let image = |how: Quantization, shape: [usize; 2]| {
            device.quantized(how.role.format(device.info().flavor), &shape, how.scaling)
        };
        // What the backward pass keeps comes first, so that it leaves no hole below itself.
        let result = Operand {
            transposed: forms.transposed.map(|how| image(how, [n, m])).transpose()?,
            rows: forms.rows.map(|how| image(how, [m, n])).transpose()?,
            plain: forms.plain.then(|| self.activation(&[m, n])).transpose()?,
        };
        let (fixed_amax, seen_amax) = match (&self.amaxes, forms.identity) {
            (Some(amaxes), Some(identity)) => amaxes.of(identity)?,
            _ => (None, None),
        };
        self.run(op.into().with_outputs(Outputs {
            plain: result.plain.as_ref(),
            rows: result.rows.as_ref(),
            transposed: result.transposed.as_ref(),
            fixed_amax: fixed_amax.as_ref(),
            seen_amax: seen_amax.as_ref(),
        }))?;
        Ok(result)
    }
}
