"""How long Muon in FP8 takes to reach the loss of AdamW in BF16, beside PyTorch. It adds to time_to_loss.json.

    python bench/time_to_loss.py                 # about 20 minutes on a GPU
    python bench/time_to_loss.py dense:speeds    # one part of one model

The losses of both optimizers are this trainer's, whose steps match PyTorch's. PyTorch's time is AdamW's tokens over its speed, and
ours is that of Muon's steps, so neither is charged for compiling or loading. Muon gets the tokens that fit in half of PyTorch's
time. The text is that of `quality.py`.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from measure import HERE, Row, machine, run
from quality import MODELS, write_parts

CHARACTERS = {"validation": 3e6, "training": 225e6}
SEQ_LEN, BATCH = 1024, 32
# 60 million tokens.
ADAMW_STEPS = 1832
# Of PyTorch's time, at the speed of our median step. A whole run is some 2.5% slower, and must stay within half.
MUON_SHARE = 0.485


@dataclass(frozen=True)
class Sweep:
    recipe: str
    state: str
    rates: tuple[float, ...]


SWEEPS = {
    # PyTorch gets the loss of f32 state at the speed of BF16 state.
    "adamw": Sweep("bf16", "fp32", (7e-4, 1e-3, 1.4e-3)),
    "muon": Sweep("tilewise", "bf16", (1.6e-3, 2.3e-3, 3.2e-3)),
}
PARTS = ["speeds", *SWEEPS]


@cache
def corpus(fp8: Path, tokenizer: str, folder: Path) -> dict[str, Path]:
    write_parts(folder, CHARACTERS)
    for part in CHARACTERS:
        run(fp8, "tokenize", "--tokenizer", tokenizer, "--data", folder / f"{part}.jsonl", "--out", folder / part)
    return {part: folder / part for part in CHARACTERS}


def shape(model: str) -> list[object]:
    return ["--model", MODELS / f"{model}.json", "--seq-len", SEQ_LEN, "--batch", BATCH]


def runs(model: str, optimizer: str, steps: int, args: argparse.Namespace, folder: Path) -> Iterator[tuple[float, Row]]:
    """At each learning rate, the validation loss, evaluated in `bf16`, and the seconds that the steps took."""
    sweep, data, out = SWEEPS[optimizer], corpus(args.fp8, args.tokenizer, folder), folder / "run"
    flags = ["--optimizer", optimizer, "--recipe", sweep.recipe, "--state", sweep.state, "--steps", steps]
    flags += ["--schedule", "linear", "--min-lr", 0, "--warmup", 0.1, "--tokenizer", args.tokenizer]
    flags += ["--data", data["training"], "--out", out, "--json"]
    validation = ["--data", data["validation"], "--seq-len", SEQ_LEN, "--recipe", "bf16", "--json"]
    for rate in args.rates or sweep.rates:
        *_, summary = run(args.fp8, "train", *shape(model), *flags, "--lr", rate)
        (result,) = run(args.fp8, "eval", "--model", out / "model", *validation)
        yield rate, {"loss": result["loss"], "seconds": summary["tokens"] / summary["tokens_per_s"]}
        shutil.rmtree(out)


def speeds(model: str, args: argparse.Namespace) -> Row:
    """Ours, and PyTorch's with either head and optimizer. Its layers are in BF16, since FP8 slows layers this narrow."""
    work = ["--model", model, "--seq", SEQ_LEN, "--batch", BATCH, "--accum", 1, "--steps", 10, "--recipes", "bf16"]
    peers = run(sys.executable, HERE / "torch_train.py", *work, "--optimizers", "adamw,muon")
    flags = ["--optimizer", "muon", "--state", SWEEPS["muon"].state, "--steps", 30, "--json"]
    (ours,) = run(args.fp8, "bench", "train", *shape(model), *flags)
    return {"machine": machine("speeds"), "tokens_per_s": ours["tokens_per_s"], "peers": peers}


def muon_steps(speeds: Row) -> int:
    fastest = max(peer["tokens_per_s"] for peer in speeds["peers"] if peer["optimizer"] == "adamw")
    return int(ADAMW_STEPS * MUON_SHARE * speeds["tokens_per_s"] / fastest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    everything = [f"{model}:{part}" for model in ("dense", "moe") for part in PARTS]
    parser.add_argument("parts", nargs="*", default=everything, metavar="MODEL:PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--rates", type=float, nargs="+", help="learning rates to add to a sweep")
    parser.add_argument("--fp8", type=Path, default=HERE.parent / "target/release/fp8", help="the built command")
    parser.add_argument("--results", type=Path, default=HERE / "time_to_loss.json")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(everything):
        parser.error(f"there is no part `{min(unknown)}`")

    results = json.loads(args.results.read_text()) if args.results.exists() else {}

    def record(model: str, part: str, row: Row) -> None:
        print(model, part, json.dumps(row), flush=True)
        results.setdefault(model, {})[part] = row
        args.results.write_text(json.dumps(results, indent=1) + "\n")

    with tempfile.TemporaryDirectory() as folder:
        for model, part in (part.split(":") for part in args.parts):
            if part == "speeds":
                record(model, part, speeds(model, args))
                continue
            if part == "muon" and "speeds" not in results.get(model, {}):
                parser.error(f"`{model}:muon` takes its length from `{model}:speeds`; measure that first")
            steps = muon_steps(results[model]["speeds"]) if part == "muon" else ADAMW_STEPS
            tokens, earlier = steps * SEQ_LEN * BATCH, results.get(model, {}).get(part, {})
            by_rate = earlier["rates"] if args.rates and earlier.get("tokens") == tokens else {}
            for rate, row in runs(model, part, steps, args, Path(folder)):
                by_rate[str(rate)] = row
                record(model, part, {"tokens": tokens, "rates": by_rate})


if __name__ == "__main__":
    main()
