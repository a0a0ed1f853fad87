"""Quantised linear layers: one kernel for each of vLLM's lists of FP8 kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import Mxfp8LinearKernel
from vllm.model_executor.utils import refill_derived, replace_parameter

from .._gemm import PackedLinear, linear
from .._scaled_linear import channel_scales, fold_in_place
from .._serving import linear_obstacle
from .._tensors import BLOCK, FLOATS, f32_scales, ordinal_of
from . import _batched
from ._internals import BlockLinearKernel, ChannelLinearKernel, stock_linear_kernel
from ._platform import model_dtype, obstacle, offloading_obstacle, uses_ue8m0
from ._storage import NEEDS_OTHER_KERNELS

# For fewer tokens vLLM runs FlashInfer's kernel, which takes its scales as they are.
_UE8M0_TOKENS = 32


def _is_gated(layer: Any, x: Tensor) -> bool:
    """Whether an MLP has left its activation to this layer. Other callers may still give it activated tokens."""
    return getattr(layer, "tilehone_gates", False) and x.shape[-1] == 2 * layer.input_size_per_partition


class TilehoneKernel:
    """What the kernels share. vLLM asks each whether it can run a layer, and takes the first that can."""

    weights: str
    """The format's name."""
    optional = False
    """Whether strict mode lets its calls pass with no tuned row."""

    @staticmethod
    def refusal(config: Any) -> str | None:
        raise NotImplementedError

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        reason = cls.refusal(config)
        return reason is None, reason


class TilehoneLinearKernel(TilehoneKernel, BlockLinearKernel):
    """Reads the layer's own weights, which already have the packed layout, so models that read them directly work."""

    weights = "fp8"
    stock: Any = None
    """vLLM's kernel, for a layer that turns out after loading to be batched."""
    ue8m0_from: int | None = None

    @staticmethod
    def refusal(config: Any) -> str | None:
        if reason := obstacle(config.input_dtype) or obstacle(config.out_dtype):
            return reason
        tokens, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
        if tokens.static or tuple(tokens.group_shape) != (1, BLOCK) or tuple(weights.group_shape) != (BLOCK, BLOCK):
            return f"its scales are not dynamic 1x{BLOCK} and static {BLOCK}x{BLOCK}"
        return linear_obstacle(config.weight_shape[1])

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if getattr(layer, "is_bmm", False):
            # DeepSeek-V4's wo_a, which the model multiplies itself, in the layout that vLLM's kernel gives it.
            self.stock = self.stock or stock_linear_kernel(self.config, TilehoneLinearKernel)
            self.stock.process_weights_after_loading(layer)
            _batched.take_grouped(layer)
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
        dtype, gated = self.config.out_dtype, _is_gated(layer, x)
        return linear(x, packed, bias=bias, dtype=dtype, ue8m0_from=self.ue8m0_from, gated=gated)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return linear(A, PackedLinear(B, Bs, B.shape[1]), As, dtype=self.config.out_dtype)


class TilehoneChannelKernel(TilehoneKernel, ChannelLinearKernel):
    """FP8 with a scale for each row or for the tensor. Each token gets its own, in place of any static one."""

    weights = "fp8_channel"

    @staticmethod
    def refusal(config: Any) -> str | None:
        types = obstacle(config.input_dtype) or obstacle(config.out_dtype)
        return types or offloading_obstacle() or linear_obstacle(config.weight_shape[1])

    def process_weights_after_loading(self, layer: Any) -> None:
        columns, scales, *_ = self._get_layer_params(layer)
        if not columns.t().is_contiguous():
            replace_parameter(layer, self.layer_param_names[0], columns.data.t().contiguous().t())
        refill_derived(layer, "tilehone_scale", channel_scales(scales.data, columns.shape[1]))

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # vLLM has transposed the weights, as a view.
        w = self._get_layer_params(layer)[0].t()
        packed = PackedLinear(w, layer.tilehone_scale, w.shape[1], "fp8_channel", self.optional)
        return linear(x, packed, bias=bias, dtype=self.config.out_dtype, gated=_is_gated(layer, x))

    def apply_scaled_mm(
        self, *, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, bias: Tensor | None, **result: Any
    ) -> Tensor:
        packed = PackedLinear(B.t(), channel_scales(Bs, B.shape[1]), len(B), "fp8_channel", self.optional)
        return linear(A, packed, As, bias, dtype=result["out_dtype"]).view(*result["output_shape"])


class TilehoneMxfp8Kernel(TilehoneKernel, Mxfp8LinearKernel):
    """MXFP8, which is also how vLLM loads FP8 in 32x32 blocks."""

    weights = "mxfp8"

    @staticmethod
    def refusal(config: Any) -> str | None:
        if config.bmm_batch_size is not None:
            return "the model multiplies its weights itself"
        if config.activation_quant_key is None:
            return "vLLM runs these FP8 weights on 16-bit activations"
        return obstacle(model_dtype()) or offloading_obstacle() or linear_obstacle(config.weight_shape[1])

    def process_weights_after_loading(self, layer: Any) -> None:
        scale, widened = fold_in_place(layer.weight.data, layer.weight_scale.data)
        if hasattr(layer, "tilehone_scale") and (layer.tilehone_scale is None) != (scale is None):
            raise RuntimeError(f"{layer.prefix}: {NEEDS_OTHER_KERNELS}")
        refill_derived(layer, "tilehone_scale", scale)
        refill_derived(layer, "tilehone_weight", widened)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        w = layer.weight if layer.tilehone_weight is None else layer.tilehone_weight
        packed = PackedLinear(w, layer.tilehone_scale, w.shape[1], "mxfp8", self.optional)
        return linear(x, packed, bias=bias, gated=_is_gated(layer, x))


def restore_mxfp8_kernel(method: Any) -> None:
    """DeepSeek-V4.1 replaces the kernel that vLLM chose with one that multiplies a bf16 copy of the weights."""
    kernel = method.kernel
    if type(kernel).__name__ == "DecodeGemvMxfp8LinearKernel" and not TilehoneMxfp8Kernel.refusal(kernel.config):
        method.kernel = TilehoneMxfp8Kernel(kernel.config)


def kernel_of(layer: Any) -> Any:
    """A quantised layer's kernel, which each format keeps under a name of its own, in its scheme if it has one."""
    method = getattr(layer, "scheme", None) or layer.quant_method
    bases = (BlockLinearKernel, ChannelLinearKernel, Mxfp8LinearKernel)
    return next((kernel for kernel in vars(method).values() if isinstance(kernel, bases)), None)


def reason_left(layer: Any) -> str | None:
    """Why a loaded, quantised linear layer does not run on tilehone, or None if it does."""
    kernel = kernel_of(layer)
    if isinstance(kernel, TilehoneKernel):
        return _batched.grouped_reason_left(layer) if getattr(layer, "is_bmm", False) else None
    if kernel is None:
        method = getattr(layer, "scheme", None) or layer.quant_method
        return f"tilehone has no linear kernel for its format (vLLM's {type(method).__name__})"
    if isinstance(kernel, Mxfp8LinearKernel):
        refusal = TilehoneMxfp8Kernel.refusal(kernel.config)
    elif kernel.config.activation_quant_key is None:
        refusal = "vLLM runs these FP8 weights on 16-bit activations"
    elif kernel.config.activation_quant_key.scale.group_shape.is_per_group():
        refusal = TilehoneLinearKernel.refusal(kernel.config)
    else:
        refusal = TilehoneChannelKernel.refusal(kernel.config)
    return refusal or f"vLLM was told to use {type(kernel).__name__}"
