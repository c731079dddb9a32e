//! The bias of a dense linear layer. It is never in FP8.

use std::ops::Range;

use fp8_core::DType;
use fp8_core::abi::{Add, Cast, Fill, Gemm};
use fp8_host::{Result, Tensor};

use crate::context::Context;
use crate::params::{Axis, Layout, ParamSpec, Parameter, Role};

/// Every rank has all of it, and uses the part that belongs to its slice of the layer.
pub(crate) struct Bias {
    pub bias: Parameter,
    outputs: usize,
    /// The layer's weight, if ranks may slice its outputs.
    sliced: Option<Parameter>,
}

impl Bias {
    /// One for each module that is packed in `weight`.
    pub fn new(layout: &mut Layout, weight: Parameter) -> Self {
        let sliced = layout[weight].slicing.filter(|slicing| slicing.axis == Axis::Outputs).map(|_| weight);
        Self { outputs: layout[weight].shape[0], bias: add_bias(layout, weight), sliced }
    }

    /// This rank's part once for each token, as the addend of the layer's GEMM.
    pub fn addend(&self, ctx: &Context, tokens: usize) -> Result<Tensor> {
        self.rows(ctx, tokens, ctx.exec.activations)
    }

    /// Adds it to `y` in a pass of its own, for a GEMM that cannot take it.
    pub fn forward(&self, ctx: &Context, y: &Tensor) -> Result<()> {
        let ([tokens, _], stored) = (y.dims()?, ctx.params.weight(self.bias)?.dtype());
        ctx.exec.run(Add::new(y, &self.rows(ctx, tokens, stored)?, y))
    }

    /// They are all a view of one row.
    fn rows(&self, ctx: &Context, tokens: usize, dtype: DType) -> Result<Tensor> {
        let (mut row, runs) = (ctx.params.weight(self.bias)?, self.runs(ctx));
        if width(&runs) < row.elements() || row.dtype() != dtype {
            let whole = std::mem::replace(&mut row, ctx.exec.tensor(dtype, &[width(&runs)])?);
            for [of_whole, of_part] in runs {
                ctx.exec.run(Cast::new(&whole.slice(0, of_whole)?, &row.slice(0, of_part)?))?;
            }
        }
        row.reshape(&[1, row.elements()])?.broadcast(0, tokens)
    }

    /// If it trains, `sum` is given a vector, and must add the sum of the rows of the layer's gradient to it.
    pub fn backward_with<T>(&self, ctx: &Context, sum: impl FnOnce(Option<&Tensor>) -> Result<T>) -> Result<T> {
        if !ctx.params.trains(self.bias) {
            return sum(None);
        }
        let (whole, runs) = (ctx.params.gradient(self.bias)?, self.runs(ctx));
        if width(&runs) == whole.elements() {
            return sum(Some(&whole));
        }
        let part = ctx.exec.tensor(whole.dtype(), &[width(&runs)])?;
        ctx.exec.run(Fill::new(&part))?;
        let result = sum(Some(&part))?;
        for [of_whole, of_part] in runs {
            let run = whole.slice(0, of_whole)?;
            ctx.exec.run(Add::new(&run, &part.slice(0, of_part)?, &run))?;
        }
        Ok(result)
    }

    /// For a `grad_y` whose producer does not sum its rows: their GEMM with ones does.
    pub fn backward(&self, ctx: &Context, grad_y: &Tensor) -> Result<()> {
        self.backward_with(ctx, |gradient| {
            let (Some(gradient), [tokens, outputs]) = (gradient, grad_y.dims()?) else { return Ok(()) };
            let ones = ctx.exec.activation(&[1, tokens])?;
            ctx.exec.run(Fill::new(&ones).value(1.0))?;
            ctx.exec.run(Gemm::new(&ones, &grad_y.transpose(0, 1)?, &gradient.reshape(&[1, outputs])?).accumulate(true))
        })
    }

    /// Where each run of this rank's outputs lies in the whole bias, and in its part.
    fn runs(&self, ctx: &Context) -> Vec<[Range<usize>; 2]> {
        let (mut end, whole) = (0, || Vec::from_iter(Some(0..self.outputs)));
        let with_place = |run: Range<usize>| {
            end += run.len();
            [run.clone(), end - run.len()..end]
        };
        self.sliced.map_or_else(whole, |weight| ctx.params.own_slice(weight)).into_iter().map(with_place).collect()
    }
}

fn width(runs: &[[Range<usize>; 2]]) -> usize {
    runs.iter().map(|[run, _]| run.len()).sum()
}

/// A vector with a value for each row of `weight`.
pub(super) fn add_bias(layout: &mut Layout, weight: Parameter) -> Parameter {
    let parts = layout[weight].parts.iter().map(|(name, rows)| (name.replace(".weight", ".bias"), *rows));
    layout.add(ParamSpec::vector(Role::Bias, parts.collect(), 0.0))
}
