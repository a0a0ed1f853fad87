"""The stand-alone quantiser."""

import math
from typing import Literal

import torch
from torch import Tensor

from . import _native
from ._devices import device
from ._tensors import (
    FLOATS,
    FP8,
    MX_GROUP,
    blocks,
    check,
    dense,
    needs_dispatcher,
    ordinal_of,
    refusal,
    stream_of,
    wrong_shape,
)

Scheme = Literal["fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4"]


def quantize(x: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Quantises `x` (bf16, fp16 or f32) in groups along its last axis, and returns the codes and the scales.

    | scheme        | codes                          | scales                                   |
    |---------------|--------------------------------|------------------------------------------|
    | `fp8_1x128`   | float8_e4m3fn `[..., K]`       | f32 `[..., ceil(K/128)]`                 |
    | `fp8_128x128` | float8_e4m3fn `[..., N, K]`    | f32 `[..., ceil(N/128), ceil(K/128)]`    |
    | `mxfp8`       | float8_e4m3fn `[..., K]`       | E8M0 as uint8 `[..., ceil(K/32)]`        |
    | `mxfp4`       | e2m1 pairs as uint8 `[..., K/2]` | E8M0 as uint8 `[..., ceil(K/32)]`      |

    The bits are those of AITER's reference quantisers, on every device.
    """
    result: tuple[Tensor, Tensor] = (_operator if needs_dispatcher(x) else _quantize)(x, scheme)
    return result


def _outputs(x: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    if x.dim() < (2 if scheme == "fp8_128x128" else 1):
        raise wrong_shape("x", x, "...", "N, K" if scheme == "fp8_128x128" else "K")
    *lead, k = x.shape
    if scheme == "fp8_1x128":
        return x.new_empty(*lead, k, dtype=FP8), x.new_empty(*lead, blocks(k), dtype=torch.float32)
    if scheme == "fp8_128x128":
        scales = x.new_empty((*lead[:-1], blocks(lead[-1]), blocks(k)), dtype=torch.float32)
        return x.new_empty(x.shape, dtype=FP8), scales
    if scheme not in ("mxfp8", "mxfp4"):
        raise refusal("scheme", f"is `{scheme}`, but must be one of fp8_1x128, fp8_128x128, mxfp8, mxfp4")
    width, dtype = (k, FP8) if scheme == "mxfp8" else (blocks(k, 2), torch.uint8)
    return x.new_empty(*lead, width, dtype=dtype), x.new_empty(*lead, blocks(k, MX_GROUP), dtype=torch.uint8)


def _quantize(x: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    ordinal = ordinal_of("x", x)
    check("x", x, ordinal, FLOATS)
    codes, scales = _outputs(x, scheme)
    if scheme == "fp8_128x128" and x.dim() > 2 and x.shape[-2] % 128:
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
