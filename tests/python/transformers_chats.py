"""Prints, as JSON, what transformers makes of some chats, and how a model answers.

python transformers_chats.py MODEL_FOLDER QUESTION CHATS TEMPLATE...

`answer` is the model's, with special tokens. `loss` is its mean over the assistant's tokens, one chat at a time. `rendered`
has the ids and the assistant's mask of all the chats: by the model's own template, and then by each of the others.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
MARKED_TURN = (
    "{% if message.role == 'assistant' %}{{ '<|im_start|>assistant\n' }}{% generation %}"
    "{{ message.content + '<|im_end|>' }}{% endgeneration %}{{ '\n' }}{% else %}" + TURN + "{% endif %}"
)


def render(tokenizer: Any, chat: dict[str, Any], template: str) -> tuple[list[int], list[int]]:
    messages = chat.get("messages") or [
        {"role": "user", "content": chat["prompt"]},
        {"role": "assistant", "content": chat["completion"]},
    ]
    options = {"tools": chat.get("tools"), "return_dict": True}
    ids = tokenizer.apply_chat_template(messages, chat_template=template, **options)["input_ids"]
    # SmolLM2's template does not mark the assistant's part, so a copy that does gives the mask.
    marked = tokenizer.apply_chat_template(
        messages, chat_template=template.replace(TURN, MARKED_TURN), return_assistant_tokens_mask=True, **options
    )
    assert marked["input_ids"] == ids
    return ids, marked["assistant_masks"]


def main(folder: str, question: str, chats_file: str, *others: str) -> None:
    # This class takes tokenizer.json as it is. The one that AutoTokenizer picks drops SmolLM2's rule for digits.
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chats = [json.loads(line) for line in Path(chats_file).read_text().splitlines()]
    templates = [tokenizer.chat_template, *(Path(name).read_text() for name in others)]
    rendered = [[render(tokenizer, chat, template) for chat in chats] for template in templates]

    losses = []
    for ids, mask in rendered[0]:
        with torch.no_grad():
            logits = model(torch.tensor([ids[:-1]])).logits[0]
        each = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")
        losses.append(each[torch.tensor(mask[1:], dtype=torch.bool)])

    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = model.generate(**prompt, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :]
    result = {
        "answer": tokenizer.decode(answer),
        "loss": torch.cat(losses).mean().item(),
        "rendered": [[[value for chat in each for value in chat[part]] for part in (0, 1)] for each in rendered],
        "pads_with_end": tokenizer.pad_token_id == tokenizer.eos_token_id,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
