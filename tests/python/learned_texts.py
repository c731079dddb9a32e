"""Prints, as a line of JSON for each corpus of one chat, the texts that are under the loss.

python learned_texts.py CHAT CORPUS...

It fails if a corpus has other ids than transformers gives with that corpus's tokenizer and template.
"""

import json
import sys
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from transformers import PreTrainedTokenizerFast


def main(chat: Path, corpus: Path) -> None:
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(corpus)
    ids, learned = (np.load(corpus / f"{name}.npy").tolist() for name in ["tokens", "learned"])
    theirs = tokenizer.apply_chat_template(json.loads(chat.read_text())["messages"], return_dict=True)["input_ids"]
    if tokenizer.decode(theirs).startswith("[gMASK]"):
        # GLM's template ends no turn, so a chat gets the token that would begin the next.
        theirs.append(tokenizer.convert_tokens_to_ids("<|user|>"))
    if ids != theirs:
        sys.exit(f"{corpus}: {tokenizer.decode(ids)!r} is not {tokenizer.decode(theirs)!r}")
    stretches = groupby(zip(ids, learned, strict=True), key=lambda token: token[1])
    print(json.dumps([tokenizer.decode([id for id, _ in tokens]) for counts, tokens in stretches if counts]))


if __name__ == "__main__":
    clock = mock.patch("transformers.utils.chat_template_utils.datetime").start()
    clock.now.return_value = datetime(2024, 7, 26, 12)
    for corpus in sys.argv[2:]:
        main(Path(sys.argv[1]), Path(corpus))
