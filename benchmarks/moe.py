"""Fused MoE: tilehone, Humming and DeepGEMM on Kimi K2.5's and GLM-5.2's experts.

Timed: quantise, gate/up GEMM, SiLU and requantise, down GEMM, weighted sum.
Sorting the tokens by expert is timed for tilehone, and is free for the peers.
"""

import argparse
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

import harness
import timing
from harness import OURS, Table
from moe_contestants import CONTESTANTS, ENTRIES, Bind, Model, Weight
from timing import random_fp8

MODELS = {
    "kimi-mxfp4": Model(7168, 1024, 385, 9, "mxfp4"),
    "glm-fp8": Model(6144, 512, 257, 9, "fp8"),
    "glm-mxfp8": Model(6144, 512, 257, 9, "mxfp8"),
}
TOKENS = [1 << i for i in range(16)]
# Qwen3.5-397B at TP 2, and MiniMax-M2.5 as if in MXFP4.
OTHERS = {
    "qwen-fp8": Model(4096, 512, 513, 11, "fp8"),
    "minimax-mxfp4": Model(3072, 1536, 256, 8, "mxfp4", shared_expert=False),
}
OTHER_TOKENS = [3, 6, 40, 200, 800, 3000, 12000]
MODELS |= OTHERS
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
# The reference leaves activations unquantised, so these include the error of quantising them.
ERROR_LIMITS = {"bf16": 0.01, "fp8": 0.08, "mxfp8": 0.08}
# What a process that compiles a peer's kernels may hold: weights, the peer's copies, and the largest call.
BYTES_PER_PROCESS = 19 << 30


