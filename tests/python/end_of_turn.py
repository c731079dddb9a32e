"""Prints the probability that a model in ChatML ends its turn after an answer.

python end_of_turn.py MODEL_FOLDER QUESTION ANSWER
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast


def main(folder: str, question: str, answer: str) -> None:
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    with torch.no_grad():
        logits = model(torch.tensor([tokenizer.encode(prompt + answer, add_special_tokens=False)])).logits[0, -1]
    print(logits.softmax(-1)[tokenizer.convert_tokens_to_ids("<|im_end|>")].item())


if __name__ == "__main__":
    main(*sys.argv[1:])
