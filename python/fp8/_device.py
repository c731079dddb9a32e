"""Hands PyTorch's tensors and streams to the backends."""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fp8 import _native

# These are the ABI's.
DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.int32: 4}
ROW_ALIGNMENT = 16
GROUP_ALIGNMENT = 128

_GPU = "rocm" if torch.version.hip else "cuda"
# A handle of hipBLASLt serves one stream at a time, and a graph may be replayed on any.
ALLOWS_GRAPHS = _GPU == "cuda"
_devices: dict[tuple, int] = {}


def common_device(tensors: Sequence[Tensor | None]) -> torch.device:
    device, *others = [tensor.device for tensor in tensors if tensor is not None]
    for other in others:
        if other != device:
            raise ValueError(f"the tensors must be on one device, and are on {device} and {other}")
    return device


def run(op: Callable[..., None], tensors: Sequence[Tensor | None], *arguments: object, flavor: int = 0) -> None:
    """Calls an op of `_native` on the device that holds `tensors`, and on its current stream."""
    device = common_device(tensors)
    kind, ordinal, deterministic = device.type, device.index, torch.are_deterministic_algorithms_enabled()
    if kind == "cpu":
        op(_stream(device, 0, False, flavor, deterministic), *arguments)
    elif kind != "cuda":
        raise ValueError(f"fp8 runs on the CPU and on NVIDIA's and AMD's GPUs, and not on {device}")
    elif ordinal != torch._C._cuda_getDevice():
        # A backend makes its device the thread's, and the guard puts the caller's back.
        with torch.cuda.device(ordinal):
            run(op, tensors, *arguments, flavor=flavor)
    else:
        stream = torch._C._cuda_getCurrentRawStream(ordinal)
        # The default stream, which is 0, cannot capture.
        capturing = stream != 0 and torch.cuda.is_current_stream_capturing()
        op(_stream(device, stream, capturing, flavor, deterministic), *arguments)


@functools.cache
def _stream(device: torch.device, stream: int, capturing: bool, flavor: int, deterministic: bool) -> int:
    """On CUDA all streams share a device's prepared ops, so a warm-up on any of them serves a capture."""

    def allocate(size: int) -> tuple[int, Tensor]:
        workspace = torch.empty(size, dtype=torch.uint8, device=device)
        return workspace.data_ptr(), workspace

    if capturing and not ALLOWS_GRAPHS:
        raise RuntimeError("fp8 can be captured in a graph only on NVIDIA's GPUs")
    backend = "cpu" if device.type == "cpu" else _GPU
    key = backend, device.index or 0, stream if backend == "rocm" else 0, flavor, deterministic
    if key not in _devices:
        if capturing:
            raise RuntimeError("a graph can capture only what has run before; warm up with the same shapes first")
        _devices.setdefault(key, _open(*key))
    return _native.stream(_devices[key], stream, capturing, allocate)


def _open(backend: str, ordinal: int, stream: int, flavor: int, deterministic: bool) -> int:
    if backend == "cuda":
        _load_from_wheels()
    return _native.open(backend, ordinal, stream, flavor, deterministic)


@functools.cache
def _load_from_wheels() -> None:
    """Loads the newest of what pip installed and the driver can run, so that the backend finds it by name."""
    driver = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    majors = (13, 12) if driver.value >= 13000 else (12,)
    for name in ("libnvrtc-builtins.so.{}.*", "libnvrtc.so.{}", "libcublasLt.so.{}"):
        patterns = (f"nvidia/*/lib/{name.format(major)}" for major in majors)
        paths = (path for pattern in patterns for folder in sys.path if folder for path in Path(folder).glob(pattern))
        if path := next(paths, None):
            ctypes.CDLL(str(path))


def describe(values: Tensor | None) -> tuple | None:
    """A tensor of at most three axes, for `_native`."""
    if values is None:
        return None
    if values.dtype not in DTYPES:
        raise TypeError(f"fp8 computes on float32 and bfloat16, and not on {values.dtype}")
    return values.data_ptr(), DTYPES[values.dtype], values.shape, values.stride()


def describe_quantized(
    codes: Tensor, shape: tuple[int, ...], spec: Sequence[int], scales: Tensor | None = None
) -> tuple:
    """A quantized matrix or stack, of which only the rows are padded.

    A quantization spec is 1 for E5M2 or else 0, the rows and columns of a scale block, and the ABI's rule, or 0 for the one
    that suits the device. `scales` lie row by row. Without them, the scales follow the codes in their tensor, in the device's order.
    """
    if scales is None:
        return codes.data_ptr(), shape, spec, 0, codes.nbytes
    return codes.data_ptr(), shape, spec, scales.data_ptr(), scales.nbytes


def with_packed_rows(x: Tensor) -> Tensor:
    """`x` itself, unless its last axis has gaps or repeats."""
    return x if x.stride(-1) == 1 else x.contiguous()


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
