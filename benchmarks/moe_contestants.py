"""Each library's fused MoE, from bf16 tokens to the bf16 result. The peers are chained as vLLM chains them.

A contestant prepares the weights, and then binds the tokens and their routing; only the call that this gives is timed.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

import tilehone
from timing import Call

Weight = tuple[Tensor, Tensor]
Bind = Callable[[Tensor, Tensor, Tensor], Call]


class Model(NamedTuple):
    hidden: int
    inter: int
    experts: int
    topk: int
    weights: str
    shared_expert: bool = True


# The activation formats that each contestant runs, by weight format.
ENTRIES = {
    "tilehone": {"fp8": ["fp8"], "mxfp4": ["mxfp8", "bf16"], "mxfp8": ["mxfp8", "bf16"]},
    "humming": {"fp8": ["fp8_1x128"], "mxfp4": ["bf16", "fp8_token", "fp8_1x128"], "mxfp8": ["bf16", "fp8_token"]},
    "deepgemm": {"fp8": ["fp8_1x128"], "mxfp4": [], "mxfp8": []},
}
HUMMING_INPUTS = {
    "bf16": None,
    "fp8_token": {"dtype": "float8e4m3"},
    "fp8_1x128": {"dtype": "float8e4m3", "group_size": 128},
}


def ours(model: Model, activations: str, w1: Weight, w2: Weight) -> Bind:
    packed = tilehone.pack_experts(w1[0], w2[0], w1[1], w2[1], model.weights)
    return lambda x, ids, gains: partial(tilehone.moe, x, packed, gains, ids, activations)


@triton.jit
def weighted_sum(rows, places, gains, out, HIDDEN: tl.constexpr, TOPK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for slot in tl.static_range(TOPK):
        row = tl.load(places + token * TOPK + slot)
        total += tl.load(rows + row * HIDDEN + columns).to(tl.float32) * tl.load(gains + token * TOPK + slot)
    tl.store(out + token * HIDDEN + columns, total.to(tl.bfloat16))


def combine(model: Model, rows: Tensor, places: Tensor, gains: Tensor) -> Tensor:
    out = rows.new_empty(len(gains), model.hidden)
    weighted_sum[len(gains), model.hidden // 1024](rows, places, gains, out, model.hidden, model.topk)
    return out


@triton.jit
def quantise_rows(source, places, q, scales, rows, WIDTH: tl.constexpr, COPIES: tl.constexpr, GATED: tl.constexpr):
    """1x128 FP8. Plain: a token goes to its COPIES places. Gated: SiLU of a place's row, in place."""
    index = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * 4 + tl.arange(0, 4)
    columns = groups[:, None] * 128 + tl.arange(0, 128)[None, :]
    if GATED:
        at = source + tl.load(places + index) * 2 * WIDTH + columns
        gate = tl.load(at).to(tl.float32)
        x = gate * tl.sigmoid(gate) * tl.load(at + WIDTH).to(tl.float32)
    else:
        x = tl.load(source + index * WIDTH + columns).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-10) / 448
    y = (x * (1 / scale)[:, None]).to(tl.float8e4nv)
    for copy in tl.static_range(COPIES):
        row = tl.load(places + index * COPIES + copy)
        tl.store(q + row * WIDTH + columns, y)
        tl.store(scales + groups.to(tl.int64) * rows + row, scale)


def deepgemm(model: Model, activations: str, w1: Weight, w2: Weight) -> Bind:
    import deep_gemm

    deep_gemm.set_pdl(True)

    def bind(x: Tensor, ids: Tensor, gains: Tensor) -> Call:
        experts, order = ids.flatten().long().sort(stable=True)
        counts = experts.bincount(minlength=model.experts)
        padded = (counts + 127) // 128 * 128
        shift = (padded.cumsum(0) - padded) - (counts.cumsum(0) - counts)
        places = torch.empty_like(order)
        places[order] = torch.arange(len(order), device="cuda") + shift[experts]
        layout = torch.full((int(padded.sum()),), -1, dtype=torch.int32, device="cuda")
        layout[places] = ids.flatten()

        def stage(source: Tensor, weight: Weight, gated: bool) -> Tensor:
            (_, n, k), rows = weight[0].shape, len(layout)
            q, scales = weight[0].new_empty(rows, k), weight[1].new_empty(k // 128, rows)
            grid = (len(places) if gated else len(source), k // 512)
            quantise_rows[grid](source, places, q, scales, rows, k, 1 if gated else model.topk, gated, num_warps=2)
            out = source.new_empty(rows, n)
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous((q, scales.t()), weight, out, layout)
            return out

        return lambda: combine(model, stage(stage(x, w1, False), w2, True), places, gains)

    return bind


class HummingStage:
    def __init__(self, kind: str, activation: str, weight: Weight, k: int) -> None:
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        q, scale = weight
        if kind == "fp8":
            config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
            tensors = {"weight": q, "weight_scale_inv": scale}
        else:
            dtype = "float4e2m1" if kind == "mxfp4" else "float8e4m3"
            config = {"dtype": dtype, "group_size": 32, "scale_dtype": "float8e8m0"}
            tensors = {"weight": q.view(torch.int32), "weight_scale": scale.view(torch.float8_e8m0fnu)}
        inputs = HUMMING_INPUTS[activation]
        with torch.device("cuda"):
            self.layer = HummingLayer(
                q.shape[1], k, config, inputs and dict(inputs), num_experts=len(q), torch_dtype=torch.bfloat16
            )
        self.layer.load_from_tensors(tensors)
        self.layer.transform()
        self.experts = len(q)
        self.tuning = get_heuristics_config(self.layer.humming_config, gemm_type="indexed")

    def bind(self, ids: Tensor, top_k: int, **activation: str) -> Callable[[Tensor], Tensor]:
        from humming.forward import may_process_input
        from humming.testing.data import generate_moe_tensors

        block = next(c["block_shape"][0] for low, high, c in self.tuning if low < ids.numel() <= high)
        _, _, sorted_ids, expert_ids, padded = generate_moe_tensors(ids.long(), self.experts, "indexed", block)
        tuning = json.dumps(self.tuning)

        def call(x: Tensor) -> Tensor:
            x, by_group, by_token = may_process_input(self.layer.humming_config, x, **activation)
            return self.layer(
                x,
                input_scale=by_token if by_group is None else by_group,
                sorted_ids=sorted_ids,
                expert_ids=expert_ids,
                num_tokens_padded=padded,
                top_k=top_k,
                valid_shape_m=ids.numel(),
                compute_config='{"gemm_type": "indexed"}',
                tuning_config=tuning,
            )

        return call


def humming(model: Model, activation: str, w1: Weight, w2: Weight) -> Bind:
    gate_up = HummingStage(model.weights, activation, w1, model.hidden)
    down = HummingStage(model.weights, activation, w2, model.inter)

    def bind(x: Tensor, ids: Tensor, gains: Tensor) -> Call:
        first = gate_up.bind(ids, model.topk)
        second = down.bind(
            ids, 1, activation_type="binary_split", activation_impl="__fdividef(a, 1.f + __expf(-a)) * b"
        )
        places = torch.arange(ids.numel(), device="cuda")
        return lambda: combine(model, second(first(x)), places, gains)

    return bind


CONTESTANTS = {"tilehone": ours, "humming": humming, "deepgemm": deepgemm}
