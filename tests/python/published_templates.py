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


def today(form: str) -> str:
    return datetime(2024, 7, 26, 12).strftime(form)


def render(tokenizer: Any, messages: list[Chat], tools: list[Chat] | None) -> str | None:
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, strftime_now=today)
    except Exception:  # A template may raise anything.
        return None


def judge(tokenizer: Any, result: dict[str, Any]) -> str:
    chat, ids, refusal = result["chat"], result["ids"], result["refusal"]
    calls = sum(len(message.get("tool_calls") or []) for message in chat["messages"])
    ours = ids and tokenizer.decode(ids)
    for messages in forms(chat):
        text = render(tokenizer, messages, chat["tools"])
        if text is None:
            continue
        lost = [word for word in result["words"] if word not in text]
        if refusal:
            has_tools = not chat["tools"] or text != render(tokenizer, messages, None)
            has_calls = text.count("look_up") >= calls + bool(chat["tools"])
            if not lost and has_tools and has_calls and not is_expected(refusal, text):
                return f"WRONG: refused, though transformers loses nothing: {refusal}\n{text!r}"
        elif text == ours and SPELLED in text:
            return "the same text, with a spelled token as text"
        elif text == ours and tokenizer.encode(text, add_special_tokens=False) == ids:
            return "the same ids"
        elif lost and all(word in str(messages[-1].get("content")).partition("</think>")[0] for word in lost):
            return "with the reasoning that the template would cut"
    if refusal:
        return "refused"
    return f"WRONG: other ids\n{ours!r}\n{render(tokenizer, next(forms(chat)), chat['tools'])!r}"


def is_expected(refusal: str, text: str) -> bool:
    """The reasons that a text with all of a chat's words does not rule out."""
    # Gemma 4 writes the results of calls between them and the rest of the same message.
    is_interleaved = "<|tool_response>" in text and ("apart from the others" in refusal or "`tool_calls`" in refusal)
    return is_interleaved or "learn to stop" in refusal or "some of the `reasoning_content`" in refusal


def main(folder: Path) -> None:
    from transformers import PreTrainedTokenizerFast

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
