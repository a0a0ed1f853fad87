"""The layers of a loaded model that we could run, and what has become of each."""

import dataclasses
from typing import Any

from torch.nn import Module
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.dequant_linear import DequantLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import supports_multimodal

from .. import _serving
from . import _choose, _halves, _linear

_UNQUANTISED = (UnquantizedLinearMethod, UnquantizedFusedMoEMethod, UnquantizedEmbeddingMethod, DequantLinearMethod)


def layers_of(model: Module) -> list[Any]:
    """The linear layers, the output layer and the experts."""
    # The output layer may be the embedding itself.
    heads = {getattr(module, "lm_head", None) for module in model.modules()}
    return [
        module
        for module in model.modules()
        if isinstance(module, LinearBase | RoutedExperts | ParallelLMHead)
        or (isinstance(module, VocabParallelEmbedding) and module in heads)
    ]


def decoding_modules(model: Any) -> set[Module]:
    """The modules that a decoding step runs, which those for images and sound are not."""
    language = model.get_language_model() if supports_multimodal(model) else model
    return {*language.modules(), *(layer for layer in layers_of(model) if isinstance(layer, VocabParallelEmbedding))}


def is_unquantised(layer: Any) -> bool:
    return isinstance(layer.quant_method, _UNQUANTISED)


def kind_of(layer: Module) -> _serving.Kind:
    return "moe" if isinstance(layer, RoutedExperts) else "linear"


def take_unquantised(model: Module) -> None:
    """Models choose these layers' methods up to the end of loading, so we come after that."""
    for layer in decoding_modules(model).intersection(layers_of(model)):
        if kind_of(layer) == "linear" and is_unquantised(layer):
            _halves.take(layer)


def excuse_newer_formats(model: Module) -> None:
    """See `is_basic`."""
    kernels, methods = [], []
    for layer in (layer for layer in layers_of(model) if not reason_left(layer)):
        if kind_of(layer) == "moe":
            methods.append(layer.quant_method)
        elif not is_unquantised(layer):
            kernels.append(_linear.kernel_of(layer))
    newer_kernels = [kernel for kernel in kernels if not _serving.is_basic(kernel.weights)]
    newer_methods = [each for each in methods if not _serving.is_basic(each.source.weights, each.options["activation"])]
    if len(newer_kernels) + len(newer_methods) < len(kernels) + len(methods):
        for kernel in newer_kernels:
            kernel.optional = True
        for storage in (method.storage for method in newer_methods):
            storage.packed = dataclasses.replace(storage.packed, optional=True)


def reason_left(layer: Any) -> str | None:
    """Why a layer does not run on tilehone, or None if it does."""
    kinds = _serving.kinds("TILEHONE_VLLM")
    if kind_of(layer) not in kinds:
        return f"TILEHONE_VLLM is `{','.join(kinds)}`"
    if kind_of(layer) == "moe":
        return _choose.reason_left(layer)
    return _halves.reason_left(layer) if is_unquantised(layer) else _linear.reason_left(layer)
