"""Unquantised linear layers, which are ours for few tokens. Their weights stay as vLLM loaded them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, ReplicatedLinear, RowParallelLinear
from vllm.utils.torch_utils import direct_register_custom_op

from .. import _half_linear, _serving
from ._internals import bypass_fused_a_kernel, copy_behind, put_in_front
from ._platform import obstacle, offloading_obstacle

# A method of another name multiplies with kernels that were tuned for one model.
_METHODS = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod", "DequantLinearMethod")
_PLAIN_FORWARDS = (ReplicatedLinear.forward, ColumnParallelLinear.forward, RowParallelLinear.forward)
_FUSED_A, _COMPRESSOR = "DeepSeekV2FusedQkvAProjLinear", "DeepseekV4CompressorKVScoreLinear"


direct_register_custom_op("tilehone_half_linear", _half_linear.multiply, fake_impl=_half_linear.output)


class TilehoneHalfMethod:
    """Goes in front of vLLM's method."""

    most_tokens: int

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None, in_f32: bool = False) -> Tensor:
        multiply = torch.ops.vllm.tilehone_half_linear if torch.compiler.is_compiling() else _half_linear.multiply
        out: Tensor = multiply(x, layer.weight, bias, in_f32, self.most_tokens)
        return out


class _Router:
    """Goes in front of a router that gives f32 logits, which it would compute without its method."""

    def forward(self: Any, x: Tensor) -> Any:
        if x.dtype is not self.weight.dtype:
            return GateLinear.forward(self, x)
        logits = self.quant_method.apply(self, x, in_f32=True)
        return (logits, None) if self.return_bias else logits


class _Compressor:
    """Goes in front of the projection of DeepSeek-V4's compressors, which does likewise."""

    def forward(self: Any, input_: Tensor) -> Any:
        return self.quant_method.apply(self, input_, in_f32=True)


def take(layer: Any) -> None:
    """Puts a loaded, unquantised layer on tilehone, unless there is a reason to leave it."""
    if is_taken(layer) or reason_left(layer):
        return
    # A method may serve several layers.
    method = copy_behind(TilehoneHalfMethod, layer.quant_method)
    method.most_tokens = _serving.half_tokens()
    layer.quant_method = method
    if type(layer).__name__ == _FUSED_A:
        bypass_fused_a_kernel(layer)
    elif type(layer).__name__ == _COMPRESSOR:
        put_in_front(_Compressor, layer)
    elif getattr(layer, "allow_cublas_router_gemm", False):
        put_in_front(_Router, layer)


def is_taken(layer: Module) -> bool:
    return isinstance(layer.quant_method, TilehoneHalfMethod)


def reason_left(layer: Any) -> str | None:
    """Why an unquantised layer does not run on tilehone, or None if it does or can."""
    if is_taken(layer):
        return None
    if type(layer.quant_method).__name__ not in _METHODS:
        return f"the model has a kernel of its own for it ({type(layer.quant_method).__name__})"
    if layer.weight.dim() != 2 or getattr(layer, "is_bmm", False) or not _calls_its_method(layer):
        return "the model multiplies its weights itself"
    return general_obstacle(layer.weight) or _serving.half_linear_obstacle(layer.weight) or _engines_obstacle(layer)


def general_obstacle(weight: Tensor) -> str | None:
    """Why no weights of this type should be read in place for few tokens, if none should."""
    return obstacle(weight.dtype) or offloading_obstacle()


def _calls_its_method(layer: Any) -> bool:
    kind = type(layer)
    if not isinstance(layer, LinearBase) or kind.__name__ in (_FUSED_A, _COMPRESSOR):
        return True
    return kind.forward in (*_PLAIN_FORWARDS, GateLinear.forward)


def _engines_obstacle(layer: Any) -> str | None:
    engine = get_current_vllm_config_or_none()
    if engine is None or isinstance(layer, LinearBase) or engine.model_config.head_dtype == layer.weight.dtype:
        return None
    return "its logits have a type of their own"
