"""Experts behind DeepEP, which vLLM's own code drives: it dispatches the tokens, calls a class here, and combines."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from .._masked_moe import masked_moe
from .._moe import moe
from .._tensors import BLOCK, FP8, blocks
from ._internals import ChosenExperts, expert_routing_tables

BACKENDS = ("deepep_high_throughput", "deepep_low_latency")


def kernel_for(method: Any, layer: Any) -> Any:
    """vLLM's pipeline around our experts. Tokens travel in FP8 if the experts would quantise them to that anyway."""
    config = method.moe
    in_fp8 = method.activations == "fp8" and config.hidden_dim % BLOCK == 0
    tokens = FusedMoEQuantConfig.make(FP8, block_shape=[BLOCK, BLOCK]) if in_fp8 else FusedMoEQuantConfig.make()
    experts = TilehoneMaskedExperts if config.use_deepep_ll_kernels else TilehoneContiguousExperts
    return make_moe_kernel(tokens, config, experts, expert_routing_tables(layer), experts_kwargs={"method": method})


def run(kernel: Any, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any) -> Tensor:
    """`shared` are the shared experts and their input, which run while the results travel back."""
    # The pipeline reads nothing of the weights but their count and their rank.
    weights = torch.empty(layer.local_num_experts, 0, 0, device="meta")
    routing = (layer.global_num_experts, layer.expert_map, layer.apply_router_weight_on_input)
    out: Tensor = kernel.apply(x, weights, weights, topk_weights, topk_ids, layer.activation, *routing, *shared)
    return out


class _Experts(ChosenExperts, FusedMoEExpertsModular):
    def __init__(self, method: Any, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.method = method


class TilehoneContiguousExperts(_Experts):
    """The high-throughput mode delivers each token once, with its routing."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, _: int, hidden: int, *__: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (tokens, hidden)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if apply_router_weight_on_input:
            # The tokens were multiplied by their weights before they were sent.
            topk_weights = torch.ones_like(topk_weights)
        packed, options = self.method.storage.packed, self.method.options
        routing = (topk_weights, topk_ids)
        output.copy_(moe(hidden_states, packed, *routing, expert_map=expert_map, x_scale=a1q_scale, **options))


class TilehoneMaskedExperts(_Experts):
    """The low-latency mode delivers a block of rows for each expert, and weights the results as it combines them."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, capacity: int, _: int, hidden: int, *__: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self.moe_config.num_local_experts, capacity, hidden)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_ids: Tensor,
        global_num_experts: int,
        a1q_scale: Tensor | None,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        # `topk_ids` are this rank's own, and the other ranks have about as many.
        rows = blocks(topk_ids.numel() * self.num_dispatchers, global_num_experts)
        masked_moe(
            hidden_states,
            self.method.storage.packed,
            expert_tokens_meta.expert_num_tokens,
            a1q_scale,
            expected_rows=min(max(rows, 1), hidden_states.shape[1]),
            out=output,
            **self.method.options,
        )
