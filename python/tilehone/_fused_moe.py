"""AITER's `fused_moe`, on top of `pack_experts` and `moe`."""

import enum
import warnings
from typing import Any

import torch
from torch import Tensor

from . import _moe
from ._memo import TensorMemo
from ._shuffle import shuffled_rows, unshuffle_scale, unshuffle_weight
from ._tensors import (
    E8M0,
    FP8,
    HALVES,
    MX_GROUP,
    blocks,
    check,
    needs_dispatcher,
    ordinal_of,
    refusal,
    refuse_capture,
    wrong_dtype,
)


class ActivationType(enum.IntEnum):
    """AITER's gating functions. tilehone runs `Silu`, `Gelu` and `Swiglu`."""

    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2
    Situv2 = 3


class QuantType(enum.IntEnum):
    """AITER's scale groups. tilehone runs `per_1x32`, and `per_1x128` under either of its names."""

    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5
    per_256x128 = 6
    per_1024x128 = 7


_ACTIVATIONS = {0: "silu", 1: "gelu", 2: "swiglu"}
_IS_MX = {3: True, 4: False, 5: False}
# Below this many tokens AITER leaves the activations of some MXFP4 layers unquantised.
_BF16_BOUND = 256
_packed: TensorMemo[_moe.PackedExperts] = TensorMemo()


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
    quant_type: QuantType = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    splitk: int = 0,
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: str = "separated",
    shared_w1: Tensor | None = None,
    shared_w2: Tensor | None = None,
    shared_w1_scale: Tensor | None = None,
    shared_w2_scale: Tensor | None = None,
    shared_expert_id: int = -1,
    stage2_scatter: Any = None,
    *,
    activations: _moe.Activations | None = None,
) -> Tensor:
    """AITER's fused MoE, for `QuantType.per_1x128` (FP8) and `QuantType.per_1x32` (MXFP4 and MXFP8).

    A weight that is marked `is_shuffled` is in AITER's order, and so are its MX scales. Any other is in the order that
    `pack_experts` takes, with scales `[E, rows, groups]`. The first call on a set of weights packs a second copy,
    which lives as long as they do; make that call before capturing a graph.

    MXFP4 weights get the activation format that AITER would choose, unless `activations` names one as for `moe`.
    `hidden_pad` and `intermediate_pad` declare zeros, which are multiplied like any other weight.
    An argument that tilehone cannot honour raises `ValueError`.
    """
    if a1_scale is not None or a2_scale is not None:
        raise refusal("a2_scale" if a1_scale is None else "a1_scale", "is given, but tilehone quantises tokens itself")
    if block_size_M not in (None, -1) or splitk or moe_sorting_dispatch_policy:
        name = "splitk" if splitk else "moe_sorting_dispatch_policy" if moe_sorting_dispatch_policy else "block_size_M"
        raise refusal(name, "is given, but the tuned table chooses the kernels")
    if num_local_tokens is not None:
        raise refusal("num_local_tokens", "is not supported; give the rows past it the expert id -1")
    if beta is not None or linear_beta is not None:
        raise refusal("linear_beta" if beta is None else "beta", "belongs to Situv2, which tilehone does not run")
    if not (shared_w1 is shared_w2 is shared_w1_scale is shared_w2_scale is None and shared_expert_id == -1):
        raise refusal("shared_w1", "a separate shared expert is not supported; make it the last expert of w1 and w2")
    if stage2_scatter is not None:
        raise refusal("stage2_scatter", "is not supported")
    if hidden_pad < 0 or intermediate_pad < 0:
        raise refusal("hidden_pad" if hidden_pad < 0 else "intermediate_pad", "is negative")
    if gate_mode not in ("separated", "interleave"):
        raise refusal("gate_mode", f"is `{gate_mode}`, but must be separated or interleave")
    function, is_mx = _ACTIVATIONS.get(_number(activation)), _IS_MX.get(_number(quant_type))
    if function is None:
        raise refusal("activation", f"is {activation!r}, but tilehone runs only Silu, Gelu and Swiglu")
    if is_mx is None:
        problem = "tilehone runs only per_1x128 and per_1x32, and no unquantised experts"
        raise refusal("quant_type", f"is {quant_type!r}, but {problem}")
    if w1_scale is None or w2_scale is None:
        raise refusal("w1_scale" if w1_scale is None else "w2_scale", "is missing")
    if dtype is not None and dtype != hidden_states.dtype:
        raise refusal("dtype", f"is {dtype}, but must be that of hidden_states, {hidden_states.dtype}")
    watched = needs_dispatcher(hidden_states, topk_weight, w1, w2, w1_scale, w2_scale, bias1, bias2)
    out: Tensor = (_operator if watched else _fused_moe)(
        hidden_states,
        w1,
        w2,
        w1_scale,
        w2_scale,
        bias1,
        bias2,
        topk_weight,
        topk_ids,
        expert_mask,
        is_mx,
        shuffled_rows(w1),
        shuffled_rows(w2),
        gate_mode == "interleave",
        activations,
        function,
        swiglu_limit,
        doweight_stage1,
    )
    return out


