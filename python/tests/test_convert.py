import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import fp8


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, tie_word_embeddings=True, use_cache=False, **sizes))


def batch():
    return torch.arange(2 * 24).view(2, 24) * 7 % 50


def train(model, tokens):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    for _ in range(12):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def test_a_converted_llama_keeps_its_parameters_and_trains(device):
    with torch.device("cpu"):
        model, plain = llama().to(device), llama().to(device)
    parameters, keys = list(map(id, model.parameters())), list(model.state_dict())
    report = fp8.convert(model)
    assert len(report.converted) == 14 and str(report).endswith("left 1\n  lm_head: an output head")
    assert list(map(id, model.parameters())) == parameters and list(model.state_dict()) == keys
    assert model.lm_head.weight is model.model.embed_tokens.weight
    ours, exact = train(model, batch()), train(plain, batch())
    assert ours[-1] < ours[0] / 2 and not torch.equal(ours, exact)
    torch.testing.assert_close(ours, exact, rtol=0.02, atol=0)


def test_what_is_left_is_reported():
    block = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("gate", "gate_proj", "output", "small", "hooked")})
    # As accelerate does for a `device_map`.
    block.hooked.forward = block.hooked.forward
    model = nn.ModuleDict({"0": block, "attention": nn.MultiheadAttention(8, 2), "output": nn.Linear(8, 8)})
    report = fp8.convert(model, "rowwise", filter=lambda _, name: "small" not in name)
    assert report.converted == ["0.gate_proj", "0.output"] and block.output.recipe == "rowwise"
    assert list(report.left) == ["0.gate", "0.small", "0.hooked", "attention.out_proj", "output"]
    assert not any(isinstance(model.get_submodule(name), fp8.Linear) for name in report.left)


def train_shard(rank, recipe, folder):
    distributed.init_process_group("gloo", init_method=f"file://{folder}/ranks", rank=rank, world_size=2)
    torch.set_num_threads(1)
    with torch.device("meta"):
        model = llama()
    fp8.convert(model, recipe)
    mesh, whole = init_device_mesh("cpu", (2,)), llama()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    model.model.rotary_emb = whole.model.rotary_emb
    with torch.no_grad():
        for shard, values in zip(model.parameters(), whole.parameters(), strict=True):
            shard.to_local().copy_(values.chunk(2)[rank])
    torch.save(train(model, batch()[rank, None]), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.parametrize("recipe", ["tilewise", "mxfp8"])
def test_two_ranks_under_fsdp2_train_as_one_does(recipe, tmp_path):
    torch.multiprocessing.spawn(train_shard, (recipe, tmp_path), nprocs=2)
    model = llama()
    fp8.convert(model, recipe)
    sharded = sum(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)) / 2
    assert sharded[-1] < sharded[0] / 2
    torch.testing.assert_close(sharded, train(model, batch()), rtol=0.02, atol=0)
