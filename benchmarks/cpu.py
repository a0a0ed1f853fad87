"""The CPU kernels against PyTorch on the dequantised weights, with the same threads.

  gemm  `tilehone.linear` from bf16, quantising included, against every way that PyTorch multiplies
  moe   `tilehone.moe` against a loop over the routed experts

Contestants take turns, and each rotates through more weights than the cache holds. A speed-up is PyTorch's best median
over ours. Every contestant's result is checked before it is timed.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import time
import timeit
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

import tilehone

Call = Callable[[], Tensor]
Clock = Callable[[], float]
Linear = Callable[[Tensor], Tensor]

OURS = "tilehone"
N, K = 7168, 3072
MODEL_DIM, INTER_DIM, EXPERTS, TOPK = 2048, 768, 32, 8
COLD_BYTES = 128 << 20
# A turn starts with an untimed call, which also outlasts the spinning of the previous contestant's threads.
TURN_SECONDS = 0.02
# PyTorch's ways that are this much slower than its best, on a small product or in a first turn, run no more.
HOPELESS_IN_TRIAL, HOPELESS = 8.0, 2.0
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def dequantise(codes: Tensor, scales: Tensor) -> Tensor:
    if scales.dtype == torch.float32:
        rows = codes.shape[-2] // scales.shape[-2]
        return codes.float() * scales.repeat_interleave(128, -1).repeat_interleave(rows, -2)
    values = torch.stack([E2M1[(codes & 15).int()], E2M1[(codes >> 4).int()]], -1).flatten(-2)
    return values * torch.exp2(scales.float() - 127).repeat_interleave(32, -1)


def plain(w: Tensor, _: int) -> Linear:
    return partial(functional.linear, weight=w.clone())


def transposed(w: Tensor, _: int) -> Linear:
    return partial(torch.matmul, other=w.t().contiguous())


def prepacked(w: Tensor, tokens: int) -> Linear:
    """oneDNN's own weight layout, as `torch.compile` uses for frozen weights."""
    packed = torch.ops.mkldnn._reorder_linear_weight(w, tokens)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def matrix_vector(w: Tensor, _: int) -> Linear:
    copy = w.clone()
    return lambda x: torch.mv(copy, x[0])[None]


@cache
def torch_ways(tokens: int) -> list[tuple[str, torch.dtype, Callable[[Tensor, int], Linear]]]:
    """The ways to multiply that run on this machine, less those that a small trial shows to be hopeless."""
    ways = [plain, transposed, prepacked] + [matrix_vector] * (tokens == 1)
    rows, seconds, threads = min(tokens, 32), {}, torch.get_num_threads()
    # One thread's own time is steady, even on a busy machine.
    torch.set_num_threads(1)
    for name, way in itertools.product(DTYPES, ways):
        x, w = torch.ones(rows, 1024, dtype=DTYPES[name]), torch.ones(1024, 1024, dtype=DTYPES[name])
        with contextlib.suppress(RuntimeError, AttributeError):
            seconds[name, way] = min(timeit.repeat(partial(way(w, rows), x), timer=time.thread_time, number=1))
    torch.set_num_threads(threads)
    kept = [key for key, trial in seconds.items() if trial < HOPELESS_IN_TRIAL * min(seconds.values())]
    return [(f"{name} {way.__name__}", DTYPES[name], way) for name, way in kept]


def rotate(calls: list[Call]) -> Call:
    cycle = itertools.cycle(calls)
    return lambda: next(cycle)()


