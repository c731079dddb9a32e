"""PEFT's LoRA over an FP8 layer, whose GEMM adds the adapter's result in its epilogue.

PEFT scales and adds that result in passes of their own, over tensors as wide as the layer, and so again for its gradient.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from fp8._dtensor import is_distributed
from fp8._layers import Linear, checked_input, multiply


class LoraLinear(lora.Linear):
    """All but one plain adapter in BF16 is left to PEFT."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not self._fuses(x):
            return super().forward(x, *args, **kwargs)
        (name,), base = self.active_adapters, self.base_layer
        down, up = self.lora_A[name], self.lora_B[name]
        low_rank = down(self.lora_dropout[name](self._cast_input_dtype(x, down.weight.dtype)))
        update = up(low_rank * self.scaling[name]).bfloat16()
        rows = checked_input(x, (base.weight,), (update,)).flatten(0, -2)
        y = multiply(rows, base.weight, [None] * 3, base.recipe, base.keep_weight, update.flatten(0, -2))
        y = y.view(update.shape)
        return y if base.bias is None else y + base.bias.to(y.dtype)

    def _fuses(self, x: Tensor) -> bool:
        names, base = self.active_adapters, self.base_layer
        if self.disable_adapters or self.merged or len(names) != 1 or names[0] not in self.lora_A:
            return False
        is_plain = names[0] not in self.lora_variant and self.lora_B[names[0]].bias is None
        if not (is_plain and type(base) is Linear and _only_multiplies(base)):
            return False
        fits = x.dim() > 1 and x.shape[-1] == base.in_features and x.numel() > 0 and base.out_features > 0
        is_local = not (is_distributed(x) or is_distributed(base.weight) or x.is_meta)
        return fits and is_local and (x.dtype == torch.bfloat16 or torch.is_autocast_enabled(x.device.type))


def _only_multiplies(layer: nn.Module) -> bool:
    """Whether nobody would miss its call. Hooks may gather its weight, or sum its result over ranks."""
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    return not any(len(each) for each in hooks) and "forward" not in layer.__dict__


def fuse_adapter(module: nn.Module) -> None:
    if type(module) is lora.Linear:
        module.__class__ = LoraLinear
