//! `Y = X Wᵀ`: the only layer of a block that knows recipes, adapters and tensor parallelism.

use fp8_core::abi::Gemm;
use fp8_core::{Product, Products, Quantization};
use fp8_host::{Ranks, Result, Tensor};

use super::adapter::{self, Adapter, LowRank};
use crate::context::{Context, KeptWeight};
use crate::exec::Consumer;
use crate::parallel::tensor_parallel::{all_gather, reduce_scatter, spec_before_gathering};
use crate::params::{Axis, Layout, ParamSpec, Parameter, Role, Slicing};
use crate::quant::{Operand, OperandId, QuantizationSpec, Trained};

pub(crate) struct Linear {
    /// `[outputs, inputs]`, or a stack of them.
    pub weight: Parameter,
    adapter: Option<Adapter>,
    /// What tensor parallelism slices.
    sliced: Option<Axis>,
}

/// The operands, each only as the backward pass reads it.
pub(crate) struct Saved {
    /// Absent if nothing of the layer trains.
    x: Option<Operand>,
    pub weights: SavedWeights,
}

/// All of those but the input.
pub(crate) struct SavedWeights {
    weight: KeptWeight,
    adapter: Option<adapter::Saved>,
}

impl SavedWeights {
    /// For a backward pass that is given the input with a factor on each row, which is then not the forward pass's.
    pub fn forget_input(&mut self) {
        self.adapter.iter_mut().for_each(|adapter| adapter.u = None);
    }
}

/// `tokens weightᵀ + low_rank + bias`, which has its room and has not run.
pub(crate) struct PendingGemm {
    tokens: Tensor,
    weight: Tensor,
    low_rank: Option<LowRank>,
    /// The operands of a GEMM that gives each row its bias.
    pub bias: Option<[Tensor; 2]>,
    groups: Option<Tensor>,
    fast: bool,
    out: Tensor,
}

impl PendingGemm {
    fn new(ctx: &Context, tokens: &Operand, weight: Tensor, low_rank: Option<LowRank>, fast: bool) -> Result<Self> {
        let rows = tokens.by_rows()?;
        let ([m, _], [_, n, _]) = (rows.dims()?, weight.view().as_stack());
        Ok(Self {
            out: ctx.exec.activation(&[m, n as usize])?,
            tokens: rows,
            weight,
            low_rank,
            bias: None,
            groups: tokens.groups.clone(),
            fast,
        })
    }

    /// The GEMM that is left. It takes one thin term, so with two the bias is written first.
    pub fn start(&self, ctx: &Context) -> Result<Gemm<&Tensor>> {
        let mut terms = self.low_rank.iter().chain(&self.bias);
        let (thin, first) = (terms.next(), terms.next());
        first.map_or(Ok(()), |[a, b]| ctx.exec.run(Gemm::new(a, b, &self.out).groups(self.groups.as_ref())))?;
        let gemm = Gemm::new(&self.tokens, &self.weight, &self.out).groups(self.groups.as_ref());
        Ok(adapter::with_term(gemm, thin).fast_accumulation(self.fast).accumulate(first.is_some()))
    }

    /// Runs it, and sums it over the `ranks` that each have a slice of what it sums.
    fn run(self, ctx: &Context, ranks: &Ranks, addend: Option<&Tensor>) -> Result<Tensor> {
        let gemm = self.start(ctx)?;
        if ranks.count() > 1 {
            ctx.exec.run(gemm)?;
            return reduce_scatter(&ctx.exec, ranks, { self }.out, addend);
        }
        ctx.exec.run(gemm.addend(addend))?;
        Ok(self.out)
    }
}

/// What each GEMM of a backward pass reads, until it has run.
pub(crate) struct BackwardGemms<'c, 'a> {
    ctx: &'c mut Context<'a>,
    /// Those that each have a slice of the outputs.
    ranks: Ranks,
    dgrad: Option<(KeptWeight, Operand, Option<LowRank>)>,
    /// Absent if nothing of the layer trains.
    wgrad: Option<Wgrad>,
}

enum Wgrad {
    Weight(Parameter, Box<Operand>),
    Adapter(Box<adapter::Backward>),
}

