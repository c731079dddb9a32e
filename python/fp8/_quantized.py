"""FP8 bytes and their scales, from any tensor that speaks DLPack, and back."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8 import _native
from fp8._device import ROW_ALIGNMENT, describe, describe_quantized, round_up, run, with_packed_rows

# The ABI's flavor, and whether it is E5M2.
_FORMATS = {"e4m3fn": (1, 0), "e5m2": (1, 1), "e4m3fnuz": (2, 0), "e5m2fnuz": (2, 1)}
# The ABI's rule, and the type of its scales.
_RULES = {
    "any": (1, torch.float32),
    "power_of_two": (2, torch.float32),
    "mx_ceil": (3, torch.uint8),
    "mx_floor": (4, torch.uint8),
}


@dataclass(frozen=True, eq=False)
class Quantized:
    """A value is its decoded byte times the scale of its block. Blocks lie in the last two axes, and a vector is one row."""

    # Pickles then name the class where it will stay.
    __module__ = "fp8"

    codes: Tensor
    """uint8, in the shape of the values."""
    scales: Tensor
    """One for each block, in their order: float32, or E8M0 as uint8."""
    format: str
    block: tuple[int, int]
    """The rows and columns that share a scale, where 0 is all."""


@torch.compiler.disable
def quantize(
    x: Any, format: str = "e4m3fn", block: tuple[int, int] = (1, 128), rule: str = "power_of_two"
) -> Quantized:
    """Quantizes a tensor on its own device. Values are rounded to BF16 as they are read."""
    (flavor, wide), (code, dtype) = _look_up("format", format, _FORMATS), _look_up("rule", rule, _RULES)
    x = _adopt(x)
    if not x.is_floating_point():
        raise TypeError(f"only floating-point values can be quantized, and not {x.dtype}")
    values = with_packed_rows(_stack(x if x.dtype == torch.float32 else x.bfloat16()))
    codes, scales = _padded(x)[..., : x.shape[-1]], x.new_zeros(_blocks(x, block), dtype=dtype)
    if x.numel() > 0:
        quantized = describe_quantized(codes, values.shape, (wide, *block, code), scales)
        run(_native.quantize, (x,), (describe(values), None, quantized, None, None, None), flavor=flavor)
    return Quantized(codes, scales, format, block)


@torch.compiler.disable
def dequantize(quantized: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values that the bytes stand for. The codes and the scales may be any DLPack tensors, also of FP8 types."""
    flavor, wide = _look_up("format", quantized.format, _FORMATS)
    codes = _as_bytes(_adopt(quantized.codes), getattr(torch, f"float8_{quantized.format}"))
    scales, block = _as_bytes(_adopt(quantized.scales), torch.float8_e8m0fnu), quantized.block
    rules = {stored: code for code, stored in reversed(_RULES.values())}
    if codes.dtype != torch.uint8 or scales.dtype not in rules:
        found = f"{codes.dtype} and {scales.dtype}"
        raise TypeError(f"codes are uint8 or {quantized.format}, and scales float32 or E8M0, not {found}")
    if scales.shape != (blocks := _blocks(codes, block)):
        raise ValueError(f"{tuple(codes.shape)} in blocks of {block} has {blocks} scales, not {tuple(scales.shape)}")
    out, codes = codes.new_empty(codes.shape, dtype=dtype), _stack(codes)
    if out.numel() == 0:
        return out
    # Kernels read whole, aligned runs of 16 bytes.
    if not codes.is_contiguous() or out.shape[-1] % 16 or codes.data_ptr() % 16:
        codes = _padded(codes).zero_()[..., : codes.shape[-1]].copy_(codes)
    if not scales.is_contiguous() or scales.data_ptr() % 16:
        scales = scales.clone(memory_format=torch.contiguous_format)
    view = describe_quantized(codes, codes.shape, (wide, *block, rules[scales.dtype]), scales)
    run(_native.dequantize, (codes, scales), (view, describe(_stack(out))), flavor=flavor)
    return out


def _padded(like: Tensor) -> Tensor:
    """Bytes for its codes, with the padding of their rows as further columns."""
    return like.new_empty((*like.shape[:-1], round_up(like.shape[-1], ROW_ALIGNMENT)), dtype=torch.uint8)


def _adopt(x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        if not hasattr(x, "__dlpack__"):
            raise TypeError(f"a {type(x).__name__} is no DLPack tensor")
        # PyTorch has no negative strides.
        x = torch.from_dlpack(x.copy() if min(getattr(x, "strides", None) or [0]) < 0 else x)
    if x.dim() == 0:
        raise ValueError("a tensor without axes has no blocks")
    return x.detach().resolve_neg()


def _as_bytes(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.view(torch.uint8) if x.dtype == dtype else x


def _stack(x: Tensor) -> Tensor:
    """`x` with exactly three axes."""
    return x.reshape(math.prod(x.shape[:-2]), *torch.atleast_2d(x).shape[-2:])


def _blocks(x: Tensor, block: tuple[int, int]) -> tuple[int, ...]:
    if len(block) != 2 or not all(isinstance(size, int) and 0 <= size < 2**31 for size in block):
        raise ValueError(f"a block is its rows and columns, where 0 is all, and not {block}")
    sizes = zip(x.shape[-2:], block[-x.dim() :])
    return *x.shape[:-2], *(-(-length // size) if size else 1 for length, size in sizes)


def _look_up(what: str, name: str, table: dict[str, Any]) -> Any:
    if name not in table:
        raise ValueError(f"there is no {what} {name!r}; choose one of {', '.join(table)}")
    return table[name]
