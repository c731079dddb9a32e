"""Whether FP8's loss drifts away from BF16's in a long run: pairs of `quality.py`'s method, on 200 million tokens each.

The model is small, since the price goes by its size. The text is repeated about four times. `measure.py` runs it.
"""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product
from pathlib import Path
from typing import Any

from quality import MODELS, RECIPES, Fp8, write_parts
from tokenizers import ByteLevelBPETokenizer

MODEL = MODELS / "small.json"
CHARACTERS = {"validation": 3e6, "training": 155e6}
SEQ_LEN, BATCH = 1024, 32
STEP = ["--seq-len", SEQ_LEN, "--batch", BATCH, "--lr", 1.5e-3]
TRUNK_STEPS = 500
POINTS, STEPS_BETWEEN_POINTS = 5, 1225
SEEDS = (1, 2)
END = "<|endoftext|>"


def write_tokenizer(documents: Path, folder: Path) -> None:
    """With a published one, the head would be most of so small a model's work."""
    tokenizer, size = ByteLevelBPETokenizer(), json.loads(MODEL.read_text())["vocab_size"]
    with documents.open(encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in islice(lines, 500)]
    tokenizer.train_from_iterator(texts, vocab_size=size, special_tokens=[END], show_progress=False)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))


def losses_along_the_way(fp8: Fp8, folder: Path) -> Iterator[dict[str, Any]]:
    """The validation loss of all branches at each point, evaluated in `bf16`. They share the card."""
    write_parts(folder, CHARACTERS)
    tokenizer = ["--tokenizer", folder / "tokenizer"]
    write_tokenizer(folder / "training.jsonl", folder / "tokenizer")
    for part in CHARACTERS:
        fp8("tokenize", *tokenizer, "--data", folder / f"{part}.jsonl", "--out", folder / part)
    train = ["train", "--data", folder / "training", *STEP]
    trunk = ["--recipe", "bf16", "--steps", TRUNK_STEPS, "--schedule", "constant"]
    fp8(*train, "--model", MODEL, *tokenizer, *trunk, "--out", folder / "trunk")
    points = [STEPS_BETWEEN_POINTS * (point + 1) for point in range(POINTS)]

    def branch(seed: int, recipe: str) -> None:
        course = ["--steps", points[-1], "--warmup", 0.02, "--schedule", "linear", "--min-lr", 0, "--seed", seed]
        saving = ["--save-every", STEPS_BETWEEN_POINTS, "--keep", POINTS, "--out", folder / f"{recipe}-{seed}"]
        fp8(*train, "--model", folder / "trunk/model", "--recipe", recipe, *course, *saving)

    def loss(step: int, seed: int, recipe: str) -> float:
        checkpoints = (folder / f"{recipe}-{seed}").glob("checkpoints/step-*")
        (checkpoint,) = (path for path in checkpoints if int(path.name[5:]) == step)
        data = ["--data", folder / "validation", "--seq-len", SEQ_LEN, "--batch", BATCH]
        return float(fp8("eval", "--model", checkpoint / "model", *data, "--recipe", "bf16")[0]["loss"])

    with ThreadPoolExecutor(len(SEEDS) * len(RECIPES)) as pool:
        list(pool.map(lambda key: branch(*key), product(SEEDS, RECIPES)))
        losses = {key: pool.submit(loss, *key) for key in product(points, SEEDS, RECIPES)}
    for step, seed in product(points, SEEDS):
        pair = {recipe: losses[step, seed, recipe].result() for recipe in RECIPES}
        yield {"tokens": step * SEQ_LEN * BATCH, "seed": seed} | pair