impl BackwardGemms<'_, '_> {
    /// `G W + addend` (dgrad)
    fn input_gradient_plus(&mut self, addend: Option<&Tensor>) -> Result<Tensor> {
        let (weight, grad_y, low_rank) = self.dgrad.take().expect("each GEMM runs once");
        let gemm = PendingGemm::new(self.ctx, &grad_y, self.ctx.params.by_columns(weight)?, low_rank, false)?;
        gemm.run(self.ctx, &self.ranks, addend)
    }
}

impl Consumer for BackwardGemms<'_, '_> {
    fn input_gradient(&mut self) -> Result<Tensor> {
        self.input_gradient_plus(None)
    }

    /// Adds `Gᵀ X` to the weight's gradient (wgrad), or else sums those of its adapter.
    fn weight_gradient(&mut self, x_by_columns: Tensor) -> Result<()> {
        match self.wgrad.take().expect("each GEMM runs once") {
            Wgrad::Weight(weight, grad_y) => {
                self.ctx.params.add_to_gradient(weight, &grad_y.by_columns()?, &x_by_columns, grad_y.groups.as_ref())
            }
            Wgrad::Adapter(adapter) => adapter.add_to_gradients(self.ctx, &x_by_columns.transpose(0, 1)?),
        }
    }
}

impl Linear {
    /// Packs the modules `prefix.name`, each with its number of outputs, into one.
    pub fn new(layout: &mut Layout, prefix: &str, modules: &[(&str, usize)], inputs: usize) -> Self {
        Self::sliced(layout, prefix, modules, inputs, None)
    }

    /// The same for a layer that tensor parallelism may slice. One that is sliced along its outputs gives results for the
    /// tokens of all tensor-parallel ranks, and one that is sliced along its inputs takes those.
    pub fn sliced(
        layout: &mut Layout,
        prefix: &str,
        modules: &[(&str, usize)],
        inputs: usize,
        slicing: Option<Slicing>,
    ) -> Self {
        let weight =
            layout.add(ParamSpec { slicing, ..ParamSpec::matrix(Role::Linear, parts(prefix, modules), inputs) });
        Self { weight, adapter: Adapter::new(layout, weight), sliced: slicing.map(|slicing| slicing.axis) }
    }

    /// The same for each of `count` experts, whose modules are `prefix.number.name`.
    pub fn stack(layout: &mut Layout, prefix: &str, count: usize, modules: &[(&str, usize)], inputs: usize) -> Self {
        let parts = (0..count).flat_map(|expert| parts(&format!("{prefix}.{expert}"), modules));
        let weight = layout.add(ParamSpec::experts(count, parts.collect(), inputs));
        Self { weight, adapter: Adapter::new(layout, weight), sliced: None }
    }

    pub fn input_spec(&self, ctx: &Context) -> QuantizationSpec {
        spec_before_gathering(&self.slicing(ctx, Axis::Outputs), self.gemm_input_spec(ctx))
    }

    pub fn gradient_spec(&self, ctx: &Context) -> QuantizationSpec {
        spec_before_gathering(&self.slicing(ctx, Axis::Inputs), self.gemm_gradient_spec(ctx))
    }

    /// `x Wᵀ + addend`
    pub fn forward(&self, ctx: &mut Context, x: Operand, addend: Option<&Tensor>) -> Result<(Tensor, Saved)> {
        let (matmul, saved) = self.matmul(ctx, x)?;
        Ok((matmul.run(ctx, &self.slicing(ctx, Axis::Inputs), addend)?, saved))
    }

    /// `x Wᵀ`, for a caller that runs it with an epilogue.
    pub fn matmul(&self, ctx: &mut Context, x: Operand) -> Result<(PendingGemm, Saved)> {
        let x = all_gather(&ctx.exec, &self.slicing(ctx, Axis::Outputs), x, self.gemm_input_spec(ctx))?;
        let sliced = self.sliced.filter(|_| ctx.mesh().tensor.count() > 1);
        let (low_rank, adapter) = self.adapter.as_ref().map(|own| own.forward(ctx, &x, sliced)).transpose()?.unzip();
        let Products { forward, input_gradient, .. } = ctx.params.gemms_of(self.weight);
        let spec = spec(ctx, OperandId::Weight(self.weight), right(forward), right(input_gradient));
        let weight = ctx.params.operand(self.weight, spec)?;
        let fast = forward.is_some_and(|matmul| matmul.fast_accumulation);
        let matmul = PendingGemm::new(ctx, &x, weight.by_rows()?, low_rank, fast)?;
        let weights = SavedWeights { weight: ctx.params.keep(self.weight, weight, spec), adapter };
        Ok((matmul, Saved { x: (self.trained(ctx) != Trained::Nothing).then(|| x.keep_columns()), weights }))
    }