def gemm_contestants(tokens: int) -> tuple[dict[str, Call], Tensor]:
    codes, scales = tilehone.quantize(torch.randn(N, K) / K**0.5, "fp8_128x128")
    x, w = torch.randn(tokens, K).bfloat16(), dequantise(codes, scales)
    copies = range(COLD_BYTES // codes.nbytes + 1)
    contestants = {OURS: rotate([partial(tilehone.linear, x, tilehone.pack_linear(codes, scales)) for _ in copies])}
    for name, dtype, way in torch_ways(tokens):
        typed = w.to(dtype)
        copies = range(COLD_BYTES // typed.nbytes + 1)
        contestants[name] = rotate([partial(way(typed, tokens), x.to(dtype)) for _ in copies])
    return contestants, x.float() @ w.t()


def expert_loop(experts: list[tuple[Linear, Linear]], x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """One token's experts, with no sorting or gathering to pay for."""
    out = torch.zeros_like(x)
    for weight, expert in zip(weights[0].tolist(), ids[0].tolist(), strict=True):
        gate_up, down = experts[expert]
        gate, up = gate_up(x).chunk(2, -1)
        out.add_(down(functional.silu(gate) * up), alpha=weight)
    return out


def moe_contestants(weights: str) -> tuple[dict[str, Call], Tensor]:
    scheme = {"fp8": "fp8_128x128", "mxfp4": "mxfp4"}[weights]
    w1, w1_scale = tilehone.quantize(torch.randn(EXPERTS, 2 * INTER_DIM, MODEL_DIM) / MODEL_DIM**0.5, scheme)
    w2, w2_scale = tilehone.quantize(torch.randn(EXPERTS, MODEL_DIM, INTER_DIM) / INTER_DIM**0.5, scheme)
    x, routing_weights = torch.randn(1, MODEL_DIM).bfloat16(), torch.rand(1, TOPK).softmax(-1)
    # Each expert's turn comes once in four calls.
    routings = torch.randperm(EXPERTS, dtype=torch.int32).view(-1, 1, TOPK)
    layers = [tilehone.pack_experts(w1, w2, w1_scale, w2_scale, weights) for _ in range(COLD_BYTES // w1.nbytes + 1)]
    calls = [partial(tilehone.moe, x, layer, routing_weights, ids) for layer in layers for ids in routings]
    contestants = {OURS: rotate(calls)}
    dense = [(dequantise(w1[e], w1_scale[e]), dequantise(w2[e], w2_scale[e])) for e in range(EXPERTS)]
    for name, dtype, way in torch_ways(1):
        experts = [(way(first.to(dtype), 1), way(second.to(dtype), 1)) for first, second in dense]
        loop = partial(expert_loop, experts, x.to(dtype), routing_weights)
        contestants[name] = rotate([partial(loop, ids) for ids in routings])
    exact = [(plain(first, 1), plain(second, 1)) for first, second in dense]
    return contestants, expert_loop(exact, x.float(), routing_weights, routings[0])


def turn(call: Call, clock: Clock) -> list[float]:
    """Microseconds of each of a run of calls."""
    times: list[float] = []
    for _ in ("lead-in", "timed"):
        times.clear()
        while sum(times) < TURN_SECONDS * 1e6:
            start = clock()
            call()
            times.append((clock() - start) * 1e6)
    return times


def race(row: str, contestants: dict[str, Call], want: Tensor, rounds: int, clock: Clock) -> None:
    for name, call in contestants.items():
        # The reference leaves activations unquantised, and 8 bits cost a MoE about 0.05.
        if not (error := float((call().float() - want).norm() / want.norm())) < 0.08:
            raise SystemExit(f"{row}: {name} is wrong, with a relative error of {error:.3f}")
    trial = {name: min(turn(call, clock)) for name, call in contestants.items() if name != OURS}
    times: dict[str, list[float]] = {name: [] for name in trial if trial[name] < HOPELESS * min(trial.values())}
    times[OURS] = []
    for _, name in itertools.product(range(rounds), times):
        times[name] += turn(contestants[name], clock)
    medians = {name: statistics.median(us) for name, us in times.items()}
    ours = medians.pop(OURS)
    peer = min(medians, key=medians.__getitem__)
    by_minima = min(min(times[name]) for name in medians) / min(times[OURS])
    print(f"| {row} | {ours:.0f} | {medians[peer]:.0f} | {peer} | {medians[peer] / ours:.2f}x | {by_minima:.2f}x |")


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--parts", nargs="+", choices=["gemm", "moe"], default=["gemm", "moe"])
    flags.add_argument("--tokens", type=int, nargs="+", default=[1, 512], help="the GEMM's values of M")
    flags.add_argument("--threads", type=int, default=torch.get_num_threads(), help="of both sides")
    flags.add_argument("--rounds", type=int, default=15)
    flags.add_argument(
        "--cpu-time", action="store_true", help="one thread, timed only while it runs: for a busy machine"
    )
    arguments = flags.parse_args()
    clock = time.thread_time if arguments.cpu_time else time.perf_counter
    if arguments.cpu_time:
        arguments.threads = 1
    if min(arguments.threads, arguments.rounds, *arguments.tokens) < 1:
        flags.error("--tokens, --threads and --rounds must be positive")
    os.environ["TILEHONE_THREADS"] = str(arguments.threads)
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(f"torch {torch.__version__} ({torch.backends.cpu.get_cpu_capability()}), {arguments.threads} threads\n")
    print("| Problem | tilehone, us | PyTorch, us | PyTorch's fastest | Speed-up | By minima |")
    print("|---|--:|--:|---|--:|--:|")
    with torch.inference_mode():
        for tokens in arguments.tokens if "gemm" in arguments.parts else []:
            race(f"GEMM {tokens} x {N} x {K}", *gemm_contestants(tokens), arguments.rounds, clock)
        for weights in ["fp8", "mxfp4"] if "moe" in arguments.parts else []:
            row = f"MoE ({MODEL_DIM}, {INTER_DIM}, {EXPERTS}, {TOPK}), 1 token, {weights}"
            race(row, *moe_contestants(weights), arguments.rounds, clock)


if __name__ == "__main__":
    main()
