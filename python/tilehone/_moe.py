"""Fused mixture of experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from . import _native
from ._devices import device
from ._formats import WEIGHTS, named
from ._memo import TensorMemo
from ._shuffle import refuse_shuffled
from ._tensors import (
    FLOATS,
    HALVES,
    check,
    check_shape,
    constant,
    dense,
    f32_scales,
    is_capturing,
    needs_dispatcher,
    ordinal_of,
    refusal,
    refuse_capture,
    stream_of,
    workspace,
    wrong_shape,
)

Weights = Literal["fp8", "mxfp4", "mxfp8"]
Activations = Literal["fp8", "mxfp8", "mxfp4", "bf16"]
Activation = Literal["silu", "gelu", "swiglu"]

_IDS = (torch.int32, torch.int64)
_MASKS = (*_IDS, torch.bool)
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True, eq=False)
class PackedExperts:
    """What `pack_experts` makes. The order of its bytes suits one kind of device, and they must not be written."""

    data: Tensor
    weights: Weights
    layout: tuple[int, ...]
    """Opaque, after the three sizes."""
    device_type: str

    @property
    def experts(self) -> int:
        return self.layout[0]

    @property
    def model_dim(self) -> int:
        return self.layout[1]

    @property
    def inter_dim(self) -> int:
        return self.layout[2]

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


def pack_experts(
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    weights: Weights = "fp8",
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
) -> PackedExperts:
    """Copies a layer's experts into the form that `moe` reads, and waits for the copy.

    `w1` is `[E, 2I, H]` with the gate's rows first and `w2` is `[E, H, I]`, both unshuffled; MXFP4 halves their last
    axis. FP8 scales are `[E, 2 ceil(I/128), ceil(H/128)]` and `[E, ceil(H/128), ceil(I/128)]`: gate and up are blocked
    separately. MX scales are E8M0 `[E, 2I, ceil(H/32)]` and `[E, H, ceil(I/32)]`. Biases are `[E, 2I]` and `[E, H]`.
    """
    for name, tensor in (("w1", w1), ("w2", w2), ("w1_scale", w1_scale), ("w2_scale", w2_scale)):
        refuse_shuffled(name, tensor, "pack the checkpoint's layout, or call fused_moe")
    return pack_into(None, w1, w2, w1_scale, w2_scale, weights, bias1, bias2)


def expert_sizes(w1: Tensor, w2: Tensor, weights: str) -> tuple[int, int, int]:
    """E, H and I, once the weights' types and shapes are seen to agree."""
    scheme, ordinal = named("weights", weights, WEIGHTS).scheme, ordinal_of("w1", w1)
    check("w1", w1, ordinal, scheme.code_types)
    check("w2", w2, ordinal, scheme.code_types)
    per_byte = scheme.codes_per_byte
    if w2.dim() != 3:
        raise wrong_shape("w2", w2, "E", "H", f"I/{per_byte}" if per_byte > 1 else "I")
    experts, hidden, inter = w2.shape[0], w2.shape[1], w2.shape[2] * per_byte
    if w1.shape == (experts, inter, hidden // per_byte):
        raise refusal("w1", f"has {inter} rows, as many as w2 has columns, but tilehone runs only gated experts")
    check_shape("w1", w1, experts, 2 * inter, hidden // per_byte)
    return experts, hidden, inter


def pack_into(
    old: PackedExperts | None,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    weights: Weights,
    bias1: Tensor | None,
    bias2: Tensor | None,
) -> PackedExperts:
    """Packs over `old` if its layout serves, so that a graph that captured it sees the new weights."""
    sizes, ordinal = expert_sizes(w1, w2, weights), ordinal_of("w1", w1)
    refuse_capture("pack_experts", ordinal)
    scale_types = WEIGHTS[weights].scheme.scale_types

    def operand(given: Any, name: str, holds: str, shape: list[int]) -> Tensor | None:
        if holds == "bias":
            if given is None:
                return None
            check(name, given, ordinal, FLOATS)
            given = given.float()
        elif holds == "scales" and torch.float32 in scale_types:
            given = f32_scales(name, given, ordinal, FLOATS)
        elif holds == "scales":
            check(name, given, ordinal, scale_types)
        check_shape(name, given, *shape)
        return dense(given, ordinal)

    tensors = zip((w1, w2, w1_scale, w2_scale, bias1, bias2), _native.expert_tensors(weights, sizes), strict=True)
    checkpoint = tuple(operand(given, *description) for given, description in tensors)
    opened, stream = device(ordinal), stream_of(ordinal)
    layout = _native.expert_layout(opened, stream, weights, sizes, checkpoint)
    stored = tuple(layout.stored())
    data = old.data if old is not None and old.layout == stored else w1.new_empty(layout.nbytes, dtype=torch.uint8)
    _native.pack_experts(opened, stream, layout, checkpoint, data)
    return PackedExperts(constant(data), weights, stored, data.device.type)


def moe(
    x: Tensor,
    packed: PackedExperts,
    topk_weight: Tensor,
    topk_ids: Tensor,
    activations: Activations | None = None,
    activation: Activation = "silu",
    swiglu_limit: float | None = None,
    expert_mask: Tensor | None = None,
    expert_map: Tensor | None = None,
    *,
    doweight_stage1: bool = False,
    ue8m0: bool = False,
) -> Tensor:
    """Sends each token of `x`, bf16 or fp16 `[..., H]`, through its experts, and sums their weighted results.

    Args:
        topk_weight: `[..., topk]`, used as given. Types other than f32 cost a conversion on each call.
        topk_ids: `[..., topk]`; int64 costs a conversion. An id that names no local expert adds nothing.
        activations: What the tokens and the intermediate are quantised to; "bf16" leaves them in `x`'s type.
            The default is "fp8" for FP8 weights and "mxfp8" for MX ones.
        activation: "swiglu" is gpt-oss's, whose limit defaults to 7.
        swiglu_limit: Caps the gate at this, and the up projection at plus or minus this.
        expert_mask: For expert parallelism, 1 for each global expert that is local and 0 for the others.
        expert_map: Or else each global expert's local index, and -1 for the others.
        doweight_stage1: Applies the routing weights before the activation instead of at the end.
        ue8m0: Rounds activations as vLLM does by default: with scales that are powers of two, and with gate, up and
            the gate's SiLU each in bf16. For FP8 experts, bf16 tokens and "silu".
    """
    if not isinstance(packed, PackedExperts):
        raise TypeError(f"operand `packed`: is {type(packed).__name__}, but must come from pack_experts")
    if packed.data.is_cuda != (packed.device_type == "cuda"):
        raise refusal("packed", f"was packed for {packed.device_type} and then moved; pack again on {packed.device}")
    out: Tensor = (_operator if needs_dispatcher(x, topk_weight) else run)(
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
        expert_map,
        doweight_stage1,
        ue8m0,
    )
    return out


def run(
    x: Tensor,
    packed: Tensor,
    weights: str,
    layout: Sequence[int],
    topk_weight: Tensor,
    topk_ids: Tensor,
    activations: str | None,
    activation: str,
    swiglu_limit: float | None,
    expert_mask: Tensor | None,
    expert_map: Tensor | None,
    doweight_stage1: bool,
    ue8m0: bool = False,
) -> Tensor:
    ordinal, described = ordinal_of("packed", packed), _native.ExpertLayout(weights, layout)
    hidden = described.model_dim
    if dense(packed, ordinal) is not packed:
        raise refusal("packed", "does not hold what pack_experts makes")
    check("x", x, ordinal, HALVES)
    check("topk_weight", topk_weight, ordinal, FLOATS)
    check("topk_ids", topk_ids, ordinal, _IDS)
    shape, routing = tuple(x.shape), tuple(topk_ids.shape)
    if not shape or shape[-1] != hidden:
        raise wrong_shape("x", x, "...", hidden)
    tokens = x.numel() // hidden
    if not routing or routing[:-1] not in (shape[:-1], (tokens,)):
        raise wrong_shape("topk_ids", topk_ids, *shape[:-1], "topk")
    check_shape("topk_weight", topk_weight, *routing)
    if topk_weight.dtype is not torch.float32:
        topk_weight = topk_weight.float()

    selector = kind = None
    if expert_mask is not None or expert_map is not None:
        selector = _selector(expert_mask, expert_map, described.experts, ordinal)
        kind = (expert_map is None, selector.shape[0])
    plan = _native.plan_moe(
        device(ordinal),
        described,
        (tokens, routing[-1]),
        HALVES[x.dtype],
        activations,
        activation,
        swiglu_limit,
        bool(doweight_stage1),
        bool(ue8m0),
        kind,
    )
    x, topk_weight, topk_ids = dense(x, ordinal), dense(topk_weight, ordinal), _int32(topk_ids, ordinal)
    out = torch.empty_like(x)
    plan.run(stream_of(ordinal), x, packed, topk_weight, topk_ids, selector, out, workspace(x, plan.workspace_bytes))
    return out


def _int32(ids: Tensor, ordinal: int) -> Tensor:
    if ids.dtype is not torch.int32:
        # Without the clamp, an id past 2^32 would wrap round to a real expert.
        ids = (ids.clamp(-1, _INT32_MAX) if ids.dtype is torch.int64 else ids).int()
    return dense(ids, ordinal)


class _Unreadable(Exception):
    """A tensor cannot be read during a graph capture."""


_inspected: TensorMemo[None] = TensorMemo()


def _selector(mask: Tensor | None, mapping: Tensor | None, experts: int, ordinal: int) -> Tensor:
    """The mask or the map as int32. Its values are checked once, on the first call that may read them back."""
    if mask is not None and mapping is not None:
        raise refusal("expert_map", "was given with expert_mask; give one or the other")
    name, given = ("expert_mask", mask) if mapping is None else ("expert_map", mapping)
    assert given is not None
    check(name, given, ordinal, _MASKS if mapping is None else _IDS)
    if given.dim() != 1:
        raise wrong_shape(name, given, "global experts")

    def inspect(_: None) -> None:
        if is_capturing(ordinal):
            raise _Unreadable
        (_check_mask if mapping is None else _check_map)(given.tolist(), experts)

    try:  # noqa: SIM105 (contextlib.suppress is slow)
        _inspected.get((given,), (name, experts), inspect)
    except _Unreadable:
        pass
    return _int32(given, ordinal)


def _check_mask(values: list[int], experts: int) -> None:
    if strays := set(values) - {0, 1}:
        raise refusal("expert_mask", f"holds {min(strays)}, but must hold only 0 and 1; pass a map as expert_map")
    if sum(values) > experts:
        raise refusal("expert_mask", f"marks {sum(values)} experts as local, but the weights hold {experts}")


def _check_map(values: list[int], experts: int) -> None:
    local = [value for value in values if value != -1]
    if len(set(local)) < len(local):
        raise refusal("expert_map", "sends two experts to one local index; pass a 0/1 mask as expert_mask")
    if strays := [value for value in local if not 0 <= value < experts]:
        raise refusal("expert_map", f"holds {strays[0]}, but must hold -1 or a local index below {experts}")


_operator = torch.library.custom_op("tilehone::moe", run, mutates_args=())
_operator.register_fake(lambda x, *_: x.new_empty(x.shape))
