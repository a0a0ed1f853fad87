"""What the log says once a model has loaded."""

from typing import Any

import torch
from torch.nn import Module
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import supports_multimodal

from .. import _serving
from .._takings import (
    Takings,
    describe_experts_left,
    describe_experts_taken,
    describe_linear_left,
    describe_linear_taken,
)
from . import _choose, _linear

# vLLM prints only the loggers under its own name.
_logger = init_logger("vllm.tilehone")
_UNQUANTISED = (UnquantizedLinearMethod, UnquantizedFusedMoEMethod, UnquantizedEmbeddingMethod, type(None))
_has_reported = False


def report(model: Module) -> None:
    """Logs each shape that was taken, each that was left and why, and then the totals."""
    global _has_reported
    takings, taken = Takings("vLLM", _logger.info_once, _logger.warning_once), set()
    for layer in model.modules():
        if not isinstance(layer, LinearBase | RoutedExperts | ParallelLMHead):
            continue
        if isinstance(layer.quant_method, _UNQUANTISED):
            takings.unquantised += 1
        elif reason := _reason_left(layer):
            takings.leave(_describe_left(layer), reason)
        else:
            taken.add(layer)
            takings.take("moe" if isinstance(layer, RoutedExperts) else "linear", _describe_taken(layer))
    # A draft model loads after the one that it serves, and may well be unquantised.
    is_draft = _has_reported and getattr(get_current_vllm_config_or_none(), "speculative_config", None) is not None
    _has_reported = True
    takings.conclude(type(model).__name__, *_bytes_for_one_token(model, taken), is_draft)


def _reason_left(layer: Any) -> str | None:
    kinds = _serving.kinds("TILEHONE_VLLM")
    kind, reason_left = (
        ("moe", _choose.reason_left) if isinstance(layer, RoutedExperts) else ("linear", _linear.reason_left)
    )
    reason = reason_left(layer)
    return f"TILEHONE_VLLM is `{','.join(kinds)}`" if reason and kind not in kinds else reason


def _describe_left(layer: Any) -> str:
    if isinstance(layer, RoutedExperts):
        config = layer.moe_config
        return describe_experts_left(config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded)
    if isinstance(layer, ParallelLMHead):
        return describe_linear_left(layer.num_embeddings_per_partition, layer.embedding_dim)
    n, k = sum(layer.output_partition_sizes), getattr(layer, "input_size_per_partition", layer.input_size)
    return describe_linear_left(n, k)


def _describe_taken(layer: Any) -> str:
    if isinstance(layer, RoutedExperts):
        return describe_experts_taken(layer.quant_method.storage.packed, layer.quant_method.activations)
    n, k = layer.weight.shape
    return describe_linear_taken(n, k)


def _bytes_for_one_token(model: Any, taken: set[Module]) -> tuple[float, float]:
    """The bytes of weights that decoding one token reads through our kernels, and in all, if routing is even."""
    modules = list((model.get_language_model() if supports_multimodal(model) else model).modules())
    # To decode, latent attention multiplies by its own 16-bit copy of these layers.
    absorbed = {getattr(module, "kv_b_proj", None) for module in modules if hasattr(module, "W_UK_T")}
    ours = total = 0.0
    seen: set[torch.Tensor] = set()
    for module in modules:
        is_lookup = isinstance(module, VocabParallelEmbedding | torch.nn.Embedding)
        if module in absorbed or (is_lookup and not isinstance(module, ParallelLMHead)):
            continue
        parameters = set(module.parameters(recurse=False)) - seen
        seen |= parameters
        size = float(sum(parameter.nbytes for parameter in parameters))
        if isinstance(module, RoutedExperts):
            size *= module.top_k / module.global_num_experts
        total += size
        ours += size if module in taken else 0
    return ours, total
