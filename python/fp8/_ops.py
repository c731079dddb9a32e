"""The steps of a layer as PyTorch operators, which `torch.compile` calls without looking inside.

A form says how an operand is quantized, as `describe` has it. An empty one leaves it as it is.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8 import _native
from fp8._device import GROUP_ALIGNMENT, describe, device_of, empty_codes, round_up, with_packed_rows


def _empty_image(like: Tensor, shape: Sequence[int], form: Sequence[int]) -> list[Tensor]:
    """Codes and scales. Tracing has no device to ask for its order of scales, so they get room for any."""
    *stack, rows, columns = shape
    # A group's scale is stored again for every 128 of its tokens.
    units = [
        (length - 1) // min(size, GROUP_ALIGNMENT) + 1 if size else 1
        for length, size in zip((rows, columns), form[1:3])
    ]
    aligned = 4 * round_up(units[0], 4) * round_up(units[1], 4)
    tiled = round_up(rows, 128) * round_up(columns, 128) // 32
    return [
        empty_codes(like, shape),
        like.new_empty(math.prod(stack) * torch.sym_max(aligned, tiled), dtype=torch.uint8),
    ]


def _empty_images(
    x: Tensor, rows: Sequence[int], columns: Sequence[int], plain: bool, groups: Tensor | None, sources: Tensor | None
) -> list[Tensor]:
    *stack, height, width = x.shape if sources is None else (sources.shape[0], x.shape[1])
    return [
        *(_empty_image(x, (*stack, height, width), rows) if rows else []),
        *(_empty_image(x, (*stack, width, height), columns) if columns else []),
        *([x.new_empty(height, width)] if plain else []),
    ]


@torch.library.custom_op("fp8::images", mutates_args=())
def images(
    x: Tensor, rows: Sequence[int], columns: Sequence[int], plain: bool, groups: Tensor | None, sources: Tensor | None
) -> list[Tensor]:
    """In one pass, those that are asked for: the codes and scales of `x`, those of its transpose, and its values.

    With `groups`, row `i` is `x[sources[i]]`, or zero where that is negative. Only then can the values be asked for.
    """
    made = _empty_images(x, rows, columns, plain, groups, sources)
    parts = iter(made)
    height, width = x.shape[-2] if sources is None else sources.shape[0], x.shape[-1]
    both = [
        describe(next(parts)[..., :length], next(parts), form) if form else None
        for form, length in ((rows, width), (columns, height))
    ]
    if groups is None and x.stride(-1) != 1 and x.stride(-2) == 1:
        x, both = x.mT, both[::-1]
    x = with_packed_rows(x)
    with device_of(x, groups, sources) as device:
        _native.quantize(device, (describe(x), describe(next(parts, None)), *both, describe(groups), describe(sources)))
    return made


images.register_fake(_empty_images)


@torch.library.custom_op("fp8::product", mutates_args=())
def product(
    a: Sequence[Tensor],
    a_form: Sequence[int],
    b: Sequence[Tensor],
    b_form: Sequence[int],
    depth: int,
    dtype: torch.dtype,
    fast: bool,
    groups: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    """`a @ b.mT`, summed over `depth` columns. An operand is its codes and scales, or its values alone.

    With `groups` and `slots`, they are rows of `a`, and row `i` of the result is row `slots[i]` of the product, or
    zero if that is one past the end. With `groups` alone they are stretches of the sum, and the result is a stack.
    """
    rows, columns = a[0].shape[0], b[0].shape[-2]
    if slots is None:
        out = written = _empty_product(a, a_form, b, b_form, depth, dtype, fast, groups, slots)
    else:
        out = a[0].new_empty(rows + 1, columns, dtype=dtype)
        out[rows].zero_()
        written = out[:rows]
    operands = [
        (x[0][..., :depth], x[1], form) if form else (x[0] if 1 in x[0].stride() else x[0].contiguous(),)
        for x, form in ((a, a_form), (b, b_form))
    ]
    with device_of(*a, *b, groups) as device:
        _native.multiply(
            device, (*(describe(*operand) for operand in operands), describe(written), describe(groups)), fast
        )
    return out if slots is None else out.index_select(0, slots)


@product.register_fake
def _empty_product(
    a: Sequence[Tensor],
    a_form: Sequence[int],
    b: Sequence[Tensor],
    b_form: Sequence[int],
    depth: int,
    dtype: torch.dtype,
    fast: bool,
    groups: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    stack = [groups.shape[0]] if groups is not None and slots is None else []
    return a[0].new_empty(*stack, (a[0] if slots is None else slots).shape[0], b[0].shape[-2], dtype=dtype)


@torch.library.custom_op("fp8::grouping", mutates_args=())
def grouping(offs: Tensor, rows: int) -> list[Tensor]:
    """The kernels start each group at a multiple of 128. Gives their table, the source of each of their rows, and
    the slot among those of each of ours."""
    lengths = offs.diff(prepend=offs.new_zeros(1))
    torch._assert_async((lengths >= 0).all() & (offs[-1] <= rows), "`offs` must not fall, or exceed the rows of `x`")
    padded = lengths + -lengths % GROUP_ALIGNMENT
    starts = padded.cumsum(0) - padded
    room, own = _room(offs, rows), torch.arange(rows, device=offs.device, dtype=torch.int32)
    group = torch.searchsorted(offs.int().contiguous(), own, right=True)
    # The rows after the last group all go one past the end.
    shifts = torch.cat([starts - (offs - lengths), starts.new_full((1,), room)])
    slots = (own + shifts[group]).clamp_(max=room)
    sources = own.new_full((room + 1,), -1).scatter_(0, slots, own)
    return [torch.stack([starts, lengths], 1).int(), sources[:room], slots]


@grouping.register_fake
def _empty_grouping(offs: Tensor, rows: int) -> list[Tensor]:
    tables = [offs.new_empty(shape, dtype=torch.int32) for shape in ((offs.shape[0], 2), (_room(offs, rows),))]
    return [*tables, offs.new_empty(rows, dtype=torch.int64)]


def _room(offs: Tensor, rows: int) -> int:
    return (rows + offs.shape[0] * (GROUP_ALIGNMENT - 1)) // GROUP_ALIGNMENT * GROUP_ALIGNMENT
