"""AITER's block-scale GEMMs, which read their weights where they are."""

import torch
from torch import Tensor

from ._gemm_call import output, run_gemm
from ._shuffle import check_gemm_layout
from ._tensors import (
    BLOCK,
    FP8,
    HALVES,
    blocks,
    check,
    check_shape,
    copy_to,
    dense,
    f32_scales,
    needs_dispatcher,
    ordinal_of,
    refusal,
    wrong_dtype,
    wrong_shape,
)

_CODES = (FP8,)


def gemm_a8w8_blockscale(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    isBpreshuffled: bool = False,
) -> Tensor:
    """AITER's block-scale GEMM: `[M, K]` by `[N, K]`, both float8_e4m3fn, to `[M, N]`.

    `x_scale` is `[M, K/128]` and `w_scale` is `[ceil(N/128), K/128]`, f32 or E8M0, read by their strides.
    K must be a multiple of 128.
    """
    if isBpreshuffled:
        raise refusal("isBpreshuffled", "is set; call gemm_a8w8_blockscale_bpreshuffle")
    check_gemm_layout(WQ, False)
    if not needs_dispatcher(XQ, WQ, x_scale, w_scale):
        return _gemm_into(None, XQ, WQ, x_scale, w_scale, dtype, False)
    out: Tensor = _gemm_operator(XQ, WQ, x_scale, w_scale, dtype, False)
    return out


def gemm_a8w8_blockscale_bpreshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """As `gemm_a8w8_blockscale`, with `WQ` from `shuffle_weight(w, (16, 16))`. Returns `out` if it is given.

    `x_scale` has shape `[M, K/128]`, but its memory is column-major. As in AITER, it may be a transposed view, or a
    tensor that claims to be contiguous and holds the transposed bytes.
    """
    check_gemm_layout(WQ, True)
    if not needs_dispatcher(XQ, WQ, x_scale, w_scale, out):
        return copy_to(out, _gemm_into(out, XQ, WQ, x_scale, w_scale, dtype, True))
    return copy_to(out, _gemm_operator(XQ, WQ, x_scale, w_scale, dtype, True))


def _gemm(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype, preshuffled: bool) -> Tensor:
    # While it traces, a compiler sees a weight's attributes but not its storage, so the layout is checked again here.
    check_gemm_layout(WQ, preshuffled)
    return _gemm_into(None, XQ, WQ, x_scale, w_scale, dtype, preshuffled)


def _gemm_into(
    out: Tensor | None, x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype, preshuffled: bool
) -> Tensor:
    ordinal = ordinal_of("XQ", x)
    if x.dtype is not FP8:
        raise wrong_dtype("XQ", x.dtype, _CODES)
    check("WQ", w, ordinal, _CODES)
    shape, weight_shape = x.shape, w.shape
    if len(weight_shape) != 2 or 0 in weight_shape:
        raise wrong_shape("WQ", w, "N", "K")
    n, k = weight_shape
    if k % BLOCK:
        raise refusal("WQ", f"has K={k}, but must have a multiple of {BLOCK}; pack_linear and linear take any K")
    if not shape or shape[-1] != k or (preshuffled and len(shape) != 2):
        raise wrong_shape("XQ", x, "M", k)
    if x_scale is None:
        raise refusal("x_scale", "is missing")
    w_scale = dense(f32_scales("w_scale", w_scale, ordinal), ordinal)
    check_shape("w_scale", w_scale, blocks(n), k // BLOCK)
    out = output(out, x, shape, n, dtype, HALVES, ordinal)
    size, x, w = (x.numel() // k, n, k, 1), dense(x, ordinal), dense(w, ordinal)
    run_gemm(ordinal, "fp8", size, x, None, x_scale, w, w_scale, None, out, preshuffled, False, False)
    return out


# A compiler must not restride the scales: for pre-shuffled weights, their strides decide what they mean.
_gemm_operator = torch.library.custom_op(
    "tilehone::gemm_a8w8_blockscale", _gemm, mutates_args=(), tags=(torch.Tag.needs_exact_strides,)
)
_gemm_operator.register_fake(
    lambda XQ, WQ, x_scale, w_scale, dtype, preshuffled: output(None, XQ, XQ.shape, WQ.shape[0], dtype, HALVES, -1)
)