    /// Adds `Gᵀ X` to the weight's gradient, and returns `G W + addend`.
    pub fn backward(
        &self,
        ctx: &mut Context,
        saved: Saved,
        grad_y: Operand,
        addend: Option<&Tensor>,
    ) -> Result<Tensor> {
        let mut gemms = self.start_backward(ctx, saved.weights, grad_y)?;
        saved.x.map_or(Ok(()), |x| gemms.weight_gradient(x.into_columns()?))?;
        gemms.input_gradient_plus(addend)
    }

    /// The two GEMMs of the backward pass, for a caller that chooses their order.
    pub fn start_backward<'c, 'a>(
        &self,
        ctx: &'c mut Context<'a>,
        SavedWeights { weight, adapter }: SavedWeights,
        grad_y: Operand,
    ) -> Result<BackwardGemms<'c, 'a>> {
        let grad_y = all_gather(&ctx.exec, &self.slicing(ctx, Axis::Inputs), grad_y, self.gemm_gradient_spec(ctx))?;
        let (low_rank, adapter) = adapter.map(|saved| saved.backward(ctx, grad_y.values()?)).transpose()?.unzip();
        let dgrad = Some((weight, grad_y.clone().keep_rows(), low_rank));
        let wgrad = match adapter {
            Some(adapter) => Some(Wgrad::Adapter(adapter.into())),
            None => ctx.params.trains(self.weight).then(|| Wgrad::Weight(self.weight, grad_y.keep_columns().into())),
        };
        Ok(BackwardGemms { ranks: self.slicing(ctx, Axis::Outputs), ctx, dgrad, wgrad })
    }

    fn trained(&self, ctx: &Context) -> Trained {
        match self.adapter {
            Some(_) => Trained::Adapter,
            None if ctx.params.trains(self.weight) => Trained::Weight,
            None => Trained::Nothing,
        }
    }

    /// The ranks that slice it along this axis.
    fn slicing(&self, ctx: &Context, axis: Axis) -> Ranks {
        if self.sliced == Some(axis) { ctx.mesh().tensor.clone() } else { Ranks::default() }
    }

    fn gemm_input_spec(&self, ctx: &Context) -> QuantizationSpec {
        let Products { forward, weight_gradient, .. } = ctx.params.gemms_of(self.weight);
        self.token_spec(ctx, OperandId::Input(self.weight), left(forward), right(weight_gradient))
    }

    fn gemm_gradient_spec(&self, ctx: &Context) -> QuantizationSpec {
        let Products { input_gradient, weight_gradient, .. } = ctx.params.gemms_of(self.weight);
        self.token_spec(ctx, OperandId::Gradient(self.weight), left(input_gradient), left(weight_gradient))
    }

    /// For an operand with a row for each token. Its `columns` are quantized only for the weight's own gradient.
    fn token_spec(
        &self,
        ctx: &Context,
        identity: OperandId,
        rows: Option<Quantization>,
        columns: Option<Quantization>,
    ) -> QuantizationSpec {
        let spec = QuantizationSpec { trained: self.trained(ctx), ..spec(ctx, identity, rows, columns) };
        if spec.trained == Trained::Weight { spec } else { spec.only_rows() }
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
    ctx: &Context,
    identity: OperandId,
    rows: Option<Quantization>,
    columns: Option<Quantization>,
) -> QuantizationSpec {
    let has_backward = ctx.exec.has_backward();
    QuantizationSpec {
        plain: rows.is_none() || has_backward && columns.is_none(),
        rows,
        transposed: columns.filter(|_| has_backward),
        identity: Some(identity),
        trained: Trained::Weight,
    }
}