def random_weight(kind: str, experts: int, n: int, k: int) -> Weight:
    def bytes_in(low: int, high: int, width: int) -> Tensor:
        return torch.randint(low, high, (experts, n, width), dtype=torch.uint8, device="cuda")

    if kind == "mxfp4":
        return bytes_in(0, 256, k // 2), bytes_in(118, 121, k // 32)
    if kind == "mxfp8":
        return random_fp8(experts, n, k), bytes_in(112, 115, k // 32)
    return random_fp8(experts, n, k), (torch.rand(experts, n // 128, k // 128, device="cuda") + 0.5) / 1e4


def dequantise(kind: str, weight: Weight, expert: int) -> Tensor:
    q, scale = weight[0][expert], weight[1][expert]
    if kind == "fp8":
        return q.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    if kind == "mxfp4":
        q = torch.tensor(E2M1, device="cuda")[torch.stack([q & 15, q >> 4], -1).flatten(1).long()]
    return q.float() * torch.exp2(scale.float() - 127).repeat_interleave(32, 1)


def route(model: Model, tokens: int) -> tuple[Tensor, Tensor]:
    """Uniform routed experts; a shared one is the last, and takes every token."""
    shared = int(model.shared_expert)
    routed = torch.rand(tokens, model.experts - shared, device="cuda").topk(model.topk - shared).indices
    ids = torch.nn.functional.pad(routed, (0, shared), value=model.experts - 1).int()
    return ids, torch.rand(tokens, model.topk, device="cuda").softmax(-1)


def routings_of(model: Model, tokens: int) -> list[tuple[Tensor, Tensor]]:
    """The routings to rotate through, so that the experts come from memory."""
    return [route(model, tokens) for _ in range(16 if tokens <= 16 else 2)]


def reference(model: Model, w1: Weight, w2: Weight, x: Tensor, ids: Tensor, gains: Tensor) -> Tensor:
    """One token in fp32, activations unquantised."""
    out = torch.zeros(model.hidden, device="cuda")
    for expert, gain in zip(ids.tolist(), gains.tolist(), strict=True):
        gate, up = (dequantise(model.weights, w1, expert) @ x.float()).chunk(2)
        out += gain * dequantise(model.weights, w2, expert) @ (torch.nn.functional.silu(gate) * up)
    return out


def weights_of(model: Model) -> tuple[Weight, Weight]:
    return (
        random_weight(model.weights, model.experts, 2 * model.inter, model.hidden),
        random_weight(model.weights, model.experts, model.hidden, model.inter),
    )


def tokens_of(model: Model, tokens: int) -> Tensor:
    return torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device="cuda")


def entries(model: Model, contestants: Sequence[str]) -> list[tuple[str, str]]:
    return [(name, activations) for name in contestants for activations in ENTRIES[name][model.weights]]


def call_once(model: Model, bind: Bind, tokens: int) -> None:
    bind(tokens_of(model, tokens), *route(model, tokens))()


def compile_kernels(name: str, activations: str, model: Model, sizes: Sequence[int]) -> None:
    bind = CONTESTANTS[name](model, activations, *weights_of(model))
    torch.cuda.empty_cache()
    for tokens in sizes:
        call_once(model, bind, tokens)
        torch.cuda.empty_cache()
    del bind
    torch.cuda.empty_cache()


def measure(
    name: str,
    tokens: int,
    weights: tuple[Weight, Weight],
    binds: Mapping[tuple[str, str], Bind],
    ceilings: tuple[float, float],
) -> list[list[object]]:
    model, (w1, w2), (bandwidth, rate) = MODELS[name], weights, ceilings
    x = tokens_of(model, tokens)
    # Each turn reads well over 1 GB of weights: 16 routings of 9 experts or more, or 2 of most experts.
    routings = routings_of(model, tokens)
    touched = sum(len(ids.unique()) for ids, _ in routings) / len(routings)
    weight_bytes = touched * sum(t[0].nbytes for t in (*w1, *w2))
    flop = 6 * tokens * model.topk * model.hidden * model.inter
    floor = max((weight_bytes + 2 * x.nbytes) / bandwidth, flop / rate)
    calls = {"/".join(entry): [bind(x, *routing) for routing in routings] for entry, bind in binds.items()}
    ids, gains = routings[0]
    want = reference(model, w1, w2, x[-1], ids[-1], gains[-1])
    errors = {entry: timing.relative_error(turn[0]()[-1], want) for entry, turn in calls.items()}
    for turn in calls.values():
        for call in turn[1:]:
            call()  # a peer may compile for each routing's padded size, and cannot do so in a capture
    rows = []
    for entry, us in timing.race(calls, rounds=5).items():
        contestant, activations = entry.split("/")
        ours = contestant == OURS
        if ours and not errors[entry] <= ERROR_LIMITS[activations]:
            harness.fail(f"{name} {entry} at {tokens} tokens: the error is {errors[entry]:.4f}")
        step = harness.step_of(calls[entry][0]) if ours else ""
        host = f"{timing.host_us(calls[entry][0]):.1f}" if tokens == 1 else ""
        cells = [f"{floor:.1f}", f"{us:.1f}", f"{errors[entry]:.4f}", step, host]
        rows.append([name, contestant, activations, tokens, *cells])
    return rows


def run_model(name: str, arguments: argparse.Namespace, table: Table | None, ceilings: tuple[float, float]) -> None:
    """With no table, only compiles tilehone's kernels."""
    model, sizes = MODELS[name], arguments.tokens
    weights = weights_of(model)
    contestants = arguments.contestants if table else [OURS]
    binds = {(who, how): CONTESTANTS[who](model, how, *weights) for who, how in entries(model, contestants)}
    if not arguments.warm:
        with ThreadPoolExecutor() as threads:  # a failure here is met again, and reported, in its row
            for bind, tokens in ((b, t) for (who, _), b in binds.items() if who == OURS for t in sizes):
                threads.submit(call_once, model, bind, tokens)
    if table is None:
        return
    for tokens in sizes:
        with harness.surviving(f"{name} at {tokens} tokens"):
            for row in measure(name, tokens, weights, binds, ceilings):
                table.add([torch.cuda.get_device_name(), *row])


def main() -> None:
    flags = harness.parser(__doc__, CONTESTANTS)
    harness.add_choice(flags, "--models", MODELS)
    arguments = harness.parse(flags)
    offered = [name for name in MODELS if (name in OTHERS) == arguments.others]
    arguments.models = harness.chosen(flags, "--models", arguments.models, offered)
    arguments.tokens = arguments.tokens or (OTHER_TOKENS if arguments.others else TOKENS)
    peers = [name for name in arguments.contestants if name != OURS]
    if peers and not arguments.warm:
        models, sizes = [MODELS[name] for name in arguments.models], arguments.tokens
        jobs = [(*entry, model, sizes) for model in models for entry in entries(model, peers)]
        harness.compile_in_parallel(compile_kernels, jobs, torch.cuda.mem_get_info()[0] // BYTES_PER_PROCESS)
    if arguments.compile_only and OURS not in arguments.contestants:
        return
    header = ["card", "model", "peer", "activations", "token", "floor_us", "us", "err", "step", "host_us"]
    table = None if arguments.compile_only else Table(arguments.out, header)
    ceilings = timing.ceilings()
    for name in arguments.models:
        with harness.surviving(name):
            run_model(name, arguments, table, ceilings)
        torch.cuda.empty_cache()
        harness.progress(name)


if __name__ == "__main__":
    main()
    harness.finish()
