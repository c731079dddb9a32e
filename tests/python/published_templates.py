"""Compares what fp8 has made of some chats with what transformers makes of them, under the templates that trl carries.

python published_templates.py           prints the paths of those templates
python published_templates.py FOLDER    checks the tokenizer and the `results.json` in each folder within it

Each way in which this accepts other ids than transformers' own is listed in docs/data.md.
"""

import copy
import importlib.util
import itertools
import json
import sys
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

from jinja2 import TemplateError

Chat = dict[str, Any]
SPELLED = "<result>"


def forms(chat: Chat) -> Iterator[list[Chat]]:
    """Its messages without nulls: first as a server gives them to a template, and then as other templates need them."""
    seen = []
    keys = ["reasoning_content", "reasoning", "thinking"]
    for as_text, no_content, key in itertools.product([False, True], [{}, {"content": ""}, {"content": None}], keys):
        messages = [{k: v for k, v in each.items() if v is not None} for each in copy.deepcopy(chat["messages"])]
        for message in messages:
            if "reasoning_content" in message:
                message[key] = message.pop("reasoning_content")
            for call in message.get("tool_calls", []):
                arguments = call["function"]["arguments"]
                if isinstance(arguments, str) != as_text:
                    converted = json.dumps(arguments, ensure_ascii=False) if as_text else json.loads(arguments)
                    call["function"]["arguments"] = converted
                if not message.get("content"):
                    message.update(no_content)
        if messages not in seen:
            seen.append(messages)
            yield messages


def render(tokenizer: Any, messages: list[Chat], tools: list[Chat] | None) -> str | None:
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    except (TemplateError, TypeError):
        return None


def judge(tokenizer: Any, result: dict[str, Any]) -> str:
    chat, ids, refusal = result["chat"], result["ids"], result["refusal"]
    ours, whole = ids and tokenizer.decode(ids), None
    for messages in forms(chat):
        text = render(tokenizer, messages, chat["tools"])
        if text is None:
            continue
        if text.startswith("[gMASK]") and messages[-1]["role"] == "assistant":
            # GLM's templates end no turn, and it stops with the token that begins the next.
            text += "<|observation|>" if messages[-1].get("tool_calls") else "<|user|>"
        if text == ours and SPELLED in text:
            return "the same text, with a spelled token as text"
        if text == ours:
            return "the same ids" if tokenizer.encode(text, add_special_tokens=False) == ids else "WRONG: other ids"
        if whole is None and all(word in text for word in result["words"]):
            whole = (
                text if all(render(tokenizer, *less) != text for less in lessened(messages, chat["tools"])) else None
            )
    if whole is None:
        return "refused" if refusal else "taken whole, where transformers fails or loses a part"
    if refusal and is_expected(refusal, whole):
        return "refused"
    return f"WRONG: {refusal or 'another text'}\n{ours!r}\n{whole!r}"


def lessened(messages: list[Chat], tools: list[Chat] | None) -> Iterator[tuple[list[Chat], list[Chat] | None]]:
    """The chat without its tools, and without the last call of each message that has any."""
    if tools:
        yield messages, None
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            yield (
                [*messages[:index], message | {"tool_calls": message["tool_calls"][:-1]}, *messages[index + 1 :]],
                tools,
            )


def is_expected(refusal: str, text: str) -> bool:
    """The reasons that a text with all of a chat's words does not rule out."""
    # Gemma 4 writes the results of calls between them and the rest of the same message.
    is_interleaved = "<|tool_response>" in text and ("apart from the others" in refusal or "`tool_calls`" in refusal)
    return is_interleaved or "learn to stop" in refusal or "some of the `reasoning_content`" in refusal


def main(folder: Path) -> None:
    from transformers import PreTrainedTokenizerFast

    clock = mock.patch("transformers.utils.chat_template_utils.datetime").start()
    clock.now.return_value = datetime(2024, 7, 26, 12)
    verdicts: Counter[str] = Counter()
    for place in sorted(folder.iterdir()):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(place)
        for result in json.loads((place / "results.json").read_text()):
            verdict = judge(tokenizer, result)
            verdicts[verdict[:5] if verdict.startswith("WRONG") else verdict] += 1
            if verdict.startswith("WRONG"):
                print(f"{place.name}: {verdict}\n{json.dumps(result['chat'])}\n")
    print(dict(verdicts))
    sys.exit(verdicts["WRONG"] > 0 or verdicts["refused"] > verdicts.total() / 2)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(Path(sys.argv[1]))
    trl = importlib.util.find_spec("trl")
    assert trl and trl.origin, "install trl"
    for path in sorted(Path(trl.origin).with_name("chat_templates").glob("*.jinja")):
        # The others are trl's own rewritings.
        if not path.stem.endswith("_training"):
            print(path)
