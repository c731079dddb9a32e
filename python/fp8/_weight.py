"""A weight that is held only in FP8: a frozen one, or one that FSDP has gathered."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from fp8._ops import decode, quantize_outputs, transpose

aten = torch.ops.aten


class QuantizedWeight(Tensor):
    """To PyTorch it is a float tensor that cannot be computed on in place. Our layers multiply its bytes, and all else its values.

    It is a view, with any strides, of a matrix or stack of `held_shape`, whose bytes are as `_ops` has them.
    """

    held: Tensor
    spec: int
    held_shape: tuple[int, ...]

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held: Tensor, spec: int, held_shape: tuple[int, ...], like: Tensor) -> "QuantizedWeight":  # noqa: PYI034
        """It gets the type, shape and strides of `like`."""
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=held.device
        )
        self.held, self.spec, self.held_shape = held, spec, held_shape
        return self

    @classmethod
    def of(cls, values: Tensor, spec: int) -> "QuantizedWeight":
        (held,) = quantize_outputs(values.detach(), spec, 0, False, None, None)
        return cls(held, spec, tuple(values.shape), torch.empty(values.shape, dtype=values.dtype, device="meta"))

    def is_held_as(self, spec: int) -> bool:
        """Whether its bytes are the operand that this spec asks for."""
        return self.spec == spec and self.shape == self.held_shape and self.is_contiguous()

    def transposed(self, spec: int) -> Tensor:
        """The bytes of its transpose."""
        if len(self.held_shape) == 2:
            return transpose(self.held, self.spec, self.held_shape, spec)
        # No op requantizes a stack.
        return quantize_outputs(self._held_values(torch.bfloat16), 0, spec, False, None, None)[0]

    def values(self) -> Tensor:
        return self._view_of(self._held_values(self.dtype))

    def _held_values(self, dtype: torch.dtype) -> Tensor:
        return decode(self.held, self.spec, self.held_shape, dtype)

    def _view_of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _outline(self, dtype: torch.dtype) -> Tensor:
        return self._view_of(torch.empty(self.held_shape, dtype=dtype, device="meta"))

    def _with_bytes(self, held: Tensor, like: Tensor) -> "QuantizedWeight":
        return QuantizedWeight(held, self.spec, self.held_shape, like)

    def _converted(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if dtype not in (torch.float32, torch.bfloat16) or device.type == "meta":
            return self.values().to(device, dtype)
        if device == self.device:
            return self._with_bytes(self.held.clone(), self._outline(dtype))
        # Devices differ in their formats, and in their order of scales.
        moved = QuantizedWeight.of(self._held_values(torch.bfloat16).to(device), self.spec)
        return self._with_bytes(moved.held, self._outline(dtype))

    def _overwrite(self, source: Tensor) -> "QuantizedWeight":
        whole = self._held_values(torch.bfloat16)
        self._view_of(whole).copy_(source)
        self.held.copy_(QuantizedWeight.of(whole, self.spec).held)
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, self = kwargs or {}, args[0]
        if isinstance(self, cls):
            if op.is_view:
                made = op(self._outline(self.dtype), *args[1:], **kwargs)
                views = tree_map_only(Tensor, lambda like: self._view_like(like, op), made)
                return return_and_correct_aliasing(op, args, kwargs, views)
            if op in (aten._to_copy.default, aten.clone.default) and self._is_whole(kwargs):
                return self._converted(kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device)
            if op is aten.copy_.default:
                return self._overwrite(args[1])

        def refuse(_: Tensor) -> None:
            raise RuntimeError(
                f"{op} would change a weight that is held in FP8, which would round most of the change away; "
                "train it, or merge an adapter, in a model that was not converted with `frozen_fp8`"
            )

        given = dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs
        for argument in op._schema.arguments:
            if argument.is_write:
                tree_map_only(cls, refuse, given.get(argument.name))
        args, kwargs = tree_map_only(cls, cls.values, (args, kwargs))
        return op(*args, **kwargs)

    def _view_like(self, like: Tensor, op: object) -> "QuantizedWeight":
        if like.dtype != self.dtype:
            raise TypeError(f"{op} reads the bits of a weight that is held in FP8; take its `values()`")
        return self._with_bytes(self.held, like)

    def _is_whole(self, options: dict) -> bool:
        """Whether a copy with these options has all its elements, in their order."""
        keeps_order = options.get("memory_format") in (None, torch.preserve_format)
        return keeps_order and self.numel() == math.prod(self.held_shape)

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        return ["held"], (self.spec, self.held_shape, self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(inner: dict, context: tuple, shape: torch.Size, strides: tuple) -> "QuantizedWeight":
        spec, held_shape, dtype, offset = context
        like = torch.empty(held_shape, dtype=dtype, device="meta").as_strided(shape, strides, offset)
        return QuantizedWeight(inner["held"], spec, held_shape, like)

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable, tuple]:
        """It is saved as its values, which any device and an unconverted model can load."""
        values = self.detach().values().cpu()
        saved = torch.nn.Parameter(values, self.requires_grad) if isinstance(self, torch.nn.Parameter) else values
        return saved.__reduce_ex__(protocol)

    def storage(self) -> NoReturn:
        """safetensors asks for this, and would go on to read the memory of floats that do not exist."""
        raise RuntimeError(
            "a weight that is held in FP8 has no floats to write; save its `values()`, use `torch.save`, "
            "or call `save_pretrained` on the very model that `convert` was given"
        )

    def __repr__(self, *, tensor_contents: object = None) -> str:
        return f"QuantizedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


def save_pretrained(model: Any, *args: Any, state_dict: dict | None = None, **options: Any) -> Any:
    """transformers' own, with the values of the weights that are held in FP8. `state_dict` cannot give those itself:
    PEFT calls it to save an adapter, which would then decode the whole model.
    """
    # With an adapter of transformers' own, only that is saved.
    if not getattr(model, "_hf_peft_config_loaded", False):
        state_dict = dict(model.state_dict() if state_dict is None else state_dict)
        for key, weight in state_dict.items():
            if isinstance(weight, QuantizedWeight):
                state_dict[key] = weight.values().cpu()
    return type(model).save_pretrained(model, *args, state_dict=state_dict, **options)
