"""The steps of a layer as PyTorch operators, which `torch.compile` calls without looking inside.

A small layer waits for the host, which pays for each tensor and list that an operator takes or gives. So a quantized tensor is one
run of bytes, its codes and then its scales, and a spec is its number in `SPECS`.
"""

import json
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp8 import _native
from fp8._device import (
    ALLOWS_GRAPHS,
    GROUP_ALIGNMENT,
    ROW_ALIGNMENT,
    describe,
    describe_quantized,
    round_up,
    run,
    with_packed_rows,
)

# The specs, as `describe_quantized` has them, of which number 0 leaves an operand as it is. Then, without groups and
# with them, each recipe's three GEMMs: the specs of both operands, and whether it may accumulate fast.
SPECS, DENSE, GROUPED = json.loads(_native.recipes())
# How SwiGLU's input is kept for the backward pass: 1x128 in E4M3, with powers of two.
_KEPT_INPUT = SPECS[DENSE["blockwise"][0][0]]
_TAGS = (torch.Tag.pt2_compliant_tag, *([] if ALLOWS_GRAPHS else [torch.Tag.cudagraph_unsafe]))


def _operator(allocate: Callable) -> Callable[[Callable], Callable]:
    """Registers a function, and the one that makes its results without filling them.

    The layers bring the gradients. `torch.library.custom_op` would add an autograd kernel, slower than a small GEMM.
    Inductor's cache on disk keeps the shapes of results by the operator's name, so new shapes need a new name.
    """

    def register(function: Callable) -> Callable:
        name, schema = function.__name__, torch.library.infer_schema(function, mutates_args=())
        torch.library.define(f"fp8::{name}", schema, tags=_TAGS)
        torch.library.impl(f"fp8::{name}", "default", torch.compiler.disable(function))
        torch.library.impl(f"fp8::{name}", "Autograd", torch.library.fallthrough_kernel)
        torch.library.register_fake(f"fp8::{name}", allocate)
        return getattr(torch.ops.fp8, name).default

    return register


