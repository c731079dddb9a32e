"""The speed of `fp8 train` as it fine-tunes on chats, with its default shapes and with given ones. `measure.py` runs it."""

import json
import math
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import words

# The default step grows with the data, up to about so many tokens of it.
TOKENS = 4_000_000
# Of the messages, whose lengths are log-normal. A chat then has about 900 tokens.
MEDIAN_TOKENS = {"user": 60, "assistant": 250}
SPREAD = 0.8
EXCHANGES = (1, 1, 1, 2, 2, 3, 4)
LONGEST_CHAT = 4000
UNTIMED_STEPS, TIMED_STEPS = 1, 3


def write_chats(path: Path, vocab: int) -> None:
    draws, left = random.Random(0), TOKENS
    with path.open("w") as out:
        while left > 0:
            roles = list(MEDIAN_TOKENS) * draws.choice(EXCHANGES)
            lengths = [math.ceil(MEDIAN_TOKENS[role] * draws.lognormvariate(0, SPREAD)) for role in roles]
            if sum(lengths) <= LONGEST_CHAT:
                texts = (words.text(length, draws, vocab // 2) for length in lengths)
                messages = [{"role": role, "content": text} for role, text in zip(roles, texts)]
                print(json.dumps({"messages": messages}), file=out)
                left -= sum(lengths)


def first_lines(count: int, *command: Any) -> list[dict[str, Any]]:
    """So many of its JSON lines. It ends the command there, since saving a run would take longer than its steps."""
    line = [*map(str, command), "--json"]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(line, stdout=subprocess.PIPE, stderr=log) as run:
        lines = [json.loads(text) for text in islice(run.stdout or (), count)]
        run.kill()
        if len(lines) < count:
            log.seek(0)
            sys.exit(f"error: `{' '.join(line)}` ended early:\n{log.read()[-2000:]}")
    return lines


def speeds(
    binary: Path, config: Path, shapes: list[tuple[int, int, int]], flags: list[Any], folder: Path
) -> Iterator[dict[str, Any]]:
    """The default comes first. The weights are random, but come from a checkpoint, as those of a fine-tune do."""
    model, data, out = folder / "model", folder / "chats.jsonl", folder / "run"
    vocab = json.loads(config.read_text())["vocab_size"]
    words.write_tokenizer(folder / "tokenizer", vocab, has_end=True)
    write_chats(data, vocab)
    (folder / "short.txt").write_text(words.text(40, random.Random(0)))
    weights = ["--model", config, "--tokenizer", folder / "tokenizer", "--out", model]
    first_lines(
        1, binary, "bench", "inference", *weights, "--data", folder / "short.txt", "--seq-len", 16, "--tokens", 0
    )

    for shape in [None, *shapes]:
        given = [word for pair in zip(("--seq-len", "--batch", "--grad-accum"), shape or ()) for word in pair]
        train = [binary, "train", "--model", model, "--data", data, "--out", out, *flags, *given]
        steps = first_lines(UNTIMED_STEPS + TIMED_STEPS, *train)[UNTIMED_STEPS:]
        settings = tomllib.loads((out / "config.toml").read_text())
        yield {
            "name": " x ".join(map(str, shape)) if shape else "default",
            "shape": [settings[key] for key in ("seq_len", "batch", "grad_accum")],
            "tokens_per_s": statistics.median(step["tokens_per_s"] for step in steps),
        }
        shutil.rmtree(out)
