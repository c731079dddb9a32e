"""Turns the linear layers and the experts of a model into FP8 ones."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fp8._dtensor import is_distributed
from fp8._layers import DEFAULT_RECIPE, Linear, check_recipe
from fp8._ops import DENSE
from fp8._weight import QuantizedWeight, save_pretrained

_HEADS = {"lm_head", "head", "output", "embed_out", "score", "classifier"}
_ROUTERS = {"gate", "router", "shared_expert_gate"}


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `convert` did with each module that has a matrix, by its name. Embeddings multiply nothing, and are not listed."""

    converted: list[str]
    left: dict[str, str]
    """Why each of the others was left as it is."""
    share: float
    """The share of all the model's weights that is multiplied in FP8."""

    def __str__(self) -> str:
        alike = defaultdict(list)
        for name, reason in self.left.items():
            alike[re.sub(r"\b\d+\b", "*", name), reason].append(name)
        lines = [
            f"converted {len(self.converted)} layers to FP8, with {self.share:.1%} of the weights, and left {len(self.left)}"
        ]
        for (pattern, reason), names in alike.items():
            lines.append(f"  {names[0] if len(names) == 1 else f'{pattern} ({len(names)})'}: {reason}")
        return "\n".join(lines)


def role_of(name: str) -> str | None:
    """What a layer of this name is, if that keeps it out of FP8."""
    *parents, last = name.split(".")
    if last in _HEADS and not any(map(str.isdigit, parents)):
        return "an output head"
    return "a router" if last in _ROUTERS or "router" in parents else None


def convert(
    model: nn.Module,
    recipe: str = DEFAULT_RECIPE,
    *,
    filter: Callable[[nn.Linear, str], bool] | None = None,
    experts_filter: Callable[[nn.Module, str], bool] | None = None,
    keep_weight: bool | None = None,
    frozen_fp8: bool = False,
) -> Report:
    """Puts each `nn.Linear` of `model`, and each stack of transformers' experts, in FP8, in place. It leaves heads,
    routers, adapters, the linear layers that `filter` refuses, and the experts that `experts_filter` does.

    Parameters, ties, hooks and the keys of `state_dict` stay, and no value is read, unless `frozen_fp8` is set: then frozen
    weights are replaced by ones that are held in FP8. If none is frozen yet, all that are converted are.
    """
    check_recipe(recipe)
    head = getattr(model, "get_output_embeddings", lambda: None)()
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    adapters = _adapters(model)

    def objection(layer: nn.Module, name: str) -> str | None:
        if layer in adapters:
            return "an adapter"
        if layer is head or any(id(weight) in tables for weight in layer.parameters(recurse=False)):
            return "an output head"
        if role := role_of(re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)$", "", name)):
            return role
        if type(layer) not in (nn.Linear, Linear) and not _is_experts(layer):
            return f"its class is {type(layer).__name__}"
        if "forward" in vars(layer):
            return "its `forward` has been replaced"
        if _is_experts(layer) and layer.down_proj.element_size() == 1:
            return "its weights are quantized already"
        wanted = experts_filter if _is_experts(layer) else filter
        return None if wanted is None or wanted(layer, name) else "refused by the filter"

    layers = {name: module for name, module in model.named_modules() if _multiplies(module)}
    left = {name: reason for name, layer in layers.items() if (reason := objection(layer, name))}
    converted = {name: layer for name, layer in layers.items() if name not in left}
    to_freeze = _frozen_weights(converted) if frozen_fp8 else []
    for layer in converted.values():
        if isinstance(layer, nn.Linear):
            layer.__class__, layer.recipe, layer.keep_weight = Linear, recipe, keep_weight
        else:
            # Only a model that has such experts needs transformers.
            from fp8._transformers import convert_experts

            convert_experts(layer, recipe, keep_weight)
    for module in model.modules():
        _on_adoption(module, "base_layer", module._modules.get("base_layer"))
    for users in to_freeze:
        _hold_in_fp8(users, recipe)
    for module in model.modules() if to_freeze else ():
        # PEFT's models have a `save_pretrained` of another kind, and pass on the attributes that they lack.
        if hasattr(type(module), "base_model_prefix"):
            module.save_pretrained = functools.partial(save_pretrained, module)
    in_fp8 = {getattr(layer, key) for layer in converted.values() for key in _weight_keys(layer)}
    share = sum(weight.numel() for weight in in_fp8) / max(sum(weight.numel() for weight in model.parameters()), 1)
    return Report(converted=list(converted), left=left, share=share)


def _on_adoption(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Fuses PEFT's adapters into the layers that they wrap, whether they come before `convert` or after it."""
    if name == "base_layer" and isinstance(child, Linear) and type(parent).__module__.startswith("peft."):
        from fp8._peft import fuse_adapter

        fuse_adapter(parent)


nn.modules.module.register_module_module_registration_hook(_on_adoption)


def _multiplies(module: nn.Module) -> bool:
    has_matrix = any(weight.dim() > 1 for weight in module.parameters(recurse=False))
    return isinstance(module, nn.Linear) or has_matrix and not isinstance(module, nn.Embedding)


def _is_experts(module: nn.Module) -> bool:
    """These are what transformers' `use_experts_implementation` adds."""
    return all(hasattr(module, name) for name in ("config", "has_gate", "has_bias", "is_transposed", "down_proj"))


def _weight_keys(layer: Any) -> list[str]:
    if isinstance(layer, nn.Linear):
        return ["weight"]
    return ["gate_up_proj" if layer.has_gate else "up_proj", "down_proj"]


def _adapters(model: nn.Module) -> set[nn.Module]:
    """All that is in PEFT's layers besides what they adapt."""
    tuned = (module for module in model.modules() if hasattr(module, "adapter_layer_names"))
    parts = (
        part
        for module in tuned
        if hasattr(module, "base_layer")
        for name, part in module.named_children()
        if name != "base_layer"
    )
    return {module for part in parts for module in part.modules()}


def _frozen_weights(layers: dict[str, nn.Module]) -> list[list[tuple[nn.Module, str]]]:
    """For each weight that is to be held in FP8, the layers that have it, with its key."""
    users = defaultdict(list)
    for name, layer in layers.items():
        for key in _weight_keys(layer):
            weight = getattr(layer, key)
            if weight.is_meta or is_distributed(weight) or weight.dtype not in (torch.float32, torch.bfloat16):
                raise ValueError(
                    f"`frozen_fp8` needs whole, loaded weights in float32 or bfloat16, and {name}.{key} is not"
                )
            if weight.numel():
                users[weight].append((layer, key))
    return [each for weight, each in users.items() if not weight.requires_grad] or list(users.values())


def _hold_in_fp8(users: list[tuple[nn.Module, str]], recipe: str) -> None:
    """Nothing else refers to the old weight, so it is freed before the next is read."""
    (layer, key), spec = users[0], DENSE[recipe][0][1]
    weight = getattr(layer, key).detach()
    values = weight.values() if isinstance(weight, QuantizedWeight) else weight
    is_transposed = getattr(layer, "is_transposed", False)
    held = QuantizedWeight.of(values.mT, spec).mT if is_transposed else QuantizedWeight.of(values, spec)
    parameter = nn.Parameter(held, requires_grad=False)
    for layer, key in users:
        setattr(layer, key, parameter)
