//! LoRA: `U = scale X Aᵀ`, and `U Bᵀ` is added to a linear layer's result. It is never in FP8.
//!
//! The modules that a layer packs each have an adapter or none. Their `A` are packed too, so the input is read once.
//! Those of [stacked](Lora::is_stacked) experts count as one module.
//! Every rank has all of a dense layer's adapter, and uses the part that belongs to its slice of the layer.

use std::ops::Range;

use fp8_core::abi::{Cast, Fill, Gemm, Multiply, ThinBackward};
use fp8_host::{Result, Tensor};

use crate::context::Context;
use crate::mesh::Sharding;
use crate::params::{Axis, Init, Layout, Lora, ParamSpec, Parameter, Role};
use crate::quant::{Operand, OperandId, QuantizationSpec};

pub(super) struct Adapter {
    /// That of the layer.
    weight: Parameter,
    /// `[adapted modules * rank, inputs]`, or a stack of them.
    a: Parameter,
    /// `[their outputs, rank]`, or a stack of them.
    b: Parameter,
    scale: f64,
    modules: Vec<Module>,
}

/// One of the modules that a layer packs.
#[derive(Clone)]
struct Module {
    /// Its columns of the layer's result.
    outputs: Range<usize>,
    /// Its rows of `A` and of `B`, if it is adapted.
    rows: Option<[Range<usize>; 2]>,
}

/// An adapter as this rank computes it for one micro-batch.
pub(super) struct Saved {
    parameters: [Parameter; 2],
    a: Tensor,
    b: Tensor,
    scale: f64,
    /// The columns of `A` that those are.
    inputs: Range<usize>,
    modules: Vec<Module>,
    groups: Option<Tensor>,
    /// `[tokens, adapted modules * rank]`. Without it, the backward pass computes it from the input that it is given.
    pub u: Option<Tensor>,
}

/// The two factors of an adapter's term in a GEMM, which is `left rightᵀ`.
pub(super) type LowRank = [Tensor; 2];

/// A backward pass that has yet to add to the gradients of `A` and `B`.
pub(super) struct Backward {
    saved: Saved,
    /// Absent if the gradient of `B` is complete.
    grad_y: Option<Tensor>,
    /// That of `X Aᵀ`.
    grad_u: Tensor,
}

impl Adapter {
    /// That of the layer with this `weight`, if the layout gives it one. `B` starts as zero, and `A` as in PEFT.
    pub fn new(layout: &mut Layout, weight: Parameter) -> Option<Self> {
        let (spec, Lora { targets, is_stacked, .. }) = (&layout[weight], layout.tuning().lora()?);
        let own = spec.names().find_map(|name| targets.get(name))?;
        let (rank, scale, inputs) = (own.rank, own.scale(), *spec.shape.last()?);
        let experts = (spec.role == Role::Experts).then_some(spec.shape[0]);
        let packed = &spec.parts[..spec.parts.len() / experts.unwrap_or(1)];
        let sharers = if *is_stacked && experts.is_some() { packed.len() } else { 1 };

        let (mut modules, [mut outputs, mut rows_of_a, mut rows_of_b]) = (Vec::new(), [0; 3]);
        for module in packed.chunks(sharers) {
            let (is_adapted, count) = (targets.contains_key(&module[0].0), module.iter().map(|(_, rows)| rows).sum());
            let rows = is_adapted.then(|| [take(&mut rows_of_a, rank), take(&mut rows_of_b, count)]);
            modules.push(Module { outputs: take(&mut outputs, count), rows });
        }
        let parts = |(name, outputs): &(String, usize)| {
            let [a, b] = Lora::names(name);
            ((a, rank), (b, *outputs))
        };
        let (of_a, of_b): (Vec<_>, _) =
            spec.parts.iter().filter(|(name, _)| targets.contains_key(name)).map(parts).unzip();
        let of_a = of_a.into_iter().step_by(sharers).collect();
        let matrix = |parts, columns, init| match experts {
            Some(count) => ParamSpec { role: Role::Adapter, init, ..ParamSpec::experts(count, parts, columns) },
            None => {
                ParamSpec { sharding: Sharding::Replicated, init, ..ParamSpec::matrix(Role::Adapter, parts, columns) }
            }
        };
        let a = layout.add(matrix(of_a, inputs, Init::Uniform((inputs as f32).sqrt().recip())));
        let b = layout.add(matrix(of_b, rank, Init::Constant(0.0)));
        Some(Self { weight, a, b, scale, modules })
    }

