"""Fused MoE: tilehone against Humming, DeepGEMM, Marlin and vLLM's Triton kernels, on published models' experts.

Timed: quantise, gate/up GEMM, SiLU and requantise, down GEMM, weighted sum.
Sorting the tokens by expert is timed for tilehone, Marlin and Triton, and is free for Humming and DeepGEMM.
"""

import argparse
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

import harness
import timing
from harness import OURS, Table
from moe_contestants import CONTESTANTS, ENTRIES, Bind
from moe_models import MODELS, OTHERS, Model, Weight, reference, route, routings_of, tokens_of, weights_of

TOKENS = [1 << i for i in range(16)]
OTHER_TOKENS = [3, 6, 40, 200, 800, 3000, 12000]
# The reference leaves activations unquantised, so these include the error of quantising them.
ERROR_LIMITS = {"bf16": 0.01, "fp8": 0.08, "mxfp8": 0.08}


def entries(model: Model, contestants: Sequence[str]) -> list[tuple[str, str]]:
    return [(name, activations) for name in contestants for activations in ENTRIES[name].get(model.weights, [])]


def bytes_to_compile(model: Model, tokens: int) -> int:
    """What a process that compiles a peer's kernels may hold: weights, the peer's copies, and the largest call."""
    weights = 3 * model.experts * model.hidden * model.inter
    return 3 * weights + 3 * tokens * model.topk * model.hidden + (2 << 30)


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
    skewed: bool,
) -> list[list[object]]:
    model, (w1, w2), (bandwidth, rate) = MODELS[name], weights, ceilings
    x = tokens_of(model, tokens)
    routings = routings_of(model, tokens, skewed)
    local = [ids[ids < model.experts] for ids, _ in routings]
    touched = sum(len(ids.unique()) for ids in local) / len(routings)
    weight_bytes = touched * sum(t[0].nbytes for t in (*w1, *w2))
    flop = 6 * sum(map(len, local)) / len(routings) * model.hidden * model.inter
    floor = max((weight_bytes + 2 * x.nbytes) / bandwidth, flop / rate)
    calls = {"/".join(entry): [bind(x, *routing) for routing in routings] for entry, bind in binds.items()}
    # The token that is checked is the last one with a local expert.
    which = next(index for index, ids in enumerate(local) if len(ids))
    ids, gains = routings[which]
    token = int((ids < model.experts).any(1).nonzero().max())
    want = reference(model, w1, w2, x[token], ids[token], gains[token])
    errors = {entry: timing.relative_error(turn[which]()[token], want) for entry, turn in calls.items()}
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
        rows.append([name + "-skewed" * skewed, contestant, activations, tokens, *cells])
    return rows


def run_model(name: str, arguments: argparse.Namespace, table: Table | None, ceilings: tuple[float, float]) -> None:
    """With no table, only compiles tilehone's kernels."""
    model, sizes = MODELS[name], arguments.tokens
    weights = weights_of(model)
    contestants = arguments.contestants if table else [OURS]
    binds = {}
    for who, how in entries(model, contestants):
        with harness.surviving(f"{name}, loading {who}"):
            binds[who, how] = CONTESTANTS[who](model, how, *weights)
    if not arguments.warm:
        with ThreadPoolExecutor() as threads:  # a failure here is met again, and reported, in its row
            for bind, tokens in ((b, t) for (who, _), b in binds.items() if who == OURS for t in sizes):
                threads.submit(call_once, model, bind, tokens)
    if table is None:
        return
    for skewed, tokens in itertools.product([False, True] if name in arguments.skewed else [False], sizes):
        with harness.surviving(f"{name} at {tokens} tokens"):
            for row in measure(name, tokens, weights, binds, ceilings, skewed):
                table.add([torch.cuda.get_device_name(), *row])


def main() -> None:
    flags = harness.parser(__doc__, CONTESTANTS)
    harness.add_choice(flags, "--models", MODELS)
    flags.add_argument("--skewed", nargs="+", default=[], choices=MODELS, help="race these on skewed routing too")
    arguments = harness.parse(flags)
    offered = [name for name in MODELS if (name in OTHERS) == arguments.others]
    arguments.models = harness.chosen(flags, "--models", arguments.models, offered)
    arguments.tokens = arguments.tokens or (OTHER_TOKENS if arguments.others else TOKENS)
    peers = [name for name in arguments.contestants if name != OURS]
    if peers and not arguments.warm:
        models, sizes = [MODELS[name] for name in arguments.models], arguments.tokens
        jobs = [(*entry, model, sizes) for model in models for entry in entries(model, peers)]
        needed = max(bytes_to_compile(model, max(sizes)) for model in models)
        harness.compile_in_parallel(compile_kernels, jobs, torch.cuda.mem_get_info()[0] // needed)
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
