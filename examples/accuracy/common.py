"""What the accuracy examples share: their flags, the data, and the model in each of its forms."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

STOCK = "stock"
DEQUANTISED = "-dequantised"
FORMATS = ["fp8", "mxfp4", "mxfp8", "int4", "nvfp4"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("model", help="a model folder or a Hugging Face name")
    flags.add_argument("data", type=Path, help="GSM8K's test.jsonl, or the folder that holds it")
    flags.add_argument("--limit", type=positive, default=100, help="take the first N items (default: 100)")
    flags.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    flags.add_argument(
        "--runs",
        nargs="+",
        default=[STOCK, "fp8"],
        choices=[STOCK, *FORMATS, *(name + DEQUANTISED for name in FORMATS)],
        help="stock is transformers alone; a format runs on tilehone, with the experts in that format; "
        "-dequantised runs a 16-bit checkpoint's weights, rounded the same way, in PyTorch (default: stock fp8)",
    )
    return flags


def read_lines(path: Path, fields: tuple[str, ...] = ("question", "answer")) -> list[dict[str, str]]:
    """Reads a JSON Lines file whose objects have text in `fields`."""
    try:
        raw = path.read_bytes()
        lines = re.split(r"\r\n?|\n", raw.decode(json.detect_encoding(raw)))
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"error: cannot read {path}: {error}") from None
    items = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            item = json.loads(line)
        except ValueError as error:
            raise SystemExit(f"error: {path}:{number}: {error}") from None
        if not isinstance(item, dict) or not all(isinstance(item.get(field), str) for field in fields):
            raise SystemExit(f"error: {path}:{number}: expected an object with the text fields {', '.join(fields)}")
        items.append(item)
    return items


def test_items(data: Path, limit: int) -> list[dict[str, str]]:
    path = data / "test.jsonl" if data.is_dir() else data
    items = read_lines(path)[:limit]
    if not items:
        raise SystemExit(f"error: {path} has no items")
    return items


def question(item: dict[str, str]) -> str:
    return f"Question: {item['question']}\nAnswer:"


def load(name: str, run: str, device: str) -> PreTrainedModel:
    if run in FORMATS:
        import tilehone.transformers

        model = tilehone.transformers.load(name, weights=run, device=device)
        print(model.tilehone_report, flush=True)
        return model
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, device_map=device)
    if run != STOCK:
        from dequantise import round_weights

        round_weights(model, run.removesuffix(DEQUANTISED))
    return model


class Lookups:
    """Counts the calls of tilehone's operators, by lookup step, from now on."""

    def __init__(self, run: str) -> None:
        self.run = run
        self.before = self._totals()

    def _totals(self) -> dict[str, int]:
        if self.run == STOCK:
            return {}
        import tilehone

        return tilehone.stats()

    def __str__(self) -> str:
        counts = [f"{step} {calls - self.before.get(step, 0)}" for step, calls in self._totals().items()]
        return "lookups: " + (", ".join(counts) or "none")
