"""The stand-alone quantiser."""

import math
from typing import Literal

import torch
from torch import Tensor

from . import _native
from ._devices import device
from ._formats import SCHEMES, named
from ._tensors import (
    FLOATS,
    blocks,
    check,
    dense,
    needs_dispatcher,
    ordinal_of,
    stream_of,
    wrong_shape,
)

Scheme = Literal["fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "fp8_1x128_ue8m0"]


def quantize(x: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Quantises `x` (bf16, fp16 or f32) in groups along its last axis, and returns the codes and the scales.

    | scheme        | codes                          | scales                                   |
    |---------------|--------------------------------|------------------------------------------|
    | `fp8_1x128`   | float8_e4m3fn `[..., K]`       | f32 `[..., ceil(K/128)]`                 |
    | `fp8_128x128` | float8_e4m3fn `[..., N, K]`    | f32 `[..., ceil(N/128), ceil(K/128)]`    |
    | `mxfp8`       | float8_e4m3fn `[..., K]`       | E8M0 as uint8 `[..., ceil(K/32)]`        |
    | `mxfp4`       | e2m1 pairs as uint8 `[..., K/2]` | E8M0 as uint8 `[..., ceil(K/32)]`      |

    The bits are those of AITER's reference quantisers, on every device. `fp8_1x128_ue8m0` is `fp8_1x128` with each
    scale rounded up to a power of two.
    """
    result: tuple[Tensor, Tensor] = (_operator if needs_dispatcher(x) else _quantize)(x, scheme)
    return result


def _outputs(x: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    described = named("scheme", scheme, SCHEMES)
    axes = ["N", "K"] if described.group[0] > 1 else ["K"]
    if x.dim() < len(axes):
        raise wrong_shape("x", x, "...", *axes)
    groups = [
        blocks(size, side) for size, side in zip(x.shape[-len(axes) :], described.group[-len(axes) :], strict=True)
    ]
    codes = x.new_empty((*x.shape[:-1], blocks(x.shape[-1], described.codes_per_byte)), dtype=described.code_types[0])
    return codes, x.new_empty((*x.shape[: -len(axes)], *groups), dtype=described.scale_types[0])


def _quantize(x: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    ordinal = ordinal_of("x", x)
    check("x", x, ordinal, FLOATS)
    codes, scales = _outputs(x, scheme)
    if x.dim() > 2 and x.shape[-2] % SCHEMES[scheme].group[0]:
        # Blocks must not straddle matrices.
        for index in range(len(x)):
            codes[index], scales[index] = _quantize(x[index], scheme)
    else:
        *lead, k = x.shape
        size, tensors = (math.prod(lead), k), (dense(x, ordinal), codes, scales)
        _native.quantize(device(ordinal), stream_of(ordinal), scheme, FLOATS[x.dtype], size, tensors)
    return codes, scales


_operator = torch.library.custom_op("tilehone::quantize", _quantize, mutates_args=())
_operator.register_fake(_outputs)
