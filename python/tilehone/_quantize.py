"""The stand-alone quantiser."""

import math
from typing import Literal, overload

import torch
from torch import Tensor

from . import _native
from ._devices import device
from ._formats import INT4_GROUPS, SCHEMES, named
from ._tensors import (
    FLOATS,
    blocks,
    check,
    dense,
    needs_dispatcher,
    ordinal_of,
    refusal,
    stream_of,
    wrong_shape,
)

Scheme = Literal["fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "fp8_1x128_ue8m0", "int4", "fp8_channel", "fp8_32x32"]

_LARGEST_NVFP4 = 448.0 * 6.0
"""The largest scale times the largest code."""


@overload
def quantize(x: Tensor, scheme: Scheme, *, group: int | None = None) -> tuple[Tensor, Tensor]: ...
@overload
def quantize(x: Tensor, scheme: Literal["nvfp4"]) -> tuple[Tensor, Tensor, Tensor]: ...
def quantize(x: Tensor, scheme: str, *, group: int | None = None) -> tuple[Tensor, ...]:
    """Quantises `x` (bf16, fp16 or f32) in groups along its last axis, and returns the codes and the scales.

    | scheme        | codes                            | scales                                       |
    |---------------|----------------------------------|----------------------------------------------|
    | `fp8_1x128`   | float8_e4m3fn `[..., K]`         | f32 `[..., ceil(K/128)]`                     |
    | `fp8_128x128` | float8_e4m3fn `[..., N, K]`      | f32 `[..., ceil(N/128), ceil(K/128)]`        |
    | `fp8_channel` | float8_e4m3fn `[..., K]`         | f32 `[..., 1]`                               |
    | `fp8_32x32`   | float8_e4m3fn `[..., N, K]`      | E8M0 as uint8 `[..., ceil(N/32), ceil(K/32)]` |
    | `mxfp8`       | float8_e4m3fn `[..., K]`         | E8M0 as uint8 `[..., ceil(K/32)]`            |
    | `mxfp4`       | e2m1 pairs as uint8 `[..., K/2]` | E8M0 as uint8 `[..., ceil(K/32)]`            |
    | `int4`        | nibble pairs as uint8 `[..., K/2]` | bf16, or fp16 if `x` is, `[..., ceil(K/group)]` |
    | `nvfp4`       | e2m1 pairs as uint8 `[..., N, K/2]` | float8_e4m3fn `[..., N, ceil(K/16)]`      |

    The bits are the same on every device. `fp8_1x128_ue8m0` is `fp8_1x128` with each scale rounded up to a power of
    two. INT4's `group` is 32, 64 or 128, the first by default, and its zero point is 8. `nvfp4` returns a third tensor:
    each matrix's global scale, f32 `[...]`.
    """
    if group is not None and (scheme != "int4" or group not in INT4_GROUPS):
        raise refusal("group", f"is {group}, but only int4 takes one, of {', '.join(map(str, INT4_GROUPS))}")
    if scheme == "nvfp4":
        three: tuple[Tensor, ...] = (_nvfp4_operator if needs_dispatcher(x) else _nvfp4)(x)
        return three
    two: tuple[Tensor, ...] = (_operator if needs_dispatcher(x) else _quantize)(x, scheme, group)
    return two


def _outputs(x: Tensor, scheme: str, group: int | None = None) -> tuple[Tensor, Tensor]:
    described = named("scheme", scheme, SCHEMES)
    axes, sides = ["N", "K"] if described.group[0] > 1 else ["K"], (described.group[0], group or described.group[1])
    if x.dim() < len(axes):
        raise wrong_shape("x", x, "...", *axes)
    groups = [blocks(size, side) for size, side in zip(x.shape[-len(axes) :], sides[-len(axes) :], strict=True)]
    codes = x.new_empty((*x.shape[:-1], blocks(x.shape[-1], described.codes_per_byte)), dtype=described.code_types[0])
    scale_type = x.dtype if scheme == "int4" and x.dtype is torch.float16 else described.scale_types[0]
    return codes, x.new_empty((*x.shape[: -len(axes)], *groups), dtype=scale_type)


def _quantize(x: Tensor, scheme: str, group: int | None = None) -> tuple[Tensor, Tensor]:
    ordinal = ordinal_of("x", x)
    check("x", x, ordinal, FLOATS)
    codes, scales = _outputs(x, scheme, group)
    height, width = SCHEMES[scheme].group
    if x.dim() > 2 and x.shape[-2] % height:
        # Blocks must not straddle matrices.
        for index in range(len(x)):
            codes[index], scales[index] = _quantize(x[index], scheme)
    else:
        *lead, k = x.shape
        size, tensors = (math.prod(lead), k), (dense(x, ordinal), codes, scales)
        _native.quantize(device(ordinal), stream_of(ordinal), (scheme, group or width), FLOATS[x.dtype], size, tensors)
    return codes, scales


def _nvfp4_outputs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if x.dim() < 2:
        raise wrong_shape("x", x, "...", "N", "K")
    return *_outputs(x, "nvfp4"), x.new_ones(x.shape[:-2], dtype=torch.float32)


def _nvfp4(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    check("x", x, ordinal_of("x", x), FLOATS)
    codes, scales, global_scale = _nvfp4_outputs(x)
    if x.dim() > 2:
        # One matrix at a time, since an f32 copy of every expert might not fit in memory.
        for index in range(len(x)):
            codes[index], scales[index], global_scale[index] = _nvfp4(x[index])
    elif x.numel():
        # The divisor is a tensor, because on a GPU torch would multiply by the reciprocal of a number.
        ratio = x.abs().amax().float() / torch.full_like(global_scale, _LARGEST_NVFP4)
        global_scale = torch.where(ratio == 0, global_scale, ratio)
        codes, scales = _quantize(x.float() / global_scale, "nvfp4")
    return codes, scales, global_scale


_operator = torch.library.custom_op("tilehone::quantize", _quantize, mutates_args=())
_operator.register_fake(_outputs)
_nvfp4_operator = torch.library.custom_op("tilehone::quantize_nvfp4", _nvfp4, mutates_args=())
_nvfp4_operator.register_fake(_nvfp4_outputs)
