"""Routing: from a router's logits to each token's experts and their weights."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from . import _native
from ._devices import device
from ._tensors import FLOATS, check, check_shape, dense, needs_dispatcher, ordinal_of, stream_of, wrong_shape

Score = Literal["softmax", "sigmoid", "sqrtsoftplus"]

_FLAGS = (torch.bool,)


@dataclass(frozen=True, eq=False)
class Routing:
    """How tokens choose their experts. Ties go to the lower index, and a NaN comes after every number."""

    topk: int
    score: Score = "softmax"
    """What turns a logit into a score."""
    bias: Tensor | None = None
    """`[experts]`, added to the scores only in order to choose. Types other than f32 cost a conversion on each call."""
    groups: int = 1
    """The equal runs that the experts are cut into. One ranks by its best expert, or with a bias by its best two."""
    topk_groups: int = 1
    """The groups that a token may choose from."""
    renormalize: bool = True
    """Whether a token's weights are divided by their sum."""
    scale: float = 1.0
    """What they are then multiplied by."""


def fields_of(routing: Routing) -> tuple[Tensor | None, list[int], str, bool, float]:
    """A routing in the types that a custom operator can take."""
    if not isinstance(routing, Routing):
        raise TypeError(f"operand `routing`: is {type(routing).__name__}, but must be a Routing")
    sizes = [routing.topk, routing.groups, routing.topk_groups]
    return routing.bias, sizes, routing.score, bool(routing.renormalize), float(routing.scale)


def route(logits: Tensor, routing: Routing, *, padding: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """From `[..., experts]` logits to f32 weights and int32 ids, both `[..., topk]`, with the best expert first.

    Args:
        padding: `[...]` bool. A token that it marks gets the id -1 and the weight 0, and so reads no expert.
    """
    fields = fields_of(routing)
    result: tuple[Tensor, Tensor] = (_operator if needs_dispatcher(logits, fields[0]) else _route)(
        logits, padding, *fields
    )
    return result


_router = functools.lru_cache(maxsize=256)(_native.router)


def is_possible(routing: Routing, experts: int) -> bool:
    """Whether `route` takes this routing among so many experts."""
    bias, (topk, groups, topk_groups), score, renormalize, scale = fields_of(routing)
    try:
        _router((experts, topk, groups, topk_groups), "f32", score, (bias is not None, renormalize, False), scale)
    except ValueError:
        return False
    return True


def checked_router(
    ordinal: int,
    logits: Tensor,
    padding: Tensor | None,
    bias: Tensor | None,
    sizes: Sequence[int],
    score: str,
    renormalize: bool,
    scale: float,
) -> tuple[_native.Router, Tensor, Tensor | None, Tensor | None]:
    """The router, and then the logits, the bias and the padding as kernels read them."""
    check("logits", logits, ordinal, FLOATS)
    if not logits.dim():
        raise wrong_shape("logits", logits, "...", "experts")
    *tokens, experts = logits.shape
    if bias is not None:
        check("bias", bias, ordinal, FLOATS)
        check_shape("bias", bias, experts)
        bias = dense(bias.float(), ordinal)
    if padding is not None:
        check("padding", padding, ordinal, _FLAGS)
        check_shape("padding", padding, *tokens)
        padding = padding.contiguous()
    # A negative count is refused as a zero is.
    topk, groups, topk_groups = (max(size, 0) for size in sizes)
    flags = (bias is not None, renormalize, padding is not None)
    router = _router((experts, topk, groups, topk_groups), FLOATS[logits.dtype], score, flags, scale)
    return router, dense(logits, ordinal), bias, padding


def _route(
    logits: Tensor,
    padding: Tensor | None,
    bias: Tensor | None,
    sizes: list[int],
    score: str,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    ordinal = ordinal_of("logits", logits)
    router, *inputs = checked_router(ordinal, logits, padding, bias, sizes, score, renormalize, scale)
    outputs = _outputs(logits, padding, bias, sizes)
    _native.route(device(ordinal), stream_of(ordinal), router, logits.numel() // logits.shape[-1], (*inputs, *outputs))
    return outputs


def _outputs(logits: Tensor, _: object, __: object, sizes: list[int], *___: object) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], sizes[0])
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


_operator = torch.library.custom_op("tilehone::route", _route, mutates_args=())
_operator.register_fake(_outputs)
