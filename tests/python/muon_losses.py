"""Prints, as JSON, five steps of `torch.optim.Muon` with AdamW on sequences of 48 tokens of `tokens.npy`, in f32.

python muon_losses.py '[[MODEL, STEEPNESS, QK_CLIP]]'

Each model first has its queries multiplied by the steepness, and is saved so in `steep-NUMBER`.
"""

import json
import sys

import numpy as np
import torch
from transformers import AttentionInterface, AutoModelForCausalLM

WINDOWS = torch.tensor(np.load("tokens.npy").astype(np.int64)).unfold(0, 49, 48)
RATES = {"lr": 3e-3, "weight_decay": 0.1}


def watched_attention(module, query, key, value, mask, scaling, **_):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    later = torch.ones(48, 48, dtype=torch.bool).triu(1)
    logits = (query @ key.mT * scaling).masked_fill(later, -torch.inf)
    module.max_logits = logits.detach().amax((0, 2, 3))
    return (logits.softmax(-1) @ value).transpose(1, 2), None


def query_projection(attention):
    return getattr(attention, "q_b_proj", None) or attention.q_proj


@torch.no_grad()
def clip(attention, threshold):
    """As in the Kimi K2 report. Heads that share their keys shrink together."""
    groups = attention.config.num_key_value_heads
    ratios = (threshold / attention.max_logits.view(groups, -1).amax(1)).clamp(max=1)[:, None, None]
    if hasattr(attention, "kv_b_proj"):
        layers, unrotated = (query_projection(attention), attention.kv_b_proj), attention.qk_nope_head_dim
        queries, keys = (layer.weight.unflatten(0, (groups, -1)) for layer in layers)
        queries[:, :unrotated] *= ratios.sqrt()
        queries[:, unrotated:] *= ratios
        keys[:, :unrotated] *= ratios.sqrt()
    else:
        for weight in (*attention.q_proj.parameters(), *attention.k_proj.parameters()):
            weight.view(groups, 1, -1).mul_(ratios.sqrt())


def matrices(name, tensor):
    """Each expert's gate, up and down is a matrix of its own."""
    if tensor.dim() == 2:
        return [tensor]
    return [part for expert in tensor for part in expert.chunk(2 if "gate_up" in name else 1)]


def train(number, folder, steepness, threshold):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="watched")
    attentions = [layer.self_attn for layer in model.model.layers]
    for attention in attentions:
        query_projection(attention).weight.data *= steepness
    model.save_pretrained(f"steep-{number}")

    named = dict(model.named_parameters())
    hidden = {name: weight for name, weight in named.items() if "_proj" in name and weight.dim() > 1}
    rest = [weight for name, weight in named.items() if name not in hidden]
    views = [view for name, weight in hidden.items() for view in matrices(name, weight.data)]
    muon = torch.optim.Muon(views, adjust_lr_fn="match_rms_adamw", **RATES)
    groups = [{"params": [weight], "weight_decay": 0.1 * (weight.dim() > 1)} for weight in rest]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), **RATES)
    steps = []
    for batch in WINDOWS.split(4):
        logits = model(batch[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for view, gradient in zip(views, (g for name, weight in hidden.items() for g in matrices(name, weight.grad))):
            view.grad = gradient
        muon.step()
        adamw.step()
        model.zero_grad()
        for attention in attentions if threshold else []:
            clip(attention, threshold)
        steps.append({"loss": loss.item(), "max_logits": [each.max_logits.max().item() for each in attentions]})
    model.save_pretrained(f"trained-{number}")
    return steps


if __name__ == "__main__":
    AttentionInterface.register("watched", watched_attention)
    print(json.dumps([train(number, *job) for number, job in enumerate(json.loads(sys.argv[1]))]))
