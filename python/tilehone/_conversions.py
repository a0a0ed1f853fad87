"""The layouts in which quantising tools store their matrices, turned into the one that tilehone takes.

Every function takes one matrix, or a stack of them along any leading axes. No weight changes its value.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ._tensors import E8M0

_GROUPS = (128, 64, 32)
_NVFP4_GROUP = 16
_NIBBLES = 8
"""In an int32."""
_IN_ORDER = tuple(range(_NIBBLES))
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""The nibble that holds each of a word's columns."""


class Matrix(NamedTuple):
    """Quantised `[..., N, K]` weights. The tensors may be strided views of the checkpoint's."""

    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    global_scale: Tensor | None = None


def int4_obstacle(bits: int, group: int | None, reordered_by: str | None = None) -> str | None:
    """Why no kernel runs the integer weights that a config describes, if none does.

    Args:
        group: None or -1 for one scale a row.
        reordered_by: The setting that scatters a group's columns, if it is on, such as "desc_act" or "actorder".
    """
    if bits != 4:
        return f"its integer weights have {bits} bits, not 4"
    if group in (None, -1):
        return None
    if reordered_by:
        return f"its groups are reordered ({reordered_by})"
    if group is not None and (group <= 0 or group % _GROUPS[-1]):
        return f"its groups of {group} are not a multiple of {_GROUPS[-1]}"
    return None


def nvfp4_obstacle(group: int) -> str | None:
    return None if group == _NVFP4_GROUP else f"its FP4 groups are not of {_NVFP4_GROUP}"


def as_e8m0(scales: Tensor) -> Tensor | None:
    """The bytes of scales that are powers of two, whatever their type. Other scales give None."""
    if scales.dtype in E8M0:
        return scales.view(torch.uint8)
    rounded = scales.float().to(torch.float8_e8m0fnu)
    return rounded.view(torch.uint8) if torch.equal(rounded.float(), scales.float()) else None


def from_compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
) -> Matrix:
    """INT4 codes as int32 `[N, K/8]`, scales `[N, K/g]`, and zero points as int32 `[N/8, K/g]`."""
    _refuse_reordered("weight_g_idx", weight_g_idx, weight_scale.shape[-1])
    zeros = None if weight_zero_point is None else _nibbles(weight_zero_point.mT).mT
    return _in_our_groups(weight_packed, weight_scale, zeros)


def from_gptq(
    qweight: Tensor, scales: Tensor, qzeros: Tensor | None = None, g_idx: Tensor | None = None, version: int = 1
) -> Matrix:
    """Codes as int32 `[K/8, N]`, scales `[K/g, N]`, and zero points as int32 `[K/g, N/8]`.

    Leave `qzeros` out for a symmetric checkpoint. Version 1 of the format stores each zero point less one.
    """
    _refuse_reordered("g_idx", g_idx, scales.shape[-2])
    zeros = None if qzeros is None else ((_nibbles(qzeros) + (1 if version == 1 else 0)) & 15).mT
    return _in_our_groups(qweight.mT, scales.mT, zeros)


def from_awq(qweight: Tensor, scales: Tensor, qzeros: Tensor | None = None) -> Matrix:
    """Codes as int32 `[K, N/8]`, scales `[K/g, N]`, and zero points as int32 `[K/g, N/8]`."""
    *stack, k, words = qweight.shape
    codes = qweight.new_empty(*stack, words * _NIBBLES, k // 2, dtype=torch.uint8)
    # One matrix at a time, since a byte for each weight of every expert might not fit in memory.
    for source, target in zip(qweight.reshape(-1, k, words), codes.view(-1, *codes.shape[-2:]), strict=True):
        values = _nibbles(source, _AWQ_ORDER)
        target.copy_((values[0::2] | values[1::2] << 4).mT)
    zeros = None if qzeros is None else _nibbles(qzeros, _AWQ_ORDER).mT
    return _in_our_groups(codes, scales.mT, zeros)


def from_nvfp4(weight: Tensor, weight_scale: Tensor, global_scale: Tensor, divides: bool = False) -> Matrix:
    """Codes as uint8 `[N, K/2]`, and e4m3 scales `[N, K/16]`.

    ModelOpt's `weight_scale_2` multiplies, whereas compressed-tensors' `weight_global_scale` divides.
    """
    factor = global_scale.float()
    return Matrix(weight, weight_scale.view(torch.float8_e4m3fn), None, factor.reciprocal() if divides else factor)


def from_fp8_channels(codes: Tensor, scales: Tensor) -> Matrix:
    """A stack of e4m3 matrices, each with one scale for every row, for each half of its rows, or in all."""
    scales = scales.reshape(len(codes), -1, 1)
    return Matrix(codes, scales.repeat_interleave(codes.shape[1] // scales.shape[1], dim=1))


def _nibbles(words: Tensor, order: tuple[int, ...] = _IN_ORDER) -> Tensor:
    """Spreads the words of the last axis to a byte for each nibble."""
    pairs = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    values = torch.stack([pairs & 15, pairs >> 4], dim=-1).view(*words.shape, -1)
    return (values if order == _IN_ORDER else values[..., list(order)]).flatten(-2)


def _refuse_reordered(name: str, group_of_column: Tensor | None, groups: int) -> None:
    if group_of_column is None or not group_of_column.numel():
        return
    k = group_of_column.shape[-1]
    in_order = torch.arange(k, device=group_of_column.device) // (k // groups)
    if (group_of_column != in_order).any():
        raise ValueError(f"`{name}` reorders the groups, but tilehone needs each group's columns side by side")


def _in_our_groups(codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Matrix:
    """Repeats the scales of groups that are longer than the kernels', such as whole rows."""
    k, count = codes.shape[-1] * codes.itemsize * 2, scales.shape[-1]
    group = next((group for group in _GROUPS if count and k % (count * group) == 0), None)
    if group is None:
        raise ValueError(f"{count} scales for a row of {k} weights do not make groups of a multiple of {_GROUPS[-1]}")
    if (repeats := k // count // group) > 1:
        scales = scales.repeat_interleave(repeats, dim=-1)
        zeros = None if zeros is None else zeros.repeat_interleave(repeats, dim=-1)
    return Matrix(codes, scales, zeros)
