"""The steps of a layer as PyTorch operators, which `torch.compile` calls without looking inside.

A form says how an operand is quantized, as `describe_image` has it. An empty one leaves it as it is.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp8 import _native
from fp8._device import GROUP_ALIGNMENT, describe, describe_image, empty_codes, round_up, run, with_packed_rows


def _operator(allocate: Callable) -> Callable[[Callable], Callable]:
    """Registers a function, and the one that makes its results without filling them.

    `torch.library.custom_op` would add an autograd kernel in Python, which takes longer than a small product.
    Inductor's cache on disk keeps the shapes of results by the operator's name, so new shapes need a new name.
    """

    def register(function: Callable) -> Callable:
        name, schema = function.__name__, torch.library.infer_schema(function, mutates_args=())
        torch.library.define(f"fp8::{name}", schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
        torch.library.impl(f"fp8::{name}", "default", torch.compiler.disable(function))
        torch.library.register_fake(f"fp8::{name}", allocate)
        return getattr(torch.ops.fp8, name).default

    return register


def _empty_image(like: Tensor, stack: Sequence[int], rows: int, columns: int) -> list[Tensor]:
    """Codes and scales. Tracing has no device to ask for its order of scales, so they get room for any.

    At most, 32 values have a byte of scale, and both axes of the scales are padded.
    """
    room = math.prod(stack) * round_up(rows, 128) * (round_up(columns, 512) // 32)
    return [empty_codes(like, (*stack, rows, columns)), like.new_empty(room, dtype=torch.uint8)]


def _empty_images(
    x: Tensor, rows: Sequence[int], columns: Sequence[int], plain: bool, groups: Tensor | None, sources: Tensor | None
) -> list[Tensor]:
    *stack, height, width = x.shape if sources is None else (sources.shape[0], x.shape[1])
    return [
        *(_empty_image(x, stack, height, width) if rows else ()),
        *(_empty_image(x, stack, width, height) if columns else ()),
        *([x.new_empty(height, width)] if plain else ()),
    ]


@_operator(_empty_images)
def images(
    x: Tensor, rows: Sequence[int], columns: Sequence[int], plain: bool, groups: Tensor | None, sources: Tensor | None
) -> list[Tensor]:
    """In one pass, those that are asked for: the codes and scales of `x`, those of its transpose, and its values.

    With `groups`, row `i` is `x[sources[i]]`, or zero where that is negative. Only then can the values be asked for.
    """
    made = _empty_images(x, rows, columns, plain, groups, sources)
    height, width = x.shape[-2:] if sources is None else (sources.shape[0], x.shape[1])
    by_rows = describe_image(made[0], made[1], width, rows) if rows else None
    by_columns = describe_image(made[-2 - plain], made[-1 - plain], height, columns) if columns else None
    if x.stride(-1) != 1:
        if groups is None and x.stride(-2) == 1:
            x, by_rows, by_columns = x.mT, by_columns, by_rows
        x = with_packed_rows(x)
    values = describe(made[-1]) if plain else None
    tensors = describe(x), values, by_rows, by_columns, describe(groups), describe(sources)
    run(_native.quantize, (x, groups, sources), tensors)
    return made


def _empty_product(
    a: Sequence[Tensor],
    a_form: Sequence[int],
    b: Sequence[Tensor],
    b_form: Sequence[int],
    depth: int,
    dtype: torch.dtype,
    fast: bool,
    groups: Tensor | None,
) -> Tensor:
    rows, (*experts, columns, _) = a[0].shape[0], b[0].shape
    stack = [] if groups is None or experts else [groups.shape[0]]
    return a[0].new_empty((*stack, rows + 1 if experts else rows, columns), dtype=dtype)


@_operator(_empty_product)
def product(
    a: Sequence[Tensor],
    a_form: Sequence[int],
    b: Sequence[Tensor],
    b_form: Sequence[int],
    depth: int,
    dtype: torch.dtype,
    fast: bool,
    groups: Tensor | None,
) -> Tensor:
    """`a @ b.mT`, summed over `depth` columns. An operand is its codes and scales, or its values alone.

    If `b` is a stack, the `groups` are rows of `a`, and the result has one more row, of zeros. If not, they are
    stretches of the sum, and the result is a stack.
    """
    out = written = _empty_product(a, a_form, b, b_form, depth, dtype, fast, groups)
    if b[0].dim() == 3:
        out[-1].zero_()
        written = out[:-1]
    left, right = _with_a_packed_axis(a[0]), _with_a_packed_axis(b[0])
    tensors = (
        describe_image(left, a[1], depth, a_form) if a_form else describe(left),
        describe_image(right, b[1], depth, b_form) if b_form else describe(right),
        describe(written),
        describe(groups),
    )
    run(_native.multiply, (left, right, groups), tensors, fast)
    return out


def _with_a_packed_axis(x: Tensor) -> Tensor:
    return x if 1 in x.stride() else x.contiguous()


def _empty_grouping(offs: Tensor, rows: int) -> list[Tensor]:
    room = (rows + offs.shape[0] * (GROUP_ALIGNMENT - 1)) // GROUP_ALIGNMENT * GROUP_ALIGNMENT
    return [offs.new_empty(shape, dtype=torch.int32) for shape in ((offs.shape[0], 2), (room,), (rows,))]


@_operator(_empty_grouping)
def grouping(offs: Tensor, rows: int) -> list[Tensor]:
    """The kernels start each group at a multiple of 128. Gives their table, the source of each of their rows, and
    the slot among those of each of ours, which is -1 after the last group."""
    is_sound = (offs.clamp(0, rows).cummax(0).values == offs).all()
    torch._assert_async(is_sound, "`offs` must not fall, or exceed the rows of `x`")
    own = torch.arange(rows, device=offs.device, dtype=offs.dtype)
    picks = torch.searchsorted(offs.contiguous(), own, right=True, out_int32=True)
    groups, sources, slots = made = _empty_grouping(offs, rows)
    run(_native.assign, (offs,), tuple(map(describe, (picks[:, None], groups, slots[:, None], sources))))
    return made
