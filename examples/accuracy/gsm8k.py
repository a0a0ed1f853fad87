"""GSM8K with worked examples in the prompt and greedy decoding, with and without tilehone.

    python examples/accuracy/gsm8k.py ibm-granite/granite-3.1-1b-a400m-instruct grade-school-math/data/
    python examples/accuracy/gsm8k.py zai-org/GLM-5.2-FP8 grade-school-math/data/ --url http://127.0.0.1:8000

Strict match needs the number after "#### ", as in the examples. Flexible match takes the answer's last number.
The data is at https://github.com/openai/grade-school-math (Cobbe et al., 2021; MIT licence).
"""

from __future__ import annotations

import hashlib
import json
import math
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

import common
import served
import shared_prefix
from transformers import AutoTokenizer, PreTrainedModel

STOP = "Question:"
NUMBER = r"-?\$?\d[\d,]*(?:\.\d+)?"


def _value(number: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", number))


def strict(answer: str) -> Decimal | None:
    found = re.search(f"#### ({NUMBER})", answer)
    return _value(found[1]) if found else None


def flexible(answer: str) -> Decimal | None:
    found = re.findall(NUMBER, answer)
    return _value(found[-1]) if found else None


def wilson(right: int, total: int) -> tuple[float, float]:
    """The 95% Wilson score interval of a proportion."""
    z = 1.959964
    centre = (right + z * z / 2) / (total + z * z)
    radius = z * math.sqrt(right * (total - right) / total + z * z / 4) / (total + z * z)
    return max(0.0, centre - radius), min(1.0, centre + radius)


def generate(model: PreTrainedModel, prompts: list[str], flags: Namespace) -> Iterator[tuple[int, str]]:
    tokenizer = AutoTokenizer.from_pretrained(flags.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    for start in range(0, len(prompts), flags.batch):
        batch = prompts[start : start + flags.batch]
        if flags.share_prefix:
            finished = shared_prefix.generate(
                model,
                tokenizer(batch).input_ids,
                flags.max_new_tokens,
                lambda new: new[-1] in ends or STOP in tokenizer.decode(new[-len(STOP) :]),
            )
        else:
            inputs = tokenizer(batch, padding=True, return_tensors="pt").to(model.device)
            tokens = model.generate(
                **inputs, do_sample=False, max_new_tokens=flags.max_new_tokens, stop_strings=STOP, tokenizer=tokenizer
            )
            finished = enumerate(tokens[:, inputs.input_ids.shape[1] :].tolist())
        for index, new in finished:
            yield start + index, tokenizer.decode(new, skip_special_tokens=True).split(STOP)[0]


def answer_all(run: str, prompts: list[str], flags: Namespace) -> list[str]:
    """Answers the prompts that --answers lacks for this model and run, and appends each there as it comes."""
    keys = [hashlib.sha256(f"{flags.model} {run} {flags.max_new_tokens} {p}".encode()).hexdigest() for p in prompts]
    answers = {}
    if flags.answers and flags.answers.exists():
        answers = {line["key"]: line["answer"] for line in common.read_lines(flags.answers, ("key", "answer"))}
    missing = [index for index, key in enumerate(keys) if key not in answers]
    if len(missing) < len(keys):
        print(f"{run}: {len(keys) - len(missing)} answers read from {flags.answers}")
    if missing:
        asked = [prompts[index] for index in missing]
        if flags.url:
            found = served.generate(asked, STOP, flags)
        else:
            found = generate(common.load(flags.model, run, flags.device), asked, flags)
        for done, (position, answer) in enumerate(found, 1):
            index = missing[position]
            answers[keys[index]] = answer
            if flags.answers:
                with flags.answers.open("a", encoding="utf-8") as file:
                    print(json.dumps({"run": run, "item": index, "answer": answer, "key": keys[index]}), file=file)
            print(f"{run}: {done}/{len(missing)}", end="\n" if done == len(missing) else "\r", file=sys.stderr)
    return [answers[key] for key in keys]


def worked_examples(flags: Namespace) -> str:
    folder = flags.data if flags.data.is_dir() else flags.data.parent
    path = flags.train or min(folder.glob("train*.jsonl"), default=None)
    if path is None:
        raise SystemExit(f"error: {folder} has no train*.jsonl to take worked examples from; name one with --train")
    shots = common.read_lines(path)[: flags.shots]
    if len(shots) < flags.shots:
        raise SystemExit(f"error: {path} has {len(shots)} items, but --shots is {flags.shots}")
    return "".join(f"{common.question(item)} {item['answer']}\n\n" for item in shots)


def main(arguments: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--train", type=Path, help="the worked examples (default: train*.jsonl beside the data)")
    parser.add_argument("--shots", type=common.positive, default=3)
    parser.add_argument("--batch", type=common.positive, default=50)
    parser.add_argument("--max-new-tokens", type=common.positive, default=256)
    parser.add_argument("--answers", type=Path, help="keep answers in this file, and resume from it")
    parser.add_argument("--share-prefix", action="store_true", help="compute the worked examples once: for CPUs")
    parser.add_argument("--url", help="score the vLLM or SGLang server that serves the model here, in place of --runs")
    parser.add_argument("--api-key", help="the server's key, if it has one")
    flags = parser.parse_args(arguments)
    if flags.url and flags.answers:
        parser.error("--answers cannot tell a restarted server from the one before it, so it does not go with --url")

    items = common.test_items(flags.data, flags.limit)
    wanted = [strict(item["answer"]) for item in items]
    if None in wanted:
        raise SystemExit(f"error: item {wanted.index(None) + 1} of {flags.data} has no '#### NUMBER' in its answer")
    examples = worked_examples(flags)
    prompts = [examples + common.question(item) for item in items]

    def score(run: str) -> None:
        answers = answer_all(run, prompts, flags)
        for extract in (strict, flexible):
            right = sum(extract(answer) == want for answer, want in zip(answers, wanted, strict=True))
            low, high = wilson(right, len(items))
            print(f"{run}: {extract.__name__} match {right}/{len(items)} (95% interval {low:.1%} to {high:.1%})")

    if flags.url:
        return score("server")
    for run in flags.runs:
        lookups = common.Lookups(run)
        score(run)
        print(f"{run}: {lookups}", flush=True)


if __name__ == "__main__":
    main()
