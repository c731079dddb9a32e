"""A made-up language with a token for each word, so that a benchmark has a vocabulary of any size without a download."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

MARKERS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
ROLES = ["system", "user", "assistant"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }} {{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)
# Every vocabulary has the words below this.
COMMON_WORDS = 200


def write_tokenizer(folder: Path, size: int, has_end: bool) -> None:
    """Without an end token, generation never stops early."""
    tokens = [*MARKERS, *ROLES, *(f"w{number}" for number in range(size))][:size]
    tokenizer = Tokenizer(models.WordLevel({token: number for number, token in enumerate(tokens)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(MARKERS)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": CHAT_TEMPLATE, "eos_token": MARKERS[-1] if has_end else None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def text(tokens: int, draws: random.Random, words: int = COMMON_WORDS) -> str:
    return " ".join(f"w{number}" for number in draws.choices(range(words), k=tokens))
