"""Linear layers: packing their weights, and multiplying by them."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _native
from ._devices import device
from ._formats import LINEAR_WEIGHTS, named
from ._gemm_call import output, run_gemm
from ._shuffle import refuse_shuffled
from ._tensors import (
    BLOCK,
    E8M0,
    FLOATS,
    FP8,
    GPU_ALIGNMENT,
    HALVES,
    blocks,
    check,
    check_shape,
    constant,
    copy_to,
    dense,
    f32_scales,
    is_capturing,
    is_dense,
    needs_dispatcher,
    ordinal_of,
    refusal,
    refuse_capture,
    stream_of,
    wrong_shape,
)

LinearWeights = Literal["fp8", "fp8_channel", "fp8_32x32", "mxfp8", "bf16"]

_CODES = (FP8,)
_F32 = (torch.float32,)
_FOLDED = ("fp8_32x32", "mxfp8")


@dataclass(frozen=True, eq=False)
class PackedLinear:
    """What `pack_linear` makes. Its tensors must not be written: kernels read them before earlier work has ended."""

    weight: Tensor
    """`[N, K rounded up to 128]` e4m3, or `[N, K]` in 16 bits, row-major. A batch has one more axis in front."""
    scale: Tensor | None
    """f32 `[ceil(N/128), ceil(K/128)]`, or `[N, 1]` per channel. 16-bit weights have none."""
    in_features: int
    weights: LinearWeights = "fp8"
    """The format that the weights came in."""
    optional: bool = False
    """Whether strict mode lets calls pass with no tuned row."""

    def __post_init__(self) -> None:
        if not is_compiling():
            _check_packed(self.weight, self.scale)

    @property
    def runs_as(self) -> str:
        """The format whose kernels run the layer. E8M0 scales give "fp8", or "bf16" if they could not be folded."""
        return _runs_as(self.scale, self.weights)

    @property
    def out_features(self) -> int:
        return self.weight.shape[-2]

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + (0 if self.scale is None else self.scale.nbytes)


def pack_linear(w: Tensor, w_scale: Tensor | None = None, *, weights: LinearWeights = "fp8") -> PackedLinear:
    """Puts a layer's weights into the form that `linear` reads, and waits for them.

    `w` is `[N, K]`, of any size, or a batch `[G, N, K]`, whose scales have that first axis too.

    | weights       | `w`           | `w_scale`                                  |
    |---------------|---------------|--------------------------------------------|
    | `fp8`         | float8_e4m3fn | `[ceil(N/128), ceil(K/128)]`               |
    | `fp8_channel` | float8_e4m3fn | `[N, 1]`, or one for the tensor            |
    | `fp8_32x32`   | float8_e4m3fn | E8M0 `[ceil(N/32), ceil(K/32)]`            |
    | `mxfp8`       | float8_e4m3fn | E8M0 `[N, ceil(K/32)]`                     |
    | `bf16`        | bf16 or fp16  | none                                       |

    FP8 is copied, but contiguous 16-bit weights stay where they are. E8M0 scales are folded into 128x128 blocks. If
    that would change a row by over 0.001, the weights are kept in bf16 instead, which is logged and shows in `runs_as`.
    """
    scheme = named("weights", weights, LINEAR_WEIGHTS).scheme
    if (w_scale is None) != (weights == "bf16"):
        raise refusal("w_scale", "is missing" if w_scale is None else "is given, but bf16 weights have none")
    if w_scale is None and is_compiling():
        return PackedLinear(w.detach().contiguous(), None, w.shape[-1], weights)
    ordinal = ordinal_of("w", w)
    check("w", w, ordinal, HALVES if w_scale is None else _CODES)
    refuse_shuffled("w", w, "pack the checkpoint's layout")
    if w.dim() not in (2, 3):
        raise wrong_shape("w", w, "N", "K")
    *stack, n, k = w.shape
    if w_scale is None:
        return _kept(w, ordinal)
    refuse_capture("pack_linear", ordinal)
    opened, stream, size = device(ordinal), stream_of(ordinal), (math.prod(stack), n, k)
    padded = (*stack, n, blocks(k) * BLOCK)
    if weights in _FOLDED:
        check("w_scale", w_scale, ordinal, E8M0)
        check_shape("w_scale", w_scale, *stack, *scheme.scale_shape(n, k))
        folded = _native.fold(opened, stream, weights, size, dense(w, ordinal), dense(w_scale, ordinal))
        if folded.runs_as == "bf16":
            weight, scale = w.new_empty(w.shape, dtype=torch.bfloat16), None
        else:
            weight = w.new_empty(padded)
            scale = constant(w.new_empty((*stack, blocks(n), blocks(k)), dtype=torch.float32))
        folded.upload(opened, stream, weight, scale)
        return PackedLinear(constant(weight), scale, k, weights)
    scale = f32_scales("w_scale", w_scale, ordinal, FLOATS).detach()
    if weights == "fp8_channel" and (scale.numel() == 1 or scale.shape == (*stack, n)):
        scale = scale.reshape(-1, 1).expand(size[0] * n, 1).reshape(*stack, n, 1)
    check_shape("w_scale", scale, *stack, *scheme.scale_shape(n, k))
    weight, scale = w.new_empty(padded), scale.clone(memory_format=torch.contiguous_format)
    _native.pack_linear(opened, stream, weights, size, dense(w, ordinal), weight)
    return PackedLinear(constant(weight), constant(scale), k, weights)


def _kept(w: Tensor, ordinal: int) -> PackedLinear:
    if not w.numel():
        raise wrong_shape("w", w, *["G", "N", "K"][-w.dim() :])
    weight = dense(w.detach() if w.requires_grad else w, ordinal)
    if ordinal >= 0 and not is_capturing(ordinal):
        torch.cuda.current_stream(ordinal).synchronize()
    return PackedLinear(constant(weight), None, w.shape[-1], "bf16")


def linear(
    x: Tensor,
    packed: PackedLinear,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    ue8m0_from: int | None = None,
    gated: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ w.T + bias`, from `[..., K]` to `[..., N]`, or for a batch from `[..., G, K]` to `[..., G, N]`.

    Args:
        x: bf16 or fp16, which is quantised here for FP8 weights. 16-bit weights take their own type, and read a strided
            `x` in place.
        x_scale: If `x` is float8_e4m3fn: `[..., ceil(K/128)]`, or `[..., 1]` for weights with a scale per channel. It
            may have any strides; GPUs read column-major scales fastest.
        bias: `[N]` or `[G, N]`, which is added before the one rounding.
        dtype: The result's. The default is that of a 16-bit `x`, and otherwise bf16. 16-bit weights also give f32.
        ue8m0_from: From this many tokens up, a 16-bit `x` is quantised with scales that are powers of two, as it always
            is for weights that came with E8M0 scales.
        gated: `x` is 16-bit `[..., 2K]`, a gate and then an up projection, and stands for `silu(gate) * up` in its
            type. For one matrix of FP8 weights, the launch that quantises `x` works that out.
        out: Where to write the result, which is then returned.
    """
    if not isinstance(packed, PackedLinear):
        raise TypeError(f"operand `packed`: is {type(packed).__name__}, but must come from pack_linear")
    w, w_scale = packed.weight, packed.scale
    call = (
        x,
        x_scale,
        w,
        w_scale,
        packed.in_features,
        bias,
        dtype,
        ue8m0_from,
        packed.weights,
        packed.optional,
        bool(gated),
    )
    result = _operator(*call) if needs_dispatcher(x, x_scale, bias, w, w_scale, out) else linear_into(out, *call)
    return result if out is None else copy_to(out, result)


