"""Linear layers. Their weights are read where SGLang keeps them, so models that read them directly work."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from torch import Tensor

from .. import _half_linear, _serving
from .._conversions import as_e8m0
from .._gemm import LinearWeights, PackedLinear, linear
from .._scaled_linear import channel_scales, fold_in_place
from .._tensors import BLOCK, FP8, MX_GROUP, blocks
from ._internals import refresh_derived_weights, setting
from ._platform import obstacle

# Classes go by their exact names: a subclass that we have not read may use the weights in a way of its own.
_FP8_METHODS = ("Fp8LinearMethod", "CompressedTensorsW8A8Fp8", "ModelOptFp8LinearMethod", "W8A8Fp8LinearMethod")
_HALF_METHODS = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")

_half_operator = torch.library.custom_op("tilehone::half_linear", _half_linear.multiply, mutates_args=())
_half_operator.register_fake(_half_linear.output)


class Linear:
    """Stands in for the `apply` of a loaded layer's method."""

    weights: LinearWeights
    keeps_a_copy = False
    """Whether it has derived tensors from the weights, which an update would leave stale."""
    optional = False
    """Whether strict mode lets its calls pass with no tuned row."""

    def __init__(self, layer: Any) -> None:
        self.stock = layer.quant_method.apply

    def __call__(self, layer: Any, x: Any, bias: Tensor | None = None, **options: Any) -> Tensor:
        # For context parallelism, SGLang lends a layer's method to a copy that it has gathered from all ranks.
        is_ours = hasattr(layer, "tilehone") and self.takes(x) and not options
        out: Tensor = self.run(layer, x, bias) if is_ours else self.stock(layer, x, bias, **options)
        return out

    def takes(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.dtype is not FP8

    def run(self, layer: Any, x: Any, bias: Tensor | None) -> Tensor:
        raise NotImplementedError


class _Blocks(Linear):
    weights = "fp8"

    def __init__(self, layer: Any, method: Any) -> None:
        super().__init__(layer)
        # SGLang's own kernel is told whether to round the tokens' scales up to powers of two.
        options = getattr(getattr(method, "w8a8_block_fp8_linear", None), "keywords", {})
        self._ue8m0_from = 0 if options.get("act_scale_ue8m0") else None

    def takes(self, x: Any) -> bool:
        return x[1].dtype is torch.float32 if isinstance(x, tuple) else super().takes(x)

    def run(self, layer: Any, x: Any, bias: Tensor | None) -> Tensor:
        w, (x, x_scale) = layer.weight, x[:2] if isinstance(x, tuple) else (x, None)
        packed, ue8m0_from = PackedLinear(w, _scales(layer), w.shape[1]), self._ue8m0_from if x_scale is None else None
        return linear(x, packed, x_scale, bias, dtype=layer.params_dtype, ue8m0_from=ue8m0_from)


class _Channels(Linear):
    """SGLang has transposed the weights, as a view. Each token gets a scale of its own, in place of any static one."""

    weights = "fp8_channel"
    keeps_a_copy = True

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._scale = channel_scales(layer.weight_scale.data, layer.weight.shape[1])

    def run(self, layer: Any, x: Any, bias: Tensor | None) -> Tensor:
        w = layer.weight.t()
        return linear(x, PackedLinear(w, self._scale, w.shape[1], self.weights, self.optional), bias=bias)


class _Folded(Linear):
    """MXFP8, or FP8 in 32x32 blocks."""

    keeps_a_copy = True

    def __init__(self, layer: Any, weights: LinearWeights) -> None:
        super().__init__(layer)
        self.weights = weights
        self._scale, self._widened = fold_in_place(layer.weight.data, _scales(layer).data, weights)
        refresh_derived_weights(layer)

    def run(self, layer: Any, x: Any, bias: Tensor | None) -> Tensor:
        w = layer.weight if self._widened is None else self._widened
        return linear(x, PackedLinear(w, self._scale, w.shape[1], self.weights, self.optional), bias=bias)


class _Halves(Linear):
    weights = "bf16"

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.most_tokens = _serving.half_tokens()

    def run(self, layer: Any, x: Any, bias: Tensor | None) -> Tensor:
        multiply = _half_operator if torch.compiler.is_compiling() else _half_linear.multiply
        out: Tensor = multiply(x, layer.weight, bias, False, self.most_tokens)
        return out


def take(name: str, layer: Any) -> Linear | str:
    """Puts a loaded layer on tilehone, or says why it stays on SGLang's kernels."""
    choice = _choose(name, layer)
    if isinstance(choice, Linear) and not isinstance(layer, VocabParallelEmbedding):
        layer.quant_method.apply = choice
    return choice


def compute_logits(
    stock: Callable[..., Tensor], processor: Any, x: Tensor, head: Any, *others: Any, **more: Any
) -> Tensor:
    """SGLang multiplies by an unquantised output layer without its method, and ignores any bias."""
    choice = getattr(head, "tilehone", None)
    if isinstance(choice, _Halves) and x.dtype is head.weight.dtype and len(x) <= choice.most_tokens:
        return choice.run(head, x, None)
    return stock(processor, x, head, *others, **more)


def _choose(name: str, layer: Any) -> Linear | str:
    method = getattr(layer, "scheme", None) or layer.quant_method
    kind, is_head = type(method).__name__, isinstance(layer, VocabParallelEmbedding)
    if kind not in (*_HALF_METHODS, *(() if is_head else _FP8_METHODS)):
        return f"tilehone has no linear kernel for its format (SGLang's {kind})"
    w = layer.weight
    if reason := obstacle("linear", w, w.dtype if kind in _HALF_METHODS else layer.params_dtype):
        return reason
    if name.endswith(".wo_a") or getattr(layer, "keep_plain_weight_layout", False) or w.dim() != 2:
        return "the model multiplies its weights itself"
    if kind in _HALF_METHODS:
        if is_head and setting("enable_fp32_lm_head"):
            return "its logits have a type of their own"
        return _serving.half_linear_obstacle(w) or _Halves(layer)
    if getattr(method, "use_marlin", False) or not get_fp8_gemm_runner_backend().is_auto():
        return "SGLang was told to use a kernel of its own"
    return _choose_fp8(layer, method)


def _choose_fp8(layer: Any, method: Any) -> Linear | str:
    w, scales, block = layer.weight, _scales(layer), getattr(method, "weight_block_size", None)
    if w.dtype is FP8 and getattr(method, "use_mxfp8", False):
        return _serving.linear_obstacle(w.shape[1]) or _Folded(layer, "mxfp8")
    if w.dtype is FP8 and list(block or ()) == [MX_GROUP, MX_GROUP]:
        if as_e8m0(scales) is None:
            return f"the scales of its {MX_GROUP}x{MX_GROUP} blocks are not all powers of two"
        return _serving.linear_obstacle(w.shape[1]) or _Folded(layer, "fp8_32x32")
    if w.dtype is FP8 and not block and w.t().is_contiguous() and scales.numel() in (1, w.shape[1]):
        return _serving.linear_obstacle(len(w)) or _Channels(layer)
    is_in_blocks = scales.dtype is torch.float32 and scales.shape == (blocks(len(w)), blocks(w.shape[1]))
    if w.dtype is FP8 and list(block or ()) == [BLOCK, BLOCK] and is_in_blocks:
        return _serving.linear_obstacle(w.shape[1]) or _Blocks(layer, method)
    return f"its FP8 weights have no scale per channel, per {BLOCK}x{BLOCK} block or per {MX_GROUP}x{MX_GROUP} block"


def _scales(layer: Any) -> Tensor:
    scales: Tensor = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    return scales
