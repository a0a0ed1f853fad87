"""FP8 block-scale linear layers."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from .._gemm import PackedLinear, linear
from .._serving import linear_obstacle
from .._tensors import BLOCK, FLOATS, f32_scales, ordinal_of
from ._internals import BlockLinearKernel, stock_linear_kernel
from ._platform import obstacle, uses_ue8m0

# For fewer tokens vLLM runs FlashInfer's kernel, which takes its scales as they are.
_UE8M0_TOKENS = 32


class TilehoneLinearKernel(BlockLinearKernel):
    """Reads the layer's own weights, which already have the packed layout, so models that read them directly work."""

    stock: Any = None
    """vLLM's kernel, for a layer that turns out after loading not to be ours."""
    ue8m0_from: int | None = None

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        reason = _refusal(config)
        return reason is None, reason

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if getattr(layer, "is_bmm", False):
            # DeepSeek-V4's wo_a, which the model multiplies itself, in the layout that vLLM's kernel gives it.
            self.stock = self.stock or stock_linear_kernel(self.config, TilehoneLinearKernel)
            self.stock.process_weights_after_loading(layer)
            return
        self.ue8m0_from = _UE8M0_TOKENS if uses_ue8m0() else None
        params = self._get_layer_params(layer)
        scale = params.block_scale.data
        replace_parameter(layer, params.block_scale_attr, f32_scales("w_scale", scale, ordinal_of("w", scale), FLOATS))

    def apply_weights(self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
        if self.stock is not None:
            out: Tensor = self.stock.apply_weights(layer, x, bias, **options)
            return out
        params = self._get_layer_params(layer)
        packed = PackedLinear(params.weight, params.block_scale, params.weight.shape[1])
        return linear(x, packed, bias=bias, dtype=self.config.out_dtype, ue8m0_from=self.ue8m0_from)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return linear(A, PackedLinear(B, Bs, B.shape[1]), As, dtype=self.config.out_dtype)


def _refusal(config: Any) -> str | None:
    if reason := obstacle(config.input_dtype) or obstacle(config.out_dtype):
        return reason
    tokens, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
    if tokens.static or tuple(tokens.group_shape) != (1, BLOCK) or tuple(weights.group_shape) != (BLOCK, BLOCK):
        return f"its scales are not dynamic 1x{BLOCK} and static {BLOCK}x{BLOCK}"
    return linear_obstacle(config.weight_shape[1])


def reason_left(layer: Any) -> str | None:
    """Why a loaded, quantised linear layer does not run on tilehone, or None if it does."""
    if type(layer.quant_method).__name__ == "DequantLinearMethod":
        return "vLLM converts its weights to 16 bits while loading"
    # Each format keeps its kernel under a name of its own, in the layer's scheme if it has one.
    method = getattr(layer, "scheme", None) or layer.quant_method
    for kernel in vars(method).values():
        if isinstance(kernel, TilehoneLinearKernel):
            return None if kernel.stock is None else "the model multiplies its weights itself"
        config = getattr(kernel, "config", None)
        if getattr(config, "weight_quant_key", None) and getattr(config, "activation_quant_key", None):
            return _refusal(config) or f"vLLM was told to use {type(kernel).__name__}"
    return f"its weights are not FP8 in {BLOCK}x{BLOCK} blocks (vLLM's {type(method).__name__})"
