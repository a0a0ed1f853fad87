"""What the log says once a model has loaded."""

import logging
from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from torch import Tensor
from torch.nn import Embedding, Module

from .. import _takings

_logger = logging.getLogger("sglang.tilehone")


def is_quantised(layer: Module) -> bool:
    method = getattr(layer, "quant_method", None)
    return method is not None and not type(method).__name__.startswith("Unquantized")


def decoding_modules(model: Module) -> dict[str, Module]:
    """The modules that a decoding step runs, by name. Those for images and sound are not among them."""
    others = ("vision", "visual", "audio", "mm_projector", "multi_modal_projector", "embed_vision", "embed_audio")
    return {
        name: module for name, module in model.named_modules() if not name.removeprefix("model.").startswith(others)
    }


def report(model: Module, is_draft: bool) -> None:
    """Logs each shape that was taken, each that was left and why, and then the totals."""
    takings, taken = _takings.Takings("SGLang", _logger.info, _logger.warning), set()
    for layer in model.modules():
        if not isinstance(layer, LinearBase | FusedMoE | ParallelLMHead):
            continue
        choice = getattr(layer, "tilehone", "it is no part of the language model")
        if isinstance(choice, str):
            takings.leave(_describe_left(layer), choice, is_quantised(layer))
        else:
            taken.add(layer)
            takings.take("moe" if isinstance(layer, FusedMoE) else "linear", _describe_taken(layer, choice))
    takings.conclude(type(model).__name__, *_bytes_for_one_token(model, taken), is_draft)


def _describe_taken(layer: Any, choice: Any) -> str:
    if isinstance(layer, FusedMoE):
        return _takings.describe_experts_taken(choice.packed, choice.activations)
    return _takings.describe_linear_taken(*_sizes(layer), choice.weights)


def _describe_left(layer: Any) -> str:
    if isinstance(layer, FusedMoE):
        return _takings.describe_experts_left(layer.hidden_size, layer.intermediate_size_per_partition)
    return _takings.describe_linear_left(*_sizes(layer))


def _sizes(layer: Any) -> tuple[int, int]:
    """This rank's N and K."""
    if isinstance(layer, ParallelLMHead):
        return layer.num_embeddings_per_partition, layer.embedding_dim
    n = getattr(layer, "output_size_per_partition", sum(getattr(layer, "output_partition_sizes", [layer.output_size])))
    return n, getattr(layer, "input_size_per_partition", layer.input_size)


def _bytes_for_one_token(model: Module, taken: set[Module]) -> tuple[float, float]:
    """The bytes of weights that decoding one token reads through our kernels, and in all, if routing is even."""
    modules = decoding_modules(model).values()
    # To decode, latent attention multiplies by its own copy of these layers.
    absorbed = {getattr(module, "kv_b_proj", None) for module in modules if hasattr(module, "w_kc")}
    ours = total = 0.0
    seen: set[Tensor] = set()
    for module in modules:
        is_output = isinstance(module, ParallelLMHead) or module is getattr(model, "lm_head", None)
        if isinstance(module, VocabParallelEmbedding | Embedding) and not is_output:
            continue
        parameters = set(module.parameters(recurse=False)) - seen
        seen |= parameters
        size = float(sum(parameter.nbytes for parameter in parameters))
        if isinstance(module, FusedMoE):
            size *= _share_of_experts(module)
        total += size
        ours += size if module in taken and module not in absorbed else 0
    return ours, total


def _share_of_experts(layer: Any) -> float:
    """The share of a rank's experts that an average token reads. A fused shared expert takes every token."""
    shared, local = layer.num_fused_shared_experts, layer.num_local_experts
    routed = ((layer.top_k or 1) - shared) * (local - shared) / layer.num_global_routed_experts
    return float((routed + shared) / local)
