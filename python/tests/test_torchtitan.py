"""torchtitan's debug models, with fewer layers, under its own transforms and sharding."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed.pipelining
from helpers import distance, on_two_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

# torchtitan imports these from PyTorch's nightly builds, for a pipeline that is not used here.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(torch.distributed.pipelining).setdefault(name, None)
pytest.importorskip("torchtitan")

import torch_remat
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import transform_model_config_
from torchtitan.distributed.fsdp import linear_param_shard_placements
from torchtitan.models.common.attention import InnerAttention
from torchtitan.models.common.moe import TokenChoiceTopKRouter
from torchtitan.models.common.moe.token_dispatcher import EPDispatchMetadata, LocalTokenDispatcher
from torchtitan.models.llama3 import flavors as llama3
from torchtitan.models.qwen3 import flavors as qwen3

import fp8
from fp8.torchtitan import FP8Transform

MODELS = {"llama": (llama3, "debugmodel", 2), "moe": (qwen3, "debugmodel_moe", 1)}
TOKENS = torch.arange(2 * 33).view(2, 33) * 7 % 50


class CausalAttention(InnerAttention):
    """Its own kernels have no backward pass on the CPU."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q, k, v, attention_metadata, **options):
        heads = (x.transpose(0, 1) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, **options).transpose(0, 1)


def build(kind, transforms):
    flavors, flavor, layers = MODELS[kind]
    config = flavors.build_model_config(flavor, parallelism=ParallelismConfig(), seq_len=32)
    del config.layers[layers:]
    for layer in config.layers:
        layer.attention.inner_attention = CausalAttention.Config()
    # The balancing loss needs counts from the trainer.
    for _, router, *_ in config.traverse(TokenChoiceTopKRouter.Config):
        router.aux_loss = None
    with torch.device("meta"):
        return transform_model_config_(config, transforms).build()


def initialized(model):
    torch.manual_seed(0)
    model.to_empty(device="cpu").init_states()
    return model


def train(model, sequences):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), []
    for _ in range(3):
        logits = torch.cat([model(sequence[:-1], torch.arange(32)) for sequence in sequences])
        loss = torch.nn.functional.cross_entropy(logits, sequences[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def train_shards(rank):
    mesh, outcomes = init_device_mesh("cpu", (2,)), {}
    for kind in MODELS:
        model, types = build(kind, [FP8Transform()]), set()
        for module in (*model.layers.values(), model):
            fully_shard(module, mesh=mesh, shard_placement_fn=linear_param_shard_placements(module).get)
        initialized(model)
        with torch.no_grad():
            for shard, whole in zip(model.parameters(), initialized(build(kind, [])).parameters(), strict=True):
                shard.to_local().copy_(whole.chunk(2, shard.placements[0].dim)[rank])
        for module in model.modules():
            if type(module).__name__.startswith("FP8"):
                note = lambda m, _, types=types: types.update(type(weight).__name__ for weight in m.parameters())
                module.register_forward_pre_hook(note)
        outcomes[kind] = train(model, TOKENS[rank, None]), sorted(types)
    return outcomes


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(train_shards, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("kind", MODELS)
def test_a_debug_model_trains_in_fp8_on_one_rank_and_on_two(kind, ranks):
    model, plain = (initialized(build(kind, transforms)) for transforms in ([FP8Transform()], []))
    assert list(model.state_dict()) == list(plain.state_dict())
    left = [
        name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear) and "FP8" not in type(m).__name__
    ]
    assert left == ["layers.0.feed_forward.router.gate"] * (kind == "moe") + ["lm_head"]
    ours, exact = train(model, TOKENS), train(plain, TOKENS)
    assert ours[-1] < ours[0] - 0.5 and not torch.equal(ours, exact)
    torch.testing.assert_close(ours, exact, rtol=0, atol=0.06)
    torch.testing.assert_close(sum(rank[kind][0] for rank in ranks) / 2, ours, rtol=0, atol=0.01)
    assert all(rank[kind][1] == ["QuantizedWeight"] for rank in ranks)


def test_a_filter_that_names_no_layer_is_refused():
    with pytest.raises(ValueError, match="no layer's name contains 'atention'"):
        build("llama", [FP8Transform(filter_fqns=["wo", "atention"])])


class OtherDispatcher(LocalTokenDispatcher):
    """Stands for expert parallelism. With `absorbs`, the experts apply the scores, as they do for DeepEP."""

    absorbs = False

    def dispatch(self, *arguments):
        rows, counts, local = super().dispatch(*arguments)
        if not self.absorbs:
            return rows, counts, local
        spare = rows.new_full((3, rows.shape[1]), torch.nan)
        scores = torch.nn.functional.pad(local.topk_scores_experts_sorted_N, (0, 3))
        return (
            torch.cat([rows, spare]),
            counts,
            EPDispatchMetadata(state=local.token_indices_experts_sorted_N, scores_R=scores),
        )

    def combine(self, rows, metadata, x):
        if not self.absorbs:
            return super().combine(rows, metadata, x)
        return torch.zeros_like(x).index_add(0, metadata.state, rows[:-3])


@pytest.fixture(scope="module")
def moe_layers():
    """A converted one, and the same as it was."""
    return [initialized(build("moe", each)).layers["0"].feed_forward for each in ([FP8Transform()], [])]


@pytest.mark.parametrize("case", ["local", "dispatched", "absorbed", "checkpointed", "postprocessed"])
def test_swiglu_is_fused_into_the_experts(case, moe_layers, monkeypatch):
    ours, plain = copy.deepcopy(moe_layers[0]), moe_layers[1]
    routed, ops, run = ours.routed_experts, [], fp8._ops.run
    monkeypatch.setattr(fp8._ops, "run", lambda op, *rest: ops.append(op.__name__) or run(op, *rest))
    if case in ("dispatched", "absorbed"):
        routed.token_dispatcher.__class__, routed.token_dispatcher.absorbs = OtherDispatcher, case == "absorbed"
    if case == "postprocessed":
        routed.output_postprocess = torch.nn.Identity()
    if case == "checkpointed":
        routed._remat_save_patterns = ["*"]
        # It words an error, and only the nightly builds have it.
        monkeypatch.setattr(torch._C, "_set_storage_data_ptr_access_error_msg", lambda *_: None, raising=False)
    x = torch.randn(40, routed.w13.in_features, requires_grad=True)

    def results(layer, forward):
        y = forward(x)
        return y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    found = results(ours, torch_remat.checkpoint()(ours) if case == "checkpointed" else ours)
    assert ops.count("multiply_swiglu") == ops.count("swiglu_backward") == (case != "postprocessed")
    assert all(distance(*pair) < 0.15 for pair in zip(found, results(plain, plain), strict=True))
