"""Batched projections that models multiply themselves, and that are ours for few tokens.

These are the two matrices that latent attention absorbs in order to decode, and DeepSeek-V4's `wo_a`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from vllm.model_executor.utils import refill_derived

from .. import _serving
from .._gemm import PackedLinear, linear
from .._half_linear import in_place
from .._tensors import BLOCK, FP8, blocks
from ._halves import general_obstacle
from ._internals import put_in_front
from ._platform import uses_ue8m0

ABSORBED = ("W_UK_T", "W_UV")
# These classes multiply by those parameters with `torch.bmm`, and outside the compiled graph.
_LATENT_ATTENTION = ("MLAAttention", "DeepseekV32Attention")


class _Absorbed(Parameter):
    """A `[G, K, N]` parameter that has `torch.bmm` run on tilehone, since vLLM has no hook at those calls."""

    rows: Tensor
    """A copy as `[G, N, K]`."""
    most_tokens: int

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_ours = function is torch.bmm and len(args) == 2 and isinstance(args[1], cls) and kwargs.keys() <= {"out"}
        if is_ours and (result := args[1].project(args[0], **kwargs)) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    def project(self, x: Tensor, out: Tensor | None = None) -> Tensor | None:
        """From `[G, M, K]` to `[G, M, N]`, if there are few tokens and the result can lie token by token."""
        if not 0 < x.shape[1] <= self.most_tokens:
            return None
        by_token = None if out is None else out.transpose(0, 1)
        if by_token is not None and not by_token.is_contiguous():
            return None
        return linear(x.transpose(0, 1), in_place(self.rows), out=by_token).transpose(0, 1)


def absorb(attention: Any) -> None:
    """Takes the matrices that latent attention has just derived from its weights, or derived again after a reload."""
    if type(attention).__name__ not in _LATENT_ATTENTION:
        return
    for name in ABSORBED:
        weight = getattr(attention, name, None)
        if weight is None or general_obstacle(weight):
            continue
        rows = weight.data.mT.clone(memory_format=torch.contiguous_format)
        if not _serving.half_linear_obstacle(rows):
            weight.__class__ = _Absorbed
            weight.rows = refill_derived(attention, f"tilehone_{name}", rows)
            weight.most_tokens = _serving.half_tokens()


def absorbed_by(module: Module) -> list[Tensor]:
    """The `[G, N, K]` matrices of latent attention that run on tilehone."""
    return [weight.rows for name in ABSORBED if isinstance(weight := getattr(module, name, None), _Absorbed)]


class _Grouped:
    """Goes in front of DeepSeek-V4's `wo_a`, whose weights keep the layout that vLLM's kernel has given them."""

    most_tokens: int
    ue8m0_from: int | None

    def grouped_forward(self: Any, o: Any, positions: Tensor, cos_sin_cache: Tensor, **sizes: Any) -> Any:
        if torch.compiler.is_compiling() or not isinstance(o, Tensor) or not 0 < len(o) <= self.most_tokens:
            stock: Any = super()
            return stock.grouped_forward(o, positions, cos_sin_cache, **sizes)
        rotation = {name: sizes[name] for name in ("n_groups", "heads_per_group", "nope_dim", "rope_dim")}
        x = self.grouped_input(o, positions, cos_sin_cache, **rotation)
        return linear(x, _packed(self), ue8m0_from=self.ue8m0_from)


def take_grouped(layer: Any) -> None:
    """Puts a loaded `wo_a` in FP8 blocks on tilehone, unless there is a reason to leave it."""
    if not isinstance(layer, _Grouped) and not grouped_reason_left(layer):
        put_in_front(_Grouped, layer)
        layer.most_tokens, layer.ue8m0_from = _serving.half_tokens(), 0 if uses_ue8m0() else None


def grouped_reason_left(layer: Any) -> str | None:
    """Why a batched layer in FP8 blocks does not run on tilehone, or None if it does or can."""
    n, k = sum(layer.output_partition_sizes) // layer.bmm_batch_size, layer.input_size_per_partition
    weight, scale = layer.weight, _scale(layer)
    is_plain = (weight.dtype, scale.numel()) == (FP8, layer.bmm_batch_size * blocks(n) * blocks(k)) and not n % BLOCK
    is_dense = weight.is_contiguous() and scale.is_contiguous() and (scale.is_meta or scale.dtype is torch.float32)
    if type(layer).__name__ != "DeepseekV4GroupedWoA" or not (is_plain and is_dense):
        return "the model multiplies its weights itself"
    return None if _serving.half_tokens() else "TILEHONE_BF16_TOKENS is 0"


def _scale(layer: Any) -> Tensor:
    scale: Tensor = layer.weight_scale if hasattr(layer, "weight_scale") else layer.weight_scale_inv
    return scale.data


def _packed(layer: Any) -> PackedLinear:
    groups, k = layer.bmm_batch_size, layer.input_size_per_partition
    return PackedLinear(layer.weight.data.view(groups, -1, k), _scale(layer).view(groups, -1, k // BLOCK), k)
