"""Where the time goes: `ncu`'s counters for single launches, then the SM clock and power while each call repeats."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch

import gemm
import gemm_contestants
import linear
import linear_contestants
import moe_contestants
import moe_models
import timing
from timing import Call

N, K, ROWS = 6144, 7168, [128, 256, 512, 4096]
BF16_GEMMS = [(1, 2112, 7168), (64, 5120, 2880)]
MOES = [("glm-fp8", "fp8", 32768), ("kimi-mxfp4", "mxfp8", 8192), ("kimi-mxfp4", "bf16", 4)]
MOES += [(name, "bf16", tokens) for name in ("kimi-int4", "kimi-int4-ep8") for tokens in (64, 512)]
BUSY = ["sm__pipe_tensor_cycles_active", "dram__throughput", "lts__throughput"]
METRICS = ",".join(["gpu__time_duration.sum", *(f"{unit}.avg.pct_of_peak_sustained_elapsed" for unit in BUSY)])
NCU = ["ncu", "--profile-from-start", "off", "--clock-control", "none", "--csv", "--metrics", METRICS]
# The power reading is a mean over the last second.
READ_CLOCK = "sleep 1.5; nvidia-smi --query-gpu=clocks.sm,power.draw,power.limit --format=csv,noheader"


def gemm_calls(m: int) -> list[Call]:
    bind = gemm_contestants.ours(*gemm.operand(N, K, N // 128), gemm.cold_copies(N, K))
    return bind(*gemm.operand(m, K, m))


def bf16_calls(m: int, n: int, k: int) -> list[Call]:
    x, x_scale, _ = linear.random_tokens(linear.PARTS["bf16"], (n, k), m)
    return linear_contestants.ours(linear.cold_copies(linear.random_layer("bf16", (n, k))[0]), x, x_scale)


def moe_calls(name: str, activations: str, tokens: int) -> list[Call]:
    model = moe_models.MODELS[name]
    layer, x = (
        moe_contestants.ours(model, activations, *moe_models.weights_of(model)),
        moe_models.tokens_of(model, tokens),
    )
    return [layer(x, *routing) for routing in moe_models.routings_of(model, tokens)]


def cases(only: str) -> Iterator[tuple[str, list[Call]]]:
    """Those with `only` in their names, each with a rotation of weights or routings, as in the races."""
    makers = {f"GEMM {m}x{N}x{K}": partial(gemm_calls, m) for m in ROWS}
    makers |= {"bf16 GEMM {}x{}x{}".format(*sizes): partial(bf16_calls, *sizes) for sizes in BF16_GEMMS}
    makers |= {"{0} with {2} {1} tokens".format(*moe): partial(moe_calls, *moe) for moe in MOES}
    if not any(only in name for name in makers):
        sys.exit(f"no case has {only!r} in its name; they are: {', '.join(makers)}")
    return ((name, make()) for name, make in makers.items() if only in name)


def launch_once(only: str) -> None:
    for name, calls in cases(only):
        calls[0]()
        torch.cuda.synchronize()
        print(f"profiling {name}", flush=True)
        with torch.cuda.profiler.profile():
            calls[0]()
            torch.cuda.synchronize()


def repeat(only: str) -> None:
    for name, calls in cases(only):
        graph = timing.capture(calls)
        with subprocess.Popen(READ_CLOCK, shell=True, stdout=subprocess.PIPE, text=True) as reader:
            while reader.poll() is None:
                timing.replay_us(graph, replays=8)
            print(f"{name}: {reader.communicate()[0].strip()}", flush=True)


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--once", action="store_true", help="only make each call once, for a profiler")
    flags.add_argument("--only", default="", metavar="TEXT", help="only the cases with this in their names")
    arguments = flags.parse_args()
    if arguments.once:
        launch_once(arguments.only)
    else:
        subprocess.run([*NCU, sys.executable, __file__, "--once", "--only", arguments.only], check=True)
        repeat(arguments.only)
