//! `y + bias`, after a linear layer. It is never in FP8.

use std::ops::Range;

use fp8_core::abi::{Add, Fill, Gemm};
use fp8_host::{Result, Tensor};

use crate::context::Context;
use crate::params::{Axis, Layout, ParamSpec, Parameter, Role};

/// Every rank has all of it, and uses the part that belongs to its slice of the layer.
pub(crate) struct Bias {
    pub bias: Parameter,
    /// The layer's weight, if ranks may slice its outputs.
    sliced: Option<Parameter>,
}

impl Bias {
    /// One for each module that is packed in `weight`.
    pub fn new(layout: &mut Layout, weight: Parameter) -> Self {
        let sliced = layout[weight].slicing.filter(|slicing| slicing.axis == Axis::Outputs).map(|_| weight);
        Self { bias: add_bias(layout, weight), sliced }
    }

    /// Changes `y` in place.
    pub fn forward(&self, ctx: &Context, y: &Tensor) -> Result<()> {
        let [tokens, _] = y.dims()?;
        let add = |[y, bias]: [Tensor; 2]| ctx.exec.run(Add::new(&y, &bias.broadcast(0, tokens)?, &y));
        self.runs(ctx, y, &ctx.params.weight(self.bias)?)?.into_iter().try_for_each(add)
    }

    /// Adds the sum of the rows of `grad_y` to the bias's gradient, as their GEMM with ones.
    pub fn backward(&self, ctx: &Context, grad_y: &Tensor) -> Result<()> {
        if !ctx.params.trains(self.bias) {
            return Ok(());
        }
        let ones = ctx.exec.activation(&[1, grad_y.dims::<2>()?[0]])?;
        ctx.exec.run(Fill::new(&ones).value(1.0))?;
        let sum = |[grad_y, gradient]: [Tensor; 2]| {
            ctx.exec.run(Gemm::new(&ones, &grad_y.transpose(0, 1)?, &gradient).accumulate(true))
        };
        self.runs(ctx, grad_y, &ctx.params.gradient(self.bias)?)?.into_iter().try_for_each(sum)
    }

    /// Each run of the columns of `y`, with that of a `vector` like the bias as a row.
    fn runs(&self, ctx: &Context, y: &Tensor, vector: &Tensor) -> Result<Vec<[Tensor; 2]>> {
        let mut end = 0;
        let pair = |outputs: Range<usize>| {
            end += outputs.len();
            Ok([y.slice(1, end - outputs.len()..end)?, vector.slice(0, outputs.clone())?.reshape(&[1, outputs.len()])?])
        };
        let whole = || Vec::from_iter(Some(0..vector.elements()));
        self.sliced.map_or_else(whole, |weight| ctx.params.own_slice(weight)).into_iter().map(pair).collect()
    }
}

/// A vector with a value for each row of `weight`.
pub(super) fn add_bias(layout: &mut Layout, weight: Parameter) -> Parameter {
    let parts = layout[weight].parts.iter().map(|(name, rows)| (name.replace(".weight", ".bias"), *rows));
    layout.add(ParamSpec::vector(Role::Bias, parts.collect(), 0.0))
}
