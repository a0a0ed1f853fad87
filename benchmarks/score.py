"""tilehone's speed-up over the fastest peer of each row, as a geometric mean per band of M."""

import argparse
import csv
import signal
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

OURS = "tilehone"
GEMM_BANDS = {"M 1-64": 64, "M 128-1024": 1024, "M 2048+": 1 << 30}
LINEAR_BANDS = {"M 1-8": 8, "M 16-64": 64, "M 128+": 1 << 30}
MOE_BANDS = {"tokens 1-8": 8, "tokens 16-1024": 1024, "tokens 2048+": 1 << 30}

# Workload, band and row.
Key = tuple[str, str, str]


def band_of(size: int, bands: dict[str, int]) -> str:
    return next(name for name, last in bands.items() if size <= last)


def read_times(path: Path, ours: bool) -> dict[Key, float]:
    """The best time of each row, ours or the peers'. MoE activations compete within a class: 16-bit, or narrower."""
    best: dict[Key, float] = {}
    for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()):
        if "floor_us" not in row:
            break
        size, bands = (int(row["M"]), GEMM_BANDS) if "M" in row else (int(row["token"]), MOE_BANDS)
        band = band_of(size, bands)
        if "M" in row:
            key = ("gemm", band, f"{size}x{row['N']}x{row['K']}")
            timed = [(name[:-3], us) for name, us in row.items() if name.endswith("_us") and name != "floor_us"]
        else:
            key = (f"{row['model']} {'a16' if row['activations'] == 'bf16' else 'a8'}", band, f"{size} tokens")
            timed = [(row["peer"], row["us"])]
        for name, us in timed:
            if (name == OURS) == ours:
                best[key] = min(float(us), best.get(key, float("inf")))
    return best


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("results", type=Path, nargs="+", help="what gemm.py or moe.py wrote")
    flags.add_argument("--peers", type=Path, help="take the peers' times from this other run: a rough guide only")
    arguments = flags.parse_args()
    for path in arguments.results:
        ours, peers = read_times(path, True), read_times(arguments.peers or path, False)
        bands = defaultdict(list)
        for key in ours:
            if key in peers:
                bands[key[:2]].append((peers[key] / ours[key], key[2]))
        print(path if bands else f"{path}: no row has both tilehone and a peer")
        for (workload, band), rows in bands.items():
            mean, (worst, where) = geometric_mean(ratio for ratio, _ in rows), min(rows)
            print(f"  {workload:16} {band:15} {mean:.2f}x over {len(rows)} rows; worst {worst:.2f}x at {where}")


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    main()
