"""The routers of our experts, where `route` chooses exactly as they do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

from .._route import Routing, is_possible, route
from ._internals import RoutesByOurKernel, is_watched, looks_experts_up, put_in_front


class Unrouted(NamedTuple):
    """What a router gives in place of ids, when its experts are to route for themselves."""

    routing: Routing
    padding: Tensor | None


class TilehoneRouter(RoutesByOurKernel):
    """Goes in front of one of vLLM's routers."""

    routing: Routing
    defers = False

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return route(logits, self.routing, padding=get_moe_padding_mask(len(logits)))

    def select_experts(self, hidden_states: Tensor, router_logits: Tensor, *arguments: Any, **options: Any) -> Any:
        if self.defers:
            return router_logits, Unrouted(self.routing, get_moe_padding_mask(len(router_logits)))
        stock: Any = super()
        return stock.select_experts(hidden_states, router_logits, *arguments, **options)


def take_all(model: Module) -> None:
    for runner in (module for module in model.modules() if isinstance(module, MoERunner)):
        router, is_ours = runner.router, hasattr(runner.routed_experts.quant_method, "routes_in_place")
        if is_ours and not isinstance(router, TilehoneRouter) and (routing := _routing_of(router)):
            put_in_front(TilehoneRouter, router)
            router.routing = routing


@contextmanager
def routing_with_experts(runner: Any) -> Iterator[None]:
    """Within this, the router's result goes straight to the experts, so they may route in their own launch."""
    router = runner.router
    if not isinstance(router, TilehoneRouter):
        yield
        return
    router.defers = runner.routed_experts.quant_method.routes_in_place and not is_watched(router)
    try:
        yield
    finally:
        router.defers = False


def _routing_of(router: Any) -> Routing | None:
    # Classes go by their exact names: a subclass that we have not read may choose in a way of its own.
    name, bias, groups = type(router).__name__, getattr(router, "e_score_correction_bias", None), (1, 1)
    if name == "GroupedTopKRouter" and router.num_expert_group < router.global_num_experts:
        groups = (router.num_expert_group, router.topk_group)
    elif name not in ("FusedTopKRouter", "FusedTopKBiasRouter"):
        return None
    # With groups and no bias, vLLM rounds the scores to 16 bits before it chooses.
    has_right_bias = name == "FusedTopKRouter" or (bias is not None and bias.dtype is torch.float32)
    fused = getattr(router, "num_fused_shared_experts", 0)
    if not has_right_bias or looks_experts_up(router) or fused:
        return None
    scale = getattr(router, "routed_scaling_factor", 1.0)
    routing = Routing(router.top_k, router.scoring_func, bias, *groups, router.renormalize, scale)
    return routing if is_possible(routing, router.global_num_experts) else None
