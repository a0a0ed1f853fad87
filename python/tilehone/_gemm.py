"""FP8 block-scale GEMM."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import _native
from ._devices import device
from ._shuffle import check_gemm_layout, refuse_shuffled
from ._tensors import (
    BLOCK,
    FLOATS,
    FP8,
    HALVES,
    blocks,
    check,
    check_shape,
    constant,
    dense,
    f32_scales,
    needs_dispatcher,
    ordinal_of,
    refusal,
    refuse_capture,
    stream_of,
    workspace,
    wrong_dtype,
    wrong_shape,
)

_CODES = (FP8,)
_F32 = (torch.float32,)


@dataclass(frozen=True, eq=False)
class PackedLinear:
    """What `pack_linear` makes. Its tensors must not be written: kernels read them before earlier work has ended."""

    weight: Tensor
    """`[N, K rounded up to 128]` e4m3, row-major."""
    scale: Tensor
    """`[ceil(N/128), ceil(K/128)]` f32."""
    in_features: int

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():
            _check_packed(self.weight, self.scale)

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + self.scale.nbytes


def pack_linear(w: Tensor, w_scale: Tensor) -> PackedLinear:
    """Copies a layer's weights into the form that `linear` reads, and waits for the copy.

    `w` is float8_e4m3fn `[N, K]`, of any size. `w_scale` is `[ceil(N/128), ceil(K/128)]`, in floats or E8M0.
    """
    ordinal = ordinal_of("w", w)
    check("w", w, ordinal, _CODES)
    refuse_shuffled("w", w, "pack the checkpoint's layout")
    if w.dim() != 2:
        raise wrong_shape("w", w, "N", "K")
    refuse_capture("pack_linear", ordinal)
    n, k = w.shape
    scale = f32_scales("w_scale", w_scale, ordinal, FLOATS).detach().clone(memory_format=torch.contiguous_format)
    check_shape("w_scale", scale, blocks(n), blocks(k))
    weight = w.new_empty((n, blocks(k) * BLOCK))
    _native.pack_linear(device(ordinal), stream_of(ordinal), (n, k), dense(w, ordinal), weight)
    return PackedLinear(constant(weight), constant(scale), k)


def linear(
    x: Tensor,
    packed: PackedLinear,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    ue8m0_from: int | None = None,
) -> Tensor:
    """`x @ w.T + bias`, from `[..., K]` to `[..., N]`.

    Without `x_scale`, `x` is bf16 or fp16 and is quantised here. With it, `x` is float8_e4m3fn and `x_scale` is
    `[..., ceil(K/128)]` with any strides; GPUs read column-major scales fastest. `bias` is `[N]`, and is added before
    the one rounding. The result's `dtype` defaults to that of a 16-bit `x`, and otherwise to bf16.

    From `ue8m0_from` tokens up, a 16-bit `x` is quantised with scales that are powers of two.
    """
    if not isinstance(packed, PackedLinear):
        raise TypeError(f"operand `packed`: is {type(packed).__name__}, but must come from pack_linear")
    run = _linear_operator if needs_dispatcher(x, x_scale, bias, packed.weight, packed.scale) else _linear
    out: Tensor = run(x, x_scale, packed.weight, packed.scale, packed.in_features, bias, dtype, ue8m0_from)
    return out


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
        return _gemm_into(out, XQ, WQ, x_scale, w_scale, dtype, True)
    result: Tensor = _gemm_operator(XQ, WQ, x_scale, w_scale, dtype, True)
    if out is None:
        return result
    _check_out(out, result.shape, dtype, result.device)
    return out.copy_(result)


def _linear(
    x: Tensor,
    x_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor,
    k: int,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    ue8m0_from: int | None = None,
) -> Tensor:
    """`w` and `w_scale` are what `pack_linear` makes."""
    ordinal = w.get_device()
    if x_scale is not None:
        check("x", x, ordinal, _CODES)
    elif getattr(x, "dtype", None) is FP8:
        raise refusal("x_scale", "is missing, but x is already quantised")
    else:
        check("x", x, ordinal, HALVES)
    shape, n = x.shape, w.shape[0]
    if not shape or shape[-1] != k:
        raise wrong_shape("x", x, "...", k)
    if bias is not None:
        check("bias", bias, ordinal, FLOATS)
        check_shape("bias", bias, n)
        bias = dense(bias, ordinal)
    out = _output(x, shape, n, dtype or (x.dtype if x_scale is None else torch.bfloat16))
    m = x.numel() // k
    ue8m0 = ue8m0_from is not None and m >= ue8m0_from
    _run(ordinal, dense(x, ordinal), x_scale, w, w_scale, bias, out, (m, n, k), False, True, ue8m0)
    return out


def _checked_linear(
    x: Tensor,
    x_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor,
    k: int,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    ue8m0_from: int | None = None,
) -> Tensor:
    _check_packed(w, w_scale)
    return _linear(x, x_scale, w, w_scale, k, bias, dtype, ue8m0_from)


def _check_packed(w: Tensor, w_scale: Tensor) -> None:
    ordinal = ordinal_of("packed", w)
    check("packed", w_scale, ordinal, _F32)
    if w.dtype is not FP8 or dense(w, ordinal) is not w or dense(w_scale, ordinal) is not w_scale:
        raise refusal("packed", "does not hold what pack_linear makes")


def _linear_output(
    x: Tensor,
    x_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor,
    k: int,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    ue8m0_from: int | None = None,
) -> Tensor:
    return _output(x, x.shape, w.shape[0], dtype or (x.dtype if x_scale is None else torch.bfloat16))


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
    if out is not None:
        _check_out(out, (shape[0], n), dtype, x.device)
    direct = out if out is not None and dense(out, ordinal) is out else _output(x, shape, n, dtype)
    size = (x.numel() // k, n, k)
    _run(ordinal, dense(x, ordinal), x_scale, dense(w, ordinal), w_scale, None, direct, size, preshuffled, False)
    if direct is out:
        # Autograd must learn of the write, or a backward pass that saved `out` would use the new values.
        torch.autograd.graph.increment_version(direct)
    return direct if out is None or direct is out else out.copy_(direct)


def _check_out(out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, place: torch.device) -> None:
    if out.device != place:
        raise refusal("out", f"is on {out.device}, but the operator runs on {place}")
    if out.dtype != dtype:
        raise wrong_dtype("out", out.dtype, (dtype,))
    check_shape("out", out, *shape)


def _output(x: Tensor, shape: torch.Size, n: int, dtype: torch.dtype) -> Tensor:
    if dtype not in HALVES:
        raise wrong_dtype("dtype", dtype, HALVES)
    # Slicing a `Size`, or passing sizes as one tuple, costs half a microsecond.
    return x.new_empty(shape[0], n, dtype=dtype) if len(shape) == 2 else x.new_empty(*shape[:-1], n, dtype=dtype)


def _run(
    ordinal: int,
    x: Tensor,
    x_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    out: Tensor,
    size: tuple[int, int, int],
    preshuffled: bool,
    constant_weights: bool,
    ue8m0: bool = False,
) -> None:
    """Every operand but `x_scale` has been checked, and is dense."""
    strides: tuple[int, ...]
    if x_scale is None:
        values, strides = HALVES[x.dtype], (0, 0)
    else:
        m, k_blocks = size[0], blocks(size[2])
        scales = f32_scales("x_scale", x_scale, ordinal)
        if scales.shape != (m, k_blocks):
            check_shape("x_scale", scales, *x.shape[:-1], k_blocks)
            scales = scales.reshape(m, k_blocks)
        values, strides = None, scales.stride()
        if preshuffled:
            if x_scale.is_contiguous():
                strides = (1, m)
            elif x_scale.stride(0) != 1 and m > 1:
                raise refusal("x_scale", f"has strides {x_scale.stride()}, but must be column-major or contiguous")
        x_scale = scales
    bias_type = None if bias is None else FLOATS[bias.dtype]
    plan = _native.plan_gemm(
        device(ordinal), size, preshuffled, values, strides, HALVES[out.dtype], bias_type, constant_weights, ue8m0
    )
    plan.run(stream_of(ordinal), x, x_scale, w, w_scale, bias, out, workspace(x, plan.workspace_bytes))


_linear_operator = torch.library.custom_op("tilehone::linear", _checked_linear, mutates_args=())
_linear_operator.register_fake(_linear_output)
# A compiler must not restride the scales: for pre-shuffled weights, their strides decide what they mean.
_gemm_operator = torch.library.custom_op(
    "tilehone::gemm_a8w8_blockscale", _gemm, mutates_args=(), tags=(torch.Tag.needs_exact_strides,)
)
_gemm_operator.register_fake(
    lambda XQ, WQ, x_scale, w_scale, dtype, preshuffled: _output(XQ, XQ.shape, WQ.shape[0], dtype)
)
