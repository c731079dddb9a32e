import copy
import io

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from helpers import distance, step, tiny, tokens
from peft import LoraConfig, get_peft_model
from peft.tuners import lora
from safetensors.torch import save_file
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import fp8

pytestmark = pytest.mark.usefixtures("device")


def with_adapters(model, **options):
    torch.manual_seed(1)
    targets = ["q_proj", "v_proj", "o_proj"]
    return get_peft_model(model, LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options))


def frozen(model, recipe="tilewise"):
    fp8.convert(model, recipe, frozen_fp8=True)
    return model


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
def test_adapters_train_alike_whichever_comes_first_and_however_the_base_is_held(family):
    in_floats = with_adapters(tiny(family))
    report = fp8.convert(in_floats)
    assert [reason for name, reason in report.left.items() if "lora" in name] == ["an adapter"] * 12
    expected = step(in_floats)
    assert len(expected[1]) == 12
    for model in (frozen(with_adapters(tiny(family))), with_adapters(frozen(tiny(family)))):
        assert all(type(layer) is nn.Linear for name, layer in model.named_modules() if name.endswith("A.default"))
        assert list(model.state_dict()) == list(in_floats.state_dict())
        torch.testing.assert_close(step(model), expected, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"])
def test_a_frozen_weight_takes_a_byte_and_passes_gradients(recipe):
    plain = nn.Sequential(nn.Linear(512, 256, dtype=torch.bfloat16))
    model, x = frozen(copy.deepcopy(plain), recipe), torch.randn(40, 512, dtype=torch.bfloat16, requires_grad=True)
    weight = model[0].weight
    assert weight.held.nbytes <= 1.04 * weight.numel() and not weight.requires_grad and weight.dtype == torch.bfloat16
    ours, exact = (torch.autograd.grad(layer(x).square().sum(), x)[0] for layer in (model, plain))
    assert distance(ours, exact) < 0.1


def test_a_frozen_model_compiles_and_checkpoints():
    model = with_adapters(frozen(tiny("qwen3_moe", num_hidden_layers=1)))
    expected = copy.deepcopy(step(model))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(step(model.train()), expected)
    layer = model.base_model.model.model.layers[0]
    for module in (layer.self_attn.o_proj, layer.mlp):
        module.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(model), expected)


def test_a_frozen_model_is_copied_cast_saved_and_loaded():
    model, file = frozen(tiny("gpt_oss")), io.BytesIO()
    logits = model(tokens()).logits
    torch.save(model.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert all(type(values) is torch.Tensor for values in saved.values())
    other = frozen(tiny("gpt_oss", initializer_range=0.05))
    other.load_state_dict(saved)
    for twin in (other, copy.deepcopy(model)):
        assert torch.equal(twin(tokens()).logits, logits)
    assert distance(other.bfloat16()(tokens()).logits, logits) < 0.1
    assert all(hasattr(layer.mlp.experts.down_proj, "held") for layer in other.model.layers)


def test_a_change_that_would_be_lost_is_an_error():
    model = with_adapters(frozen(tiny("llama")))
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="not converted with `frozen_fp8`"):
            copy.deepcopy(model).merge_and_unload(safe_merge=safe_merge)
    with pytest.raises(RuntimeError, match="held in FP8"):
        model.base_model.model.model.layers[0].mlp.up_proj.weight[3].zero_()
    with torch.device("meta"), pytest.raises(ValueError, match="whole, loaded weights"):
        frozen(nn.Sequential(nn.Linear(8, 8)))


def test_what_peft_trains_in_full_is_not_frozen():
    model = frozen(with_adapters(tiny("llama"), modules_to_save=["up_proj"]))
    assert sum("modules_to_save" in name for name in step(model)[1]) == 2


def test_the_adapter_is_saved_for_an_unconverted_model(tmp_path):
    model = with_adapters(frozen(tiny("llama")))
    model.save_pretrained(tmp_path)
    plain = type(model).from_pretrained(tiny("llama"), tmp_path)
    assert distance(model(tokens()).logits, plain.merge_and_unload()(tokens()).logits) < 0.1


def adapted_layer(**options):
    torch.manual_seed(0)
    model = frozen(nn.Sequential(nn.Linear(160, 144, dtype=torch.bfloat16)))
    config = LoraConfig(r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False, **options)
    return get_peft_model(model, config).base_model.model[0]


def results_of(forward, layer):
    torch.manual_seed(1)
    x = torch.randn(2, 20, 160, dtype=torch.bfloat16, requires_grad=True)
    y = forward(x)
    return y, *torch.autograd.grad(y, [x, *(p for p in layer.parameters() if p.requires_grad)], torch.randn_like(y))


@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.5}, {"use_rslora": True}])
def test_the_gemm_adds_the_adapter_as_peft_would(options):
    layer = adapted_layer(**options)
    ours, pefts = results_of(layer, layer), results_of(lambda x: lora.Linear.forward(layer, x), layer)
    assert not torch.equal(ours[0], pefts[0]) and all(distance(*pair) < 0.01 for pair in zip(ours, pefts, strict=True))


@pytest.mark.parametrize("case", ["dora", "bias", "hook", "disabled"])
def test_other_adapters_are_left_to_peft(case):
    layer = adapted_layer(use_dora=case == "dora", lora_bias=case == "bias")
    if case == "hook":
        layer.base_layer.register_forward_hook(lambda module, x, y: 2 * y)
    layer.enable_adapters(case != "disabled")
    pefts = results_of(lambda x: lora.Linear.forward(layer, x), layer)
    torch.testing.assert_close(results_of(layer, layer), pefts, rtol=0, atol=0)


def test_compiled_projections_quantize_their_input_once_and_add_no_wide_pass():
    block, graphs = with_adapters(frozen(tiny("llama").bfloat16())).base_model.model.model.layers[0].self_attn, []

    def note(graph, _):
        graphs.append([node.target for node in graph.graph.nodes])
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)
    projections = torch.compile(lambda x: (block.q_proj(x), block.v_proj(x)), backend=backend, fullgraph=True)
    projections(torch.randn(2, 20, 128, dtype=torch.bfloat16, requires_grad=True))
    ops = torch.ops.fp8.quantize_outputs.default, torch.ops.fp8.matmul.default, torch.ops.aten.add.Tensor
    assert [graphs[0].count(op) for op in ops] == [1, 2, 0]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
def test_a_whole_frozen_model_is_saved_as_its_values(family, tmp_path):
    model = copy.deepcopy(frozen(tiny(family, tie_word_embeddings=True)))
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    loaded = type(model).from_pretrained(tmp_path).to(model.device)
    assert all(type(weight) is nn.Parameter for weight in loaded.parameters())
    assert torch.equal(frozen(loaded)(tokens()).logits, model.eval()(tokens()).logits)
    with pytest.raises(RuntimeError, match="save its `values"):
        save_file(model.state_dict(), tmp_path / "raw")
