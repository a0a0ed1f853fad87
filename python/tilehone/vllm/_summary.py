"""What the log says once a model has loaded."""

from collections import Counter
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
from . import _choose, _linear

# vLLM prints only the loggers under its own name.
_logger = init_logger("vllm.tilehone")
_UNQUANTISED = (UnquantizedLinearMethod, UnquantizedFusedMoEMethod, UnquantizedEmbeddingMethod, type(None))
_has_reported = False


def report(model: Module) -> None:
    """Logs each shape that was taken, each that was left and why, and then the totals."""
    global _has_reported
    taken: set[Module] = set()
    reasons: Counter[str] = Counter()
    unquantised = 0
    for layer in model.modules():
        if not isinstance(layer, LinearBase | RoutedExperts | ParallelLMHead):
            continue
        if isinstance(layer.quant_method, _UNQUANTISED):
            unquantised += 1
        elif reason := _reason_left(layer):
            reasons[reason] += 1
            _logger.warning_once("tilehone leaves %s to vLLM: %s", _describe_left(layer), reason)
        else:
            taken.add(layer)
            _logger.info_once("tilehone runs %s", _describe_taken(layer))

    experts = sum(isinstance(layer, RoutedExperts) for layer in taken)
    ours, total = _bytes_for_one_token(model, taken)
    summary = (
        f"tilehone takes {len(taken)} layers of {type(model).__name__} ({len(taken) - experts} linear, {experts} of "
        f"experts), and leaves {reasons.total()} quantised and {unquantised} unquantised layers to vLLM. "
        f"That is {ours / max(total, 1):.0%} of the {total / 1e9:.2f} GB of weights that one token reads on this rank"
    )
    (_logger.info_once if taken else _logger.warning_once)("%s", summary)

    # A draft model loads after the one that it serves, and may well be unquantised.
    is_draft = _has_reported and getattr(get_current_vllm_config_or_none(), "speculative_config", None) is not None
    _has_reported = True
    if not taken and not is_draft and _serving.switch("TILEHONE_STRICT"):
        why = reasons.most_common(1)[0][0] if reasons else "the checkpoint is not quantised"
        raise RuntimeError(f"TILEHONE_STRICT is set, but tilehone takes no layer of {type(model).__name__}: {why}")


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
        sizes = f"model_dim={config.hidden_dim_unpadded}, inter_dim={config.intermediate_size_per_partition_unpadded}"
        return f"a layer of experts ({sizes})"
    if isinstance(layer, ParallelLMHead):
        return f"a linear layer (N={layer.num_embeddings_per_partition}, K={layer.embedding_dim})"
    n, k = sum(layer.output_partition_sizes), getattr(layer, "input_size_per_partition", layer.input_size)
    return f"a linear layer (N={n}, K={k})"


def _describe_taken(layer: Any) -> str:
    if not isinstance(layer, RoutedExperts):
        return "the FP8 linear layers with N={}, K={}".format(*layer.weight.shape)
    method, packed = layer.quant_method, layer.quant_method.storage.packed
    return (
        f"the {method.weights.upper()} experts with model_dim={packed.model_dim}, inter_dim={packed.inter_dim}, "
        f"expert={packed.experts}, on {method.activations} activations"
    )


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
