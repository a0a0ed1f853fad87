"""The tables of docs/performance.md, and with --plot its figure, from the races in benchmarks/results/."""

import argparse
import csv
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from score import GEMM_BANDS, LINEAR_BANDS, MOE_BANDS, OURS, band_of

RESULTS = Path(__file__).parent / "results"
CARDS = ["h100", "h200"]
PEERS = {"deepgemm": "DeepGEMM", "humming": "Humming", "cublaslt": "cuBLASLt", "flashinfer": "FlashInfer"}
GEMM_PARTS = {
    "gemm": "GEMM",
    "gemm_pair": "`linear` from bf16",
    "gemm_sustained": "GEMM, each alone",
    "gemm_others": "GEMM, other models",
}
MODELS = {
    "kimi-mxfp4": "Kimi MXFP4",
    "glm-fp8": "GLM FP8",
    "glm-mxfp8": "GLM MXFP8",
    "qwen-fp8": "Qwen FP8",
    "minimax-mxfp4": "MiniMax MXFP4",
    "kimi-int4": "Kimi INT4 at TP8",
    "kimi-int4-skewed": "Kimi INT4 at TP8, skewed",
    "kimi-int4-ep8": "Kimi INT4 at EP8",
    "kimi-int4-ep8-skewed": "Kimi INT4 at EP8, skewed",
    "glm-nvfp4": "GLM NVFP4",
    "qwen3-bf16": "Qwen3-30B unquantised",
    "qwen3-fp8-channel": "Qwen3-30B FP8 per channel",
}
LINEAR_PARTS = {
    "linear_bf16": "bf16",
    "linear_channel": "FP8 per channel",
    "linear_channel_pair": "FP8 per channel, from bf16",
    "linear_batch": "Batched bf16",
    "linear_batch_fp8": "Batched FP8",
    "linear_fp8_32x32": "FP8 in 32x32 blocks",
}
TUNED, UNTUNED = ["gemm", "gemm_pair", "gemm_sustained", "moe"], ["gemm_others", "moe_others"]
LOSS = 0.98


class Row(NamedTuple):
    work: str
    band: str
    size: int
    shape: str
    floor_us: float
    us: dict[str, float]

    @property
    def speedup(self) -> float:
        return min(us for name, us in self.us.items() if name != OURS) / self.us[OURS]


def records(card: str, part: str) -> list[dict[str, str]]:
    return list(csv.DictReader((RESULTS / f"{card}_{part}.csv").read_text().splitlines()))


def gemm_rows(card: str, part: str) -> Iterator[Row]:
    for r in records(card, part):
        m, us = int(r["M"]), {name: float(r[f"{name}_us"]) for name in (OURS, *PEERS) if f"{name}_us" in r}
        band = f"M {m}" if part == "gemm_sustained" else band_of(m, GEMM_BANDS)
        yield Row(GEMM_PARTS[part], band, m, f"{m}x{r['N']}x{r['K']}", float(r["floor_us"]), us)


def linear_rows(card: str, part: str) -> Iterator[Row]:
    for r in records(card, part):
        m, us = int(r["M"]), {name[:-3]: float(cell) for name, cell in r.items() if name.endswith("_us") and cell}
        floor_us = us.pop("floor")
        yield Row(LINEAR_PARTS[part], band_of(m, LINEAR_BANDS), m, f"{m}x{r['N']}x{r['K']}", floor_us, us)


def moe_rows(card: str, part: str) -> Iterator[Row]:
    rows: dict[tuple[str, int], Row] = {}
    for r in sorted(records(card, part), key=lambda r: (r["activations"] == "bf16", [*MODELS].index(r["model"]))):
        work, size = f"{MODELS[r['model']]}, {'bf16' if r['activations'] == 'bf16' else '8-bit'}", int(r["token"])
        new = Row(work, band_of(size, MOE_BANDS), size, f"{size} tokens", float(r["floor_us"]), {})
        us = rows.setdefault((work, size), new).us
        us[r["peer"]] = min(float(r["us"]), us.get(r["peer"], float("inf")))
    yield from rows.values()


