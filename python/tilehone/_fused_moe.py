"""AITER's `fused_moe`, on top of `pack_experts` and `moe`."""

import enum
import math
from typing import Any

import torch
from torch import Tensor

from . import _moe
from ._aiter_experts import Description, weight_format
from ._formats import WEIGHTS
from ._repack import packed_copy
from ._shuffle import marked_rows
from ._tensors import FP8, HALVES, check, check_shape, needs_dispatcher, ordinal_of, refusal, wrong_dtype


class ActivationType(enum.IntEnum):
    """AITER's gating functions. tilehone runs all but `No`."""

    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2
    Situv2 = 3


class QuantType(enum.IntEnum):
    """AITER's scale groups. tilehone runs all but the last two. For experts, `per_128x128` is `per_1x128`."""

    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5
    per_256x128 = 6
    per_1024x128 = 7


_ACTIVATIONS = {0: "silu", 1: "gelu", 2: "swiglu", 3: "situv2"}
_GROUPINGS = {0: "none", 1: "channel", 2: "channel", 3: "mx", 4: "block", 5: "block"}
_IN_16_BITS = ("int4", "nvfp4")
# Below this many tokens AITER leaves the activations of some MXFP4 layers unquantised.
_BF16_BOUND = 256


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
    output: Tensor | None = None,
    quant_type_a: QuantType | None = None,
    quant_dtype_a: torch.dtype | None = None,
    quant_dtype_a2: torch.dtype | None = None,
    *,
    clamp_shared: bool = True,
    herd_topk: int = 0,
    herd_routed_scaling_factor: float | None = None,
    deterministic: bool = False,
    w1_global_scale: Tensor | None = None,
    w2_global_scale: Tensor | None = None,
    activations: _moe.Activations | None = None,
) -> Tensor:
    """AITER's fused MoE.

    | `quant_type`              | Weights                                                                          |
    |---------------------------|----------------------------------------------------------------------------------|
    | `per_1x128`               | FP8 in blocks                                                                    |
    | `per_1x32`                | MXFP4, MXFP8, INT4 as `torch.int4` or int32, and with global scales NVFP4        |
    | `per_Token`, `per_Tensor` | FP8 with a scale per channel, or per expert                                      |
    | `No`                      | bf16 or fp16                                                                     |

    A weight that comes from `shuffle_weight` or is marked `is_shuffled` is in AITER's order, and so are its MX scales.
    So is every `torch.int4` weight, with its scales. Any other is in the order that `pack_experts` takes.

    The first call on a set of weights packs a second copy, which lives as long as they do; make that call before
    capturing a graph. Each later call outside a capture reads back a sample of the weights, and packs them again if
    they have changed. `repack` serves where that cannot see a change.

    MX weights get the activation format that AITER would choose, unless `quant_dtype_a` names one by its type, or
    `activations` does as for `moe`. `hidden_pad` and `intermediate_pad` declare zeros, which are multiplied like any
    other weight. If `output` is given, the result is copied into it and it is returned. An argument that tilehone
    cannot honour raises `ValueError`.
    """
    if a1_scale is not None or a2_scale is not None:
        raise refusal("a2_scale" if a1_scale is None else "a1_scale", "is given, but tilehone quantises tokens itself")
    if block_size_M not in (None, 0, -1) or splitk or moe_sorting_dispatch_policy:
        name = "splitk" if splitk else "moe_sorting_dispatch_policy" if moe_sorting_dispatch_policy else "block_size_M"
        raise refusal(name, "is given, but the tuned table chooses the kernels")
    if num_local_tokens is not None:
        raise refusal("num_local_tokens", "is not supported; give the rows past it the expert id -1")
    if not (shared_w1 is shared_w2 is shared_w1_scale is shared_w2_scale is None and shared_expert_id == -1):
        raise refusal("shared_w1", "a separate shared expert is not supported; make it the last expert of w1 and w2")
    if not clamp_shared:
        raise refusal("clamp_shared", "is False, but tilehone applies swiglu_limit to every expert alike")
    if stage2_scatter is not None:
        raise refusal("stage2_scatter", "is not supported")
    if herd_topk or herd_routed_scaling_factor not in (None, 1):
        name = "herd_topk" if herd_topk else "herd_routed_scaling_factor"
        raise refusal(name, "is given, but fused_moe does not route; call routed_moe, or pass the final topk_ids")
    if deterministic:
        raise refusal("deterministic", "is set, but a token's last bits can change with the size of its batch")
    if hidden_pad < 0 or intermediate_pad < 0:
        raise refusal("hidden_pad" if hidden_pad < 0 else "intermediate_pad", "is negative")
    if gate_mode not in ("separated", "interleave"):
        raise refusal("gate_mode", f"is `{gate_mode}`, but must be separated or interleave")
    function, grouping = _ACTIVATIONS.get(_number(activation)), _GROUPINGS.get(_number(quant_type))
    if function is None:
        raise refusal("activation", f"is {activation!r}, but tilehone runs only gated experts")
    if grouping is None:
        raise refusal("quant_type", f"is {quant_type!r}, but tilehone has no such groups")
    if grouping == "none" and (w1_scale is not None or w1.dtype not in HALVES):
        raise refusal("quant_type", f"is {quant_type!r}, but the weights are quantised")
    if grouping != "none" and (w1_scale is None or w2_scale is None):
        raise refusal("w1_scale" if w1_scale is None else "w2_scale", "is missing")
    has_globals = w1_global_scale is not None or w2_global_scale is not None
    if quant_type_a is not None:
        in_16_bits = weight_format(w1, w1_scale, grouping, has_globals) in _IN_16_BITS
        if _GROUPINGS.get(_number(quant_type_a)) not in (grouping, "none" if in_16_bits else grouping):
            raise refusal("quant_type_a", f"is {quant_type_a!r}, but tokens are scaled in the groups of {quant_type!r}")
    if dtype is not None and dtype != hidden_states.dtype:
        raise refusal("dtype", f"is {dtype}, but must be that of hidden_states, {hidden_states.dtype}")
    if output is not None:
        _check_output(output, hidden_states)

    interleaved = gate_mode == "interleave"
    chosen: str | None = activations
    if quant_dtype_a is not None or quant_dtype_a2 is not None:
        weights = weight_format(w1, w1_scale, grouping, has_globals)
        if quant_dtype_a is not None:
            chosen = _activations_of("quant_dtype_a", quant_dtype_a, weights, hidden_states)
            if activations not in (None, chosen):
                raise refusal("quant_dtype_a", f"means {chosen}, but activations is {activations}")
        chosen = chosen or _default_activations(weights, math.prod(hidden_states.shape[:-1]), function, interleaved)
        if (
            quant_dtype_a2 is not None
            and _activations_of("quant_dtype_a2", quant_dtype_a2, weights, hidden_states) != chosen
        ):
            raise refusal(
                "quant_dtype_a2", f"is {quant_dtype_a2}, but must match the tokens' format, which is {chosen}"
            )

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
        grouping == "mx",
        marked_rows(w1),
        marked_rows(w2),
        interleaved,
        chosen,
        function,
        swiglu_limit,
        doweight_stage1,
        grouping == "channel",
        w1_global_scale,
        w2_global_scale,
        beta,
        linear_beta,
    )
    return out if output is None else output.copy_(out)


