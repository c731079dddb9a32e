"""Trains with fp8 and with the PyTorch peer on the same card, one after the other, and prints the ratios.

    python bench/compare.py --model llama3-8b --layers 8

The peer needs torch >= 2.11, and torchao for its FP8 recipes.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


def measure(command: list[str]) -> dict[str, Any]:
    """The last JSON line that a command prints."""
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        sys.exit(f"error: `{' '.join(command)}` ended with status {result.returncode}")
    line: dict[str, Any] = json.loads(result.stdout.splitlines()[-1])
    if "error" in line:
        sys.exit(f"error: `{' '.join(command)}`: {line['error']}")
    return line


def ours(args: argparse.Namespace, work: list[str], recipe: str) -> dict[str, Any]:
    shape = ["--seq-len", args.seq_len, "--grad-accum", args.grad_accum, "--state", "bf16"]
    shape += ["--memory", args.memory] if args.memory else []
    shape += ["--fp8-swiglu-input"] if args.fp8_swiglu_input and recipe != "bf16" else []
    return measure([args.fp8, "bench", "train", "--json", "--backend", "cuda", "--recipe", recipe, *work, *shape])


def peer(args: argparse.Namespace, work: list[str], recipe: str) -> dict[str, Any]:
    shape = ["--seq", args.seq_len, "--accum", args.grad_accum, "--recompute", *args.peer_recompute.split(",")]
    return measure([sys.executable, str(HERE / "torch_train.py"), "--recipes", recipe, *work, *shape])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fp8", default=str(HERE.parent / "target/release/fp8"), help="the built command")
    parser.add_argument("--model", default="llama3-8b")
    parser.add_argument("--layers")
    parser.add_argument("--seq-len", default="8192")
    parser.add_argument("--batch", default="1")
    parser.add_argument("--grad-accum", default="4")
    parser.add_argument("--recipes", default="bf16,tilewise,tensorwise")
    parser.add_argument("--peer-recipes", default="bf16,tensorwise", help="tensorwise is its fastest FP8 recipe")
    parser.add_argument("--peer-recompute", default="0", help="numbers of layers to recompute, tried in turn")
    parser.add_argument("--memory", help="the most GiB that fp8 takes, to stand for a smaller card")
    parser.add_argument("--fp8-swiglu-input", action="store_true", help="for fp8's runs in FP8")
    args = parser.parse_args()
    work = ["--model", args.model, "--batch", args.batch, *(["--layers", args.layers] if args.layers else [])]

    theirs = {recipe: peer(args, work, recipe) for recipe in args.peer_recipes.split(",")}
    print(f"{next(iter(theirs.values()))['card']}, {args.model}")
    print(f"{'':28}{'tokens/s':>10}{'GiB':>7}" + "".join(f"{'/ ' + recipe:>22}" for recipe in theirs))

    def show(name: str, line: dict[str, Any]) -> None:
        ratios = "".join(f"{line['tokens_per_s'] / other['tokens_per_s']:22.3f}" for other in theirs.values())
        print(f"{name:28}{line['tokens_per_s']:10,.0f}{line['peak_gib']:7.1f}{ratios}", flush=True)

    for recipe, line in theirs.items():
        show(f"PyTorch {recipe}", line)
    for recipe in args.recipes.split(","):
        show(f"fp8 {recipe}", ours(args, work, recipe))


if __name__ == "__main__":
    main()
