from dataclasses import replace

import numpy as np
import pytest
import torch

import fp8


@pytest.mark.parametrize("format", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_the_bytes_are_pytorchs(format):
    x = torch.randn(2, 5, 37, generator=torch.Generator().manual_seed(0)).bfloat16()
    dtype = getattr(torch, f"float8_{format}")
    scales = torch.full((), torch.finfo(dtype).max) / x.float().abs().amax(-1, keepdim=True)
    expected = (x * scales).to(dtype)
    quantized = fp8.quantize(x, format, block=(1, 0), rule="any")
    assert torch.equal(quantized.codes, expected.view(torch.uint8)) and torch.equal(quantized.scales, 1 / scales)
    assert torch.equal(fp8.dequantize(quantized), expected.float() * quantized.scales)


@pytest.mark.parametrize(
    "block, rule", [((1, 128), "power_of_two"), ((128, 128), "power_of_two"), ((1, 32), "mx_ceil")]
)
def test_small_integers_come_back(device, block, rule):
    x = torch.randint(-8, 8, (130, 300)).float()
    assert torch.equal(fp8.dequantize(fp8.quantize(x, block=block, rule=rule), torch.bfloat16), x.bfloat16())


def test_numpy_arrays_of_any_strides():
    whole = np.random.default_rng(0).integers(-8, 8, (6, 50)).astype(np.float32)
    whole.flags.writeable = False
    for x in (whole, whole[:, 1:], whole.T, whole[::-1, ::2]):
        quantized = fp8.quantize(x)
        arrays = replace(quantized, codes=np.from_dlpack(quantized.codes).copy(), scales=quantized.scales.numpy())
        assert np.array_equal(fp8.dequantize(arrays), x)


@pytest.mark.parametrize("shape, scales", [((300,), (3,)), ((2, 3, 4, 130), (2, 3, 4, 2)), ((0, 8), (0, 1))])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_any_rank_and_float_type(shape, scales, dtype):
    x = np.random.default_rng(0).integers(-8, 8, shape).astype(dtype)
    quantized = fp8.quantize(x)
    assert quantized.scales.shape == scales and np.array_equal(fp8.dequantize(quantized), x)


def test_pytorchs_own_fp8_types_are_read():
    codes, scales = torch.tensor([[1.5] * 32]).to(torch.float8_e5m2), torch.tensor([[4.0]]).to(torch.float8_e8m0fnu)
    assert fp8.dequantize(fp8.Quantized(codes, scales, "e5m2", (1, 32))).tolist() == [[6.0] * 32]


def test_bad_input_is_named():
    x = torch.ones(4, 8)
    for error, words, call in [
        (TypeError, "int64", lambda: fp8.quantize(x.long())),
        (TypeError, "list is no DLPack", lambda: fp8.quantize([[1.0]])),
        (ValueError, "without axes", lambda: fp8.quantize(x[0, 0])),
        (TypeError, "e4m3fn, and", lambda: fp8.dequantize(replace(fp8.quantize(x), codes=x.to(torch.float8_e5m2)))),
        (ValueError, "no format 'e3m4'", lambda: fp8.quantize(x, "e3m4")),
        (ValueError, "a block is", lambda: fp8.quantize(x, block=(-1, 2))),
        (ValueError, "not on meta", lambda: fp8.quantize(x.to("meta"))),
        (ValueError, r"has \(1, 1\) scales", lambda: fp8.dequantize(replace(fp8.quantize(x), block=(0, 0)))),
    ]:
        with pytest.raises(error, match=words):
            call()
