"""FP8 block-scale GEMM: tilehone, cuBLASLt, DeepGEMM and Humming on DeepSeek-V4's and GLM-5.2's shapes.

Each part writes its own file:

  race       OUT.csv            every M, from quantised activations, contestants in turn
  pair       OUT_pair.csv       M 1-64, from bf16: tilehone against a Triton quantiser and DeepGEMM, and FlashInfer
  sustained  OUT_sustained.csv  M = 4096, each contestant alone, at the clock that it can hold
  host       OUT_host.csv       the host time of a hot eager call at M = 1

With --others there is only the race, on other models' layers, at M between the powers of two.
"""

import argparse
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

import harness
import tilehone
import timing
from gemm_contestants import CONTESTANTS, FROM_CODES, QUANTISING, Bind, column_major
from harness import OURS, Table
from timing import Call

DSV4 = [(6144, 7168), (65536, 1536), (7168, 3072), (7168, 7168)]
GLM = [(6144, 3072), (6144, 4096), (6144, 6144), (7168, 512)]
SHAPES = {shape: [1 << i for i in range(15 if shape in DSV4 else 16)] for shape in DSV4 + GLM}
# Layers of Qwen3-235B, Qwen3-32B, Llama 3.3 70B and MiniMax-M2.5, at TP 1 and 4.
OTHERS = [(2304, 4096), (10240, 5120), (5120, 6400), (14336, 8192), (8192, 2048), (8192, 3072)]
SHAPES |= {shape: [3, 12, 40, 100, 200, 400, 800, 1500, 3000, 6000] for shape in OTHERS}
PARTS = ["race", "pair", "sustained", "host"]
PAIR_MAX_M = 64
SUSTAINED_M = 4096
# Calls rotate through this many bytes of weights, so that none finds its weights in L2.
COLD_BYTES = 1 << 30
# From this M the tensor cores are the limit, and a turn lasts about this long, however far the rotation gets.
COMPUTE_BOUND_M, TURN_US = 2048, 2000
ERROR_LIMIT = 0.003


