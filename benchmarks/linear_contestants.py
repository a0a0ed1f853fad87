"""Each library's linear layer in 16 bits, with a scale per channel, in a batch, and with 32x32 blocks.

A contestant takes copies of the weights, at different addresses, and the tokens. It gives one call per copy, or none
where it does not apply. Only those calls are timed.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import tilehone
from tilehone import PackedLinear
from timing import Call

Contestant = Callable[[Sequence[PackedLinear], Tensor, Tensor | None], list[Call]]

# The most tokens that vLLM gives to its small kernels, and the most experts of a router.
FEW_TOKENS, MOST_EXPERTS = 16, 384


def ours(layers: Sequence[PackedLinear], x: Tensor, x_scale: Tensor | None) -> list[Call]:
    return [partial(tilehone.linear, x, layer, x_scale) for layer in layers]


def ours_as_fp8(layers: Sequence[PackedLinear], x: Tensor, x_scale: Tensor | None) -> list[Call]:
    """The same values, as if the checkpoint had held them in 128x128 blocks."""
    return ours([dataclasses.replace(layer, weights="fp8") for layer in layers], x, x_scale)


def cublas(layers: Sequence[PackedLinear], x: Tensor, x_scale: Tensor | None) -> list[Call]:
    return [partial(torch.nn.functional.linear, x, layer.weight) for layer in layers]


def vllm_fused_a(layers: Sequence[PackedLinear], x: Tensor, x_scale: Tensor | None) -> list[Call]:
    """With programmatic dependent launch, which vLLM itself leaves off for Kimi K2.5."""
    from vllm import _custom_ops

    def multiply(w: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(w))
        _custom_ops.dsv3_fused_a_gemm(out, x, w.T, True)
        return out

    applies = len(x) <= FEW_TOKENS and layers[0].weight.shape == (2112, 7168)
    return [partial(multiply, layer.weight) for layer in layers if applies]


def vllm_router(layers: Sequence[PackedLinear], x: Tensor, x_scale: Tensor | None) -> list[Call]:
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16

    if not ll_bf16.is_available():
        raise ImportError("the CuTe DSL is not installed")
    applies = len(x) <= FEW_TOKENS and layers[0].out_features <= MOST_EXPERTS
    return [partial(ll_bf16.ll_bf16_gemm, x, layer.weight) for layer in layers if applies]


def cublas_batch(layers: Sequence[PackedLinear], x: Tensor, x_scale: Tensor | None) -> list[Call]:
    """As the engines run latent attention. FP8 weights are widened to bf16 first, as SGLang keeps `wo_a`."""

    def widened(layer: PackedLinear) -> Tensor:
        if layer.scale is None:
            return layer.weight
        blocks = layer.weight.unflatten(2, (-1, 128)).unflatten(1, (-1, 128)).bfloat16()
        return blocks.mul_(layer.scale[:, :, None, :, None]).view(layer.weight.shape)

    def multiply(w: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:2], w.shape[1])
        torch.bmm(x.transpose(0, 1), w.transpose(1, 2), out=out.transpose(0, 1))
        return out

    return [partial(multiply, widened(layer)) for layer in layers]


def scaled_mm(layers: Sequence[PackedLinear], x: Tensor, x_scale: Tensor | None) -> list[Call]:
    return [
        partial(torch._scaled_mm, x, layer.weight.t(), x_scale, layer.scale.t(), out_dtype=torch.bfloat16)
        for layer in layers
    ]


def vllm_cutlass(layers: Sequence[PackedLinear], x: Tensor, x_scale: Tensor | None) -> list[Call]:
    """After vLLM's own quantiser, if the tokens are bf16."""
    from vllm import _custom_ops

    def multiply(layer: PackedLinear) -> Tensor:
        codes, scale = (
            _custom_ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True) if x_scale is None else (x, x_scale)
        )
        return _custom_ops.cutlass_scaled_mm(codes, layer.weight.t(), scale, layer.scale, torch.bfloat16)

    return [partial(multiply, layer) for layer in layers]
