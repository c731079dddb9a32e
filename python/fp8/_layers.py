"""`Y = X Wᵀ` and its gradients under a recipe, for one weight or for a stack of experts' weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8._device import common_device
from fp8._dtensor import is_distributed, on_local_tensors
from fp8._ops import DENSE, GROUPED, assign, matmul, quantize_outputs
from fp8._weight import QuantizedWeight

DEFAULT_RECIPE = "tilewise"


def check_recipe(recipe: str) -> None:
    if recipe not in DENSE:
        raise ValueError(f"the PyTorch layers have no recipe {recipe!r}; choose one of {', '.join(DENSE)}")


def operands(
    x: Tensor, rows: int, columns: int | None, groups: Tensor | None, sources: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """A matrix for a GEMM that sums along its `rows`, and for one that sums along its `columns`."""
    plain = columns == 0
    spread = plain and groups is not None
    x = x if groups is None else x.bfloat16()  # A GPU gathers no other type, and quantizers round to it anyway.
    made = quantize_outputs(x, rows, columns or 0, spread, groups, sources) if rows or columns or spread else []
    by_columns = (made[-1] if spread else x).mT if plain else made[-1] if columns else None
    return made[0] if rows else None, by_columns


def weight_operands(weight: Tensor, rows: int, columns: int | None) -> tuple[Tensor | None, Tensor | None]:
    """The same for a weight, which may be in FP8 already."""
    if not isinstance(weight, QuantizedWeight):
        return operands(weight, rows, columns, None, None)
    if not weight.is_held_as(rows or weight.spec):
        return operands(weight.values(), rows, columns, None, None)
    return weight.held if rows else None, weight.transposed(columns) if columns else None


def keeps_transpose(weight: Tensor, keep_weight: bool | None) -> bool:
    """Whether the forward pass makes the weight's operand for the backward pass."""
    if isinstance(weight, QuantizedWeight):
        return False
    if keep_weight is None:
        # Whole copies of every weight would undo sharding.
        return not (torch.distributed.is_available() and torch.distributed.is_initialized())
    return keep_weight


def checked_input(x: Tensor, weights: tuple[Tensor, ...], others: tuple[Tensor | None, ...]) -> Tensor:
    """`x` in the type of the result."""
    # One tensor on the meta device would keep an operator from running, and leave its result unwritten.
    kind = common_device((x, *weights, *others)).type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        if (dtype := torch.get_autocast_dtype(kind)) != torch.bfloat16:
            raise TypeError(f"fp8 needs autocast with `dtype=torch.bfloat16`, and not {dtype}")
        # Quantizers round what they read to BF16, so the weight needs no copy.
        x = x.to(dtype)
    for tensor in (x, *weights):
        if tensor.dtype not in (torch.float32, torch.bfloat16):
            raise TypeError(f"fp8 computes on float32 and bfloat16, and not on {tensor.dtype}")
    return x


def refuse_export() -> None:
    if torch.compiler.is_exporting():
        raise RuntimeError("torch.export would lose the gradients of fp8's layers; export an unconverted model")


def refuse_second_derivative() -> None:
    # `once_differentiable` would take the gradients for constants, and so drop a penalty on them.
    if torch.is_grad_enabled():
        raise RuntimeError("fp8's layers have no second derivative, so `create_graph` must be False")


def groups_of_rows(ends: Tensor, rows: int) -> Tensor:
    """The group of each row. Those after the last end get the number of groups."""
    own = torch.arange(rows, device=ends.device, dtype=ends.dtype)
    return torch.searchsorted(ends, own, right=True, out_int32=True)


def _tables(offs: Tensor, rows: int) -> list[Tensor]:
    """The small steps lie outside the operator, where a compiler can fuse them."""
    # The search needs a tensor of its own: compiled for a GPU, PyTorch 2.11 searches a slice from the start of its base.
    ends = offs.clamp(max=rows)
    is_sound = (nn.functional.pad(offs, (1, -1)).maximum(offs) == ends).all()
    return assign(groups_of_rows(ends, rows), offs.shape[0], is_sound)


def _unpadded(result: Tensor, slots: Tensor | None) -> Tensor:
    """Our rows of a GEMM's result. A compiler can fuse this into what follows."""
    if slots is None:
        return result
    # A selective checkpoint may have kept the result, and would refuse it if its version moved.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        result[-1].zero_()
    return result[slots]


