"""FP8 block-scale linear layers."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import Fp8BlockScaledMMLinearKernel
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import PlatformEnum

from .._gemm import PackedLinear, linear
from .._tensors import BLOCK, FLOATS, f32_scales, ordinal_of
from ._shared import logger, obstacle

_LEFT = "tilehone leaves a linear layer (N=%d, K=%d) to vLLM: %s"


class TilehoneLinearKernel(Fp8BlockScaledMMLinearKernel):
    """Reads the layer's own weights, which already have the packed layout, so models that read them directly work."""

    _stock: Any = None

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        reason = obstacle(config.input_dtype) or obstacle(config.out_dtype) or _mismatch(config)
        if reason is not None:
            logger.warning_once(_LEFT, *config.weight_shape, reason)
        return reason is None, reason

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if getattr(layer, "is_bmm", False):
            # DeepSeek-V4's wo_a, which the model multiplies itself, in the layout that vLLM's kernel gives it.
            logger.warning_once(_LEFT, *self.config.weight_shape, "the model multiplies its weights itself")
            self._stock = _stock_kernel(self.config)
            self._stock.process_weights_after_loading(layer)
            return
        params = self._get_layer_params(layer)
        scale = params.block_scale.data
        replace_parameter(layer, params.block_scale_attr, f32_scales("w_scale", scale, ordinal_of("w", scale), FLOATS))
        logger.info_once("tilehone runs the FP8 linear layers with N=%d, K=%d", *params.weight.shape)

    def apply_weights(self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
        if self._stock is not None:
            out: Tensor = self._stock.apply_weights(layer, x, bias, **options)
            return out
        params = self._get_layer_params(layer)
        packed = PackedLinear(params.weight, params.block_scale, params.weight.shape[1])
        return linear(x, packed, bias=bias, dtype=self.config.out_dtype)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return linear(A, PackedLinear(B, Bs, B.shape[1]), As, dtype=self.config.out_dtype)


def _mismatch(config: Any) -> str | None:
    tokens, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
    if tokens.static or tuple(tokens.group_shape) != (1, BLOCK) or tuple(weights.group_shape) != (BLOCK, BLOCK):
        return f"its scales are not dynamic 1x{BLOCK} and static {BLOCK}x{BLOCK}"
    if config.weight_shape[1] % BLOCK:
        return f"K is not a multiple of {BLOCK}"
    return None


def _stock_kernel(config: Any) -> Any:
    """The kernel that vLLM would have chosen without us."""
    others = {
        platform: [kernel for kernel in choices if kernel is not TilehoneLinearKernel]
        for platform, choices in kernels._POSSIBLE_FP8_BLOCK_KERNELS.items()
    }
    chosen = kernels.choose_scaled_mm_linear_kernel(config, others, quantization="fp8_block_w8a8")
    if issubclass(chosen, Fp8BlockScaledMMLinearKernel):
        return chosen(config)
    return chosen(config, layer_param_names=["weight", "weight_scale", "input_scale", "input_scale_ub"])


def register() -> None:
    # `register_linear_kernel` would put us last in a list whose first usable kernel wins.
    for platform in (PlatformEnum.CUDA, PlatformEnum.CPU):
        choices = kernels._POSSIBLE_FP8_BLOCK_KERNELS.setdefault(platform, [])
        if TilehoneLinearKernel not in choices:
            choices.insert(0, TilehoneLinearKernel)
