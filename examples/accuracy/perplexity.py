"""Perplexity of GSM8K's solutions, each after its question, with and without tilehone.

    python examples/accuracy/perplexity.py ibm-granite/granite-3.1-1b-a400m-instruct grade-school-math/data/

The data is at https://github.com/openai/grade-school-math (Cobbe et al., 2021; MIT licence).
"""

from __future__ import annotations

import math

import common
import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase


@torch.inference_mode()
def perplexity(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, items: list[dict[str, str]], batch: int = 3
) -> tuple[float, int]:
    """The perplexity over all tokens of the solutions, and their number."""
    questions = tokenizer([common.question(item) for item in items]).input_ids
    solutions = tokenizer([" " + item["answer"] for item in items], add_special_tokens=False).input_ids
    texts = sorted(((q + s, len(q)) for q, s in zip(questions, solutions, strict=True)), key=lambda text: len(text[0]))
    loss = 0.0
    for start in range(0, len(texts), batch):
        group = texts[start : start + batch]
        width, first = len(group[-1][0]), min(begin for _, begin in group)
        # Attention is causal, so padding on the right needs no mask.
        ids = torch.tensor([tokens + [0] * (width - len(tokens)) for tokens, _ in group], device=model.device)
        logits = model(ids[:, :-1], use_cache=False, logits_to_keep=width - first).logits
        for row, (tokens, begin) in enumerate(group):
            predicted = logits[row, begin - first : len(tokens) - first].float()
            loss += torch.nn.functional.cross_entropy(predicted, ids[row, begin : len(tokens)], reduction="sum").item()
    count = sum(map(len, solutions))
    return math.exp(loss / count), count


def main(arguments: list[str] | None = None) -> None:
    flags = common.parser(__doc__).parse_args(arguments)
    items = common.test_items(flags.data, flags.limit)
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    for run in flags.runs:
        lookups = common.Lookups(run)
        value, count = perplexity(common.load(flags.model, run, flags.device), tokenizer, items)
        print(f"{run}: perplexity {value:.4f} on {count} tokens of {len(items)} solutions; {lookups}", flush=True)


if __name__ == "__main__":
    main()
