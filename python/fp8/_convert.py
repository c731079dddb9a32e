"""Turns the linear layers of a model into FP8 ones."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from fp8._layers import DEFAULT_RECIPE, Linear, check_recipe

_HEADS = {"lm_head", "head", "output", "embed_out", "score", "classifier"}
_ROUTERS = {"gate", "router", "shared_expert_gate"}


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `convert` did with each linear layer, by its name."""

    converted: list[str]
    left: dict[str, str]
    """Why each of the others was left as it is."""

    def __str__(self) -> str:
        lines = [f"  {name}: {reason}" for name, reason in self.left.items()]
        return "\n".join([f"converted {len(self.converted)} linear layers to FP8, and left {len(lines)}", *lines])


def convert(
    model: nn.Module,
    recipe: str = DEFAULT_RECIPE,
    *,
    filter: Callable[[nn.Linear, str], bool] | None = None,
    keep_weight: bool | None = None,
) -> Report:
    """Makes each `nn.Linear` of `model` a `Linear`, in place, but for heads, routers and those that `filter` refuses.

    Only the modules' class changes, so parameters, ties, hooks and the keys of `state_dict` stay, and no value is read.
    """
    check_recipe(recipe)
    head = getattr(model, "get_output_embeddings", lambda: None)()
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}

    def objection(layer: nn.Linear, name: str) -> str | None:
        *parents, last = name.split(".")
        if type(layer) not in (nn.Linear, Linear):
            return f"its class is {type(layer).__name__}"
        if "forward" in vars(layer):
            return "its `forward` has been replaced"
        if layer is head or id(layer.weight) in tables or last in _HEADS and not any(map(str.isdigit, parents)):
            return "an output head"
        if last in _ROUTERS or "router" in parents:
            return "a router"
        return None if filter is None or filter(layer, name) else "refused by the filter"

    layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    left = {name: reason for name, layer in layers.items() if (reason := objection(layer, name))}
    report = Report(converted=[name for name in layers if name not in left], left=left)
    for name in report.converted:
        layer = layers[name]
        layer.__class__, layer.recipe, layer.keep_weight = Linear, recipe, keep_weight
    return report