def _number(member: Any) -> int:
    """The value of one of our enums, of AITER's own, or of a plain integer."""
    number: int = member if isinstance(member, int) else getattr(member, "value", member)
    return number


def _fused_moe(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    bias1: Tensor | None,
    bias2: Tensor | None,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None,
    is_mx: bool,
    w1_mark: int,
    w2_mark: int,
    interleaved: bool,
    activations: str | None,
    activation: str,
    swiglu_limit: float | None,
    doweight_stage1: bool,
    per_channel: bool = False,
    w1_global_scale: Tensor | None = None,
    w2_global_scale: Tensor | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
) -> Tensor:
    ordinal = ordinal_of("w1", w1)
    check("hidden_states", x, ordinal, HALVES)
    grouping = "mx" if is_mx else "channel" if per_channel else "none" if w1_scale is None else "block"
    given = (w1, w2, w1_scale, w2_scale, bias1, bias2, w1_global_scale, w2_global_scale)
    description = Description(grouping, w1_mark, w2_mark, interleaved, tuple(tensor is not None for tensor in given))
    packed = packed_copy([tensor for tensor in given if tensor is not None], description, description.pack)
    if activations is None:
        activations = _default_activations(packed.weights, x.numel() // packed.model_dim, activation, interleaved)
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
        beta=beta,
        linear_beta=linear_beta,
    )


def _default_activations(weights: str, tokens: int, activation: str, interleaved: bool) -> str:
    """The format that AITER quantises tokens to when the call names none."""
    if weights != "mxfp4":
        return WEIGHTS[weights].activations[0]
    if (activation in ("swiglu", "situv2") or interleaved) and tokens < _BF16_BOUND:
        return "bf16"
    return "mxfp8" if interleaved else "mxfp4"


def _activations_of(name: str, dtype: torch.dtype, weights: str, x: Tensor) -> str:
    """The format that `quant_dtype_a` or `quant_dtype_a2` asks for."""
    types = {"fp8": FP8, "mxfp8": FP8, "mxfp4": torch.float4_e2m1fn_x2, "bf16": x.dtype}
    formats = {types[activations]: activations for activations in WEIGHTS[weights].activations}
    if dtype not in formats:
        raise wrong_dtype(name, dtype, formats)
    return formats[dtype]


def _check_output(output: Tensor, x: Tensor) -> None:
    if not isinstance(output, Tensor):
        raise TypeError(f"operand `output`: is {type(output).__name__}, but must be a torch tensor")
    if output.device != x.device:
        raise refusal("output", f"is on {output.device}, but hidden_states is on {x.device}")
    if output.dtype != x.dtype:
        raise wrong_dtype("output", output.dtype, (x.dtype,))
    check_shape("output", output, *x.shape)


_operator = torch.library.custom_op("tilehone::fused_moe", _fused_moe, mutates_args=())
_operator.register_fake(lambda x, *_: x.new_empty(x.shape))
