"""Trains one setup under several recipes and seeds, and compares each recipe's validation loss with bf16's.

    python bench/quality.py book.txt -- --model smollm2-135m --tokenizer HuggingFaceTB/SmolLM2-135M

The last tenth of the text's lines is held out. Whatever follows `--` goes to `fp8 train`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import NamedTuple

RECIPES = "bf16,tensorwise,delayed,rowwise,rowwise_with_gw_hp,blockwise,tilewise,mxfp8"


def split(text: Path, folder: Path) -> list[str]:
    """Writes the two parts, and returns the flags that name them."""
    lines = text.read_bytes().splitlines(keepends=True)
    cut = len(lines) * 9 // 10
    train, val = (folder / f"{part}{text.suffix}" for part in ("train", "val"))
    train.write_bytes(b"".join(lines[:cut]))
    val.write_bytes(b"".join(lines[cut:]))
    return ["--data", str(train), "--val", str(val)]


class Outcome(NamedTuple):
    loss: float
    # Of any expert in the last tenth of the steps, as a share of the mean.
    least_load: float | None


def outcome(command: list[str], log: Path) -> Outcome:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"error: `{' '.join(command)}` failed:\n{result.stderr}")
    log.write_text(result.stdout)
    *steps, summary = map(json.loads, result.stdout.splitlines())
    loads = [step["min_expert_load"] for step in steps[len(steps) * 9 // 10 :] if "min_expert_load" in step]
    return Outcome(summary["val_loss"], min(loads, default=None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--fp8", default=str(Path(__file__).resolve().parents[1] / "target/release/fp8"))
    parser.add_argument("--recipes", default=RECIPES, help="the first is the baseline")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--baseline-seeds", type=int, help="[default: --seeds]")
    parser.add_argument("--logs", type=Path, help="a folder that keeps each run's steps, for plot_losses.py")
    parser.add_argument("--fp8-swiglu-input", action="store_true", help="for all runs but bf16's")
    parser.add_argument("--jobs", type=int, default=1, help="runs that share the device at a time")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, train_flags = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        train = [args.fp8, "train", "--json", *split(args.text, Path(folder)), *train_flags]
        logs, recipes = args.logs or Path(folder), args.recipes.split(",")
        logs.mkdir(parents=True, exist_ok=True)

        def start(recipe: str, seed: int) -> Future[Outcome]:
            flags = ["--recipe", recipe, "--seed", str(seed)]
            flags += ["--fp8-swiglu-input"] if args.fp8_swiglu_input and recipe != "bf16" else []
            return pool.submit(outcome, train + flags, logs / f"{recipe}.{seed}.jsonl")

        counts = {recipe: args.seeds for recipe in recipes} | {recipes[0]: args.baseline_seeds or args.seeds}
        runs = {recipe: [start(recipe, seed) for seed in range(count)] for recipe, count in counts.items()}
        baseline = mean(run.result().loss for run in next(iter(runs.values())))
        print(f"{'':20}{'mean':>8}{'gap':>9}  by seed")
        for recipe, seeds in runs.items():
            losses = [run.result().loss for run in seeds]
            by_seed = " ".join(f"{loss:.4f}" for loss in losses)
            loads = [load for run in seeds if (load := run.result().least_load) is not None]
            by_seed += f"  least expert load {min(loads):.2f}" if loads else ""
            print(f"{recipe:20}{mean(losses):8.4f}{mean(losses) / baseline - 1:+9.2%}  {by_seed}", flush=True)


if __name__ == "__main__":
    main()