    /// `U Bᵀ`, for a layer that several ranks have `sliced` along an axis, or not.
    pub fn forward(&self, ctx: &mut Context, x: &Operand, sliced: Option<Axis>) -> Result<(LowRank, Saved)> {
        let mut plain = |matrix| {
            let spec = QuantizationSpec { identity: Some(OperandId::Weight(matrix)), ..QuantizationSpec::PLAIN };
            ctx.params.operand(matrix, spec)?.by_rows()
        };
        let (b, a, own) = (plain(self.b)?, plain(self.a)?, ctx.params.own_slice(self.weight));
        let inputs = if sliced == Some(Axis::Inputs) { own[0].clone() } else { 0..x.values()?.dims::<2>()?[1] };
        let modules = if sliced == Some(Axis::Outputs) { self.slice_of_modules(own) } else { self.modules.clone() };
        let (a, parameters) = (columns(&a, &inputs)?, [self.a, self.b]);
        let saved = Saved { parameters, a, b, scale: self.scale, inputs, modules, groups: x.groups.clone(), u: None };

        let u = saved.project(ctx, x.values()?)?;
        Ok(([u.clone(), saved.block_diagonal(ctx)?], Saved { u: Some(u), ..saved }))
    }

    /// The modules of a rank that computes one of these `runs` of the outputs of each.
    fn slice_of_modules(&self, runs: Vec<Range<usize>>) -> Vec<Module> {
        let mut outputs = 0;
        let slice = |(whole, run): (&Module, Range<usize>)| {
            let own = |[of_a, of_b]: [Range<usize>; 2]| {
                let first = of_b.start + run.start - whole.outputs.start;
                [of_a, first..first + run.len()]
            };
            Module { rows: whole.rows.clone().map(own), outputs: take(&mut outputs, run.len()) }
        };
        self.modules.iter().zip(runs).map(slice).collect()
    }
}

impl Saved {
    /// `scale x Aᵀ`
    fn project(&self, ctx: &Context, x: &Tensor) -> Result<Tensor> {
        let u = self.room_for_u(ctx, x)?;
        ctx.exec.run(Gemm::new(x, &self.a, &u).groups(self.groups.as_ref()))?;
        self.scaled(ctx, u)
    }

    fn scaled(&self, ctx: &Context, x: Tensor) -> Result<Tensor> {
        if self.scale == 1.0 {
            return Ok(x);
        }
        let scaled = ctx.exec.activation(&x.shape())?;
        ctx.exec.run(Multiply::new(&x, &scaled).factor(self.scale)).map(|()| scaled)
    }

    /// `B` as it meets all of `U`: each module's outputs have zeros for the adapters of the others.
    fn block_diagonal(&self, ctx: &Context) -> Result<Tensor> {
        if let [Module { rows: Some([_, of_b]), .. }] = &self.modules[..] {
            return rows(&self.b, of_b);
        }
        let (mut shape, [_, width, _]) = (self.b.shape(), self.a.view().as_stack());
        shape.splice(shape.len() - 2.., [self.modules.last().map_or(0, |last| last.outputs.end), width as usize]);
        let whole = ctx.exec.activation(&shape)?;
        ctx.exec.run(Fill::new(&whole))?;
        for (outputs, [of_a, of_b]) in self.adapted() {
            ctx.exec.run(Cast::new(&rows(&self.b, of_b)?, &columns(&rows(&whole, outputs)?, of_a)?))?;
        }
        Ok(whole)
    }

