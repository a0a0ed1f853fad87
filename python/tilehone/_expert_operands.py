"""Checks the tensors of a layer's experts, and brings each to the one form that the core packs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native
from ._formats import EXPERT_WEIGHTS, INT4_GROUPS, named
from ._tensors import FLOATS, HALVES, blocks, check, check_shape, dense, f32_scales, ordinal_of, refusal, wrong_shape

_LARGEST_ZERO_POINT = 15


def expert_sizes(w1: Tensor, w2: Tensor, weights: str) -> tuple[int, int, int]:
    """E, H and I, once the weights' types and shapes are seen to agree."""
    scheme, ordinal = named("weights", weights, EXPERT_WEIGHTS).scheme, ordinal_of("w1", w1)
    check("w1", w1, ordinal, HALVES if weights == "bf16" else scheme.code_types)
    check("w2", w2, ordinal, (w1.dtype,) if weights == "bf16" else scheme.code_types)
    in_w1, in_w2 = (8 * w.itemsize // scheme.bits for w in (w1, w2))
    if w2.dim() != 3:
        raise wrong_shape("w2", w2, "E", "H", f"I/{in_w2}" if in_w2 > 1 else "I")
    experts, hidden, inter = w2.shape[0], w2.shape[1], w2.shape[2] * in_w2
    if w1.shape == (experts, inter, hidden // in_w1):
        raise refusal("w1", f"has {inter} rows, as many as w2 has columns, but tilehone runs only gated experts")
    check_shape("w1", w1, experts, 2 * inter, hidden // in_w1)
    return experts, hidden, inter


def checked_experts(weights: str, given: Sequence[Tensor | None]) -> tuple[list[int], list[Tensor | None]]:
    """The sizes and the tensors that the extension takes. `given` is in the order of `pack_experts`'s arguments."""
    w1, w2, w1_scale, w2_scale, _, _, w1_zero, w2_zero, _, _ = given
    assert w1 is not None and w2 is not None
    experts, hidden, inter = expert_sizes(w1, w2, weights)
    ordinal, scale_types = ordinal_of("w1", w1), EXPERT_WEIGHTS[weights].scheme.scale_types
    group, half, has_zeros = INT4_GROUPS[0], w1.dtype, False
    if weights == "int4" and w1_scale is not None and w2_scale is not None:
        check("w1_scale", w1_scale, ordinal, HALVES)
        half, scale_types = w1_scale.dtype, (w1_scale.dtype,)
        check("w2_scale", w2_scale, ordinal, scale_types)
        group = _int4_group(w1_scale, w2_scale, experts, hidden, inter)
        has_zeros = w1_zero is not None or w2_zero is not None
    sizes = [experts, hidden, inter, group, int(half is torch.float16), int(has_zeros)]
    needed = {"scales": bool(scale_types), "zero_points": has_zeros, "global_scales": weights == "nvfp4"}

    def operand(tensor: Tensor | None, name: str, holds: str, shape: list[int]) -> Tensor | None:
        if tensor is None:
            if needed.get(holds):
                raise refusal(name, "is missing")
            return None
        if not needed.get(holds, True):
            raise refusal(name, f"is given, but {weights} weights have none")
        if holds == "codes":
            return dense(tensor, ordinal)
        if holds == "zero_points":
            _check_zero_points(name, tensor, ordinal)
        elif holds != "scales":
            check(name, tensor, ordinal, FLOATS)
            tensor = tensor.float()
        elif torch.float32 in scale_types:
            tensor = f32_scales(name, tensor, ordinal, FLOATS)
        else:
            check(name, tensor, ordinal, scale_types)
        if holds == "global_scales" or (holds == "scales" and weights == "fp8_channel"):
            tensor = _spread(tensor, shape, matrices=2 if name.startswith("w1") else 1)
        check_shape(name, tensor, *shape)
        return dense(tensor, ordinal)

    described = zip(given, _native.expert_tensors(weights, sizes), strict=True)
    return sizes, [operand(tensor, *description) for tensor, description in described]


def _int4_group(w1_scale: Tensor, w2_scale: Tensor, experts: int, hidden: int, inter: int) -> int:
    groups = [group for group in INT4_GROUPS if w1_scale.shape[-1:] == (blocks(hidden, group),)]
    if not groups:
        counts = " or ".join(f"{blocks(hidden, group)} for groups of {group}" for group in INT4_GROUPS)
        raise wrong_shape("w1_scale", w1_scale, experts, 2 * inter, counts)
    # A row of one group has as many scales as it would with longer groups.
    return next((group for group in groups if w2_scale.shape[-1:] == (blocks(inter, group),)), groups[0])


def _check_zero_points(name: str, zeros: Tensor, ordinal: int) -> None:
    check(name, zeros, ordinal, (torch.uint8,))
    if zeros.numel() and (largest := int(zeros.max())) > _LARGEST_ZERO_POINT:
        raise refusal(
            name, f"holds {largest}, but must hold one zero point from 0 to {_LARGEST_ZERO_POINT} in each byte"
        )


def _spread(scales: Tensor, shape: list[int], matrices: int) -> Tensor:
    """Repeats one scale for the layer, for each expert or for each of its `matrices`. Any other shape stays."""
    experts, rows = shape[0], shape[1] if len(shape) > 1 else 1
    if scales.numel() == 1:
        return scales.reshape(()).expand(shape)
    count = scales.numel() // experts
    if count not in (1, matrices, rows) or scales.shape not in ((experts,), (experts, count), (experts, count, 1)):
        return scales
    return scales.reshape(experts, count, 1).expand(experts, count, rows // count).reshape(shape)
