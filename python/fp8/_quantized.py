"""FP8 bytes and their scales, from any tensor that speaks DLPack, and back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8 import _native
from fp8._device import describe, device_of, empty_codes, with_packed_rows

# The ABI's flavor, and whether it is E5M2.
_FORMATS = {"e4m3fn": (1, 0), "e5m2": (1, 1), "e4m3fnuz": (2, 0), "e5m2fnuz": (2, 1)}
# The ABI's rule, and the type of its scales.
_RULES = {
    "any": (1, torch.float32),
    "power_of_two": (2, torch.float32),
    "mx_ceil": (3, torch.uint8),
    "mx_floor": (4, torch.uint8),
}


class Quantized(NamedTuple):
    """A matrix, or a stack of them. A value is its decoded byte times the scale of its block."""

    codes: Tensor
    """uint8, in the shape of the values."""
    scales: Tensor
    """One for each block, in their order: float32, or E8M0 as uint8."""
    format: str
    block: tuple[int, int]
    """The rows and columns that share a scale, where 0 is all."""


def quantize(
    x: Any, format: str = "e4m3fn", block: tuple[int, int] = (1, 128), rule: str = "power_of_two"
) -> Quantized:
    """Quantizes a matrix, or a stack of them, on its own device. Values are rounded to BF16 as they are read."""
    (flavor, wide), (code, dtype) = _look_up("format", format, _FORMATS), _look_up("rule", rule, _RULES)
    x = with_packed_rows(_adopt(x))
    codes, scales = empty_codes(x, x.shape)[..., : x.shape[-1]], x.new_empty(_blocks(x, block), dtype=dtype)
    with device_of(x, flavor=flavor) as device:
        image = describe(codes, scales, (wide, *block, code), dense=True)
        _native.quantize(device, (describe(x), None, image, None, None, None))
    return Quantized(codes, scales, format, block)


def dequantize(quantized: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values that the bytes stand for. The codes and the scales may be any DLPack tensors."""
    codes, scales, block = _adopt(quantized.codes), _adopt(quantized.scales), quantized.block
    flavor, wide = _look_up("format", quantized.format, _FORMATS)
    rules = {stored: code for code, stored in reversed(_RULES.values())}
    if codes.dtype != torch.uint8 or scales.dtype not in rules:
        raise TypeError(f"codes are uint8 and scales float32 or uint8, not {codes.dtype} and {scales.dtype}")
    if scales.shape != (blocks := _blocks(codes, block)):
        raise ValueError(f"{tuple(codes.shape)} in blocks of {block} has {blocks} scales, not {tuple(scales.shape)}")
    # Kernels read whole, aligned runs of 16 bytes.
    if not codes.is_contiguous() or codes.shape[-1] % 16 or codes.data_ptr() % 16:
        codes = empty_codes(codes, codes.shape).zero_()[..., : codes.shape[-1]].copy_(codes)
    if not scales.is_contiguous() or scales.data_ptr() % 16:
        scales = scales.clone(memory_format=torch.contiguous_format)
    out = codes.new_empty(codes.shape, dtype=dtype)
    with device_of(codes, scales, flavor=flavor) as device:
        image = describe(codes, scales, (wide, *block, rules[scales.dtype]), dense=True)
        _native.dequantize(device, (image, describe(out)))
    return out


def _adopt(x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        # PyTorch has no negative strides.
        x = torch.from_dlpack(x.copy() if min(getattr(x, "strides", None) or [0]) < 0 else x)
    if x.dim() not in (2, 3):
        raise ValueError(f"only a matrix or a stack of matrices has blocks, and not {tuple(x.shape)}")
    return x.detach()


def _blocks(x: Tensor, block: tuple[int, int]) -> tuple[int, ...]:
    if len(block) != 2 or not all(0 <= size < 2**31 for size in block):
        raise ValueError(f"a block is its rows and columns, where 0 is all, and not {block}")
    return *x.shape[:-2], *(-(-length // size) if size else 1 for length, size in zip(x.shape[-2:], block))


def _look_up(what: str, name: str, table: dict[str, Any]) -> Any:
    if name not in table:
        raise ValueError(f"there is no {what} {name!r}; choose one of {', '.join(table)}")
    return table[name]
