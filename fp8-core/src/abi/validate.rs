//! Checks an op's views against its contract, once for every backend.

use core::fmt;

use super::{Access, DType, MAX_RANK, Op, Outputs, ROW_ALIGNMENT, ScaleLayout, ScaleRule, Unit, View};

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
            let known_layout = matches!(view.scales.layout, ScaleLayout::DENSE | ScaleLayout::ALIGNED);
            self.is(rules.contains(&view.scales.scaling.rule.0) && known_layout, "scaled by a known rule and layout")?;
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
    let mut images = outputs.rows.iter().chain(&outputs.transposed);
    let one_scale = shape.len() == 2 && images.any(|image| image.scales.scaling.unit == Unit::TENSOR);
    for (name, amax) in [("fixed_amax", &outputs.fixed_amax), ("seen_amax", &outputs.seen_amax)] {
        if let Some(amax) = amax {
            Named(name, amax).is(one_scale, "used with an image that has one scale")?.one_f32()?;
        }
    }
    Ok(())
}

/// Returns the batch, the queries and the keys.
fn attention([q, k, v, out, log_sum_exp]: [Named; 5]) -> Checked<[u64; 3]> {
    let [batch, queries, heads, size] = q.float()?.dims()?;
    let [_, keys, kv_heads, value_size] = v.typed_as(q.1)?.dims()?;
    v.is(heads.is_multiple_of(kv_heads), "of a number of heads that divides the queries'")?;
    v.shaped(&[batch, keys, kv_heads, value_size])?;
    k.typed_as(q.1)?.shaped(&[batch, keys, kv_heads, size])?;
    out.typed_as(q.1)?.shaped(&[batch, queries, heads, value_size])?;
    log_sum_exp.f32()?.packed()?.shaped(&[batch, heads, queries])?;
    Ok([batch, queries, keys])
}

impl Op<View> {
    /// Checks types, shapes and strides. A backend gets only ops that pass. Whether views lie inside their buffers, and
    /// apart from one another, is for the host to know.
    pub fn validate(&self) -> Result<(), Invalid> {
        self.try_map(|name, access, view| Named(name, view).well_formed(access))?;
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
            Self::Amax(op) => {
                named!(op.x).float()?.dims::<2>()?;
                named!(op.amax).one_f32()
            }
            Self::Quantize(op) => {
                named!(op.x)
                    .float()?
                    .packed_rows()?
                    .is(matches!(op.x.rank, 2 | 3), "a matrix or a stack of matrices")?;
                require(op.outputs.plain.is_none(), "plain", "absent")?;
                outputs(&op.outputs, &op.x, op.x.dims())
            }
            Self::Dequantize(op) => {
                named!(op.x).quantized()?;
                named!(op.out).float()?.shaped(op.x.dims())
            }
            Self::Gemm(op) => {
                let ([m, k], [n, _]) = (named!(op.a).axes()?, named!(op.b).axes()?);
                named!(op.b).sized(&[n, k])?;
                if op.a.dtype.is_fp8() {
                    named!(op.b).is(op.b.dtype.flavor() == op.a.dtype.flavor(), "quantized in the flavor of `a`")?;
                } else {
                    for operand in [named!(op.a), named!(op.b)] {
                        let packed = operand.1.has_packed_rows() || operand.1.strides[0] == 1;
                        operand.float()?.typed_as(&op.a)?.is(packed, "packed along one of its axes")?;
                    }
                }
                named!(op.out).float()?.shaped(&[m, n])?;
                op.addend.iter().try_for_each(|addend| {
                    Named("addend", addend).is(!op.accumulate.is_set(), "absent when accumulating")?.like(&op.out)
                })
            }
            Self::SumSquares(op) => {
                named!(op.x).float()?.dims::<1>()?;
                named!(op.sum).one_f32()
            }
            Self::AdamW(op) => {
                named!(op.weight).float()?.dims::<1>()?;
                for view in [named!(op.gradient), named!(op.first_moment), named!(op.second_moment)] {
                    view.like(&op.weight)?;
                }
                named!(op.step).f32()?.shaped(&[4])?;
                named!(op.sum_squares).one_f32()
            }
            Self::CrossEntropy(op) => {
                let [tokens, _] = named!(op.logits).float()?.dims()?;
                named!(op.targets).i32()?.shaped(&[tokens])?;
                named!(op.losses).f32()?.shaped(&[tokens])?;
                op.gradient_scale.iter().try_for_each(|scale| Named("gradient_scale", scale).one_f32())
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
                let ([tokens, _, size], [positions, _, _]) = (named!(op.x).float()?.dims()?, named!(op.table).dims()?);
                named!(op.x).is(size.is_multiple_of(2), "of an even head size")?;
                named!(op.table).f32()?.packed()?.shaped(&[positions, size / 2, 2])?;
                op.positions.iter().try_for_each(|positions| Named("positions", positions).i32()?.shaped(&[tokens]))
            }
            Self::Attention(op) => {
                let views = [named!(op.q), named!(op.k), named!(op.v), named!(op.out), named!(op.log_sum_exp)];
                let [batch, queries, keys] = attention(views)?;
                match &op.positions {
                    Some(positions) => Named("positions", positions).i32()?.packed()?.shaped(&[batch, queries]),
                    None => require(queries == keys, "k", "as long as `q`, unless there are `positions`"),
                }
            }
            Self::AttentionBackward(op) => {
                let views = [named!(op.q), named!(op.k), named!(op.v), named!(op.out), named!(op.log_sum_exp)];
                let [_, queries, keys] = attention(views)?;
                require(queries == keys, "k", "as long as `q`")?;
                named!(op.grad_out).like(&op.out)?;
                named!(op.grad_q).like(&op.q)?;
                named!(op.grad_k).like(&op.k)?;
                named!(op.grad_v).like(&op.v)
            }
            Self::SwiGlu(op) => {
                let [tokens, width] = named!(op.gate_up).float()?.dims()?;
                named!(op.gate_up).is(width.is_multiple_of(2), "of an even width")?;
                outputs(&op.outputs, &op.gate_up, &[tokens, width / 2])
            }
            Self::SwiGluBackward(op) => {
                let [tokens, hidden] = named!(op.grad_out).float()?.dims()?;
                named!(op.gate_up).typed_as(&op.grad_out)?.shaped(&[tokens, 2 * hidden])?;
                outputs(&op.outputs, &op.gate_up, &[tokens, 2 * hidden])
            }
        }
    }
}
