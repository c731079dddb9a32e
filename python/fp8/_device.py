"""Hands PyTorch's tensors and streams to the backends."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fp8 import _native

# These are the ABI's.
DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.int32: 4, torch.uint8: 10}
ROW_ALIGNMENT = 16
GROUP_ALIGNMENT = 128


@contextlib.contextmanager
def device_of(*tensors: Tensor | None, flavor: int = 0) -> Iterator[int]:
    """The device that holds `tensors`, on its current stream."""
    device, *others = {tensor.device for tensor in tensors if tensor is not None}
    if others:
        raise ValueError(f"the tensors must be on one device, and are on {device} and {others[0]}")
    if device.type == "cpu":
        yield _open("cpu", 0, 0, flavor)
    elif device.type == "cuda":
        # A backend makes its device the thread's, and the guard puts the caller's back.
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream
            yield _open("rocm" if torch.version.hip else "cuda", device.index, stream, flavor)
    else:
        raise ValueError(f"fp8 runs on the CPU and on NVIDIA's and AMD's GPUs, and not on {device}")


@functools.cache
def _open(backend: str, ordinal: int, stream: int, flavor: int) -> int:
    if backend == "cuda":
        _load_from_wheels()
    return _native.open(backend, ordinal, stream, flavor)


def _load_from_wheels() -> None:
    """Loads what pip installed for this interpreter and PyTorch's CUDA, so that the backend finds it by name."""
    major = torch.version.cuda.split(".")[0]
    for name in (f"libnvrtc-builtins.so.{major}.*", f"libnvrtc.so.{major}", f"libcublasLt.so.{major}"):
        if path := next(
            (path for folder in sys.path if folder for path in Path(folder).glob(f"nvidia/*/lib/{name}")), None
        ):
            ctypes.CDLL(str(path))


def describe(
    values: Tensor | None, scales: Tensor | None = None, form: Sequence[int] = (), dense: bool = False
) -> tuple | None:
    """A tensor of at most three axes, for `_native`. With `scales` it is the codes of a quantized one.

    A form is 1 for E5M2 or else 0, the rows and columns of a unit, and the ABI's rule. `dense` scales lie row by row.
    """
    if values is None:
        return None
    if values.dtype not in DTYPES:
        raise TypeError(f"fp8 computes on float32 and bfloat16, and not on {values.dtype}")
    rest = (0,) * (3 - values.dim())
    plain = values.data_ptr(), DTYPES[values.dtype], values.dim(), (*values.shape, *rest), (*values.stride(), *rest)
    return plain if scales is None else (*plain, scales.data_ptr(), scales.nbytes, tuple(form), dense)


def with_packed_rows(x: Tensor) -> Tensor:
    """`x` itself, unless its last axis has gaps or repeats."""
    return x if x.stride(-1) == 1 else x.contiguous()


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def empty_codes(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Bytes for a quantized matrix of `shape`, with the padding of its rows as further columns."""
    return like.new_empty(*shape[:-1], round_up(shape[-1], ROW_ALIGNMENT), dtype=torch.uint8)
