"""Each library's fused MoE, from bf16 tokens to the bf16 result. The peers are chained as vLLM chains them.

A contestant prepares the weights, and then binds the tokens and their routing; only the call that this gives is timed.
"""

import json
from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

import tilehone
from moe_models import NVFP4_GLOBAL_SCALE, Model, Weight, expert_map
from timing import Call

Bind = Callable[[Tensor, Tensor, Tensor], Call]


# The activation formats that each contestant runs, by weight format.
IN_BF16 = {"int4": ["bf16"], "nvfp4": ["bf16"]}
ENTRIES = {
    "tilehone": IN_BF16
    | {
        "fp8": ["fp8"],
        "mxfp4": ["mxfp8", "bf16"],
        "mxfp8": ["mxfp8", "bf16"],
        "bf16": ["bf16"],
        "fp8_channel": ["fp8"],
    },
    "humming": IN_BF16
    | {"fp8": ["fp8_1x128"], "mxfp4": ["bf16", "fp8_token", "fp8_1x128"], "mxfp8": ["bf16", "fp8_token"]},
    "deepgemm": {"fp8": ["fp8_1x128"]},
    "marlin": {"int4": ["bf16"]},
    "triton": {"bf16": ["bf16"], "fp8_channel": ["fp8_token"]},
}
HUMMING_INPUTS = {
    "bf16": None,
    "fp8_token": {"dtype": "float8e4m3"},
    "fp8_1x128": {"dtype": "float8e4m3", "group_size": 128},
}


def ours(model: Model, activations: str, w1: Weight, w2: Weight) -> Bind:
    scales = (None, None) if model.weights == "bf16" else (w1[1], w2[1])
    of_matrices = torch.full((model.experts,), NVFP4_GLOBAL_SCALE, device="cuda") if model.weights == "nvfp4" else None
    packed = tilehone.pack_experts(
        w1[0], w2[0], *scales, model.weights, w1_global_scale=of_matrices, w2_global_scale=of_matrices
    )
    local = expert_map(model)
    return lambda x, ids, gains: partial(tilehone.moe, x, packed, gains, ids, activations, expert_map=local)


@triton.jit
def weighted_sum(rows, places, gains, out, HIDDEN: tl.constexpr, TOPK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for slot in tl.static_range(TOPK):
        row = tl.load(places + token * TOPK + slot)
        values = tl.load(rows + row * HIDDEN + columns, mask=row >= 0, other=0)
        total += values.to(tl.float32) * tl.load(gains + token * TOPK + slot)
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


def sort_in_blocks(ids: Tensor, experts: int, block: int) -> tuple[Tensor, Tensor]:
    """Each slot's place once every expert's slots are padded to whole blocks, and each block's expert."""
    in_order, order = ids.flatten().long().sort(stable=True)
    counts = in_order.bincount(minlength=experts)
    padded = (counts + block - 1) // block * block
    shift = (padded.cumsum(0) - padded) - (counts.cumsum(0) - counts)
    places = torch.empty_like(order)
    places[order] = torch.arange(len(order), device="cuda") + shift[in_order]
    return places, torch.repeat_interleave(padded // block).int()


def deepgemm(model: Model, activations: str, w1: Weight, w2: Weight) -> Bind:
    import deep_gemm

    deep_gemm.set_pdl(True)

    def bind(x: Tensor, ids: Tensor, gains: Tensor) -> Call:
        places, blocks = sort_in_blocks(ids, model.experts, 128)
        layout = blocks.new_full((128 * len(blocks),), -1)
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
        elif kind == "int4":
            config = {"dtype": "uint4", "group_size": 32}
            tensors = {"weight": q.view(torch.int32), "weight_scale": scale}
        elif kind == "nvfp4":
            config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
            of_matrices = torch.full((len(q),), NVFP4_GLOBAL_SCALE, device="cuda")
            tensors = {"weight": q, "weight_scale": scale, "weight_scale_2": of_matrices}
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

    def bind(self, ids: Tensor, top_k: int, expected: int, **activation: str) -> Callable[[Tensor], Tensor]:
        """`expected` is the slots that the kernel is chosen for."""
        from humming.forward import may_process_input

        block = next(c["block_shape"][0] for low, high, c in self.tuning if low < expected <= high)
        places, expert_ids = sort_in_blocks(ids, self.experts, block)
        padded = torch.tensor(len(expert_ids) * block, dtype=torch.int32, device="cuda")
        expert_ids = torch.nn.functional.pad(expert_ids, (0, 1))
        sorted_ids = torch.full_like(expert_ids, max(ids.numel(), 1)).repeat(block)
        sorted_ids[places] = torch.arange(ids.numel(), dtype=torch.int32, device="cuda")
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
                valid_shape_m=expected,
                compute_config='{"gemm_type": "indexed"}',
                tuning_config=tuning,
            )

        return call


def humming(model: Model, activation: str, w1: Weight, w2: Weight) -> Bind:
    gate_up = HummingStage(model.weights, activation, w1, model.hidden)
    down = HummingStage(model.weights, activation, w2, model.inter)

    def bind(x: Tensor, ids: Tensor, gains: Tensor) -> Call:
        places, top_k = torch.arange(ids.numel(), device="cuda"), model.topk
        expected = -(-ids.numel() // model.ranks)
        if model.ranks > 1:
            # The local slots' tokens are gathered for free, so that no kernel visits the others.
            local = places[ids.flatten() < model.experts]
            x, ids, top_k = x[local // model.topk] if len(local) else x[:1], ids.flatten()[local], 1
            places = torch.full_like(places, -1).index_copy(0, local, torch.arange(len(local), device="cuda"))
        first = gate_up.bind(ids, top_k, expected)
        silu = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b"}
        second = down.bind(ids, 1, expected, **silu)
        return lambda: combine(model, second(first(x)), places, gains)

    return bind


def marlin(model: Model, activations: str, w1: Weight, w2: Weight) -> Bind:
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    from vllm import _custom_ops

    def repack(weight: Weight) -> Weight:
        q, scale = (tensor.transpose(1, 2).contiguous() for tensor in (weight[0].view(torch.int32), weight[1]))
        k, n = 8 * q.shape[1], q.shape[2]
        return _custom_ops.gptq_marlin_moe_repack(q, k, n, 4), marlin_utils.marlin_moe_permute_scales(scale, k, n, 32)

    (q1, scale1), (q2, scale2) = repack(w1), repack(w2)
    run = partial(
        fused_marlin_moe,
        quant_type_id=scalar_types.uint4b8.id,
        global_num_experts=model.experts * model.ranks,
        expert_map=expert_map(model),
        workspace=marlin_utils.marlin_make_workspace_new(q1.device, 4),
    )
    return lambda x, ids, gains: partial(run, x, q1, q2, None, None, scale1, scale2, gains, ids)


def triton_experts(model: Model, activations: str, w1: Weight, w2: Weight) -> Bind:
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    per_channel = {"per_act_token_quant": True, "per_out_ch_quant": True}
    config = None if model.weights == "bf16" else fp8_w8a8_moe_quant_config(w1[1], w2[1], **per_channel)
    return lambda x, ids, gains: partial(fused_experts, x, w1[0], w2[0], gains, ids, quant_config=config)


CONTESTANTS = {"tilehone": ours, "humming": humming, "deepgemm": deepgemm, "marlin": marlin, "triton": triton_experts}
