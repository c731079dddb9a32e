"""The paired method: how far FP8's loss is from BF16's, to a few hundredths of a percent. `measure.py` runs it.

Runs from random weights part ways by chance, by more than any recipe differs. Runs that branch from one trained
checkpoint do not. The text is the source of this Python's installed packages, so losses differ between environments.
"""

import json
import random
import shutil
import site
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Fp8 = Callable[..., list[dict[str, Any]]]

MODELS = Path(__file__).resolve().parent / "models"
# The characters of each part. No document is in two.
CHARACTERS = {"validation": 3e6, "branch": 25e6, "base": 130e6}
STEP = ["--seq-len", 1024, "--batch", 16, "--lr", 7e-4]
BASE = ["--recipe", "bf16", "--steps", 2400, "--schedule", "constant"]
BRANCH = ["--steps", 400, "--schedule", "linear", "--min-lr", 0]
RECIPES = ("bf16", "tilewise")
SEEDS = 3


def write_parts(folder: Path, characters: dict[str, float]) -> None:
    """As JSON Lines, with a document for each file. The smallest files are mostly stubs, and the largest tables."""
    files = [path for packages in site.getsitepackages() for path in Path(packages).rglob("*.py")]
    files = sorted(path for path in files if path.is_file() and 200 < path.stat().st_size < 200_000)
    random.Random(0).shuffle(files)
    texts = (path.read_text(encoding="utf-8", errors="replace") for path in files)
    for part, left in characters.items():
        with (folder / f"{part}.jsonl").open("w", encoding="utf-8") as out:
            for text in texts:
                print(json.dumps({"text": text}), file=out)
                if (left := left - len(text)) <= 0:
                    break
            else:
                sys.exit(f"error: the installed packages are {left / 1e6:.0f} MB of source short; install more")


def paired_losses(fp8: Fp8, tokenizer: str, folder: Path) -> Iterator[dict[str, Any]]:
    """The validation loss of each branch, evaluated in `bf16`. The two models share the card, since nothing is timed."""
    write_parts(folder, CHARACTERS)
    for part in CHARACTERS:
        fp8("tokenize", "--tokenizer", tokenizer, "--data", folder / f"{part}.jsonl", "--out", folder / part)

    def branches(model: str) -> list[dict[str, Any]]:
        base, run, rows = folder / f"{model}-base", folder / f"{model}-branch", []
        shape = ["--model", MODELS / f"{model}.json", "--tokenizer", tokenizer]
        fp8("train", *shape, "--data", folder / "base", *STEP, *BASE, "--out", base)
        for seed in range(SEEDS):
            for recipe in RECIPES:
                flags = [*STEP, *BRANCH, "--recipe", recipe, "--seed", seed]
                fp8("train", "--model", base / "model", "--data", folder / "branch", *flags, "--out", run)
                data = ["--data", folder / "validation", "--seq-len", 1024, "--batch", 16]
                (result,) = fp8("eval", "--model", run / "model", *data, "--recipe", "bf16")
                rows.append({"model": model, "seed": seed, "recipe": recipe, "loss": result["loss"]})
                shutil.rmtree(run)
        return rows

    with ThreadPoolExecutor() as pool:
        for rows in pool.map(branches, ("dense", "moe")):
            yield from rows
