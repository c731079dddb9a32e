"""Prints, as JSON, the f32 losses that PEFT gives on sequences of 48 tokens of `tokens.npy`.

python peft_losses.py '{"train": {FOLDER: [MODEL, KEYS]}, "load": [[MODEL, ADAPTER]]}'

Each of `train` is a new adapter with those keys in its config, which is saved in its folder and then takes five steps.
"""

import json
import sys

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

WINDOWS = torch.tensor(np.load("tokens.npy").astype(np.int64)).unfold(0, 49, 48)


def base(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def loss_of(model, windows):
    logits = model(windows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def train(folder, model, keys):
    torch.manual_seed(0)
    model = get_peft_model(base(model), LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **keys))
    model.save_pretrained(folder)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1)
    losses = []
    for batch in WINDOWS.split(4):
        loss = loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def load(model, adapter):
    return loss_of(PeftModel.from_pretrained(base(model), adapter), WINDOWS).item()


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    trained = {folder: train(folder, *case) for folder, case in job["train"].items()}
    print(json.dumps({"train": trained, "load": [load(*pair) for pair in job["load"]]}))