    /// `scale G B A`, which is its term of the input's gradient. A dense layer adds `Gᵀ U` to that of `B` in the same pass.
    pub fn backward(self, ctx: &Context, grad_y: &Tensor) -> Result<(LowRank, Backward)> {
        let grad_u = self.room_for_u(ctx, grad_y)?;
        let dense_u = self.u.as_ref().filter(|_| self.groups.is_none());
        for (outputs, [of_a, of_b]) in self.adapted() {
            let (grad_y, b, grad_u) = (columns(grad_y, outputs)?, rows(&self.b, of_b)?, columns(&grad_u, of_a)?);
            if let Some(u) = dense_u {
                let grad_b = rows(&ctx.params.gradient(self.parameters[1])?, of_b)?;
                ctx.exec.run(ThinBackward::new(&grad_y, &columns(u, of_a)?, &b, &grad_u, &grad_b))?;
            } else {
                ctx.exec.run(Gemm::new(&grad_y, &transposed(&b)?, &grad_u).groups(self.groups.as_ref()))?;
            }
        }
        let grad_y = dense_u.is_none().then(|| grad_y.clone());
        let grad_u = self.scaled(ctx, grad_u)?;
        Ok(([grad_u.clone(), transposed(&self.a)?], Backward { saved: self, grad_y, grad_u }))
    }

    fn room_for_u(&self, ctx: &Context, tokens: &Tensor) -> Result<Tensor> {
        let [_, width, _] = self.a.view().as_stack();
        ctx.exec.activation(&[tokens.dims::<2>()?[0], width as usize])
    }

    fn adapted(&self) -> impl Iterator<Item = (&Range<usize>, &[Range<usize>; 2])> {
        self.modules.iter().filter_map(|module| Some((&module.outputs, module.rows.as_ref()?)))
    }
}

impl Backward {
    /// Adds `scale Bᵀ Gᵀ X` to the gradient of `A`, and completes that of `B`.
    pub fn add_to_gradients(self, ctx: &Context, x: &Tensor) -> Result<()> {
        let Self { saved, grad_y, grad_u } = self;
        let [grad_a, grad_b] = saved.parameters.map(|matrix| ctx.params.gradient(matrix));
        let (grad_a, grad_b) = (grad_a?, grad_b?);
        let sum_over_tokens = |left: &Tensor, right: &Tensor, sum: &Tensor| {
            let (left, right) = (transposed(left)?, transposed(right)?);
            ctx.exec.run(Gemm::new(&left, &right, sum).groups(saved.groups.as_ref()).accumulate(true))
        };
        sum_over_tokens(&grad_u, x, &columns(&grad_a, &saved.inputs)?)?;
        let Some(grad_y) = grad_y else { return Ok(()) };
        let u = saved.u.clone().map_or_else(|| saved.project(ctx, x), Ok)?;
        saved.adapted().try_for_each(|(outputs, [of_a, of_b])| {
            sum_over_tokens(&columns(&grad_y, outputs)?, &columns(&u, of_a)?, &rows(&grad_b, of_b)?)
        })
    }
}

/// Adds an adapter's term to a `gemm`.
pub(super) fn with_term<'t>(gemm: Gemm<&'t Tensor>, term: Option<&'t LowRank>) -> Gemm<&'t Tensor> {
    term.map_or(gemm, |[left, right]| gemm.thin_a(left).thin_b(right))
}

/// So many more after `end`, which moves past them.
fn take(end: &mut usize, count: usize) -> Range<usize> {
    *end += count;
    *end - count..*end
}

/// Of a matrix, or of each in a stack.
fn rows(matrices: &Tensor, run: &Range<usize>) -> Result<Tensor> {
    matrices.slice(matrices.shape().len() - 2, run.clone())
}

fn columns(matrices: &Tensor, run: &Range<usize>) -> Result<Tensor> {
    matrices.slice(matrices.shape().len() - 1, run.clone())
}

fn transposed(matrices: &Tensor) -> Result<Tensor> {
    let last = matrices.shape().len() - 1;
    matrices.transpose(last - 1, last)
}
