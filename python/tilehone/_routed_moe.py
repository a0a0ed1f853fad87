"""Experts that route their own tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native
from ._devices import device
from ._expert_filter import selector
from ._forms import once_per_form
from ._moe import Activation, Activations, PackedExperts, betas, check_packed, check_tokens, count_tokens
from ._route import Routing, checked_router, fields_of
from ._tensors import HALVES, copy_to, dense, needs_dispatcher, ordinal_of, stream_of, workspace, wrong_shape

_Tensors = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]


def routed_moe(
    x: Tensor,
    packed: PackedExperts,
    logits: Tensor,
    routing: Routing,
    activations: Activations | None = None,
    activation: Activation = "silu",
    swiglu_limit: float | None = None,
    expert_mask: Tensor | None = None,
    expert_map: Tensor | None = None,
    *,
    doweight_stage1: bool = False,
    ue8m0: bool = False,
    beta: float | None = None,
    linear_beta: float | None = None,
    padding: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The bits of `moe(x, packed, *route(logits, routing, padding=padding), ...)`, in one call.

    On Hopper, up to eight tokens are routed in the launch that multiplies them.
    """
    check_packed(packed)
    fields = fields_of(routing)
    result = (_operator if needs_dispatcher(x, logits, fields[0], out) else _run)(
        x,
        packed.data,
        packed.weights,
        packed.layout,
        logits,
        padding,
        *fields,
        activations,
        activation,
        swiglu_limit,
        expert_mask,
        expert_map,
        bool(doweight_stage1),
        bool(ue8m0),
        beta,
        linear_beta,
        packed.optional,
    )
    return copy_to(out, result)


@once_per_form
def _checked(
    tensors: _Tensors,
    weights: str,
    layout: tuple[int, ...],
    sizes: tuple[int, ...],
    score: str,
    renormalize: bool,
    scale: float,
) -> tuple[_Tensors, tuple[int, _native.ExpertLayout, _native.Router, int, int | None]]:
    """The tensors as kernels read them; and the device, the experts, the router, the count of tokens, and each token's
    count of logits, if there is a row of them for each.
    """
    x, packed, logits, bias, padding = tensors
    ordinal, described = ordinal_of("packed", packed), _native.ExpertLayout(weights, layout)
    check_tokens(x, False, packed, ordinal)
    tokens = count_tokens(x, described.model_dim)
    router, logits, bias, padding = checked_router(ordinal, logits, padding, bias, sizes, score, renormalize, scale)
    scored = logits.shape[-1] if logits.shape[:-1] in ((tokens,), x.shape[:-1]) else None
    return (dense(x, ordinal), packed, logits, bias, padding), (ordinal, described, router, tokens, scored)


def _run(
    x: Tensor,
    packed: Tensor,
    weights: str,
    layout: Sequence[int],
    logits: Tensor,
    padding: Tensor | None,
    bias: Tensor | None,
    sizes: list[int],
    score: str,
    renormalize: bool,
    scale: float,
    activations: str | None,
    activation: str,
    swiglu_limit: float | None,
    expert_mask: Tensor | None,
    expert_map: Tensor | None,
    doweight_stage1: bool,
    ue8m0: bool,
    beta: float | None,
    linear_beta: float | None,
    optional: bool,
) -> Tensor:
    (x, _, logits, bias, padding), (ordinal, described, router, tokens, scored) = _checked(
        (x, packed, logits, bias, padding), weights, tuple(layout), tuple(sizes), score, renormalize, scale
    )
    choices, local, kind = described.experts, None, None
    if expert_mask is not None or expert_map is not None:
        local = selector(expert_mask, expert_map, described.experts, ordinal)
        kind = (expert_map is None, local.shape[0])
        # A mask may have entries for shared experts after those of the routed ones.
        choices = min(logits.shape[-1], local.shape[0])
    if scored != choices:
        raise wrong_shape("logits", logits, *x.shape[:-1], choices)
    plan = _native.plan_moe(
        device(ordinal),
        described,
        (tokens, sizes[0]),
        HALVES[x.dtype],
        activations,
        activation,
        swiglu_limit,
        doweight_stage1,
        ue8m0,
        kind,
        betas(activation, beta, linear_beta),
        None,
        None,
        router,
        optional,
    )
    out = torch.empty_like(x)
    plan.run(stream_of(ordinal), x, padding, packed, bias, logits, local, out, workspace(x, plan.workspace_bytes))
    return out


_operator = torch.library.custom_op("tilehone::routed_moe", _run, mutates_args=())
_operator.register_fake(lambda x, *_: x.new_empty(x.shape))
