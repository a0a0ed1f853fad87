"""The experts that are raced: their sizes, random weights, routings, and the reference that judges every contestant."""

from typing import NamedTuple

import torch
from torch import Tensor

from timing import random_fp8

# Codes and scales. 16-bit weights have an empty tensor for the second.
Weight = tuple[Tensor, Tensor]


class Model(NamedTuple):
    hidden: int
    inter: int
    experts: int
    topk: int
    weights: str
    shared_expert: bool = True
    # Tokens choose among this many times the experts, of which the first are local.
    ranks: int = 1


MODELS = {
    "kimi-mxfp4": Model(7168, 1024, 385, 9, "mxfp4"),
    "glm-fp8": Model(6144, 512, 257, 9, "fp8"),
    "glm-mxfp8": Model(6144, 512, 257, 9, "mxfp8"),
    "kimi-int4": Model(7168, 256, 384, 8, "int4", shared_expert=False),
    "kimi-int4-ep8": Model(7168, 2048, 48, 8, "int4", shared_expert=False, ranks=8),
    "glm-nvfp4": Model(6144, 256, 256, 8, "nvfp4", shared_expert=False),
    "qwen3-bf16": Model(2048, 768, 128, 8, "bf16", shared_expert=False),
    "qwen3-fp8-channel": Model(2048, 768, 128, 8, "fp8_channel", shared_expert=False),
}
# Qwen3.5-397B at TP 2, and MiniMax-M2.5 as if in MXFP4.
OTHERS = {
    "qwen-fp8": Model(4096, 512, 513, 11, "fp8"),
    "minimax-mxfp4": Model(3072, 1536, 256, 8, "mxfp4", shared_expert=False),
}
MODELS |= OTHERS
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
NVFP4_GLOBAL_SCALE = 3e-5


def random_weight(kind: str, experts: int, n: int, k: int) -> Weight:
    def bytes_in(low: int, high: int, width: int) -> Tensor:
        return torch.randint(low, high, (experts, n, width), dtype=torch.uint8, device="cuda")

    def near_one(rows: int, columns: int) -> Tensor:
        return torch.rand(experts, rows, columns, device="cuda") + 0.5

    match kind:
        case "mxfp4":
            return bytes_in(0, 256, k // 2), bytes_in(118, 121, k // 32)
        case "mxfp8":
            return random_fp8(experts, n, k), bytes_in(112, 115, k // 32)
        case "int4":
            return bytes_in(0, 256, k // 2), (near_one(n, k // 32) / 300).bfloat16()
        case "nvfp4":
            return bytes_in(0, 256, k // 2), bytes_in(104, 127, k // 16).view(torch.float8_e4m3fn)
        case "fp8_channel":
            return random_fp8(experts, n, k), near_one(n, 1) / 1e4
        case "bf16":
            return torch.randn(experts, n, k, dtype=torch.bfloat16, device="cuda").div_(64), near_one(n, 0)
    return random_fp8(experts, n, k), near_one(n // 128, k // 128) / 1e4


def dequantise(kind: str, weight: Weight, expert: int) -> Tensor:
    q, scale = weight[0][expert], weight[1][expert].float()
    if kind == "bf16":
        return q.float()
    if kind in ("int4", "mxfp4", "nvfp4"):
        values = range(-8, 8) if kind == "int4" else E2M1
        q = torch.tensor(values, device="cuda")[torch.stack([q & 15, q >> 4], -1).flatten(1).long()]
    scale = torch.exp2(scale - 127) if kind.startswith("mx") else scale * (NVFP4_GLOBAL_SCALE if kind == "nvfp4" else 1)
    for axis in (0, 1):
        scale = scale.repeat_interleave(q.shape[axis] // scale.shape[axis], axis)
    return q.float() * scale


def route(model: Model, tokens: int, skewed: bool = False) -> tuple[Tensor, Tensor]:
    """Routed experts are equally likely or, if skewed, as likely as 1 over their place in a random order.

    A shared expert is the last, and takes every token.
    """
    shared = int(model.shared_expert)
    choices = model.experts * model.ranks - shared
    odds = 1 / (torch.randperm(choices, device="cuda") + 1) if skewed else torch.ones(choices, device="cuda")
    routed = odds.expand(tokens, choices).multinomial(model.topk - shared)
    ids = torch.nn.functional.pad(routed, (0, shared), value=model.experts - 1).int()
    return ids, torch.rand(tokens, model.topk, device="cuda").softmax(-1)


def routings_of(model: Model, tokens: int, skewed: bool = False) -> list[tuple[Tensor, Tensor]]:
    """The routings to rotate through, so that the experts come from memory."""
    return [route(model, tokens, skewed) for _ in range(max(2, min(32, 512 // tokens)))]


def expert_map(model: Model) -> Tensor | None:
    ids = torch.arange(model.experts * model.ranks, dtype=torch.int32, device="cuda")
    return ids.where(ids < model.experts, -1) if model.ranks > 1 else None


def reference(model: Model, w1: Weight, w2: Weight, x: Tensor, ids: Tensor, gains: Tensor) -> Tensor:
    """One token in fp32, activations unquantised."""
    out = torch.zeros(model.hidden, device="cuda")
    for expert, gain in zip(ids.tolist(), gains.tolist(), strict=True):
        if expert < model.experts:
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
