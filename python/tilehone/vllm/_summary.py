"""What the log says once a model has loaded."""

from typing import Any

import torch
from torch.nn import Module
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from .._serving import half_tokens
from .._takings import (
    Takings,
    describe_experts_left,
    describe_experts_taken,
    describe_linear_left,
    describe_linear_taken,
)
from . import _batched, _linear
from ._layers import decoding_modules, is_unquantised, kind_of, layers_of, reason_left

# vLLM prints only the loggers under its own name.
_logger = init_logger("vllm.tilehone")
_has_reported = False


def report(model: Module) -> None:
    """Logs each shape that was taken, each that was left and why, and then the totals."""
    global _has_reported
    takings, taken = Takings("vLLM", _logger.info_once, _logger.warning_once), set()
    decoding = decoding_modules(model)
    for layer in layers_of(model):
        if is_unquantised(layer) and layer not in decoding:
            takings.unquantised += 1
        elif reason := reason_left(layer):
            takings.leave(_describe_left(layer), reason, is_quantised=not is_unquantised(layer))
        else:
            taken.add(layer)
            takings.take(kind_of(layer), _describe_taken(layer))
    for module in model.modules():
        for groups, n, k in (matrix.shape for matrix in _batched.absorbed_by(module)):
            takings.take("linear", describe_linear_taken(n, k, "bf16", groups))
    # A draft model loads after the one that it serves, and may well have no layer for us.
    is_draft = _has_reported and getattr(get_current_vllm_config_or_none(), "speculative_config", None) is not None
    _has_reported = True
    takings.conclude(type(model).__name__, *bytes_for_one_token(model, taken), is_draft)


def _sizes(layer: Any) -> tuple[int, int]:
    """N and K of this rank's share of a linear layer."""
    if isinstance(layer, VocabParallelEmbedding):
        return layer.num_embeddings_per_partition, layer.embedding_dim
    return sum(layer.output_partition_sizes), getattr(layer, "input_size_per_partition", layer.input_size)


def _describe_left(layer: Any) -> str:
    if isinstance(layer, RoutedExperts):
        config = layer.moe_config
        return describe_experts_left(config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded)
    return describe_linear_left(*_sizes(layer))


def _describe_taken(layer: Any) -> str:
    if isinstance(layer, RoutedExperts):
        return describe_experts_taken(layer.quant_method.storage.packed, layer.quant_method.activations)
    (n, k), weights = _sizes(layer), "bf16" if is_unquantised(layer) else _linear.kernel_of(layer).weights
    if getattr(layer, "is_bmm", False):
        groups = layer.bmm_batch_size
        return f"{describe_linear_taken(n // groups, k, weights, groups)}, for up to {half_tokens()} tokens"
    return describe_linear_taken(n, k, weights)


def bytes_for_one_token(model: Module, taken: set[Module]) -> tuple[float, float]:
    """The bytes of weights that decoding one token reads through our kernels, and in all, if routing is even."""
    decoding, layers = decoding_modules(model), set(layers_of(model))
    # To decode, latent attention multiplies by the matrices that it has derived from these layers.
    absorbed = {getattr(module, "kv_b_proj", None) for module in decoding if hasattr(module, "W_UK_T")}
    ours = total = 0.0
    seen: set[torch.Tensor] = set()
    # A parameter that modules share belongs to the innermost.
    for module in reversed(list(model.modules())):
        is_lookup = isinstance(module, VocabParallelEmbedding | torch.nn.Embedding) and module not in layers
        if module not in decoding or module in absorbed or is_lookup:
            continue
        parameters = set(module.parameters(recurse=False)) - seen
        seen |= parameters
        size = float(sum(parameter.nbytes for parameter in parameters))
        if isinstance(module, RoutedExperts):
            size *= module.top_k / module.global_num_experts
        total += size
        ours += size if module in taken else sum(matrix.nbytes for matrix in _batched.absorbed_by(module))
    return ours, total
