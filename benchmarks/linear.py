"""Linear layers that are not FP8 in 128x128 blocks, against what the engines run them on.

Each part writes OUT_part.csv, and its speed-ups over the fastest peer of each row are printed last.

  bf16          the layers that quantised checkpoints leave in 16 bits: cuBLAS, and vLLM's kernels for few tokens
  channel       FP8 with a scale per channel, from quantised tokens: torch._scaled_mm and vLLM's CUTLASS kernel
  channel_pair  the same from bf16 tokens: vLLM's quantiser and CUTLASS kernel
  batch         latent attention's absorbed projections in bf16: cuBLAS
  batch_fp8     DeepSeek-V4's wo_a in FP8, from bf16 tokens: cuBLAS on bf16 weights, which are twice the bytes
  fp8_32x32     DeepSeek-V4.1's format, from bf16 tokens: tilehone itself, with 128x128 blocks

A peer that cannot be imported is left out, and named.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import Tensor

import harness
import linear_contestants as contestants
import tilehone
import timing
from harness import OURS, Table
from linear_contestants import Contestant
from score import LINEAR_BANDS, band_of
from tilehone import PackedLinear
from timing import Call

Shape = tuple[int, ...]


class Part(NamedTuple):
    weights: str
    layers: Mapping[str, Shape]
    tokens: Sequence[int]
    peers: Mapping[str, Contestant]
    is_quantised: bool = False
    """Whether the tokens arrive as FP8."""


BF16_LAYERS = {
    "kimi fused_qkv_a": (2112, 7168),
    "kimi q_b, tp8": (1536, 1536),
    "kimi o_proj, tp8": (7168, 1024),
    "kimi shared gate_up, tp8": (512, 7168),
    "kimi shared down, tp8": (7168, 256),
    "kimi router": (384, 7168),
    "kimi lm_head, tp8": (20480, 7168),
    "glm router": (256, 6144),
    "v4 compressor": (2048, 7168),
    "gpt-oss qkv": (5120, 2880),
    "gpt-oss o_proj": (2880, 4096),
}
CHANNEL_LAYERS = {
    "llama-70b qkv, tp4": (2560, 8192),
    "llama-70b o_proj, tp4": (8192, 2048),
    "llama-70b gate_up, tp4": (14336, 8192),
    "llama-70b down, tp4": (8192, 7168),
    "llama-8b qkv": (6144, 4096),
    "llama-8b down": (4096, 14336),
}
ABSORBED_LAYERS = {
    "kimi w_uk, tp8": (8, 512, 128),
    "kimi w_uv, tp8": (8, 128, 512),
    "kimi w_uk": (64, 512, 128),
    "kimi w_uv": (64, 128, 512),
}
WO_A_LAYERS = {"v4 wo_a": (16, 1024, 4096), "v4 wo_a, tp8": (2, 1024, 4096)}
V4_LAYERS = {"v4 q_b, tp8": (8192, 1536), "v4 wo_b, tp8": (7168, 2048), "v4 shared gate_up": (6144, 7168)}
FEW, MANY = [1, 2, 4, 8, 16, 32, 64], [128, 256, 1024, 4096]
SMALL_KERNELS = {"vllm_fused_a": contestants.vllm_fused_a, "vllm_router": contestants.vllm_router}
CUTLASS = {"vllm_cutlass": contestants.vllm_cutlass}
PARTS = {
    "bf16": Part("bf16", BF16_LAYERS, FEW + MANY, {"cublas": contestants.cublas, **SMALL_KERNELS}),
    "channel": Part("fp8_channel", CHANNEL_LAYERS, FEW + MANY, {"scaled_mm": contestants.scaled_mm, **CUTLASS}, True),
    "channel_pair": Part("fp8_channel", CHANNEL_LAYERS, [1, 8, 16, 64, 4096], CUTLASS),
    "batch": Part("bf16", ABSORBED_LAYERS, [1, 8, 16, 64, 256], {"cublas": contestants.cublas_batch}),
    "batch_fp8": Part("fp8", WO_A_LAYERS, [1, 8, 16, 64, 256, 4096], {"cublas": contestants.cublas_batch}),
    "fp8_32x32": Part("fp8_32x32", V4_LAYERS, [1, 8, 16, 64, 256, 4096], {"fp8": contestants.ours_as_fp8}),
}
# Calls rotate through this many bytes of weights, so that none finds its own in L2, or else through this many copies.
COLD_BYTES, MOST_COPIES = 1 << 30, 300
# Where the tensor cores are the limit, a turn lasts about this long, however far the rotation gets.
TURN_US = 1000
ERROR_LIMIT = 0.003


def random_layer(weights: str, shape: Shape) -> tuple[PackedLinear, Tensor]:
    """A layer, and the values of its weights."""
    if weights == "bf16":
        w = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        return tilehone.pack_linear(w, weights="bf16"), w.float()
    height, width = {"fp8": (128, 128), "fp8_channel": (1, shape[-1]), "fp8_32x32": (32, 32)}[weights]
    w, scale_shape = timing.random_fp8(*shape), (*shape[:-2], shape[-2] // height, shape[-1] // width)
    if weights == "fp8_32x32":
        scale = torch.randint(119, 122, scale_shape, dtype=torch.uint8, device="cuda")
        factors = torch.exp2(scale.float() - 127)
    else:
        scale = factors = (torch.rand(scale_shape, device="cuda") + 0.5) / 150
    values = w.float() * factors.repeat_interleave(height, -2).repeat_interleave(width, -1)
    return tilehone.pack_linear(w, scale, weights=weights), values


def random_tokens(part: Part, shape: Shape, m: int) -> tuple[Tensor, Tensor | None, Tensor]:
    """Tokens, their scales, and their values. Any FP8 quantiser keeps them exactly, so all contestants get the same."""
    size = (m, *shape[:-2], shape[-1])
    if part.weights == "bf16":
        values = torch.randn(size, dtype=torch.bfloat16, device="cuda").float()
        return values.bfloat16(), None, values
    codes = timing.random_fp8(*size).float()
    codes[..., ::128] = 448
    if not part.is_quantised:
        return (codes / 128).bfloat16(), None, codes / 128
    scale = (torch.rand(m, 1, device="cuda") + 0.5) / 150
    return codes.to(torch.float8_e4m3fn), scale, codes * scale


def cold_copies(layer: PackedLinear) -> list[PackedLinear]:
    def clone() -> PackedLinear:
        scale = None if layer.scale is None else layer.scale.clone()
        return dataclasses.replace(layer, weight=layer.weight.clone(), scale=scale)

    return [clone() for _ in range(min(MOST_COPIES, max(4, COLD_BYTES // layer.nbytes)))]


def compile_kernels(_: str, shape: Shape, name: str, tokens: Sequence[int]) -> None:
    part = PARTS[name]
    layer = random_layer(part.weights, shape)[0]
    for m in tokens:
        x, x_scale, _values = random_tokens(part, shape, m)
        tilehone.linear(x, layer, x_scale)


def importable(part: Part, wanted: Sequence[str]) -> dict[str, Contestant]:
    """tilehone, and those of the part's peers that are wanted and installed."""
    shape = (*next(iter(part.layers.values()))[:-2], 128, 128)
    layer, (x, x_scale, _) = random_layer(part.weights, shape)[0], random_tokens(part, shape, 1)
    found: dict[str, Contestant] = {OURS: contestants.ours}
    for name in (name for name in part.peers if name in wanted):
        try:
            part.peers[name]([layer], x, x_scale)
            found[name] = part.peers[name]
        except ImportError as error:
            harness.progress(f"{name} is left out: {error}")
    return found


