"""Races vLLM with tilehone against vLLM without it, on one card, with its default compilation and CUDA graphs."""

import argparse
import csv
import json
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from statistics import mean, median
from typing import Any

from breakdown import breakdown
from loopback import environment


def run(flags: argparse.Namespace) -> dict[str, Any]:
    """Each engine's result. If one fails, the others are stopped."""
    engine = {"kv_cache_memory_bytes": int(flags.cache_gb * 2**30)} | flags.engine
    settings = {"model": str(flags.model), "batches": flags.batches, "rounds": flags.rounds, "profile": flags.profile}
    entries = {"stock": settings | {"engine": engine}, "tilehone": settings | {"engine": engine}}
    if flags.control:
        small = {"enforce_eager": True, "max_model_len": 256, "kv_cache_memory_bytes": 1 << 28}
        entries["control"] = settings | {"engine": engine | small | flags.control, "rounds": 0}
    running = {}
    try:
        for name, entry in entries.items():
            command = [sys.executable, Path(__file__).with_name("contestant.py"), json.dumps(entry)]
            with (flags.out / f"{name}.log").open("w") as log:
                options = {"env": environment(name == "tilehone"), "stdout": log, "stderr": log}
                running[name] = subprocess.Popen([*command, flags.out / f"{name}.json"], **options)
        while True:
            statuses = {name: process.poll() for name, process in running.items()}
            if failed := [name for name, status in statuses.items() if status]:
                sys.exit(f"error: the {failed[0]} engine failed; see {flags.out / failed[0]}.log")
            if None not in statuses.values():
                return {name: json.loads((flags.out / f"{name}.json").read_text()) for name in entries}
            time.sleep(0.2)
    finally:
        for process in running.values():
            process.kill()


def rows(model: str, stock: dict[str, Any], ours: dict[str, Any]) -> list[dict[str, Any]]:
    """The times in milliseconds, as medians, and the memory for weights in GB."""
    pairs = {work: (median(stock["ms"][work]), median(times)) for work, times in ours["ms"].items()}
    pairs["weights"] = (stock["weight_bytes"] / 1e9, ours["weight_bytes"] / 1e9)
    run = {"model": model, "card": ours["card"], "vllm": version("vllm")}
    return [
        run | {"work": work, "stock": f"{theirs:.3f}", "tilehone": f"{mine:.3f}", "ratio": f"{theirs / mine:.3f}"}
        for work, (theirs, mine) in pairs.items()
    ]


def main(flags: argparse.Namespace) -> None:
    flags.out.mkdir(parents=True, exist_ok=True)
    results = run(flags)
    stock, ours = results["stock"], results["tilehone"]
    if not sum(ours.get("calls", {}).values()):
        sys.exit(f"error: tilehone ran no layer; {flags.out}/tilehone.log says why")
    table = rows(flags.model.name, stock, ours)
    with (flags.out / "race.csv").open("w") as file:
        writer = csv.DictWriter(file, table[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(table)
    print((flags.out / "race.csv").read_text(), "calls: ", ours["calls"], sep="")

    for name in ("stock", "tilehone"):
        for work, (steps, kernels) in results[name].get("traces", {}).items():
            shares = breakdown(kernels)
            parts = "; ".join(f"{kind} {us / steps:.0f}" for kind, us in shares.most_common())
            print(f"{name}, {work}: the GPU is busy for {shares.total() / steps:.0f} us: {parts}")
    # Random weights magnify any rounding, so agreement means nothing without vLLM's agreement with itself.
    for name in ("tilehone", "control") if flags.control else ():
        same = [a == b for a, b in zip(stock["likeliest"], results[name]["likeliest"], strict=True)]
        print(f"{name}: the likeliest token is stock's at {mean(same):.1%} of {len(same)} positions")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder from cut.py")
    parser.add_argument("out", type=Path, help="a folder for race.csv, and each engine's log and result")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64], help="the decode batches to time")
    parser.add_argument("--rounds", type=int, default=3, help="the turns that each engine gets")
    parser.add_argument("--cache-gb", type=float, default=4.5, help="each engine's KV cache")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments for vLLM, as JSON")
    parser.add_argument(
        "--control",
        type=json.loads,
        help='arguments that put a third engine on other kernels, such as {"linear_backend": "cutlass"}; '
        "tokens are then compared",
    )
    parser.add_argument("--profile", action="store_true", help="also say where the GPU's time goes")
    main(parser.parse_args())
