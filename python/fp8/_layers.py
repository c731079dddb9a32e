"""`Y = X Wᵀ` and its gradients under a recipe, for one weight or for a stack of experts' weights."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8 import _native
from fp8._ops import grouping, images, product

DEFAULT_RECIPE = "tilewise"
# Without groups and with them: each recipe's three products.
_RECIPES = [json.loads(_native.recipes(grouped)) for grouped in (False, True)]


def check_recipe(recipe: str) -> None:
    if recipe not in _RECIPES[0]:
        raise ValueError(f"the PyTorch layers have no recipe {recipe!r}; choose one of {', '.join(_RECIPES[0])}")


def _operands(
    x: Tensor, rows: Sequence[int], columns: Sequence[int] | None, groups: Tensor | None, sources: Tensor | None
) -> tuple[list[Tensor], list[Tensor]]:
    """A matrix of tokens for a product that sums along its `rows`, and for one that sums along its `columns`."""
    plain = columns is not None and not columns
    spread = plain and groups is not None
    made = images(x, rows, columns or [], spread, groups, sources) if rows or columns or spread else []
    by_rows, by_columns = (made[:2], made[2:]) if rows else ([], made)
    return by_rows, [(by_columns[0] if spread else x).mT] if plain else by_columns


class _Multiply(torch.autograd.Function):
    """The weight is quantized at each use: under FSDP its values change while the tensor and its version do not."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        recipe: str,
        learning: bool,
        groups: Tensor | None,
        sources: Tensor | None,
        slots: Tensor | None,
    ) -> Tensor:
        (x_form, w_form, fast), _, (_, kept_form, _) = _RECIPES[groups is not None][recipe]
        x8, kept = _operands(x, x_form, kept_form if learning else None, groups, sources)
        w8 = images(weight, w_form, [], False, None, None)
        ctx.recipe = recipe
        ctx.save_for_backward(weight, groups, sources, slots, *kept)
        return product(x8, x_form, w8, w_form, x.shape[1], x.dtype, fast, groups, slots)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, groups, sources, slots, *kept = ctx.saved_tensors
        _, (g_form, w_form, _), (gt_form, kept_form, _) = _RECIPES[groups is not None][ctx.recipe]
        for_x, for_weight = ctx.needs_input_grad[:2]
        g8, gt8 = _operands(grad, g_form if for_x else [], gt_form if for_weight else None, groups, sources)
        grad_x = grad_weight = None
        if for_x:
            wt8 = images(weight, [], w_form, False, None, None)
            grad_x = product(g8, g_form, wt8, w_form, grad.shape[1], grad.dtype, False, groups, slots)
        if for_weight:
            tokens = (grad if sources is None else sources).shape[0]
            grad_weight = product(gt8, gt_form, kept, kept_form, tokens, weight.dtype, False, groups, None)
        return grad_x, grad_weight, None, None, None, None, None


def _multiply(x: Tensor, weight: Tensor, recipe: str, *tables: Tensor | None) -> Tensor:
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        # Quantizers round what they read to BF16, so the weight needs no copy.
        x = x.to(torch.get_autocast_dtype(x.device.type))
    for tensor in (x, weight):
        if tensor.dtype not in (torch.float32, torch.bfloat16):
            raise TypeError(f"fp8 computes on float32 and bfloat16, and not on {tensor.dtype}")
    if x.numel() == 0 or weight.numel() == 0:
        return x @ (weight if weight.dim() == 2 else weight[0]).mT.to(x.dtype)
    return _Multiply.apply(x, weight, recipe, torch.is_grad_enabled() and weight.requires_grad, *tables)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, recipe: str = DEFAULT_RECIPE) -> Tensor:
    """`torch.nn.functional.linear`, with its three products in FP8."""
    check_recipe(recipe)
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"an input of {tuple(x.shape)} does not fit a weight of {tuple(weight.shape)}")
    y = _multiply(torch.atleast_2d(x).flatten(0, -2), weight, recipe, None, None, None)
    y = y.reshape(*x.shape[:-1], weight.shape[0])
    return y if bias is None else y + bias.to(y.dtype)


def grouped_mm(x: Tensor, weights: Tensor, offs: Tensor, *, recipe: str = DEFAULT_RECIPE) -> Tensor:
    """`torch.nn.functional.grouped_mm` for experts, with its three products in FP8.

    `x` is `[rows, inputs]` and `weights` is `[groups, inputs, outputs]`, usually the `.mT` of a parameter. Group `i`
    is the rows from `offs[i - 1]` to `offs[i]`, of any number. Rows after the last group give zeros.
    """
    check_recipe(recipe)
    if x.dim() != 2 or weights.dim() != 3 or x.shape[1] != weights.shape[1] or offs.shape != weights.shape[:1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, weights, offs))
        raise ValueError(f"the shapes must be [rows, inputs], [groups, inputs, outputs] and [groups], not {shapes}")
    if offs.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"`offs` must be int32 or int64, not {offs.dtype}")
    return _multiply(x, weights.mT, recipe, *grouping(offs, x.shape[0]))


class Linear(nn.Linear):
    """`torch.nn.Linear`, with the same parameters and its three products in FP8."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = DEFAULT_RECIPE,
    ) -> None:
        check_recipe(recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = recipe

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, recipe=self.recipe)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"
