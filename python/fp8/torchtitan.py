"""Puts a torchtitan model in FP8: `config = apply_transforms(config, [FP8Transform()])`."""

import dataclasses
import functools
import logging
from typing import Any

import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.config.transform import (
    AsyncTensorParallelTransform,
    QuantizationTransform,
    TransformRelations,
    convert_config_type,
)
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common.activation import SwiGLU
from torchtitan.models.common.linear import ColumnParallelLinear, GroupedLinear, Linear, RowParallelLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import (
    AllToAllTokenDispatcher,
    EPDispatchMetadata,
    LocalTokenDispatcher,
    _ep_process_group,
)

from fp8._convert import role_of
from fp8._experts import experts
from fp8._fsdp import extend_all_gather
from fp8._layers import DEFAULT_RECIPE, check_recipe, grouped_mm, groups_of_rows, linear

__all__ = ["FP8Transform"]

_logger = logging.getLogger(__name__)
_STOCK_CLASSES = (Linear, ColumnParallelLinear, RowParallelLinear, GroupedLinear)


@dataclasses.dataclass(kw_only=True, slots=True)
class FP8Transform(QuantizationTransform):
    """Converts the linear layers and the grouped experts, but for the head and the routers."""

    recipe: str = DEFAULT_RECIPE
    filter_fqns: list[str] = dataclasses.field(default_factory=list)
    """Layers whose names contain one of these are left too."""
    gather_in_fp8: bool = True
    """Whether FSDP2 gathers weights in FP8 where that changes no result."""

    @classmethod
    def contribute_relations(cls, relations: TransformRelations) -> None:
        # Its kernels multiply the weights themselves.
        relations.add_conflict(cls, AsyncTensorParallelTransform)

    def transform(self, model: Any) -> Any:
        check_recipe(self.recipe)
        layers = [*model.traverse(Linear.Config), *model.traverse(GroupedLinear.Config)]
        if unused := [part for part in self.filter_fqns if not any(part in name for name, *_ in layers)]:
            raise ValueError(f"no layer's name contains {unused[0]!r} of `filter_fqns`")
        left = {name: reason for name, config, *_ in layers if (reason := self._objection(name, config))}
        for name, config, parent, key in layers:
            if name in left:
                continue
            config = convert_config_type(config, _in_fp8(config._owner))
            config.recipe, config.gather_in_fp8 = self.recipe, self.gather_in_fp8
            if isinstance(config, Linear.Config):
                config.inplace_wgrad_accum = False
            model = _replace(model, parent, key, config)
        for _, config, parent, key in list(model.traverse(RoutedExperts.Config)):
            if type(config) is RoutedExperts.Config and type(config.w13) is _in_fp8(GroupedLinear).Config:
                model = _replace(model, parent, key, convert_config_type(config, FP8RoutedExperts))
        _logger.info("Converted %d layers to FP8 (%s), and left %s", len(layers) - len(left), self.recipe, left)
        return model

    def _objection(self, name: str, config: Any) -> str | None:
        if role := role_of(name):
            return role
        if not any(type(config) is stock.Config for stock in _STOCK_CLASSES):
            return f"its class is {config._owner.__name__}"
        if config.preserve_dtype_params:
            return "it preserves its type"
        return "refused by the filter" if any(part in name for part in self.filter_fqns) else None


def _replace(model: Any, parent: Any, key: Any, config: Any) -> Any:
    """The model, with `config` in the place that `traverse` gave."""
    if parent is None:
        return config
    if isinstance(parent, list):
        parent[key] = config
    else:
        setattr(parent, key, config)
    return model


class FP8RoutedExperts(RoutedExperts):
    """Runs both projections and the SwiGLU between them as `fp8.experts`, if they are all that there is."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        pass

    def forward(
        self, x_TD: Tensor, topk_scores_TK: Tensor, topk_expert_ids_TK: Tensor, routing_map_TE: Tensor, **options: Any
    ) -> Tensor:
        routing = topk_scores_TK, topk_expert_ids_TK, routing_map_TE
        # A later transform, such as LoRA's, may have replaced the projections.
        is_plain = type(self.w13) is type(self.w2) and type(self.w13).__name__ == "FP8GroupedLinear"
        if not is_plain or type(self.activation_fn) is not SwiGLU or self.output_postprocess is not None:
            return super().forward(x_TD, *routing, **options)
        dispatcher = self.token_dispatcher
        if type(dispatcher) in (LocalTokenDispatcher, AllToAllTokenDispatcher) and _ep_process_group() is None:
            y = self._in_region(x_TD, topk_expert_ids_TK, topk_scores_TK)
            # What follows may read it outside any region, as it may the local dispatcher's sum.
            remat.recompute_needs_tensor(y)
            return y

        rows, counts, metadata = dispatcher.dispatch(x_TD, *routing)
        picks = groups_of_rows(counts.cumsum(0, dtype=torch.int32), rows.shape[0])[:, None]
        # The other dispatchers apply the scores as they combine.
        scores = metadata.scores_R if isinstance(metadata, EPDispatchMetadata) else None
        return dispatcher.combine(self._in_region(rows, picks, scores), metadata, x_TD)

    def _in_region(self, x: Tensor, picks: Tensor, scores: Tensor | None) -> Tensor:
        def run(x: Tensor, gate_up: Tensor, down: Tensor, picks: Tensor, scores: Tensor | None) -> Tensor:
            weights = torch.ones_like(picks, dtype=torch.float32) if scores is None else scores.view(picks.shape)
            return experts(x, gate_up, down, picks, weights, recipe=self.w13.recipe)

        name, recompute = self.remat_region_name("grouped_mm"), self.remat_should_recompute("grouped_mm")
        with maybe_set_sparse_mesh():
            region = remat.region(run, name, recompute=recompute)
            return region(x, self.w13.weight.flatten(1, 2), self.w2.weight, picks, scores)


@functools.cache
def _in_fp8(stock: Any) -> Any:
    """The subclass that multiplies in FP8. Its collectives and its checkpointing stay torchtitan's."""

    class Converted(stock):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(stock.Config):
            recipe: str = DEFAULT_RECIPE
            gather_in_fp8: bool = True

        def __init__(self, config: Config) -> None:
            super().__init__(config)
            self.recipe, self.gather_in_fp8 = config.recipe, config.gather_in_fp8

        def _init_self_buffers(self, **options: Any) -> None:
            """By now the weight is sharded, and on its device."""
            super()._init_self_buffers(**options)
            if self.gather_in_fp8:
                extend_all_gather(self.weight, self.recipe, is_stack=stock is GroupedLinear)

        def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return linear(input, *self._flatten_weight_and_bias(weight, bias), recipe=self.recipe)

        def _grouped_mm(self, *, input_RI: Tensor, weight_EOI: Tensor, offsets_E: Tensor) -> Tensor:
            return grouped_mm(input_RI, weight_EOI.mT, offsets_E, recipe=self.recipe)

    Converted.__name__ = Converted.__qualname__ = f"FP8{stock.__name__}"
    return Converted
