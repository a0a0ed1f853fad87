"""Each library's FP8 block-scale GEMM, with scales in the layout that it prefers.

A contestant prepares `copies` of the weights, at different addresses. It then binds the activations, which gives one
call per copy; only those calls are timed. Activations with no scales are bf16, and the call quantises them.
"""

import copy
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
import triton
import triton.language as tl
from torch import Tensor

import tilehone
from timing import Call

Bind = Callable[[Tensor, Tensor | None], list[Call]]


def pad_rows(t: Tensor) -> Tensor:
    """cuBLASLt wants M % 4 == 0, and DeepGEMM wants that of the scales' stride."""
    return torch.nn.functional.pad(t, (0, 0, 0, -len(t) % 4))


def column_major(scale: Tensor) -> Tensor:
    return pad_rows(scale).t().contiguous().t()


def ours(w: Tensor, w_scale: Tensor, copies: int) -> Bind:
    layers = [tilehone.pack_linear(w, w_scale) for _ in range(copies)]

    def bind(x: Tensor, x_scale: Tensor | None) -> list[Call]:
        x_scale = None if x_scale is None else column_major(x_scale)[: len(x)]
        return [partial(tilehone.linear, x, layer, x_scale) for layer in layers]

    return bind


def cublaslt(w: Tensor, w_scale: Tensor, copies: int) -> Bind:
    layers = [(w.clone().t(), w_scale.clone().t()) for _ in range(copies)]

    def bind(x: Tensor, x_scale: Tensor | None) -> list[Call]:
        x, x_scale = pad_rows(x.view(torch.uint8)).view(x.dtype), column_major(x_scale)
        return [partial(torch._scaled_mm, x, w, x_scale, scale, out_dtype=torch.bfloat16) for w, scale in layers]

    return bind


@triton.jit
def quantise_tokens(source, q, scales, stride, WIDTH: tl.constexpr):
    """1x128 FP8, with column-major scales."""
    token = tl.program_id(0)
    groups = tl.program_id(1) * 4 + tl.arange(0, 4)
    at = token * WIDTH + groups[:, None] * 128 + tl.arange(0, 128)[None, :]
    x = tl.load(source + at).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-10) / 448
    tl.store(q + at, (x * (1 / scale)[:, None]).to(tl.float8e4nv))
    tl.store(scales + groups * stride + token, scale)


def deepgemm(w: Tensor, w_scale: Tensor, copies: int) -> Bind:
    import deep_gemm

    deep_gemm.set_pdl(True)
    layers = [(w.clone(), w_scale.clone()) for _ in range(copies)]

    def multiply(x: Tensor, x_scale: Tensor, layer: tuple[Tensor, Tensor]) -> Tensor:
        out = torch.empty(len(x), len(w), dtype=torch.bfloat16, device="cuda")
        deep_gemm.fp8_gemm_nt((x, x_scale), layer, out, compiled_dims="nk")
        return out

    def quantise_and_multiply(x: Tensor, layer: tuple[Tensor, Tensor]) -> Tensor:
        m, k = x.shape
        q, scales = w.new_empty(m, k), w_scale.new_empty(k // 128, m + -m % 4)
        quantise_tokens[m, k // 512](x, q, scales, scales.shape[1], k, num_warps=2)
        return multiply(q, scales.t()[:m], layer)

    def bind(x: Tensor, x_scale: Tensor | None) -> list[Call]:
        if x_scale is None:
            return [partial(quantise_and_multiply, x, layer) for layer in layers]
        x_scale = column_major(x_scale)[: len(x)]
        return [partial(multiply, x, x_scale, layer) for layer in layers]

    return bind


def humming(w: Tensor, w_scale: Tensor, copies: int) -> Bind:
    from humming.layer import HummingLayer

    with torch.device("cuda"):
        first = HummingLayer(
            shape_n=w.shape[0],
            shape_k=w.shape[1],
            weight_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
            input_config={"dtype": "float8e4m3", "group_size": 128},
            torch_dtype=torch.bfloat16,
        )
    first.load_from_tensors({"weight": w, "weight_scale_inv": w_scale})
    first.transform()

    def clone() -> torch.nn.Module:
        """A layer's call depends on its tensors and a constant configuration, so it need not be transformed again."""
        layer = copy.copy(first)
        layer._parameters = {name: torch.nn.Parameter(p.data.clone(), False) for name, p in first._parameters.items()}
        layer._buffers = {name: buffer.clone() for name, buffer in first._buffers.items()}
        return layer

    layers = [first, *(clone() for _ in range(copies - 1))]
    return lambda x, x_scale: [partial(layer, x, input_scale=x_scale) for layer in layers]


def flashinfer(w: Tensor, w_scale: Tensor, copies: int) -> Bind:
    """The kernel that vLLM runs for few tokens, which it quantises itself."""
    from flashinfer.gemm import fp8_blockscale_gemm_sm90 as multiply

    layers = [(w.clone(), w_scale.clone()) for _ in range(copies)]
    return lambda x, _: [partial(multiply, x, w, weight_scale=scale, out_dtype=torch.bfloat16) for w, scale in layers]


CONTESTANTS = {"tilehone": ours, "cublaslt": cublaslt, "deepgemm": deepgemm, "humming": humming}
FROM_CODES = tuple(CONTESTANTS)
QUANTISING = ("tilehone", "deepgemm", "flashinfer")
if find_spec("flashinfer"):
    CONTESTANTS["flashinfer"] = flashinfer
