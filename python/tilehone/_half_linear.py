"""An engine's unquantised linear layer, which is ours for few tokens.

Engines trace a model once for every count of tokens, so each registers these as an operator that hides the choice.
"""

import torch
from torch import Tensor

from ._gemm import PackedLinear, linear


def in_place(weight: Tensor) -> PackedLinear:
    """Weights that were loaded long ago. `pack_linear` would wait for the GPU, and so stall an engine on every call."""
    return PackedLinear(weight, None, weight.shape[-1], "bf16")


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, in_f32: bool, most_tokens: int) -> Tensor:
    if x.dtype is weight.dtype and 0 < x.numel() <= most_tokens * weight.shape[1]:
        return linear(x, in_place(weight.data), bias=bias, dtype=torch.float32 if in_f32 else None)
    # These are the calls that the engines make for so many tokens.
    if in_f32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return torch.nn.functional.linear(x, weight, bias)


def output(x: Tensor, weight: Tensor, bias: Tensor | None, in_f32: bool, most_tokens: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0], dtype=torch.float32 if in_f32 else x.dtype)