def measure(
    rotations: Mapping[str, Sequence[Call]], want: Tensor, count: int, row: str
) -> dict[str, tuple[float, float]]:
    """The time and the error of each contestant that applies, over `count` calls. `want` is the result's last rows."""
    calls, errors = {}, {}
    for name, rotation in rotations.items():
        if rotation:
            with harness.surviving(f"{name} on {row}"):
                errors[name] = timing.relative_error(rotation[-1]()[-len(want) :], want)
                calls[name] = [rotation[i % len(rotation)] for i in range(count)]
    if not errors[OURS] <= ERROR_LIMIT:
        harness.fail(f"{row}: tilehone's error is {errors[OURS]:.4f}")
    return {name: (us, errors[name]) for name, us in timing.race(calls, rounds=5).items()}


def run_part(part: Part, wanted: Sequence[str], path: Path, ceilings: tuple[float, float]) -> list[str]:
    """Races every row, writes them to `path`, and returns a line for each band."""
    entrants, (bandwidth, rate) = importable(part, wanted), ceilings
    columns = [f"{name}_{column}" for name in entrants for column in ("us", "err")]
    table = Table(path, ["card", "layer", "B", "M", "N", "K", "floor_us", *columns, "step"])
    ratios = defaultdict(list)
    for title, shape in part.layers.items():
        layer, w = random_layer(part.weights, shape)
        copies, (batch, n, k), size = cold_copies(layer), (1, *shape)[-3:], layer.weight.element_size()
        for m in part.tokens:
            with harness.surviving(row := f"{title} at M={m}"):
                x, x_scale, values = random_tokens(part, shape, m)
                want = torch.einsum("m...k,...nk->m...n", values[-64:], w)
                memory_us = (layer.weight.nbytes + x.nbytes + 2 * m * batch * n) / bandwidth
                math_us = 2 * m * batch * n * k * size / rate
                count = max(4, min(MOST_COPIES, math.ceil(TURN_US / math_us))) if math_us > memory_us else len(copies)
                rotations = {name: bind(copies, x, x_scale) for name, bind in entrants.items()}
                results = measure(rotations, want, count, row)
                cells = {name: (f"{us:.2f}", f"{error:.4f}") for name, (us, error) in results.items()}
                timed = [cell for name in entrants for cell in cells.get(name, ("", ""))]
                floor, step = f"{max(memory_us, math_us):.2f}", harness.step_of(rotations[OURS][0])
                table.add([torch.cuda.get_device_name(), title, batch, m, n, k, floor, *timed, step])
                ours = results.pop(OURS)[0]
                if results:
                    ratios[band_of(m, LINEAR_BANDS)].append((min(results.values())[0] / ours, row))
    return [
        f"{band:8} {geometric_mean(ratio for ratio, _ in rows):.2f}x over {len(rows)} rows; "
        f"worst {min(rows)[0]:.2f}x, {min(rows)[1]}"
        for band, rows in ratios.items()
    ]


def main() -> None:
    flags = harness.parser(__doc__, dict.fromkeys(name for part in PARTS.values() for name in part.peers))
    harness.add_choice(flags, "--parts", PARTS)
    arguments = harness.parse(flags)
    if arguments.others:
        flags.error("this race has only one set of layers")
    parts = {name: PARTS[name]._replace(tokens=arguments.tokens or PARTS[name].tokens) for name in arguments.parts}
    if not arguments.warm:
        jobs = [(OURS, shape, name, part.tokens) for name, part in parts.items() for shape in part.layers.values()]
        harness.compile_in_parallel(compile_kernels, jobs, 1)
    if arguments.compile_only:
        return
    ceilings, out, summary = timing.ceilings(), arguments.out, []
    for name, part in parts.items():
        with harness.surviving(name):
            bands = run_part(part, arguments.contestants, out.with_stem(f"{out.stem}_{name}"), ceilings)
            summary += [f"{name:12} {line}" for line in bands]
        harness.progress(name)
    print("\n".join(summary), flush=True)


if __name__ == "__main__":
    main()
    harness.finish()
