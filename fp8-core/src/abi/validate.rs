//! Checks an op's views against its contract, once for every backend.

use core::fmt;

use super::{
    Access, Activation, Attention, DType, Flag, GROUP_ALIGNMENT, Gemm, Inspect, MAX_RANK, Op, Outputs, ROW_ALIGNMENT,
    RopeBackward, Route, ScaleLayout, ScaleRule, SwiGlu, SwiGluBackward, Unit, View, group_capacity,
};

/// The argument that breaks an op's contract.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Invalid {
    /// The field's name.
    pub field: &'static str,
    /// What it must be.
    pub expected: &'static str,
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` must be {}", self.field, self.expected)
    }
}

impl core::error::Error for Invalid {}

type Checked<T = ()> = Result<T, Invalid>;

fn require(holds: bool, field: &'static str, expected: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(Invalid { field, expected }) }
}

/// A view with its field's name, so that a chain of checks reads like the contract.
#[derive(Clone, Copy)]
struct Named<'a>(&'static str, &'a View);

macro_rules! named {
    ($op:ident.$field:ident) => {
        Named(stringify!($field), &$op.$field)
    };
}

impl Named<'_> {
    fn is(self, holds: bool, expected: &'static str) -> Checked<Self> {
        require(holds, self.0, expected).map(|()| self)
    }

    fn float(self) -> Checked<Self> {
        self.is(matches!(self.1.dtype, DType::F32 | DType::BF16), "f32 or bf16")
    }

    fn float_or_f16(self) -> Checked<Self> {
        self.is(matches!(self.1.dtype, DType::F32 | DType::BF16 | DType::F16), "f32, bf16 or f16")
    }

    fn f32(self) -> Checked<Self> {
        self.is(self.1.dtype == DType::F32, "f32")
    }

    fn i32(self) -> Checked<Self> {
        self.is(self.1.dtype == DType::I32, "i32")
    }

    fn quantized(self) -> Checked<Self> {
        self.is(self.1.dtype.is_fp8(), "quantized")
    }

    fn typed_as(self, other: &View) -> Checked<Self> {
        self.is(self.1.dtype == other.dtype, "of the same type as the op's other values")
    }

    fn packed(self) -> Checked<Self> {
        self.is(self.1.is_packed(), "packed")
    }

    fn packed_rows(self) -> Checked<Self> {
        self.is(self.1.has_packed_rows(), "packed along its last axis; cast it to a packed copy first")
    }

    fn sized(self, shape: &[u64]) -> Checked<Self> {
        self.is(self.1.dims() == shape, "of the shape that the other arguments imply")
    }

    fn shaped(self, shape: &[u64]) -> Checked {
        self.sized(shape)?.packed_rows().map(drop)
    }

    fn like(self, other: &View) -> Checked {
        self.typed_as(other)?.shaped(other.dims())
    }

    fn one_f32(self) -> Checked {
        self.f32()?.is(self.1.elements() == 1, "a single value").map(drop)
    }

    fn axes<const N: usize>(self) -> Checked<[u64; N]> {
        let expected = ["a vector", "a matrix", "of rank 3", "of rank 4"][N - 1];
        self.1.dims().try_into().map_err(|_| Invalid { field: self.0, expected })
    }

    fn dims<const N: usize>(self) -> Checked<[u64; N]> {
        self.packed_rows()?.axes()
    }

    /// What holds for a view in any op.
    fn well_formed(self, access: Access) -> Checked {
        let view = self.1;
        self.is(view.rank as usize <= MAX_RANK, "of rank 4 at most")?;
        self.is(view.dtype.bytes() > 0, "of a known type")?;
        self.is(view.offset.is_multiple_of(view.dtype.bytes()), "aligned to its type")?;
        self.is((1..1 << 48).contains(&view.elements()) && view.span() < 1 << 48, "neither empty nor absurdly large")?;
        self.is(access == Access::Read || has_distinct_elements(view), "free of repeated elements, as it is written")?;
        if view.dtype.is_fp8() {
            self.is(matches!(view.rank, 2 | 3), "a matrix or a stack of matrices")?.packed_rows()?;
            let starts = [view.offset, view.scales.offset];
            let mut starts = starts.iter().chain(&view.steps()[..view.rank as usize - 1]);
            self.is(starts.all(|start| start.is_multiple_of(ROW_ALIGNMENT)), "aligned to 16 bytes in each row")?;
            let rules = ScaleRule::ANY.0..=ScaleRule::MX_FLOOR.0;
            let (scaling, layout) = (view.scales.scaling, view.scales.layout);
            let known_layout = (ScaleLayout::DENSE.0..=ScaleLayout::TILED.0).contains(&layout.0);
            self.is(rules.contains(&scaling.rule.0) && known_layout, "scaled by a known rule and layout")?;
            self.is(layout.of(scaling) == layout, "scaled by powers of two in runs of 32, as its scales are tiled")?;
        }
        Ok(())
    }
}

/// True if each axis steps over everything that the axes with smaller strides reach.
fn has_distinct_elements(view: &View) -> bool {
    let mut axes: [_; MAX_RANK] = core::array::from_fn(|axis| (view.strides[axis], view.shape[axis]));
    let axes = &mut axes[..view.dims().len()];
    axes.sort_unstable();
    let mut reach = 0;
    axes.iter().all(|&(stride, length)| {
        let clear = length == 1 || stride > reach;
        reach += stride * (length - 1);
        clear
    })
}

/// `input` gives the type of the plain output.
fn outputs(outputs: &Outputs<View>, input: &View, shape: &[u64]) -> Checked {
    require(outputs.plain.is_some() || outputs.has_images(), "outputs", "given")?;
    if let Some(plain) = &outputs.plain {
        Named("plain", plain).typed_as(input)?.shaped(shape)?;
    }
    if let Some(rows) = &outputs.rows {
        Named("rows", rows).quantized()?.shaped(shape)?;
    }
    if let Some(transposed) = &outputs.transposed {
        let mut swapped = [0; MAX_RANK];
        let swapped = &mut swapped[..shape.len()];
        swapped.copy_from_slice(shape);
        swapped.swap(shape.len() - 2, shape.len() - 1);
        Named("transposed", transposed).quantized()?.shaped(swapped)?;
    }
    let mut copies = outputs.rows.iter().chain(&outputs.transposed);
    let one_scale = shape.len() == 2 && copies.any(|quantized| quantized.scales.scaling.unit == Unit::TENSOR);
    for (name, amax) in [("fixed_amax", &outputs.fixed_amax), ("seen_amax", &outputs.seen_amax)] {
        if let Some(amax) = amax {
            Named(name, amax).is(one_scale, "used with a quantized tensor that has one scale")?.one_f32()?;
        }
    }
    Ok(())
}

/// Returns the number of groups.
fn groups(groups: &View, rows: u64) -> Checked<u64> {
    let [count, _] = Named("groups", groups).i32()?.packed()?.dims()?;
    Named("groups", groups)
        .is(rows.is_multiple_of(GROUP_ALIGNMENT), "of a matrix with a multiple of 128 rows")?
        .shaped(&[count, 2])?;
    Ok(count)
}

/// Among groups no scale block spans all rows, and elsewhere none spans a group.
fn grouped_outputs(outputs: &Outputs<View>, table: Option<&View>) -> Checked {
    let (rows, transposed) = (
        outputs.rows.map(|quantized| ("rows", quantized, 0)),
        outputs.transposed.map(|quantized| ("transposed", quantized, 1)),
    );
    let plain = outputs.plain.map(|plain| ("plain", plain, 0));
    for (name, view, axis) in [plain, rows, transposed].into_iter().flatten() {
        if let Some(table) = table {
            groups(table, Named(name, &view).axes::<2>()?[axis])?;
        }
        let unit = [view.scales.scaling.unit.rows, view.scales.scaling.unit.columns];
        let fits = unit[1 - axis] != Unit::GROUP
            && match (table, unit[axis]) {
                (None, size) => size != Unit::GROUP,
                (Some(_), size) => size == Unit::GROUP || GROUP_ALIGNMENT.is_multiple_of(size.into()),
            };
        require(!view.dtype.is_fp8() || fits, name, "scaled within groups if, and only if, the op has them")?;
    }
    Ok(())
}

fn inspect(op: &Inspect<View>) -> Checked {
    let x = named!(op.x).float()?.packed_rows()?.is(matches!(op.x.rank, 2 | 3), "a matrix or a stack of matrices")?;
    named!(op.amax).one_f32()?;
    named!(op.sums).f32()?.shaped(&[5])?;
    if let Some(table) = &op.groups {
        groups(table, x.axes::<2>()?[0])?;
    }
    let Some(quantized) = &op.image else { return Ok(()) };
    let (mut shape, rank, mut copies) = (op.x.shape, op.x.rank as usize, Outputs::default());
    if op.transposed.is_set() {
        shape.swap(rank - 2, rank - 1);
    }
    Named("image", quantized).quantized()?.shaped(&shape[..rank])?;
    *(if op.transposed.is_set() { &mut copies.transposed } else { &mut copies.rows }) = op.image;
    grouped_outputs(&copies, op.groups.as_ref()).map_err(|invalid| Invalid { field: "image", ..invalid })
}

/// `size` is that of a quantized input's scale blocks along the groups.
fn aligned_to_groups(name: &'static str, size: u32) -> Checked {
    require(size == 0 || GROUP_ALIGNMENT.is_multiple_of(size.into()), name, "scaled in blocks that divide 128")
}

/// An optimizer's op on these `vectors`.
fn update(vectors: &[Named], [step, sum_squares]: [&View; 2]) -> Checked {
    vectors[0].float()?.dims::<1>()?;
    vectors[1..].iter().try_for_each(|vector| vector.like(vectors[0].1))?;
    Named("step", step).f32()?.shaped(&[4])?;
    Named("sum_squares", sum_squares).one_f32()
}

fn gemm(op: &Gemm<View>) -> Checked {
    let ([m, k], [_, n, _]) = (named!(op.a).axes()?, op.b.as_stack());
    let (b, in_f16) = (named!(op.b), op.a.dtype == DType::F16);
    let out = if in_f16 { named!(op.out).typed_as(&op.a) } else { named!(op.out).float() }?;
    require(!in_f16 || op.addend.is_none(), "addend", "absent in f16")?;
    let height = if op.b.rank == 3 { op.b.shape[0].saturating_mul(n) } else { n };
    require(!op.symmetric.is_set() || m == height, "symmetric", "set only for square results")?;
    match &op.groups {
        None => b.sized(&[n, k]).and(out.shaped(&[m, n])),
        Some(table) if op.b.rank == 3 => b.sized(&[groups(table, m)?, n, k]).and(out.shaped(&[m, n])),
        Some(table) => b.sized(&[n, k]).and(out.shaped(&[groups(table, k)?, m, n])),
    }?;
    if op.a.dtype.is_fp8() {
        let [a_unit, b_unit] = [op.a, op.b].map(|operand| operand.scales.scaling.unit.stored());
        let along_groups = if op.b.rank == 3 { [a_unit.rows, 0] } else { [a_unit.columns, b_unit.columns] };
        for (name, size) in ["a", "b"].into_iter().zip(along_groups).filter(|_| op.groups.is_some()) {
            aligned_to_groups(name, size)?;
        }
        b.is(op.b.dtype.flavor() == op.a.dtype.flavor(), "quantized in the flavor of `a`")?;
    } else {
        for operand in [named!(op.a), b] {
            let packed = operand.1.has_packed_rows() || operand.1.strides[operand.1.rank as usize - 2] == 1;
            operand.float_or_f16()?.typed_as(&op.a)?.is(packed, "packed along one of its axes")?;
        }
    }
    require(op.diagonal == 0.0 || op.linear != 0.0, "diagonal", "zero without `linear`")?;
    if op.linear != 0.0 {
        let alone = !op.accumulate.is_set() && !op.swiglu.is_set() && op.addend.or(op.thin_a).is_none();
        require(
            alone && op.symmetric.is_set(),
            "linear",
            "zero but in a symmetric GEMM to which nothing else is added",
        )?;
        named!(op.a).packed_rows()?.like(&op.out)?;
    }
    require(op.thin_a.is_some() == op.thin_b.is_some(), "thin_b", "given with `thin_a`")?;
    if let Some([thin, _]) = op.terms() {
        Named("thin_a", &thin.a).float()?.packed_rows()?.is(op.out.rank == 2, "absent if `out` is a stack")?;
        let field =
            |invalid: Invalid| Invalid { field: if invalid.field == "a" { "thin_a" } else { "thin_b" }, ..invalid };
        gemm(&thin).map_err(field)?;
    }
    if let Some((_, swiglu)) = op.split() {
        require(!op.accumulate.is_set() && op.addend.is_none(), "swiglu", "absent with `accumulate` or `addend`")?;
        return Op::from(swiglu).validate().map_err(|invalid| match invalid.field {
            "gate_up" => Invalid { field: "out", ..invalid },
            _ => invalid,
        });
    }
    let bare = op.outputs == Outputs::default() && op.image.is_none() && !op.scratch.is_set();
    require(bare, "swiglu", "set if there are `outputs`, an `image` or `scratch`")?;
    require(op.activation == Activation::SILU, "activation", "absent without `swiglu`")?;
    let alone = !op.accumulate.is_set() && op.groups.is_none();
    op.addend
        .iter()
        .try_for_each(|addend| Named("addend", addend).is(alone, "absent when accumulating or grouping")?.like(&op.out))
}

/// Returns the tokens, the experts and the assignments per token.
fn routing(logits: Named, picks: Named, weights: Named) -> Checked<[u64; 3]> {
    let ([tokens, experts], [_, top_k]) = (logits.f32()?.dims()?, picks.i32()?.packed()?.dims()?);
    picks.is(top_k <= experts, "no wider than there are experts")?.shaped(&[tokens, top_k])?;
    weights.f32()?.packed()?.shaped(&[tokens, top_k])?;
    Ok([tokens, experts, top_k])
}

fn route(op: &Route<View>) -> Checked {
    let [_, experts, top_k] = routing(named!(op.logits), named!(op.picks), named!(op.weights))?;
    if let Some(size) = experts.checked_div(op.clusters) {
        require(
            size >= 2 && size * op.clusters == experts,
            "clusters",
            "a number of equal runs of two or more experts",
        )?;
        let enough = op.kept_clusters <= op.clusters && op.kept_clusters * size >= top_k;
        require(enough, "kept_clusters", "at most `clusters`, and enough to hold a token's assignments")?;
    }
    require(op.clusters > 0 || op.kept_clusters == 0, "kept_clusters", "absent without `clusters`")?;
    op.bias.iter().try_for_each(|bias| Named("bias", bias).f32()?.shaped(&[experts]))
}

/// Checks what `combine` shares with its backward pass. `sums` has a row per token.
fn combination(rows: Named, slots: Named, sums: Named, weights: Option<Named>) -> Checked {
    let ([_, width], [tokens, top_k]) = (rows.float()?.dims()?, slots.i32()?.packed()?.dims()?);
    sums.typed_as(rows.1)?.shaped(&[tokens, width])?;
    weights.into_iter().try_for_each(|weights| weights.f32()?.packed()?.shaped(&[tokens, top_k]))
}

/// A float matrix, or with `requantize` a quantized one.
fn input(x: Named, requantize: Flag) -> Checked<Named> {
    if requantize.is_set() { x.quantized()?.is(x.1.rank == 2, "a matrix") } else { x.float() }
}

fn row_weights(op: &SwiGluBackward<View>) -> Checked {
    let (Some(weights), Some(sources), Some(grad_weights)) = (&op.weights, &op.sources, &op.grad_weights) else {
        let is_unweighted = [op.weights, op.sources, op.grad_weights] == [None; 3];
        return require(is_unweighted, "weights", "given together with `sources` and `grad_weights`");
    };
    require(op.groups.is_some(), "groups", "given with `weights`")?;
    Named("weights", weights).f32()?.packed()?.dims::<2>()?;
    Named("sources", sources).i32()?.shaped(&[op.grad_out.shape[0]])?;
    Named("grad_weights", grad_weights).packed()?.like(weights)
}

/// Returns the tokens, the heads and their size.
fn rotation(heads: Named, table: Named, positions: &Option<View>) -> Checked<[u64; 3]> {
    let (shape @ [tokens, _, size], [rows, pairs, _]) = (heads.float()?.dims()?, table.dims()?);
    heads.is(size.is_multiple_of(2), "of an even head size")?;
    table.f32()?.packed()?.shaped(&[rows, pairs.min(size / 2), 2])?;
    positions.iter().try_for_each(|positions| Named("positions", positions).i32()?.shaped(&[tokens]))?;
    Ok(shape)
}

fn qk_norm(weight: Named, query_heads: u64, [heads, size]: [u64; 2]) -> Checked {
    require((1..heads).contains(&query_heads), "query_heads", "at least one, and fewer than are rotated")?;
    weight.float()?.packed()?.shaped(&[2, size])
}

fn rope_backward(op: &RopeBackward<View>) -> Checked {
    let [tokens, heads, size] = rotation(named!(op.grad_out), named!(op.table), &op.positions)?;
    require((1..=heads).contains(&op.rotated_heads), "rotated_heads", "from one to all of the heads")?;
    if let (Some(x), Some(weight), Some(grad_weight)) = (&op.x, &op.weight, &op.grad_weight) {
        Named("x", x).typed_as(&op.grad_out)?.shaped(&[tokens, op.rotated_heads, size])?;
        qk_norm(Named("weight", weight), op.query_heads, [op.rotated_heads, size])?;
        Named("grad_weight", grad_weight).float()?.packed()?.shaped(&[2, size])?;
    } else {
        let without_norm = [op.x, op.weight, op.grad_weight] == [None; 3] && op.query_heads == 0 && op.epsilon == 0.0;
        require(without_norm, "x", "given together with `weight` and `grad_weight`, or none of the norm's fields")?;
    }
    op.grad_bias.iter().try_for_each(|sums| Named("grad_bias", sums).float()?.shaped(&[heads * size]))?;
    outputs(&op.outputs, &op.grad_out, &[tokens, heads * size])
}

/// Returns the batch, the queries and the keys.
fn attention(op: &Attention<View>) -> Checked<[u64; 3]> {
    let [q, k, v, out] = [named!(op.q), named!(op.k), named!(op.v), named!(op.out)];
    require(op.window <= 1 << 30, "window", "at most 2^30")?;
    let [batch, queries, heads, size] = q.float()?.dims()?;
    let [_, keys, kv_heads, value_size] = v.typed_as(q.1)?.dims()?;
    v.is(heads.is_multiple_of(kv_heads), "of a number of heads that divides the queries'")?;
    v.shaped(&[batch, keys, kv_heads, value_size])?;
    let tail_size = op.k_tail.map_or(0, |tail| tail.shape[3]);
    if let Some(tail) = &op.k_tail {
        Named("k_tail", tail).typed_as(q.1)?.shaped(&[batch, keys, kv_heads, tail_size])?;
        require(tail_size < size, "k_tail", "narrower than a query")?;
    }
    k.typed_as(q.1)?.shaped(&[batch, keys, kv_heads, size - tail_size])?;
    out.typed_as(q.1)?.shaped(&[batch, queries, heads, value_size])?;
    named!(op.log_sum_exp).f32()?.packed()?.shaped(&[batch, heads, queries])?;
    if let Some(table) = &op.documents {
        let [entries] = Named("documents", table).i32()?.packed()?.dims()?;
        require(entries > batch, "documents", "longer than the batch")?;
    }
    Ok([batch, queries, keys])
}

fn sinks([sinks, out, log_sum_exp]: [Named; 3]) -> Checked {
    let [batch, queries, heads, _] = out.float()?.dims()?;
    sinks.float()?.shaped(&[heads])?;
    log_sum_exp.f32()?.packed()?.shaped(&[batch, heads, queries])
}

impl Op<View> {
    /// Checks types, shapes and strides. A backend gets only ops that pass. Whether views lie inside their buffers, and
    /// apart from one another, is for the host to know.
    pub fn validate(&self) -> Result<(), Invalid> {
        self.try_map(|name, access, view| Named(name, view).well_formed(access))?;
        if let Self::SwiGlu(SwiGlu { gate_up, groups: Some(_), .. })
        | Self::SwiGluBackward(SwiGluBackward { gate_up, groups: Some(_), .. }) = self
        {
            aligned_to_groups("gate_up", gate_up.scales.scaling.unit.stored().rows)?;
        }
        if let Self::SwiGlu(SwiGlu { activation, .. }) | Self::SwiGluBackward(SwiGluBackward { activation, .. }) = self
        {
            require(activation.0 <= Activation::CLAMPED.0, "activation", "a known one")?;
        }
        self.outputs().into_iter().try_for_each(|outputs| grouped_outputs(outputs, self.output_groups()))?;
        match self {
            Self::Fill(op) => match op.out.dtype {
                DType::I32 => Ok(()),
                _ => named!(op.out).float().map(drop),
            },
            Self::Cast(op) => {
                let real = |view: &View| matches!(view.dtype, DType::F32 | DType::BF16 | DType::F16);
                let convertible = real(&op.from) && real(&op.to) || [op.from.dtype, op.to.dtype] == [DType::I32; 2];
                named!(op.to).is(convertible, "a type that `from` converts to")?.sized(op.from.dims()).map(drop)
            }
            Self::Add(op) => [named!(op.a), named!(op.b), named!(op.out)]
                .into_iter()
                .try_for_each(|view| view.float()?.sized(op.a.dims()).map(drop)),
            Self::Multiply(op) => {
                named!(op.x)
                    .float_or_f16()?
                    .is(op.diagonal == 0.0 || op.x.rank >= 2, "of matrices, with `diagonal`")?;
                named!(op.out).float_or_f16()?.sized(op.x.dims()).map(drop)
            }
            Self::Amax(op) => {
                named!(op.x).float()?.dims::<2>()?;
                named!(op.amax).one_f32()
            }
            Self::Quantize(op) => {
                let x = input(named!(op.x), op.requantize)?.packed_rows()?;
                x.is(matches!(op.x.rank, 2 | 3), "a matrix or a stack of matrices")?;
                require(op.outputs.plain.is_none(), "plain", "absent")?;
                outputs(&op.outputs, &op.x, op.x.dims())
            }
            Self::Dequantize(op) => {
                named!(op.x).quantized()?;
                named!(op.out).float()?.shaped(op.x.dims())
            }
            Self::Inspect(op) => inspect(op),
            Self::Gemm(op) => gemm(op),
            Self::ThinBackward(op) => {
                let ([m, n], [_, rank]) = (named!(op.grad_out).float()?.dims()?, named!(op.a).dims()?);
                named!(op.a).typed_as(&op.grad_out)?.shaped(&[m, rank])?;
                named!(op.b).typed_as(&op.grad_out)?.shaped(&[n, rank])?;
                named!(op.grad_a).like(&op.a)?;
                named!(op.grad_b).float()?.shaped(&[n, rank])
            }
            Self::SumSquares(op) => {
                named!(op.x).float()?.dims::<1>()?;
                named!(op.sum).one_f32()
            }
            Self::AdamW(op) => update(
                &[named!(op.weight), named!(op.gradient), named!(op.first_moment), named!(op.second_moment)],
                [&op.step, &op.sum_squares],
            ),
            Self::Nesterov(op) => update(&[named!(op.gradient), named!(op.momentum)], [&op.step, &op.sum_squares]),
            Self::Sgd(op) => update(&[named!(op.weight), named!(op.direction)], [&op.step, &op.sum_squares]),
            Self::Normalize(op) => named!(op.out).float_or_f16()?.shaped(&named!(op.x).float()?.dims::<2>()?),
            Self::HeadMaxima(op) => {
                let [_, heads, _] = named!(op.log_sum_exp).f32()?.packed()?.dims()?;
                require(op.factor > 0.0, "factor", "above zero")?;
                named!(op.maxima).f32()?.shaped(&[heads])
            }
            Self::CrossEntropy(op) => {
                let [tokens, _] = named!(op.logits).float()?.dims()?;
                named!(op.targets).i32()?.shaped(&[tokens])?;
                named!(op.losses).f32()?.shaped(&[tokens])?;
                op.gradient_scale.iter().try_for_each(|scale| Named("gradient_scale", scale).one_f32())?;
                if op.outputs == Outputs::default() {
                    return Ok(());
                }
                require(op.gradient_scale.is_some(), "gradient_scale", "given with `outputs`")?;
                require(op.outputs.plain.is_none(), "plain", "absent")?;
                outputs(&op.outputs, &op.logits, op.logits.dims())
            }
            Self::Embedding(op) => {
                let ([tokens], [_, width]) = (named!(op.tokens).i32()?.dims()?, named!(op.table).float()?.dims()?);
                named!(op.out).float()?.shaped(&[tokens, width])
            }
            Self::EmbeddingBackward(op) => {
                let ([tokens], [_, width]) = (named!(op.tokens).i32()?.dims()?, named!(op.grad_table).float()?.dims()?);
                named!(op.grad_out).float()?.shaped(&[tokens, width])
            }
            Self::RmsNorm(op) => {
                let [tokens, width] = named!(op.x).float()?.dims()?;
                named!(op.weight).float()?.shaped(&[width])?;
                named!(op.rstd).f32()?.shaped(&[tokens])?;
                outputs(&op.outputs, &op.x, &[tokens, width])
            }
            Self::RmsNormBackward(op) => {
                let [tokens, width] = named!(op.x).float()?.dims()?;
                named!(op.grad_out).like(&op.x)?;
                named!(op.weight).float()?.shaped(&[width])?;
                named!(op.grad_weight).float()?.shaped(&[width])?;
                named!(op.rstd).f32()?.shaped(&[tokens])?;
                op.grad_residual.iter().try_for_each(|residual| Named("grad_residual", residual).like(&op.x))?;
                outputs(&op.outputs, &op.x, &[tokens, width])
            }
            Self::Rope(op) => {
                let [_, _, size] = rotation(named!(op.x), named!(op.table), &op.positions)?;
                named!(op.table).shaped(&[op.table.shape[0], size / 2, 2])
            }
            Self::NormRope(op) => {
                let [_, heads, size] = rotation(named!(op.x), named!(op.table), &op.positions)?;
                qk_norm(named!(op.weight), op.query_heads, [heads, size])?;
                named!(op.out).like(&op.x)
            }
            Self::RopeBackward(op) => rope_backward(op),
            Self::Attention(op) => {
                let [batch, queries, keys] = attention(op)?;
                require(op.positions.is_none() || op.documents.is_none(), "documents", "absent with `positions`")?;
                match &op.positions {
                    Some(positions) => Named("positions", positions).i32()?.packed()?.shaped(&[batch, queries]),
                    None => require(queries == keys, "k", "as long as `q`, unless there are `positions`"),
                }
            }
            Self::AttentionBackward(op) => {
                let [_, queries, keys] = attention(&op.forward())?;
                require(queries == keys, "k", "as long as `q`")?;
                named!(op.grad_out).like(&op.out)?;
                named!(op.grad_q).like(&op.q)?;
                named!(op.grad_k).like(&op.k)?;
                named!(op.grad_v).like(&op.v)?;
                match (&op.k_tail, &op.grad_k_tail) {
                    (Some(tail), Some(gradient)) => Named("grad_k_tail", gradient).like(tail),
                    neither => require(neither == (&None, &None), "grad_k_tail", "given with `k_tail`"),
                }
            }
            Self::Sinks(op) => sinks([named!(op.sinks), named!(op.out), named!(op.log_sum_exp)]),
            Self::SinksBackward(op) => {
                sinks([named!(op.sinks), named!(op.out), named!(op.log_sum_exp)])?;
                named!(op.grad_out).like(&op.out)?;
                named!(op.grad_sinks).float()?.shaped(op.sinks.dims())
            }
            Self::SwiGlu(op) => {
                let ([tokens, width], quantized) = (named!(op.gate_up).dims()?, op.gate_up.dtype.is_fp8());
                let typical = if quantized { op.outputs.plain.as_ref() } else { Some(&op.gate_up) };
                typical
                    .into_iter()
                    .try_for_each(|view| Named(if quantized { "plain" } else { "gate_up" }, view).float().map(drop))?;
                named!(op.gate_up).is(width.is_multiple_of(2), "of an even width")?;
                if let Some(quantize) = op.image_alone() {
                    Self::from(quantize).validate().map_err(|invalid| match invalid.field {
                        "x" => Invalid { field: "gate_up", ..invalid },
                        "rows" => Invalid { field: "image", ..invalid },
                        _ => invalid,
                    })?;
                }
                outputs(&op.outputs, typical.unwrap_or(&op.gate_up), &[tokens, width / 2])
            }
            Self::SwiGluBackward(op) => {
                let [tokens, hidden] = named!(op.grad_out).float()?.dims()?;
                let fits = op.gate_up.dtype.is_fp8() || op.gate_up.dtype == op.grad_out.dtype;
                named!(op.gate_up)
                    .is(fits, "quantized, or of the type of `grad_out`")?
                    .shaped(&[tokens, 2 * hidden])?;
                match &op.forward {
                    Some(plain) if op.weights.is_some() && !plain.dtype.is_fp8() => {
                        Named("forward", plain).like(&op.grad_out)
                    }
                    Some(forward) => Named("forward", forward).quantized()?.shaped(&[hidden, tokens]),
                    None => Ok(()),
                }?;
                row_weights(op)?;
                let alone =
                    op.weights(None).forward_alone().filter(|_| op.forward.is_some_and(|view| view.dtype.is_fp8()));
                let alone = alone.map_or(Ok(()), |alone| Op::from(alone).validate());
                alone.map_err(|invalid| Invalid { field: "forward", ..invalid })?;
                outputs(&op.outputs, &op.grad_out, &[tokens, 2 * hidden])
            }
            Self::Route(op) => route(op),
            Self::RouteBackward(op) => {
                let [tokens, experts, _] = routing(named!(op.logits), named!(op.picks), named!(op.grad_weights))?;
                named!(op.grad_logits).float()?.shaped(&[tokens, experts])?;
                match &op.groups {
                    Some(table) => require(groups(table, 0)? == experts, "groups", "one for each expert"),
                    None => require(op.balance == 0.0, "groups", "given with `balance`"),
                }
            }
            Self::Assign(op) => {
                let ([tokens, top_k], [rows]) =
                    (named!(op.picks).i32()?.packed()?.dims()?, named!(op.sources).i32()?.dims()?);
                named!(op.slots).packed()?.like(&op.picks)?;
                op.destinations
                    .iter()
                    .try_for_each(|table| Named("destinations", table).i32()?.dims::<1>().map(drop))?;
                let needed = group_capacity(tokens * top_k, groups(&op.groups, rows)?);
                require(
                    (needed..1 << 31).contains(&rows),
                    "sources",
                    "long enough for any assignments, and shorter than 2^31",
                )
            }
            Self::Dispatch(op) => {
                let ([tokens, width], [rows]) =
                    (input(named!(op.x), op.requantize)?.dims()?, named!(op.sources).i32()?.dims()?);
                require((1..1 << 31).contains(&op.top_k), "top_k", "given")?;
                op.weights
                    .iter()
                    .try_for_each(|weights| Named("weights", weights).f32()?.packed()?.shaped(&[tokens, op.top_k]))?;
                let typical = op.outputs.plain.as_ref().filter(|_| op.requantize.is_set());
                typical.into_iter().try_for_each(|plain| Named("plain", plain).float().map(drop))?;
                outputs(&op.outputs, typical.unwrap_or(&op.x), &[rows, width])
            }
            Self::Gather(op) => {
                let x = named!(op.x).is(!op.x.dtype.is_fp8(), "of a type that is not quantized")?;
                let ([_, width], [rows]) = (x.dims()?, named!(op.sources).i32()?.dims()?);
                require((1..1 << 31).contains(&op.top_k), "top_k", "given")?;
                named!(op.out).typed_as(&op.x)?.shaped(&[rows, width])
            }
            Self::Combine(op) => {
                let weights = op.weights.as_ref().map(|weights| Named("weights", weights));
                combination(named!(op.rows), named!(op.slots), named!(op.out), weights)?;
                op.addend.iter().try_for_each(|addend| Named("addend", addend).like(&op.out))
            }
            Self::CombineBackward(op) => {
                combination(named!(op.rows), named!(op.slots), named!(op.grad_out), Some(named!(op.grad_weights)))
            }
        }
    }
}
