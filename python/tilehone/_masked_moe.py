"""Experts whose tokens arrive already sorted, in the low-latency layout of an all-to-all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native
from ._devices import device
from ._expert_filter import IDS, int32
from ._moe import Activation, Activations, PackedExperts, betas, check_packed, check_tokens, result_type
from ._tensors import (
    HALVES,
    blocks,
    check,
    check_out,
    check_shape,
    dense,
    f32_scales,
    needs_dispatcher,
    ordinal_of,
    refusal,
    stream_of,
    workspace,
    written,
    wrong_shape,
)

_USUAL_ROWS = 16


def masked_moe(
    x: Tensor,
    packed: PackedExperts,
    counts: Tensor,
    x_scale: Tensor | None = None,
    expected_rows: int | None = None,
    out: Tensor | None = None,
    *,
    activations: Activations | None = None,
    activation: Activation = "silu",
    swiglu_limit: float | None = None,
    ue8m0: bool = False,
    beta: float | None = None,
    linear_beta: float | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Sends the first `counts[e]` rows of `x[e]` through expert `e`, from `[E, capacity, H]` to the same shape.

    Rows past a count may hold anything, and are left unwritten in the result. The keywords are those of `moe`.

    Args:
        counts: `[E]`, on the device. Each is clamped to the capacity; int64 costs a conversion.
        x_scale: `[E, capacity, ceil(H/128)]` with any strides, if `x` is float8_e4m3fn.
        expected_rows: An expert's usual count, which only chooses the kernel. The default is 16.
        out: Where to write the result, which is then returned.
    """
    check_packed(packed)
    dtype = result_type(x, packed, x_scale, dtype, out)
    call = (x, packed.data, packed.weights, packed.layout, counts, x_scale, expected_rows, activations, activation)
    options = (swiglu_limit, ue8m0, beta, linear_beta, packed.optional)
    if out is not None:
        ordinal_of("x", x)
        check_out(out, x.shape, dtype, x.device)
    if not needs_dispatcher(x, x_scale, out):
        if out is None:
            return _run(*call, *options, dtype)
        _run_into(out, *call, *options)
        return written(out)
    if out is None:
        result: Tensor = _operator(*call, *options, dtype)
        return result
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in (x, x_scale, out)):
        raise refusal("out", "is given, but an operand needs a gradient")
    _operator_into(out, *call, *options)
    return out


def _run(
    x: Tensor,
    packed: Tensor,
    weights: str,
    layout: Sequence[int],
    counts: Tensor,
    x_scale: Tensor | None,
    expected_rows: int | None,
    activations: str | None,
    activation: str,
    swiglu_limit: float | None,
    ue8m0: bool,
    beta: float | None,
    linear_beta: float | None,
    optional: bool,
    dtype: torch.dtype,
) -> Tensor:
    check_tokens(x, x_scale is not None, packed, ordinal_of("packed", packed))
    out = x.new_empty(x.shape, dtype=dtype)
    options = (activations, activation, swiglu_limit, ue8m0, beta, linear_beta, optional)
    _run_into(out, x, packed, weights, layout, counts, x_scale, expected_rows, *options)
    return out


def _run_into(
    out: Tensor,
    x: Tensor,
    packed: Tensor,
    weights: str,
    layout: Sequence[int],
    counts: Tensor,
    x_scale: Tensor | None,
    expected_rows: int | None,
    activations: str | None,
    activation: str,
    swiglu_limit: float | None,
    ue8m0: bool,
    beta: float | None,
    linear_beta: float | None,
    optional: bool,
) -> None:
    ordinal, described = ordinal_of("packed", packed), _native.ExpertLayout(weights, layout)
    experts, hidden = described.experts, described.model_dim
    check_tokens(x, x_scale is not None, packed, ordinal)
    if x.dim() != 3 or x.shape[0] != experts or x.shape[2] != hidden:
        raise wrong_shape("x", x, experts, "capacity", hidden)
    check("counts", counts, ordinal, IDS)
    check_shape("counts", counts, experts)
    if expected_rows is not None and expected_rows < 0:
        raise refusal("expected_rows", f"is {expected_rows}, but must not be negative")
    capacity, strides = x.shape[1], None
    if x_scale is not None:
        x_scale = f32_scales("x_scale", x_scale, ordinal)
        check_shape("x_scale", x_scale, experts, capacity, blocks(hidden))
        strides = (x_scale.stride(1), x_scale.stride(2), x_scale.stride(0))
    rows = min(capacity, _USUAL_ROWS if expected_rows is None else max(expected_rows, 1))
    plan = _native.plan_moe(
        device(ordinal),
        described,
        (experts * rows, 1),
        HALVES[out.dtype],
        activations,
        activation,
        swiglu_limit,
        False,
        bool(ue8m0),
        None,
        betas(activation, beta, linear_beta),
        strides,
        capacity,
        None,
        optional,
    )
    # A copy of a strided `out` brings along the rows that must stay as they are.
    x, direct, scratch = dense(x, ordinal), dense(out, ordinal), workspace(x, plan.workspace_bytes)
    plan.run(stream_of(ordinal), x, x_scale, packed, None, int32(counts, ordinal), None, direct, scratch)
    if direct is not out:
        out.copy_(direct)


_operator = torch.library.custom_op("tilehone::masked_moe", _run, mutates_args=())
_operator.register_fake(lambda x, *others: x.new_empty(x.shape, dtype=others[-1]))
_operator_into = torch.library.custom_op("tilehone::masked_moe_into", _run_into, mutates_args=("out",))
