"""The calls that a GPU gets, with its order of scales, on the stand-in for the HIP runtime in `tests/stand-in`."""

import os

import pytest
import torch

import fp8
from fp8 import _device, _native


@pytest.mark.skipif("STAND_IN_GPU" not in os.environ, reason="`.ci/packages` sets the stand-in up")
def test_gpu_kernels_give_the_cpus_results(monkeypatch):
    torch.manual_seed(0)
    x, w = (torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((40, 72), (2, 136, 72)))

    def results():
        y = fp8.linear(x, w[0]) + fp8.grouped_mm(x, w.mT, torch.tensor([3, 38]))
        return y, *torch.autograd.grad(y.sum(), (x, w)), fp8.dequantize(fp8.quantize(x))

    expected, gpu = results(), _native.open("rocm", 0, 0, 0, False)
    monkeypatch.setattr(_device, "_open", lambda *_: gpu)
    torch.testing.assert_close(results(), expected)