# If Dynamo looks inside, PyTorch 2.11 forgets that it is checkpointed, and keeps all its activations.
@torch.compiler.allow_in_graph
class _Multiply(torch.autograd.Function):
    """The weight is quantized in each forward pass: under FSDP its values change while the tensor and its version do not."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        addend: Tensor | None,
        recipe: str,
        keep_x: bool,
        keep_weight: bool,
        groups: Tensor | None,
        sources: Tensor | None,
        slots: Tensor | None,
    ) -> Tensor:
        refuse_export()
        (x_spec, w_spec, fast), (_, wt_spec, _), (_, xt_spec, _) = (DENSE if groups is None else GROUPED)[recipe]
        x8, xt8 = operands(x, x_spec, xt_spec if keep_x else None, groups, sources)
        w8, wt8 = weight_operands(weight, w_spec, wt_spec if keep_weight else None)
        tokens, (*experts, outputs, inputs) = (x if sources is None else sources).shape[0], weight.shape
        ctx.problem = recipe, weight.dtype, experts, tokens, outputs, inputs
        ctx.save_for_backward(groups, sources, slots, None if keep_weight else weight, wt8, xt8)
        y = matmul(x8, x_spec, w8, w_spec, (*experts, tokens, outputs, inputs), x.dtype, fast, groups, addend)
        return _unpadded(y, slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        groups, sources, slots, weight, wt8, xt8 = ctx.saved_tensors
        recipe, weight_dtype, experts, tokens, outputs, inputs = ctx.problem
        _, (g_spec, wt_spec, _), (gt_spec, xt_spec, _) = (DENSE if groups is None else GROUPED)[recipe]
        for_x, for_weight, for_addend = ctx.needs_input_grad[:3]
        g8, gt8 = operands(grad, g_spec if for_x else 0, gt_spec if for_weight else None, groups, sources)
        grad_x = grad_weight = None
        if for_x:
            wt8 = wt8 if weight is None else weight_operands(weight, 0, wt_spec)[1]
            grad_x = matmul(g8, g_spec, wt8, wt_spec, (*experts, tokens, inputs, outputs), grad.dtype, False, groups)
            grad_x = _unpadded(grad_x, slots)
        if for_weight:
            grad_weight = matmul(gt8, gt_spec, xt8, xt_spec, (outputs, inputs, tokens), weight_dtype, False, groups)
        return grad_x, grad_weight, grad if for_addend else None, None, None, None, None, None, None


def multiply(
    x: Tensor,
    weight: Tensor,
    tables: Sequence[Tensor | None],
    recipe: str,
    keep_weight: bool | None,
    addend: Tensor | None = None,
) -> Tensor:
    """`x @ weight.mT + addend` of checked tensors that are not empty. A stack of weights comes with the `tables` of `assign`."""
    learning = torch.is_grad_enabled()
    keep_x = learning and weight.requires_grad
    keep_transpose = learning and x.requires_grad and keeps_transpose(weight, keep_weight)
    return _Multiply.apply(x, weight, addend, recipe, keep_x, keep_transpose, *tables)


def _multiply(x: Tensor, weight: Tensor, offs: Tensor | None, recipe: str, keep_weight: bool | None) -> Tensor:
    check_recipe(recipe)
    x = checked_input(x, (weight,), (offs,))
    if x.numel() == 0 or weight.numel() == 0:
        return x @ (weight if offs is None else weight.sum(0)).mT.to(x.dtype)
    return multiply(x, weight, [None] * 3 if offs is None else _tables(offs, x.shape[0]), recipe, keep_weight)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: str = DEFAULT_RECIPE,
    keep_weight: bool | None = None,
) -> Tensor:
    """`torch.nn.functional.linear`, with its three GEMMs in FP8.

    `keep_weight` keeps the weight in FP8 for the backward pass, which otherwise quantizes it again. It changes no result,
    and by default holds unless `torch.distributed` is initialized.
    """
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"an input of {tuple(x.shape)} does not fit a weight of {tuple(weight.shape)}")
    if is_distributed(x) or is_distributed(weight):
        y = on_local_tensors(lambda *local: linear(*local, recipe=recipe, keep_weight=keep_weight), x, weight)
    else:
        y = _multiply(x[None] if x.dim() == 1 else x.flatten(0, -2), weight, None, recipe, keep_weight)
        y = y if x.dim() == 2 else y.reshape(*x.shape[:-1], weight.shape[0])
    return y if bias is None else y + bias.to(y.dtype)


def grouped_mm(
    x: Tensor, weights: Tensor, offs: Tensor, *, recipe: str = DEFAULT_RECIPE, keep_weight: bool | None = None
) -> Tensor:
    """`torch.nn.functional.grouped_mm` for experts, with its three GEMMs in FP8.

    `x` is `[rows, inputs]` and `weights` is `[groups, inputs, outputs]`, usually the `.mT` of a parameter. Group `i`
    is the rows from `offs[i - 1]` to `offs[i]`, of any number. Rows after the last group give zeros.
    """
    if x.dim() != 2 or weights.dim() != 3 or x.shape[1] != weights.shape[1] or offs.shape != weights.shape[:1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, weights, offs))
        raise ValueError(f"the shapes must be [rows, inputs], [groups, inputs, outputs] and [groups], not {shapes}")
    if offs.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"`offs` must be int32 or int64, not {offs.dtype}")
    return _multiply(x, weights.mT, offs, recipe, keep_weight)


class Linear(nn.Linear):
    """`torch.nn.Linear`, with the same parameters and its three GEMMs in FP8."""

    # Pickles then name the class where it will stay.
    __module__ = "fp8"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = DEFAULT_RECIPE,
        keep_weight: bool | None = None,
    ) -> None:
        check_recipe(recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe, self.keep_weight = recipe, keep_weight

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, recipe=self.recipe, keep_weight=self.keep_weight)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"
