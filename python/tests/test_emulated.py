"""The calls that a GPU gets, with its order of scales, on the stand-in for the HIP runtime in `tests/stand-in`."""

import functools
import os

import pytest
import torch
from helpers import distance

import fp8
from fp8 import _device, _native, _ops

# Rules of scales in a spec.
BY_DEVICE, POWER_OF_TWO = 0, 2


@pytest.mark.skipif("STAND_IN_GPU" not in os.environ, reason="`.ci/packages` sets the stand-in up")
def test_gpu_kernels_give_the_cpus_results(monkeypatch):
    torch.manual_seed(0)
    x, w = (torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((40, 72), (2, 136, 72)))
    gate_up, down = (torch.randn(shape, dtype=x.dtype, requires_grad=True) for shape in ((2, 160, 72), (2, 72, 80)))
    picks, weights = torch.arange(80).view(40, 2) % 3, torch.rand(40, 2, requires_grad=True)

    def results():
        frozen = torch.nn.Sequential(torch.nn.Linear(72, 136, bias=False))
        frozen[0].weight.data = w[1].detach()
        fp8.convert(frozen, frozen_fp8=True)
        y = fp8.linear(x, w[0]) + fp8.grouped_mm(x, w.mT, torch.tensor([3, 38])) + frozen(x)
        return y, *torch.autograd.grad(y.sum(), (x, w)), fp8.dequantize(fp8.quantize(x))

    def of_experts():
        y = fp8.experts(x, gate_up, down, picks, weights)
        return y, *torch.autograd.grad(y.sum(), (x, gate_up, down, weights))

    with monkeypatch.context() as patch:
        # The stand-in is an MI350, which must choose the powers of two that the CPU is given here.
        specs = [[*spec[:3], POWER_OF_TWO] if spec[3] == BY_DEVICE else spec for spec in _ops.SPECS]
        patch.setattr(_ops, "SPECS", specs)
        expected, expected_of_experts = results(), of_experts()
    monkeypatch.setattr(_device, "_open", lambda *_: _native.open("rocm", 0, 0, 0, False))
    monkeypatch.setattr(_device, "_devices", {})
    monkeypatch.setattr(_device, "_stream", functools.cache(_device._stream.__wrapped__))
    torch.testing.assert_close(results(), expected)
    assert all(distance(*pair) < 1e-3 for pair in zip(of_experts(), expected_of_experts, strict=True))