def linear_into(
    out: Tensor | None,
    x: Tensor,
    x_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor | None,
    k: int,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    ue8m0_from: int | None,
    weights: str,
    optional: bool = False,
    gated: bool = False,
    constant_weights: bool = True,
) -> Tensor:
    """Writes to `out` if kernels can, and otherwise to a new tensor. `w` and `w_scale` are a `PackedLinear`'s."""
    ordinal, is_folded = w.get_device(), weights in _FOLDED
    if x_scale is not None:
        check("x", x, ordinal, _CODES)
    elif getattr(x, "dtype", None) is FP8:
        raise refusal("x_scale", "is missing, but x is already quantised")
    else:
        check("x", x, ordinal, HALVES)
    shape, stored, columns = x.shape, w.shape, 2 * k if gated else k
    n, batch = stored[-2], 1 if len(stored) == 2 else stored[0]
    if not shape or shape[-1] != columns or (len(stored) == 3 and shape[-2:-1] != (batch,)):
        raise wrong_shape("x", x, "...", *stored[:-2], columns)
    if gated and x_scale is not None:
        raise refusal("x", "is already quantised, but gated tokens must be 16-bit")
    if gated and (w_scale is None or batch > 1):
        gate, up = x.float().chunk(2, -1)
        x, gated, columns = (torch.nn.functional.silu(gate) * up).to(x.dtype), False, k
    if bias is not None:
        check("bias", bias, ordinal, FLOATS)
        check_shape("bias", bias, *stored[:-1])
        bias = dense(bias, ordinal)
    m, dtype = x.numel() // (batch * columns), dtype or (x.dtype if x_scale is None else torch.bfloat16)
    strides = None
    if w_scale is not None:
        out, x = output(out, x, shape, n, dtype, HALVES, ordinal), dense(x, ordinal)
    elif is_folded and not (x.dtype is dtype is torch.bfloat16):
        out = output(out, x, shape, n, dtype, HALVES, ordinal)
        return out.copy_(linear_into(None, _in_bf16(x, x_scale), None, w, None, k, bias, torch.float32, None, "bf16"))
    else:
        check("x", x, ordinal, (w.dtype,))
        out = output(out, x, shape, n, dtype, (w.dtype, torch.float32), ordinal)
        if not is_dense(x, ordinal) and not (strides := _strides(x, len(stored), ordinal)):
            x = dense(x, ordinal)
    runs_as = _runs_as(w_scale, weights)
    if is_folded:
        ue8m0 = x_scale is None and w_scale is not None
    elif ue8m0_from is None or runs_as == "fp8":
        ue8m0 = ue8m0_from is not None and m >= ue8m0_from
    else:
        raise refusal("ue8m0_from", f"is given, but needs weights with block scales, not {runs_as}")
    run_gemm(
        ordinal,
        runs_as,
        (m, n, k, batch),
        x,
        strides,
        x_scale,
        w,
        w_scale,
        bias,
        out,
        False,
        constant_weights,
        ue8m0,
        optional,
        gated,
    )
    return out


