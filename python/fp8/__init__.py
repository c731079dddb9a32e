"""FP8 linear layers and grouped GEMMs for PyTorch, on its own memory and its current stream."""

from fp8._convert import Report, convert
from fp8._layers import Linear, grouped_mm, linear
from fp8._quantized import Quantized, dequantize, quantize

__all__ = ["Linear", "Quantized", "Report", "convert", "dequantize", "grouped_mm", "linear", "quantize"]
