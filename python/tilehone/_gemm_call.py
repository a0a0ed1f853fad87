"""What every GEMM does once its operands are checked: it finds room for the result, plans, and runs."""

from collections.abc import Collection

import torch
from torch import Tensor

from . import _native
from ._devices import device
from ._tensors import (
    FLOATS,
    HALVES,
    blocks,
    check_out,
    check_shape,
    f32_scales,
    is_dense,
    refusal,
    stream_of,
    workspace,
    wrong_dtype,
)


def output(
    out: Tensor | None,
    x: Tensor,
    shape: torch.Size,
    n: int,
    dtype: torch.dtype,
    dtypes: Collection[torch.dtype],
    ordinal: int,
) -> Tensor:
    """The caller's `out` if kernels can write to it, and otherwise a new tensor. `shape` is that of `x`."""
    if dtype not in dtypes:
        raise wrong_dtype("dtype", dtype, dtypes)
    if out is not None:
        check_out(out, (*shape[:-1], n), dtype, x.device)
        if is_dense(out, ordinal):
            return out
    # Slicing a `Size`, or passing sizes as one tuple, costs half a microsecond.
    return x.new_empty(shape[0], n, dtype=dtype) if len(shape) == 2 else x.new_empty(*shape[:-1], n, dtype=dtype)


def run_gemm(
    ordinal: int,
    weights: str,
    size: tuple[int, int, int, int],
    x: Tensor,
    strides: tuple[int, ...] | None,
    x_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    preshuffled: bool,
    constant_weights: bool,
    ue8m0: bool,
    optional: bool = False,
    gated: bool = False,
) -> None:
    """`size` is M, N, K and the batch. Every operand but `x_scale` has been checked, and is dense or has `strides`."""
    if x_scale is None:
        values = HALVES[x.dtype]
    else:
        m, per_row = size[0], blocks(size[2]) if weights == "fp8" else 1
        scales = f32_scales("x_scale", x_scale, ordinal)
        if scales.shape != (m, size[3] * per_row):
            if weights == "fp8_channel" and scales.numel() == 1:
                scales = scales.reshape(1, 1).expand(m, 1)
            else:
                check_shape("x_scale", scales, *x.shape[:-1], per_row)
                scales = scales.reshape(m, size[3] * per_row)
        values, strides = None, scales.stride()
        if preshuffled:
            if x_scale.is_contiguous():
                strides = (1, m)
            elif x_scale.stride(0) != 1 and m > 1:
                raise refusal("x_scale", f"has strides {x_scale.stride()}, but must be column-major or contiguous")
        x_scale = scales
    bias_type, out_type = None if bias is None else FLOATS[bias.dtype], FLOATS[out.dtype]
    plan = _native.plan_gemm(
        device(ordinal),
        weights,
        size,
        preshuffled,
        values,
        strides,
        out_type,
        bias_type,
        constant_weights,
        ue8m0,
        optional,
        gated,
    )
    plan.run(stream_of(ordinal), x, x_scale, w, w_scale, bias, out, workspace(x, plan.workspace_bytes))