def empty_quantized(like: Tensor, matrices: int, rows: int, columns: int) -> Tensor:
    """Tracing has no device to ask for its order of scales, so they get room for any.

    At most, 32 values have a byte of scale, and both axes of the scales are padded.
    """
    codes, scales = rows * round_up(columns, ROW_ALIGNMENT), round_up(rows, 128) * (round_up(columns, 512) // 32)
    return like.new_empty(matrices * (codes + scales), dtype=torch.uint8)


def _empty_copies(
    x: Tensor, rows: int, columns: int, plain: bool, groups: Tensor | None, sources: Tensor | None
) -> list[Tensor]:
    *stack, height, width = x.shape if sources is None else (sources.shape[0], x.shape[1])
    made = [empty_quantized(x, math.prod(stack), height, width)] if rows else []
    made += [empty_quantized(x, math.prod(stack), width, height)] if columns else []
    return [*made, x.new_empty(height, width)] if plain else made


@_operator(_empty_copies)
def quantize_outputs(
    x: Tensor, rows: int, columns: int, plain: bool, groups: Tensor | None, sources: Tensor | None
) -> list[Tensor]:
    """In one pass, those that are asked for: the quantized copy of `x`, that of its transpose, and its values.

    With `groups`, row `i` is `x[sources[i]]`, or zero where that is negative. Only then can the values be asked for.
    """
    made = _empty_copies(x, rows, columns, plain, groups, sources)
    *stack, height, width = x.shape if sources is None else (sources.shape[0], x.shape[1])
    by_rows = describe_quantized(made[0], (*stack, height, width), SPECS[rows]) if rows else None
    by_columns = describe_quantized(made[-1 - plain], (*stack, width, height), SPECS[columns]) if columns else None
    if x.stride(-1) != 1:
        if groups is None and x.stride(-2) == 1:
            x, by_rows, by_columns = x.mT, by_columns, by_rows
        x = with_packed_rows(x)
    values = describe(made[-1]) if plain else None
    tensors = describe(x), values, by_rows, by_columns, describe(groups), describe(sources)
    run(_native.quantize, (x, groups, sources), tensors)
    return made


def _empty_values(held: Tensor, spec: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return held.new_empty(shape, dtype=dtype)


@_operator(_empty_values)
def decode(held: Tensor, spec: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The values of a quantized tensor."""
    values = _empty_values(held, spec, shape, dtype)
    run(_native.dequantize, (held,), (describe_quantized(held, tuple(shape), SPECS[spec]), describe(values)))
    return values


def _empty_transpose(held: Tensor, spec: int, shape: Sequence[int], new_spec: int) -> Tensor:
    return empty_quantized(held, 1, shape[1], shape[0])


@_operator(_empty_transpose)
def transpose(held: Tensor, spec: int, shape: Sequence[int], new_spec: int) -> Tensor:
    """The transpose of a quantized matrix. With the same blocks of scales it has the same values."""
    made, (rows, columns) = _empty_transpose(held, spec, shape, new_spec), shape
    old = describe_quantized(held, (rows, columns), SPECS[spec])
    new = describe_quantized(made, (columns, rows), SPECS[new_spec])
    run(_native.quantize, (held,), (old, None, None, new, None, None))
    return made


def _empty_gemm(
    a: Tensor,
    a_spec: int,
    b: Tensor,
    b_spec: int,
    sizes: Sequence[int],
    dtype: torch.dtype,
    fast: bool,
    groups: Tensor | None,
    addend: Tensor | None = None,
) -> Tensor:
    *experts, rows, columns, _ = sizes
    stack = [] if groups is None or experts else [groups.shape[0]]
    return a.new_empty((*stack, rows + 1 if experts else rows, columns), dtype=dtype)


@_operator(_empty_gemm)
def matmul(
    a: Tensor,
    a_spec: int,
    b: Tensor,
    b_spec: int,
    sizes: Sequence[int],
    dtype: torch.dtype,
    fast: bool,
    groups: Tensor | None,
    addend: Tensor | None = None,
) -> Tensor:
    """`a @ b.mT + addend`, of quantized tensors or of values. The `sizes` are `b`'s experts, if it has any, the result's two, and the sum's.

    With experts, the `groups` are rows of `a`, and the result has one more row, which is not written. Without, they
    are stretches of the sum, and the result is a stack.
    """
    *experts, rows, columns, depth = sizes
    out = _empty_gemm(a, a_spec, b, b_spec, sizes, dtype, fast, groups)
    a, b = a if a_spec else _with_a_packed_axis(a), b if b_spec else _with_a_packed_axis(b)
    left = describe_quantized(a, (rows, depth), SPECS[a_spec]) if a_spec else describe(a)
    right = describe_quantized(b, (*experts, columns, depth), SPECS[b_spec]) if b_spec else describe(b)
    addend = None if addend is None else addend.contiguous()
    others = describe(out[:-1] if experts else out), describe(groups), describe(addend)
    run(_native.multiply, (a, b, groups, addend), (left, right, *others), fast)
    return out


def _with_a_packed_axis(x: Tensor) -> Tensor:
    return x if 1 in x.stride() else x.contiguous()


def _empty_swiglu(
    a: Tensor, a_spec: int, b: Tensor, b_spec: int, sizes: Sequence[int], fast: bool, groups: Tensor, keep: bool
) -> list[Tensor]:
    _, rows, columns, _ = sizes
    hidden = empty_quantized(a, 1, rows, columns // 2)
    return [hidden, empty_quantized(a, 1, rows, columns)] if keep else [hidden]


@_operator(_empty_swiglu)
def matmul_swiglu(
    a: Tensor, a_spec: int, b: Tensor, b_spec: int, sizes: Sequence[int], fast: bool, groups: Tensor, keep: bool
) -> list[Tensor]:
    """The experts' `matmul` that gives `[gate | up]`, and in its epilogue `silu(gate) * up`, quantized as `a` is.

    With `keep` it also gives `[gate | up]` in FP8, for `swiglu_backward`.
    """
    experts, rows, columns, depth = sizes
    made = _empty_swiglu(a, a_spec, b, b_spec, sizes, fast, groups, keep)
    left = describe_quantized(a, (rows, depth), SPECS[a_spec])
    right = describe_quantized(b, (experts, columns, depth), SPECS[b_spec])
    scratch = a.new_empty((rows, columns), dtype=torch.bfloat16)
    hidden = describe_quantized(made[0], (rows, columns // 2), SPECS[a_spec])
    kept = describe_quantized(made[1], (rows, columns), _KEPT_INPUT) if keep else None
    run(_native.multiply_swiglu, (a, b, groups), (left, right, describe(scratch), describe(groups), hidden, kept), fast)
    return made


def _empty_swiglu_gradients(
    grad: Tensor, kept: Tensor, specs: Sequence[int], groups: Tensor, sources: Tensor, weights: Tensor
) -> list[Tensor]:
    def by_columns(spec: int, width: int) -> Tensor:
        return empty_quantized(grad, 1, width, rows) if spec else grad.new_empty(rows, width)

    (rows, hidden), (_, *for_weights) = grad.shape, specs
    made = [torch.empty_like(weights), empty_quantized(grad, 1, rows, 2 * hidden)]
    return made + [by_columns(spec, width) for spec, width in zip(for_weights, (2 * hidden, hidden))]


@_operator(_empty_swiglu_gradients)
def swiglu_backward(
    grad: Tensor, kept: Tensor, specs: Sequence[int], groups: Tensor, sources: Tensor, weights: Tensor
) -> list[Tensor]:
    """The backward pass of SwiGLU whose rows were multiplied by the router's `weights`. It gives their gradient, and in
    the one or three `specs`: the gradient of `[gate | up]`, its transpose, and the transpose of the weighted result.

    Where a spec is 0, those two are values, and not transposed.
    """
    made, (rows, hidden) = _empty_swiglu_gradients(grad, kept, specs, groups, sources, weights), grad.shape
    by_rows = describe_quantized(made[1], (rows, 2 * hidden), SPECS[specs[0]])
    plain = transposed = forward = None
    if len(specs) > 1 and specs[1]:
        transposed = describe_quantized(made[2], (2 * hidden, rows), SPECS[specs[1]])
        forward = describe_quantized(made[3], (hidden, rows), SPECS[specs[2]])
    elif len(specs) > 1:
        plain, forward = describe(made[2]), describe(made[3])
    inputs = describe(grad), describe_quantized(kept, (rows, 2 * hidden), _KEPT_INPUT)
    routing = map(describe, (groups, weights, sources, made[0]))
    run(_native.swiglu_backward, (grad, kept, weights), (*inputs, plain, by_rows, transposed, forward, *routing))
    return made


def _empty_sums(rows: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
    return rows.new_empty(slots.shape[0], rows.shape[1])


@_operator(_empty_sums)
def combine(rows: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
    """For each token, the weighted sum of the `rows` in its `slots`. A negative slot adds nothing."""
    sums = _empty_sums(rows, slots, weights).zero_()
    run(_native.combine, (rows, slots, weights), tuple(map(describe, (rows, slots, sums, weights))))
    return sums


def _empty_tables(picks: Tensor, count: int, is_sound: Tensor | None) -> list[Tensor]:
    room = (picks.numel() + count * (GROUP_ALIGNMENT - 1)) // GROUP_ALIGNMENT * GROUP_ALIGNMENT
    return [picks.new_empty(shape) for shape in ((count, 2), (room,), picks.shape)]


@_operator(_empty_tables)
def assign(picks: Tensor, count: int, is_sound: Tensor | None) -> list[Tensor]:
    """The kernels start each of `count` groups at a multiple of 128. From the group that each of our rows picks, gives their
    table, the source of each of their rows, and the slot among those of each of ours, which is -1 if it picks no group.

    A matrix of `picks` has several for each row, and sources count them all.
    """
    if is_sound is not None:
        torch._assert_async(is_sound, "`offs` must not fall, or exceed the rows of `x`")
    groups, sources, slots = made = _empty_tables(picks, count, is_sound)
    picks, slots = (table.view(table.shape[0], -1) for table in (picks.contiguous(), slots))
    run(_native.assign, (picks,), tuple(map(describe, (picks, groups, slots, sources))))
    return made