def operand(rows: int, k: int, scale_rows: int) -> tuple[Tensor, Tensor]:
    return timing.random_fp8(rows, k), (torch.rand(scale_rows, k // 128, device="cuda") + 0.5) / 150


def activations(part: str, m: int, k: int) -> tuple[Tensor, Tensor | None]:
    return (torch.randn(m, k, dtype=torch.bfloat16, device="cuda"), None) if part == "pair" else operand(m, k, m)


def dequantised_rows(x: Tensor, x_scale: Tensor | None, rows: slice) -> Tensor:
    groups = x[rows].float().unflatten(1, (-1, 128))
    if x_scale is None:
        # On a GPU, dividing by a Python number multiplies by its reciprocal, which flips the ties that bf16 is full of.
        scale = groups.abs().amax(2, keepdim=True) / groups.new_full((1,), 448)
        return ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(1)
    return (groups * x_scale[rows, :, None]).flatten(1)


def rows_of(arguments: argparse.Namespace, shape: tuple[int, int]) -> list[tuple[str, int]]:
    ms = arguments.tokens or SHAPES[shape]
    parts = {"race": ms, "pair": [m for m in ms if m <= PAIR_MAX_M], "sustained": [SUSTAINED_M]}
    return [(part, m) for part, sizes in parts.items() if part in arguments.parts for m in sizes]


def entrants(part: str, contestants: Sequence[str]) -> list[str]:
    return [name for name in contestants if name in (QUANTISING if part == "pair" else FROM_CODES)]


def compile_kernels(name: str, n: int, k: int, rows: Sequence[tuple[str, int]]) -> None:
    bind = CONTESTANTS[name](*operand(n, k, n // 128), 1)
    for part, m in rows:
        if entrants(part, [name]):
            bind(*activations(part, m, k))[0]()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def cold_copies(n: int, k: int) -> int:
    """How many copies of a weight to rotate through, so that each comes from memory."""
    return max(4, math.ceil(COLD_BYTES / (n * k)))


def calls_per_turn(m: int, floor: float, copies: int) -> int:
    if m >= COMPUTE_BOUND_M:
        return max(4, round(TURN_US / floor))
    return max(copies, 32 if floor < 100 else 4)


def measure(part: str, m: int, w: Tensor, binds: Mapping[str, Bind], floor: float) -> list[object]:
    """The columns after `floor_us`. `w` is dequantised."""
    x, x_scale = activations(part, m, w.shape[1])
    rows = slice(max(0, m - 64), m)
    want = dequantised_rows(x, x_scale, rows) @ w.t()
    calls, errors = {}, {}
    for name, bind in binds.items():
        rotation = bind(x, x_scale)
        count = calls_per_turn(m, floor, len(rotation))
        calls[name] = [rotation[i % len(rotation)] for i in range(count)]
        errors[name] = timing.relative_error(rotation[-1]()[rows], want)
    if not errors.get(OURS, 0) <= ERROR_LIMIT:
        harness.fail(f"{part} {m}x{w.shape[0]}x{w.shape[1]}: tilehone's error is {errors[OURS]:.4f}")
    us = timing.sustained(calls) if part == "sustained" else timing.race(calls)
    step = harness.step_of(calls[OURS][0]) if OURS in calls else ""
    return [*(cell for name in calls for cell in (f"{us[name]:.2f}", f"{errors[name]:.4f}")), step]


def host_times(contestants: Sequence[str], add: Callable[[Sequence[object]], None]) -> None:
    n, k = DSV4[2]
    (w, w_scale), (x, x_scale) = operand(n, k, n // 128), operand(1, k, 1)
    binds = {name: CONTESTANTS[name](w, w_scale, 1) for name in contestants}
    calls: dict[str, Call] = {name: bind(x, x_scale)[0] for name, bind in binds.items()}
    if OURS in binds:
        calls["tilehone from bf16"] = binds[OURS](*activations("pair", 1, k))[0]
        calls["tilehone gemm_a8w8_blockscale"] = partial(tilehone.gemm_a8w8_blockscale, x, w, x_scale, w_scale)
        calls["tilehone gemm_a8w8_blockscale_bpreshuffle"] = partial(
            tilehone.gemm_a8w8_blockscale_bpreshuffle, x, tilehone.shuffle_weight(w), column_major(x_scale)[:1], w_scale
        )
    for name, call in calls.items():
        us = timing.host_us(call)
        harness.progress(f"host time of {name}: {us:.1f} us")
        add([name, 1, n, k, f"{us:.1f}"])


def main() -> None:
    flags = harness.parser(__doc__, CONTESTANTS)
    harness.add_choice(flags, "--parts", PARTS)
    harness.add_choice(flags, "--shapes", (f"{n}x{k}" for n, k in SHAPES))
    arguments = harness.parse(flags)
    if arguments.others:
        arguments.parts = ["race"]
    offered = OTHERS if arguments.others else DSV4 + GLM
    names = harness.chosen(flags, "--shapes", arguments.shapes, (f"{n}x{k}" for n, k in offered))
    shapes = [(n, k) for n, k in offered if f"{n}x{k}" in names and rows_of(arguments, (n, k))]
    if not arguments.warm:
        compiled = [name for name in arguments.contestants if name != "cublaslt"]
        jobs = [(name, *shape, rows_of(arguments, shape)) for name in compiled for shape in shapes]
        harness.compile_in_parallel(compile_kernels, jobs, min(16, len(os.sched_getaffinity(0))))
    if arguments.compile_only:
        return

    card, out = torch.cuda.get_device_name(), arguments.out
    tables = {}
    for part in arguments.parts:
        results = [f"{name}_{column}" for name in entrants(part, arguments.contestants) for column in ("us", "err")]
        header = ["call", "M", "N", "K", "host_us"] if part == "host" else ["M", "N", "K", "floor_us", *results, "step"]
        tables[part] = Table(out if part == "race" else out.with_stem(f"{out.stem}_{part}"), ["card", *header])
    if "host" in tables:
        with harness.surviving("host time"):
            host_times(entrants("host", arguments.contestants), lambda row: tables["host"].add([card, *row]))

    bandwidth, rate = timing.ceilings()
    for n, k in shapes:
        w, w_scale = operand(n, k, n // 128)
        copies = cold_copies(n, k)
        binds = {name: CONTESTANTS[name](w, w_scale, copies) for name in arguments.contestants}
        values = w.float() * w_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        for part, m in rows_of(arguments, (n, k)):
            floor = max((n * k + m * k + 2 * m * n) / bandwidth, 2 * m * n * k / rate)
            with harness.surviving(f"{part} {m}x{n}x{k}"):
                results = measure(part, m, values, {name: binds[name] for name in entrants(part, binds)}, floor)
                tables[part].add([card, m, n, k, f"{floor:.2f}", *results])
        harness.progress(f"N={n} K={k}")
        del binds


if __name__ == "__main__":
    main()
    harness.finish()
