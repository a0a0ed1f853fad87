"""Where the time goes: `ncu`'s counters for single launches, then the SM clock and power while each call repeats."""

import argparse
import subprocess
import sys
from collections.abc import Iterator

import torch

import gemm
import gemm_contestants
import moe_contestants
import moe_models
import timing
from timing import Call

N, K, ROWS = 6144, 7168, [128, 256, 512, 4096]
MOES = [("glm-fp8", "fp8", 32768), ("kimi-mxfp4", "mxfp8", 8192), ("kimi-mxfp4", "bf16", 4)]
BUSY = ["sm__pipe_tensor_cycles_active", "dram__throughput", "lts__throughput"]
METRICS = ",".join(["gpu__time_duration.sum", *(f"{unit}.avg.pct_of_peak_sustained_elapsed" for unit in BUSY)])
NCU = ["ncu", "--profile-from-start", "off", "--clock-control", "none", "--csv", "--metrics", METRICS]
# The power reading is a mean over the last second.
READ_CLOCK = "sleep 1.5; nvidia-smi --query-gpu=clocks.sm,power.draw,power.limit --format=csv,noheader"


def cases() -> Iterator[tuple[str, list[Call]]]:
    """Each with a rotation of weights or routings, as in the races."""
    bind = gemm_contestants.ours(*gemm.operand(N, K, N // 128), gemm.cold_copies(N, K))
    for m in ROWS:
        yield f"GEMM {m}x{N}x{K}", bind(*gemm.operand(m, K, m))
    for name, activations, tokens in MOES:
        model = moe_models.MODELS[name]
        layer, x = (
            moe_contestants.ours(model, activations, *moe_models.weights_of(model)),
            moe_models.tokens_of(model, tokens),
        )
        calls = [layer(x, *routing) for routing in moe_models.routings_of(model, tokens)]
        yield f"{name} with {tokens} {activations} tokens", calls


def launch_once() -> None:
    for name, calls in cases():
        calls[0]()
        torch.cuda.synchronize()
        print(f"profiling {name}", flush=True)
        with torch.cuda.profiler.profile():
            calls[0]()
            torch.cuda.synchronize()


def repeat() -> None:
    for name, calls in cases():
        graph = timing.capture(calls)
        with subprocess.Popen(READ_CLOCK, shell=True, stdout=subprocess.PIPE, text=True) as reader:
            while reader.poll() is None:
                timing.replay_us(graph, replays=8)
            print(f"{name}: {reader.communicate()[0].strip()}", flush=True)


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--once", action="store_true", help="only make each call once, for a profiler")
    if flags.parse_args().once:
        launch_once()
    else:
        subprocess.run([*NCU, sys.executable, __file__, "--once"], check=True)
        repeat()