def _number(member: Any) -> int:
    """The value of one of our enums, of AITER's own, or of a plain integer."""
    number: int = member if isinstance(member, int) else getattr(member, "value", member)
    return number


def _fused_moe(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    bias1: Tensor | None,
    bias2: Tensor | None,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None,
    is_mx: bool,
    w1_tile_rows: int,
    w2_tile_rows: int,
    interleaved: bool,
    activations: str | None,
    activation: str,
    swiglu_limit: float | None,
    doweight_stage1: bool,
) -> Tensor:
    ordinal = ordinal_of("w1", w1)
    check("hidden_states", x, ordinal, HALVES)

    def pack(old: _moe.PackedExperts | None) -> _moe.PackedExperts:
        refuse_capture("fused_moe", ordinal, "call it once on these weights before the capture")
        if interleaved and not w1_tile_rows:
            raise refusal("gate_mode", "is interleave, but w1 is not marked is_shuffled")
        weights = _weight_format(w1, w1_scale, is_mx)
        _moe.expert_sizes(w1, w2, weights)
        first, first_scale = _checkpoint_order("w1", w1, w1_scale, weights, w1_tile_rows, interleaved)
        second, second_scale = _checkpoint_order("w2", w2, w2_scale, weights, w2_tile_rows, False)
        packed = _moe.pack_into(old, first, second, first_scale, second_scale, weights, bias1, bias2)
        warnings.warn(
            f"fused_moe keeps a repacked copy of each layer's experts, {packed.nbytes / 1e6:.1f} MB for this one; "
            "to keep only one copy, use pack_experts and moe and free the originals",
            stacklevel=1,
        )
        return packed

    tensors = [tensor for tensor in (w1, w2, w1_scale, w2_scale, bias1, bias2) if tensor is not None]
    packed = _packed.get(tensors, (is_mx, w1_tile_rows, w2_tile_rows, interleaved, bias1 is None), pack)
    if activations is None and packed.weights == "mxfp4":
        activations = _aiter_activations(x.numel() // packed.model_dim, activation, interleaved)
    return _moe.run(
        x,
        packed.data,
        packed.weights,
        packed.layout,
        topk_weight,
        topk_ids,
        activations,
        activation,
        swiglu_limit,
        expert_mask,
        None,
        doweight_stage1,
    )


def _weight_format(w1: Tensor, w1_scale: Tensor, is_mx: bool) -> _moe.Weights:
    if not is_mx:
        if w1.dtype != FP8:
            raise wrong_dtype("w1", w1.dtype, (FP8,))
        return "fp8"
    if w1_scale.dtype not in E8M0:
        raise refusal("w1_scale", f"is {w1_scale.dtype}, but per_1x32 needs E8M0; tilehone runs no INT4 weights")
    if w1.dtype not in (FP8, torch.float4_e2m1fn_x2, torch.uint8):
        raise wrong_dtype("w1", w1.dtype, (FP8, torch.float4_e2m1fn_x2, torch.uint8))
    return "mxfp8" if w1.dtype == FP8 else "mxfp4"


def _checkpoint_order(
    name: str, w: Tensor, scales: Tensor, weights: str, tile_rows: int, interleaved: bool
) -> tuple[Tensor, Tensor]:
    codes = unshuffle_weight(name, w, tile_rows, interleaved) if tile_rows else w
    if weights == "fp8":
        # AITER reads these as flat memory, and its callers pass them as [E, blocks] too.
        return codes, torch.unflatten(scales, 1, (-1, blocks(w.shape[2]))) if _is_flat(scales, w) else scales
    check(f"{name}_scale", scales, ordinal_of(name, w), E8M0)
    if tile_rows:
        groups = blocks(w.shape[2] * (2 if weights == "mxfp4" else 1), MX_GROUP)
        return codes, unshuffle_scale(f"{name}_scale", scales, (w.shape[0], w.shape[1], groups), interleaved)
    if scales.dim() != 3:
        raise refusal(
            f"{name}_scale",
            f"has the shape of shuffled scales, but {name} is not marked is_shuffled (views and copies lose the mark); "
            "set the mark, or pass unshuffled scales as [E, rows, groups]",
        )
    return codes, scales


def _is_flat(scales: Tensor, w: Tensor) -> bool:
    return scales.shape == (w.shape[0], blocks(w.shape[1]) * blocks(w.shape[2]))


def _aiter_activations(tokens: int, activation: str, interleaved: bool) -> str:
    if (activation == "swiglu" or interleaved) and tokens < _BF16_BOUND:
        return "bf16"
    return "mxfp8" if interleaved else "mxfp4"


_operator = torch.library.custom_op("tilehone::fused_moe", _fused_moe, mutates_args=())
_operator.register_fake(lambda x, *_: x.new_empty(x.shape))
