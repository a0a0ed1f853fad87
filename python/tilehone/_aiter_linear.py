"""AITER's GEMMs for 16-bit weights and for FP8 ones with a scale per channel, which read their weights in place."""

import torch
from torch import Tensor

from ._gemm import linear_into
from ._shuffle import refuse_shuffled
from ._tensors import (
    BLOCK,
    FLOATS,
    FP8,
    HALVES,
    check,
    check_shape,
    dense,
    f32_scales,
    needs_dispatcher,
    ordinal_of,
    refusal,
    wrong_shape,
)

_CODES = (FP8,)


def gemm_a16w16(
    A: Tensor,
    B: Tensor,
    bias: Tensor | None = None,
    otype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scale_c: Tensor | None = None,
) -> Tensor:
    """AITER's 16-bit GEMM: `[..., K]` by `[N, K]`, both bf16 or both fp16, to `[..., N]` of that type or of f32."""
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b), ("scale_c", scale_c)):
        if scale is not None:
            raise refusal(name, "is given, but 16-bit operands have no scales; call gemm_a8w8 for FP8 ones")
    refuse_shuffled("B", B, "pass the checkpoint's layout")
    out: Tensor = (_operator if needs_dispatcher(A, B, bias) else _gemm)(A, B, None, None, bias, otype or A.dtype)
    return out


def gemm_a8w8(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    splitK: int | None = None,
) -> Tensor:
    """AITER's GEMM with a scale for each token and each channel: `[M, K]` by `[N, K]`, both float8_e4m3fn, to `[M, N]`.

    `x_scale` is `[M, 1]` and `w_scale` is `[N, 1]` or `[1, N]`; either may be one for the whole tensor. K must be a
    multiple of 128.
    """
    if splitK:
        raise refusal("splitK", "is given, but the tuned table chooses the kernel")
    if x_scale is None or w_scale is None:
        raise refusal("x_scale" if x_scale is None else "w_scale", "is missing")
    refuse_shuffled("WQ", WQ, "pass the checkpoint's layout")
    out: Tensor = (_operator if needs_dispatcher(XQ, WQ, x_scale, w_scale, bias) else _gemm)(
        XQ, WQ, x_scale, w_scale, bias, dtype
    )
    return out


def _gemm(
    x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    tokens, weights = ("A", "B") if w_scale is None else ("XQ", "WQ")
    ordinal = ordinal_of(tokens, x)
    check(tokens, x, ordinal, HALVES if w_scale is None else _CODES)
    check(weights, w, ordinal, (x.dtype,))
    if w.dim() != 2 or not w.numel():
        raise wrong_shape(weights, w, "N", "K")
    n, k = w.shape
    if not x.dim() or x.shape[-1] != k:
        raise wrong_shape(tokens, x, "M", k)
    if x_scale is not None and w_scale is not None:
        if k % BLOCK:
            raise refusal("WQ", f"has K={k}, but must have a multiple of {BLOCK}; pack_linear and linear take any K")
        w_scale = f32_scales("w_scale", w_scale, ordinal, FLOATS)
        if w_scale.numel() != 1 and w_scale.shape not in ((n,), (1, n)):
            check_shape("w_scale", w_scale, n, 1)
        w_scale = dense(w_scale.reshape(-1, 1).expand(n, 1), ordinal)
        x_scale = x_scale[..., None] if x_scale.shape == x.shape[:-1] else x_scale
        bias = bias[0] if bias is not None and bias.shape == (1, n) else bias
    name = "bf16" if w_scale is None else "fp8_channel"
    return linear_into(None, x, x_scale, dense(w, ordinal), w_scale, k, bias, dtype, None, name, constant_weights=False)


_operator = torch.library.custom_op("tilehone::gemm", _gemm, mutates_args=())
_operator.register_fake(lambda x, w, *others: x.new_empty(*x.shape[:-1], w.shape[0], dtype=others[-1]))
