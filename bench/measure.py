"""Measures the figures of docs/performance.md into results.json, from which `tables.py` writes its tables.

    python bench/measure.py                  # all that needs a GPU
    python bench/measure.py training:qwen3   # the rows of one part whose names contain a text
    python bench/measure.py cpu

The file holds the figures of one build: another binary starts it anew. The peers need torch >= 2.11, torchao,
transformers, PEFT and deep_gemm, and `layers` needs this project's wheel.
"""

import argparse
import hashlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import chats
import drift
import quality

HERE = Path(__file__).resolve().parent
Row = dict[str, Any]


def config_of(model: str) -> Path | str:
    """A preset, or the file of that name in `models`."""
    config = HERE / "models" / f"{model}.json"
    return config if config.exists() else model


@dataclass(frozen=True)
class Work:
    model: str
    # Tokens x sequences x micro-batches.
    shape: tuple[int, int, int]
    vocab: int
    # The recipe in which the peer is fastest, or those that may be, and the numbers of layers that it tries to recompute.
    peer_recipe: str | None = None
    peer_recompute: tuple[int, ...] = (0,)
    layers: int | None = None
    # Before the timing, and in it.
    steps: tuple[int, int] = (2, 4)
    lora_rank: int | None = None
    # Further flags of fp8, in the part `offload`. A `--memory` among them replaces the script's.
    options: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        details = [self.layers and f"{self.layers} layers", self.lora_rank and f"rank {self.lora_rank}"]
        return ", ".join([self.model, *(detail for detail in details if detail), *(f"`{o}`" for o in self.options)])

    def flags(self, seq_len: str, grad_accum: str) -> list[Any]:
        """Under one side's names for the two flags that differ."""
        flags = ["--model", config_of(self.model), *(["--layers", self.layers] * bool(self.layers))]
        flags += ["--lora-rank", self.lora_rank] * bool(self.lora_rank)
        return [*flags, seq_len, self.shape[0], "--batch", self.shape[1], grad_accum, self.shape[2]]


LLAMA3_8B = Work("llama3-8b", (8192, 1, 4), 128256, "tensorwise", (14, 15, 16, 18))
LLAMA3_1B = Work("llama3-1b", (2048, 8, 4), 128256, "tensorwise")
TRAINING = [
    LLAMA3_8B,
    Work("qwen3-4b", (4096, 2, 2), 151936, "tensorwise"),
    Work("qwen3-0.6b", (4096, 4, 2), 151936, "bf16"),
    Work("qwen3-30b-a3b", (4096, 4, 4), 151936, "bf16", layers=6),
    Work("deepseek-v3-slice", (4096, 2, 4), 129280, "bf16"),
    Work("deepseek-16b-slice", (4096, 4, 4), 102400, "bf16"),
    LLAMA3_1B,
    Work("qwen2.5-1.5b", (2048, 8, 2), 151936, "tensorwise"),
    Work("mixtral-8x7b", (4096, 4, 2), 32000, "bf16,tensorwise", (0, 1, 2), layers=3),
    Work("qwen2.5-7b", (1024, 8, 8), 152064, "tensorwise", (9, 10, 11, 12, 14, 18), steps=(1, 2)),
]
OFFLOAD = [
    Work("llama3-8b", (2048, 4, 2), 128256, "tensorwise", lora_rank=16),
    Work("llama3-8b", (4096, 1, 4), 128256, lora_rank=16),
    Work("llama3-8b", (4096, 1, 4), 128256, lora_rank=16, options=("--memory=22",)),
    Work("llama3-8b", (131072, 1, 1), 128256, steps=(1, 1), lora_rank=16),
    Work("llama3-70b", (2048, 2, 2), 128256, steps=(1, 2), lora_rank=16),
    Work("llama3-70b", (2048, 2, 2), 128256, steps=(1, 2), lora_rank=16, options=("--fp8-swiglu-input",)),
    Work("llama3-8b", (32768, 1, 4), 128256, "tensorwise", (32,), steps=(1, 1)),
    Work("qwen2.5-14b", (1024, 8, 64), 152064, steps=(1, 1)),
]
CHAT_MODEL, CHAT_SHAPES = "qwen3-4b", [(4096, 2, 8), (4096, 4, 4)]
INFERENCE = ["llama3-1b", "llama3-8b"]
ON_THE_CPU = [Work("tiny", (256, 8, 1), 256, "bf16"), Work("smollm2-135m", (256, 2, 1), 49152, "bf16")]
CPU_ROUNDS = 5
KERNELS = ["gemm/grouped/tilewise", "gemm/grouped/rowwise/forward", "quantize/tilewise", "rms_norm/tilewise"]
KERNELS += ["rms_norm_backward/tilewise", "attention"]


