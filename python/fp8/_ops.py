"""The steps of a layer as PyTorch operators, which `torch.compile` calls without looking inside.

A form says how an operand is quantized, as `describe_image` has it. An empty one leaves it as it is.
An image is one run of bytes, its codes and then its scales, since a small layer waits for each tensor that the host makes.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp8 import _native
from fp8._device import GROUP_ALIGNMENT, ROW_ALIGNMENT, describe, describe_image, round_up, run, with_packed_rows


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


def _empty_image(like: Tensor, matrices: int, rows: int, columns: int) -> Tensor:
    """Tracing has no device to ask for its order of scales, so they get room for any.

    At most, 32 values have a byte of scale, and both axes of the scales are padded.
    """
    codes, scales = rows * round_up(columns, ROW_ALIGNMENT), round_up(rows, 128) * (round_up(columns, 512) // 32)
    return like.new_empty(matrices * (codes + scales), dtype=torch.uint8)


def _empty_images(
    x: Tensor, rows: Sequence[int], columns: Sequence[int], plain: bool, groups: Tensor | None, sources: Tensor | None
) -> list[Tensor]:
    *stack, height, width = x.shape if sources is None else (sources.shape[0], x.shape[1])
    made = [_empty_image(x, math.prod(stack), height, width)] if rows else []
    made += [_empty_image(x, math.prod(stack), width, height)] if columns else []
    return [*made, x.new_empty(height, width)] if plain else made


@_operator(_empty_images)
def make_images(
    x: Tensor, rows: Sequence[int], columns: Sequence[int], plain: bool, groups: Tensor | None, sources: Tensor | None
) -> list[Tensor]:
    """In one pass, those that are asked for: the image of `x`, that of its transpose, and its values.

    With `groups`, row `i` is `x[sources[i]]`, or zero where that is negative. Only then can the values be asked for.
    """
    made = _empty_images(x, rows, columns, plain, groups, sources)
    *stack, height, width = x.shape if sources is None else (sources.shape[0], x.shape[1])
    by_rows = describe_image(made[0], (*stack, height, width), rows) if rows else None
    by_columns = describe_image(made[-1 - plain], (*stack, width, height), columns) if columns else None
    if x.stride(-1) != 1:
        if groups is None and x.stride(-2) == 1:
            x, by_rows, by_columns = x.mT, by_columns, by_rows
        x = with_packed_rows(x)
    values = describe(made[-1]) if plain else None
    tensors = describe(x), values, by_rows, by_columns, describe(groups), describe(sources)
    run(_native.quantize, (x, groups, sources), tensors)
    return made


def _empty_product(
    a: Tensor,
    a_form: Sequence[int],
    b: Tensor,
    b_form: Sequence[int],
    sizes: Sequence[int],
    dtype: torch.dtype,
    fast: bool,
    groups: Tensor | None,
) -> Tensor:
    *experts, rows, columns, _ = sizes
    stack = [] if groups is None or experts else [groups.shape[0]]
    return a.new_empty((*stack, rows + 1 if experts else rows, columns), dtype=dtype)


@_operator(_empty_product)
def product(
    a: Tensor,
    a_form: Sequence[int],
    b: Tensor,
    b_form: Sequence[int],
    sizes: Sequence[int],
    dtype: torch.dtype,
    fast: bool,
    groups: Tensor | None,
) -> Tensor:
    """`a @ b.mT`, of images or of values. The `sizes` are `b`'s experts, if it has any, the result's two, and the sum's.

    With experts, the `groups` are rows of `a`, and the result has one more row, of zeros. Without, they are stretches
    of the sum, and the result is a stack.
    """
    *experts, rows, columns, depth = sizes
    out = written = _empty_product(a, a_form, b, b_form, sizes, dtype, fast, groups)
    if experts:
        out[-1].zero_()
        written = out[:-1]
    left = describe_image(a, (rows, depth), a_form) if a_form else describe(a := _with_a_packed_axis(a))
    right = describe_image(b, (*experts, columns, depth), b_form) if b_form else describe(b := _with_a_packed_axis(b))
    run(_native.multiply, (a, b, groups), (left, right, describe(written), describe(groups)), fast)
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
