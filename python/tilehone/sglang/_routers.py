"""The top-k in front of our experts."""

from typing import Any

import torch
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat
from torch.nn import Module

from .._route import Routing, is_possible
from ._experts import Experts
from ._internals import setting

# These blocks give their top-k's result to their experts, and do nothing else with it.
_BLOCKS = ("Qwen3MoeSparseMoeBlock", "GptOssSparseMoeBlock", "DeepseekV2MoE")
_NEED_THE_IDS = ("enable_return_routed_experts", "expert_distribution_recorder_mode", "ep_dispatch_algorithm")


def connect(block: Module, layer: Any) -> None:
    """Has the block's top-k pass its logits on if `routed_moe` chooses exactly as it would, and otherwise give ids."""
    for topk in (child for child in block.children() if isinstance(child, TopK)):
        routing = _routing_of(topk.topk_config, layer.tilehone) if _may_defer(block, layer) else None
        layer.tilehone.routing = routing = routing if routing and is_possible(routing, layer.num_experts) else None
        topk.topk_config.output_format = TopKOutputFormat.BYPASSED if routing else TopKOutputFormat.STANDARD


def _may_defer(block: Module, layer: Any) -> bool:
    is_local = layer.moe_ep_size == 1 and get_moe_a2a_backend().is_none()
    is_plain = type(block).__name__ in _BLOCKS and not layer.num_fused_shared_experts
    return is_plain and is_local and not any(map(setting, _NEED_THE_IDS))


def _routing_of(config: Any, experts: Experts) -> Routing | None:
    bias = config.correction_bias
    is_unusual = config.custom_routing_function or config.apply_routed_scaling_factor_on_output
    if is_unusual or experts.weighs_first:
        return None
    if not config.use_grouped_topk and config.scoring_func == "softmax" and bias is None:
        return Routing(config.top_k, renormalize=config.renormalize, scale=experts.factor)
    is_sigmoid = config.use_grouped_topk and config.scoring_func == "sigmoid"
    if is_sigmoid and bias is not None and bias.dtype is torch.float32:
        groups = (config.num_expert_group, config.topk_group)
        return Routing(config.top_k, "sigmoid", bias, *groups, config.renormalize, experts.factor)
    return None