def run(*command: Any, **variables: str) -> list[Row]:
    """The JSON lines that a command prints."""
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, check=False, env=os.environ | variables)
    if result.returncode:
        sys.exit(f"error: `{' '.join(words)}` ended with status {result.returncode}:\n{result.stderr[-2000:]}")
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


class Bench:
    """Each part yields named rows. `wanted` is a text that their names must contain."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.binary, self.tokenizer, self.scratch = args.fp8, args.tokenizer, args.scratch
        self.memory = ["--memory", args.memory] if args.memory else []

    def fp8(self, *words: Any, **variables: str) -> list[Row]:
        return run(self.binary, *words, "--json", **variables)

    def ours(self, work: Work, *flags: Any, **variables: str) -> list[Row]:
        return self.fp8("bench", "train", *work.flags("--seq-len", "--grad-accum"), *flags, **variables)

    def peer(self, work: Work, *flags: Any) -> list[Row]:
        script = [sys.executable, HERE / "torch_train.py", *work.flags("--seq", "--accum")]
        choices = ["--recipes", work.peer_recipe, "--recompute", *work.peer_recompute]
        return run(*script, *choices, *flags, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")

    def training(self, wanted: str) -> Iterator[Row]:
        for work in (work for work in TRAINING if wanted in work.name):
            untimed, timed = work.steps
            flags = ["--steps", timed, *self.memory]
            *ops, ours = self.ours(work, "--state", "bf16", "--profile", "--untimed", untimed, *flags)
            shares: Counter[str] = Counter()
            for op in ops:
                is_head = op["op"] == "gemm" and str(work.vocab) in op["signature"]
                shares["head_gemm" if is_head else op["op"]] += op["share"]
            speed = {key: ours[key] for key in ("tokens_per_s", "peak_gib", "peak_share")}
            peers = self.peer(work, "--warmup", untimed, *flags)
            yield {"name": work.name, "shape": work.shape, "fp8": speed, "peers": peers, "shares": shares}

    def offload(self, wanted: str) -> Iterator[Row]:
        """Adapters on a frozen base, and work that outgrows the card."""
        for work in OFFLOAD:
            name = f"{work.name}, {' x '.join(map(str, work.shape))}"
            if wanted not in name:
                continue
            untimed, timed = work.steps
            is_limited = any(option.startswith("--memory") for option in work.options)
            flags = ["--steps", timed, *([] if is_limited else self.memory)]
            (ours,) = self.ours(work, "--state", "bf16", "--untimed", untimed, *flags, *work.options)
            peaks = [f"{whose}{where}peak_gib" for where in ("", "host_") for whose in ("", "predicted_")]
            peers = self.peer(work, "--warmup", untimed, *flags) if work.peer_recipe else []
            yield {"name": name, "fp8": {key: ours[key] for key in ["tokens_per_s", *peaks]}, "peers": peers}

    def recipes(self, wanted: str) -> Iterator[Row]:
        for recipe in ("bf16", "tilewise", "tensorwise", "rowwise", "blockwise"):
            if wanted in recipe:
                timing = ["--untimed", 1, "--steps", 2]
                (ours,) = self.ours(LLAMA3_8B, "--state", "bf16", "--recipe", recipe, *timing, *self.memory)
                yield {"name": recipe, "tokens_per_s": ours["tokens_per_s"]}

    def chats(self, wanted: str) -> Iterator[Row]:
        config, flags = Path(config_of(CHAT_MODEL)), ["--state", "bf16", *self.memory]
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            yield from chats.speeds(self.binary, config, CHAT_SHAPES, flags, Path(folder))

    def inference(self, wanted: str) -> Iterator[Row]:
        """The peer comes first, and leaves the model and the inputs."""
        for model in (model for model in INFERENCE if wanted in model):
            with tempfile.TemporaryDirectory(dir=self.scratch) as name:
                folder = Path(name)
                (peer,) = run(sys.executable, HERE / "torch_inference.py", model, folder)
                data = ["--data", folder / "tokens.npy", "--seq-len", peer["seq_len"], "--batch", peer["batch"]]
                text = ["--prompt", (folder / "prompt.txt").read_text(), "--tokens", peer["generate_tokens"]]
                saving = ["--out", folder / "saved"]
                (ours,) = self.fp8("bench", "inference", "--model", folder / "model", *data, *text, *saving)
                stat = ["stat", "--file-system", "--format=%T", name]
                file_system = subprocess.check_output(stat, text=True).strip()
            differs = any(ours[key] != peer[key] for key in ("eval_tokens", "generate_tokens"))
            if differs or abs(ours["loss"] / peer["loss"] - 1) > 1e-3:
                sys.exit(f"error: the two sides have not done the same work:\n{ours}\n{peer}")
            yield {"name": model, "file_system": file_system, "fp8": ours, "peer": peer}

    def start(self, wanted: str) -> Iterator[Row]:
        with tempfile.TemporaryDirectory() as cache:
            for name in ("empty", "full"):
                begun = time.perf_counter()
                self.ours(LLAMA3_1B, "--untimed", 0, "--steps", 1, CUDA_CACHE_DISABLE="1", FP8_CACHE=cache)
                yield {"name": name, "seconds": time.perf_counter() - begun}

    def kernels(self, wanted: str) -> Iterator[Row]:
        ours = self.fp8("bench", "kernels", *KERNELS)
        theirs = run(sys.executable, HERE / "torch_kernels.py", "grouped", "attention", "deepgemm")
        yield from ({"name": f"fp8/{line.pop('case')}"} | line for line in ours)
        yield from ({"name": f"peer/{line.pop('case')}"} | line for line in theirs if "case" in line)

    def layers(self, wanted: str) -> Iterator[Row]:
        for line in run(sys.executable, HERE / "torch_layers.py", wanted, "--rounds", 3):
            if "case" in line:
                yield {"name": f"{line['case']}/{'threaded' if line['threaded'] else 'one_thread'}"} | line

    def quality(self, wanted: str) -> Iterator[Row]:
        with tempfile.TemporaryDirectory() as folder:
            for row in quality.paired_losses(self.fp8, self.tokenizer, Path(folder)):
                yield {"name": "{model}/{recipe}/{seed}".format(**row)} | row

    def drift(self, wanted: str) -> Iterator[Row]:
        with tempfile.TemporaryDirectory() as folder:
            for row in drift.losses_along_the_way(self.fp8, Path(folder)):
                yield {"name": "{tokens}/{seed}".format(**row)} | row

    def cpu(self, wanted: str) -> Iterator[Row]:
        """Single runs on a shared machine vary much, so the sides take turns."""
        for work in (work for work in ON_THE_CPU if wanted in work.name):
            speeds: dict[str, list[float]] = {"peer": [], "fp8": []}
            for _ in range(CPU_ROUNDS):
                (peer,) = self.peer(work, "--device", "cpu", "--eager", "--heads", "bf16", "--steps", 2)
                (ours,) = self.ours(work, "--backend", "cpu", "--steps", 2)
                speeds["peer"].append(peer["tokens_per_s"])
                speeds["fp8"].append(ours["tokens_per_s"])
            medians = {side: statistics.median(runs) for side, runs in speeds.items()}
            yield {"name": work.name, "shape": work.shape} | medians


GPU_PARTS = ["training", "offload", "recipes", "chats", "inference", "start", "kernels", "layers", "quality", "drift"]


def machine(part: str) -> Row:
    if part == "cpu":
        names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
        processor = names[0].partition(": ")[2] if names else platform.machine()
        return {"device": f"{os.cpu_count()} cores of an {processor}", "torch": version("torch")}
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    card, driver = subprocess.check_output(query, text=True).strip().split(", ")
    peers = () if part == "simulations" else ("torch", "torchao", "transformers")
    return {"device": card, "driver": driver} | {name: version(name) for name in peers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=GPU_PARTS, help=f"of {', '.join(GPU_PARTS)} and cpu")
    parser.add_argument("--fp8", type=Path, default=HERE.parent / "target/release/fp8", help="the built command")
    parser.add_argument("--results", type=Path, default=HERE / "results.json")
    parser.add_argument("--memory", type=float, help="the most GiB that each side takes: 78.2 stands for an H100")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M", help="for `quality`")
    parser.add_argument("--scratch", type=Path, help="a folder with room for 45 GB, for `chats` and `inference`")
    args = parser.parse_args()
    parts = [part.partition(":")[::2] for part in args.parts]
    if unknown := [part for part, _ in parts if part not in [*GPU_PARTS, "cpu"]]:
        parser.error(f"there is no part `{unknown[0]}`")

    build = hashlib.sha256(args.fp8.read_bytes()).hexdigest()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    if results.get("binary_sha256") != build:
        results = {"binary_sha256": build, "parts": {}}
    for part, wanted in parts:
        here = machine(part)
        if results["parts"].get(part, {}).get("machine") != here:
            results["parts"][part] = {"machine": here, "rows": {}}
        for row in getattr(Bench(args), part)(wanted):
            print(part, json.dumps(row), flush=True)
            results["parts"][part]["rows"][row.pop("name")] = row
            args.results.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