def _runs_as(w_scale: Tensor | None, weights: str) -> str:
    return "bf16" if w_scale is None else "fp8_channel" if weights == "fp8_channel" else "fp8"


def _strides(x: Tensor, axes: int, ordinal: int) -> tuple[int, int] | None:
    """The elements between the tokens of a 16-bit `x` and between their parts, if kernels can read it in place."""
    if x.dim() != axes or x.stride(-1) != 1 or x.is_neg() or not x.numel():
        return None
    k = x.shape[-1]
    matrix = x.stride(1) if axes == 3 and x.shape[1] > 1 else k
    token = x.stride(0) if x.shape[0] > 1 else matrix * (x.numel() // k)
    if min(token, matrix) < k or (ordinal >= 0 and (x.data_ptr() | 2 * token | 2 * matrix) % GPU_ALIGNMENT):
        return None
    return token, matrix


def _in_bf16(x: Tensor, x_scale: Tensor | None) -> Tensor:
    """Tokens of any kind that FP8 weights take, for such weights that had to be kept in bf16."""
    if x_scale is None:
        return x.bfloat16()
    k, scales = x.shape[-1], f32_scales("x_scale", x_scale, x.get_device())
    check_shape("x_scale", scales, *x.shape[:-1], blocks(k))
    return (x.float() * scales.repeat_interleave(BLOCK, -1)[..., :k]).bfloat16()


def _checked_linear(
    x: Tensor,
    x_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor | None,
    k: int,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    ue8m0_from: int | None = None,
    weights: str = "fp8",
    optional: bool = False,
    gated: bool = False,
) -> Tensor:
    _check_packed(w, w_scale)
    return linear_into(None, x, x_scale, w, w_scale, k, bias, dtype, ue8m0_from, weights, optional, gated)


def _check_packed(w: Tensor, w_scale: Tensor | None) -> None:
    ordinal = ordinal_of("packed", w)
    if w_scale is None:
        is_packed = w.dtype in HALVES
    else:
        check("packed", w_scale, ordinal, _F32)
        is_packed = w.dtype is FP8 and is_dense(w_scale, ordinal)
    if not (is_packed and is_dense(w, ordinal) and 2 <= w.dim() <= 3):
        raise refusal("packed", "does not hold what pack_linear makes")


def _linear_output(
    x: Tensor,
    x_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor | None,
    k: int,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    *_: object,
) -> Tensor:
    dtype = dtype or (x.dtype if x_scale is None else torch.bfloat16)
    return output(None, x, x.shape, w.shape[-2], dtype, FLOATS if w_scale is None else HALVES, -1)


_operator = torch.library.custom_op("tilehone::linear", _checked_linear, mutates_args=())
_operator.register_fake(_linear_output)
