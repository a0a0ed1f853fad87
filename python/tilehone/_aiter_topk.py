"""AITER's top-k functions, on top of `route`."""

from torch import Tensor

from ._route import Routing, route
from ._tensors import check_out, refusal


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The `topk` likeliest experts under a softmax: their weights, and then their ids.

    `topk_ids` and `topk_weights` receive the results if they are given. They may have more rows than there are tokens.
    """
    if len(hidden_states) != len(gating_output):
        raise refusal("gating_output", f"has {len(gating_output)} rows, but hidden_states has {len(hidden_states)}")
    weights, ids = route(gating_output, Routing(topk, renormalize=renormalize))
    return _delivered("topk_weights", weights, topk_weights), _delivered("topk_ids", ids, topk_ids)


def biased_grouped_topk(
    gating_output: Tensor,
    correction_bias: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    routed_scaling_factor: float = 1.0,
) -> None:
    """DeepSeek-V3's routing, into `topk_weights` and `topk_ids`, whose width is the number of experts to choose."""
    routing = Routing(
        topk_ids.shape[-1], "sigmoid", correction_bias, num_expert_group, topk_group, need_renorm, routed_scaling_factor
    )
    weights, ids = route(gating_output, routing)
    _delivered("topk_weights", weights, topk_weights)
    _delivered("topk_ids", ids, topk_ids)


def _delivered(name: str, result: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        return result
    check_out(given[: len(result)], result.shape, result.dtype, result.device, name)
    given[: len(result)] = result
    return given