def rows_of(card: str, parts: Iterable[str]) -> list[Row]:
    readers = dict.fromkeys(GEMM_PARTS, gemm_rows) | dict.fromkeys(LINEAR_PARTS, linear_rows)
    return [row for part in parts for row in readers.get(part, moe_rows)(card, part)]


def grouped(rows: Iterable[Row], *fields: str) -> dict[tuple[object, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(getattr(row, field) for field in fields)].append(row)
    return groups


def print_losses(groups: dict[str, list[Row]]) -> None:
    lines = []
    for label, rows in groups.items():
        if losses := [f"{row.shape} ({row.speedup:.3f}x)" for row in rows if row.speedup < LOSS]:
            lines.append(f"- {label}: {', '.join(losses)}")
    if lines:
        print(f"\nRows under {LOSS}x:\n", *lines, "", sep="\n")
    else:
        print(f"\nNo row is under {LOSS}x.\n")


def print_card(card: str) -> None:
    rows = rows_of(card, TUNED)
    print(f"### {card.upper()}\n")
    print(f"| Work | Band | Floor | tilehone | {' | '.join(PEERS.values())} | Speed-up | Worst row |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for (work, band), group in grouped(rows, "work", "band").items():
        times = [[row.floor_us for row in group]]
        times += [[row.us[name] for row in group if name in row.us] for name in (OURS, *PEERS)]
        cells = " | ".join(f"{geometric_mean(us):.1f}" if us else "" for us in times)
        speedups = [row.speedup for row in group]
        print(f"| {work} | {band} | {cells} | **{geometric_mean(speedups):.2f}x** | {min(speedups):.2f}x |")
    print_losses({f"{work}": group for (work,), group in grouped(rows, "work").items()})


def print_untuned(cards: list[str], parts: Iterable[str]) -> None:
    """A band's speed-up and, in brackets, its worst row's, on each card."""
    print("| Work | Card | Few | Middle | Many |\n|---|---|--:|--:|--:|")
    by_card = {card: grouped(rows_of(card, parts), "work") for card in cards}
    for key in by_card[cards[0]]:
        for card, works in by_card.items():
            bands = [[row.speedup for row in group] for group in grouped(works[key], "band").values()]
            cells = " | ".join(f"{geometric_mean(band):.2f}x ({min(band):.2f})" for band in bands)
            print(f"| {key[0]} | {card.upper()} | {cells} |")
    print_losses({f"{work}, {card.upper()}": rows for card in cards for (work,), rows in by_card[card].items()})


def plot(path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tilehone"})
    figure, panels = pyplot.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
    for card, panel in zip(CARDS, panels, strict=True):
        for (work,), rows in grouped(rows_of(card, ["gemm", "moe"]), "work").items():
            by_size = sorted(grouped(rows, "size").items())
            speedups = [geometric_mean(row.speedup for row in group) for _, group in by_size]
            style = {"color": "black", "linewidth": 2.5} if work == "GEMM" else {"linewidth": 1.3}
            panel.plot([size for (size,), _ in by_size], speedups, marker=".", label=work, **style)
        panel.axhline(1, color="grey", linewidth=0.8)
        panel.set_xscale("log", base=2)
        panel.set_xticks(ticks := [8**i for i in range(6)], [str(tick) for tick in ticks])
        panel.set(title=card.upper(), xlabel="M, or tokens")
    panels[0].set_ylabel("Speed-up over the fastest peer")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--plot", type=Path, help="the image to write; needs matplotlib")
    arguments = flags.parse_args()
    for name in CARDS:
        print_card(name)
    print_untuned(["h200"], ["moe_formats"])
    print_untuned(["h200"], LINEAR_PARTS)
    print_untuned(CARDS, UNTUNED)
    if arguments.plot:
        plot(arguments.plot)
