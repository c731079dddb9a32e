"""Times transformers as it saves a Llama of random weights, loads it, evaluates and generates. It prints one JSON line.

    python torch_inference.py llama3-1b folder

It leaves the `model`, the `tokens.npy` and the `prompt.txt` in that folder, for `fp8 bench inference`. Weights are BF16,
attention is SDPA, and a save ends when its files are on the disk.
"""

import argparse
import gc
import json
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import words
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_models import SHAPES, Shape
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, StaticCache

TEMPERATURE = 0.7
# As in `fp8 bench inference`, the fastest counts.
ROUNDS = 3


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    start, result = now(), work()
    return result, now() - start


def random_model(shape: Shape, device: str) -> nn.Module:
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape.llama_keys()), dtype=torch.bfloat16)


def time_saving(model: nn.Module, folder: Path) -> float:
    def save() -> None:
        model.save_pretrained(folder)
        for path in folder.iterdir():
            with path.open("ab") as file:
                os.fsync(file.fileno())

    return timed(save)[1]


def load(folder: Path, device: str) -> tuple[nn.Module, PreTrainedTokenizerFast]:
    options = {"dtype": torch.bfloat16, "attn_implementation": "sdpa", "device_map": device}
    return AutoModelForCausalLM.from_pretrained(folder, **options), PreTrainedTokenizerFast.from_pretrained(folder)


def time_evaluation(model: nn.Module, ids: Tensor, args: argparse.Namespace) -> dict[str, float]:
    @torch.inference_mode()
    def mean_loss() -> float:
        on_device, losses = ids.to(args.device), []
        batches = (part.view(-1, args.batch, args.seq) for part in (on_device[:-1], on_device[1:]))
        for inputs, targets in zip(*batches):
            losses.append(model(inputs, labels=targets, shift_labels=targets, use_cache=False).loss)
        return float(torch.stack(losses).mean())

    losses, seconds = zip(*(timed(mean_loss) for _ in range(ROUNDS)))
    return {"loss": losses[0], "eval_tokens": len(ids) - 1, "eval_tokens_per_s": (len(ids) - 1) / min(seconds)}


def time_generation(
    model: nn.Module, tokenizer: PreTrainedTokenizerFast, prompt: str, args: argparse.Namespace
) -> dict[str, float]:
    def seconds_for(tokens: int, **options: Any) -> float:
        def generate() -> str:
            ids = torch.tensor([tokenizer.encode(prompt)], device=args.device)
            sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "max_new_tokens": tokens}
            (new,) = model.generate(ids, **sampling, **options)[:, ids.shape[1] :]
            assert len(new) == tokens
            return str(tokenizer.decode(new))

        return timed(generate)[1]

    # cuDNN would plan its attention anew for each length of the cache.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        seconds_for(2)
        eager = seconds_for(args.tokens)
    # On a GPU, a static cache makes it compile the step and replay it as a CUDA graph. A new cache would need a new graph.
    cache, static = StaticCache(model.config, max_cache_len=args.prompt + args.tokens), []
    for _ in range(ROUNDS):
        static.append(seconds_for(args.tokens, past_key_values=cache))
        cache.reset()
    return {
        "generate_tokens": args.tokens,
        "eager_generate_tokens_per_s": args.tokens / eager,
        "generate_tokens_per_s": args.tokens / min(eager, *static),
        "first_generate_seconds": static[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=[name for name, shape in SHAPES.items() if not shape.experts])
    parser.add_argument("folder", type=Path)
    for name, default in {"seq": 2048, "batch": 4, "batches": 4, "prompt": 512, "tokens": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    shape, checkpoint = SHAPES[args.model], args.folder / "model"

    figures = {"save_seconds": time_saving(random_model(shape, args.device), checkpoint)}
    gc.collect()
    torch.cuda.empty_cache()
    words.write_tokenizer(checkpoint, shape.vocab, has_end=False)
    ids = torch.randint(shape.vocab, (args.seq * args.batch * args.batches + 1,))
    np.save(args.folder / "tokens.npy", ids.numpy())
    prompt = words.text(args.prompt, random.Random(0))
    (args.folder / "prompt.txt").write_text(prompt)

    (model, tokenizer), figures["load_seconds"] = timed(lambda: load(checkpoint, args.device))
    figures |= time_evaluation(model, ids, args) | time_generation(model, tokenizer, prompt, args)
    print(json.dumps({"seq_len": args.seq, "batch": args.batch} | figures))


if __name__ == "__main__":
    main()
