"""Fused mixture of experts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from . import _native
from ._devices import device
from ._expert_filter import IDS, int32, selector
from ._expert_operands import checked_experts
from ._forms import once_per_form
from ._shuffle import refuse_shuffled
from ._tensors import (
    FLOATS,
    FP8,
    HALVES,
    blocks,
    check,
    check_out,
    check_shape,
    constant,
    copy_to,
    dense,
    f32_scales,
    is_dense,
    needs_dispatcher,
    ordinal_of,
    refusal,
    refuse_capture,
    stream_of,
    workspace,
    wrong_dtype,
    wrong_shape,
)

Weights = Literal["fp8", "mxfp4", "mxfp8", "int4", "nvfp4", "fp8_channel", "bf16"]
Activations = Literal["fp8", "mxfp8", "mxfp4", "bf16"]
Activation = Literal["silu", "gelu", "swiglu", "gelu_tanh", "situv2"]

_CODES = (FP8,)
_IS_FP16 = slice(8, 9)
"""Where a layout says, if it is that long, whether the experts are for fp16 tokens."""
_NO_BOUND = 2.0**30
"""With this for c, `c * tanh(u / c)` rounds to u in f32 for every u that fp16 can hold."""


@dataclass(frozen=True, eq=False)
class PackedExperts:
    """What `pack_experts` makes. The order of its bytes suits one kind of device, and they must not be written."""

    data: Tensor
    weights: Weights
    layout: tuple[int, ...]
    """Opaque, after the three sizes."""
    device_type: str
    optional: bool = False
    """Whether strict mode lets calls pass with no tuned row."""

    @property
    def experts(self) -> int:
        return self.layout[0]

    @property
    def model_dim(self) -> int:
        return self.layout[1]

    @property
    def inter_dim(self) -> int:
        return self.layout[2]

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


def pack_experts(
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    weights: Weights = "fp8",
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    *,
    w1_zero: Tensor | None = None,
    w2_zero: Tensor | None = None,
    w1_global_scale: Tensor | None = None,
    w2_global_scale: Tensor | None = None,
) -> PackedExperts:
    """Copies a layer's experts into the form that `moe` reads, and waits for the copy.

    `w1` is `[E, 2I, H]` with the gate's rows first and `w2` is `[E, H, I]`, both unshuffled. 4-bit codes come two to a
    uint8, or for INT4 also eight to an int32, lowest nibble first. Biases are `[E, 2I]` and `[E, H]`.

    | weights          | scales of each `[N, K]` matrix: the gate, up and down                           |
    |------------------|---------------------------------------------------------------------------------|
    | `fp8`            | `[ceil(N/128), ceil(K/128)]`                                                    |
    | `mxfp4`, `mxfp8` | E8M0 `[N, ceil(K/32)]`                                                          |
    | `int4`           | `[N, ceil(K/g)]` in the tokens' type, for g of 32, 64 or 128                    |
    | `nvfp4`          | e4m3 `[N, ceil(K/16)]`                                                          |
    | `fp8_channel`    | `[N, 1]`; or one for each matrix, each expert or the whole tensor               |
    | `bf16`           | none; the weights are bf16 or fp16, as the tokens are                           |

    INT4's zero points are uint8, in the shape of the scales, and are 8 if left out. NVFP4's global scales multiply,
    and are `[E]`, or for `w1` also `[E, 2]`.
    """
    ordinal_of("w2", w2)
    for name, tensor in (("w1", w1), ("w2", w2), ("w1_scale", w1_scale), ("w2_scale", w2_scale)):
        if tensor is not None:
            refuse_shuffled(name, tensor, "pack the checkpoint's layout, or call fused_moe")
    extras = (w1_zero, w2_zero, w1_global_scale, w2_global_scale)
    return pack_into(None, weights, w1, w2, w1_scale, w2_scale, bias1, bias2, *extras)


def pack_into(old: PackedExperts | None, weights: Weights, w1: Tensor, *others: Tensor | None) -> PackedExperts:
    """Packs over `old` if its layout serves, so that a graph that captured it sees the new weights."""
    ordinal = ordinal_of("w1", w1)
    refuse_capture("pack_experts", ordinal)
    sizes, checkpoint = checked_experts(weights, (w1, *others))
    opened, stream = device(ordinal), stream_of(ordinal)
    layout = _native.expert_layout(opened, stream, weights, sizes, checkpoint)
    stored = tuple(layout.stored())
    data = old.data if old is not None and old.layout == stored else w1.new_empty(layout.nbytes, dtype=torch.uint8)
    _native.pack_experts(opened, stream, layout, checkpoint, data)
    return PackedExperts(constant(data), weights, stored, data.device.type)


def moe(
    x: Tensor,
    packed: PackedExperts,
    topk_weight: Tensor,
    topk_ids: Tensor,
    activations: Activations | None = None,
    activation: Activation = "silu",
    swiglu_limit: float | None = None,
    expert_mask: Tensor | None = None,
    expert_map: Tensor | None = None,
    *,
    doweight_stage1: bool = False,
    ue8m0: bool = False,
    beta: float | None = None,
    linear_beta: float | None = None,
    x_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sends each token of `x`, bf16 or fp16 `[..., H]`, through its experts, and sums their weighted results.

    Args:
        topk_weight: `[..., topk]`, used as given. Types other than f32 cost a conversion on each call.
        topk_ids: `[..., topk]`; int64 costs a conversion. An id that names no local expert adds nothing.
        activations: What the tokens and the intermediate are quantised to; "bf16" leaves them in `x`'s type.
            The default is "fp8" for FP8 weights, "mxfp8" for MX ones, and otherwise "bf16".
        activation: "swiglu" is gpt-oss's, whose limit defaults to 7, and "situv2" is Kimi K3's.
        swiglu_limit: Caps the gate at this, and the up projection at plus or minus this.
        expert_mask: For expert parallelism, 1 for each global expert that is local and 0 for the others.
        expert_map: Or else each global expert's local index, and -1 for the others.
        doweight_stage1: Applies the routing weights before the activation instead of at the end.
        ue8m0: Rounds activations as vLLM does by default: with scales that are powers of two, and with gate, up and
            the gate's SiLU each in bf16. For FP8 experts, bf16 tokens and "silu".
        beta: The bound of "situv2" on the gate, 4 by default.
        linear_beta: Its bound on the up projection, 25 by default. Infinity leaves that as it is.
        x_scale: `[..., ceil(H/128)]` with any strides, if `x` is float8_e4m3fn.
        dtype: The result's type, if `x` is float8_e4m3fn. The default is that of `out`, or else bf16; but fp16 for
            experts that were packed from fp16.
        out: Where to write the result, which is then returned.
    """
    check_packed(packed)
    if x_scale is not None or dtype is not None:
        dtype = result_type(x, packed, x_scale, dtype, out)
    call = (
        x,
        packed.data,
        packed.weights,
        packed.layout,
        topk_weight,
        topk_ids,
        activations,
        activation,
        swiglu_limit,
        expert_mask,
        expert_map,
        doweight_stage1,
        ue8m0,
        beta,
        linear_beta,
        x_scale,
        dtype,
        packed.optional,
    )
    result = _operator(*call) if needs_dispatcher(x, topk_weight, x_scale, out) else run_into(out, *call)
    return copy_to(out, result)


def check_packed(packed: PackedExperts) -> None:
    if not isinstance(packed, PackedExperts):
        raise TypeError(f"operand `packed`: is {type(packed).__name__}, but must come from pack_experts")
    if packed.data.is_cuda != (packed.device_type == "cuda"):
        raise refusal("packed", f"was packed for {packed.device_type} and then moved; pack again on {packed.device}")


def check_tokens(x: Tensor, has_scales: bool, packed: Tensor, ordinal: int) -> None:
    """Refuses tokens of the wrong type, and packed bytes that are not where kernels can read them."""
    if not is_dense(packed, ordinal):
        raise refusal("packed", "does not hold what pack_experts makes")
    if not has_scales and getattr(x, "dtype", None) is FP8:
        raise refusal("x_scale", "is missing, but x is already quantised")
    check("x", x, ordinal, _CODES if has_scales else HALVES)


def count_tokens(x: Tensor, hidden: int) -> int:
    if x.shape[-1:] != (hidden,):
        raise wrong_shape("x", x, "...", hidden)
    return x.numel() // hidden


def result_type(
    x: Tensor, packed: PackedExperts, x_scale: Tensor | None, dtype: torch.dtype | None, out: Tensor | None
) -> torch.dtype:
    if x_scale is None:
        own: torch.dtype = getattr(x, "dtype", torch.bfloat16)
        if dtype not in (None, own):
            raise refusal("dtype", f"is {dtype}, but must be that of x, {own}")
        return own
    usual = torch.float16 if packed.layout[_IS_FP16] == (1,) else torch.bfloat16
    chosen: torch.dtype = dtype or getattr(out, "dtype", usual)
    if chosen not in HALVES:
        raise wrong_dtype("dtype" if dtype else "out", chosen, HALVES)
    return chosen


def betas(activation: str, beta: float | None, linear_beta: float | None) -> tuple[float | None, float | None] | None:
    if beta is None and linear_beta is None:
        return None
    if activation != "situv2":
        raise refusal("linear_beta" if beta is None else "beta", f"belongs to situv2, but activation is {activation}")
    return beta, _NO_BOUND if linear_beta == math.inf else linear_beta


def run(
    x: Tensor,
    packed: Tensor,
    weights: str,
    layout: Sequence[int],
    topk_weight: Tensor,
    topk_ids: Tensor,
    activations: str | None,
    activation: str,
    swiglu_limit: float | None,
    expert_mask: Tensor | None,
    expert_map: Tensor | None,
    doweight_stage1: bool,
    ue8m0: bool = False,
    beta: float | None = None,
    linear_beta: float | None = None,
    x_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    optional: bool = False,
) -> Tensor:
    routed = (topk_weight, topk_ids, activations, activation, swiglu_limit, expert_mask, expert_map, doweight_stage1)
    return run_into(None, x, packed, weights, layout, *routed, ue8m0, beta, linear_beta, x_scale, dtype, optional)


@once_per_form
def _checked(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor], weights: str, layout: tuple[int, ...], has_scales: bool
) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], tuple[int, _native.ExpertLayout, tuple[int, int]]]:
    """The tensors as kernels read them; and the device, the experts, and the counts of tokens and of their slots."""
    x, packed, topk_weight, topk_ids = tensors
    ordinal, described = ordinal_of("packed", packed), _native.ExpertLayout(weights, layout)
    check_tokens(x, has_scales, packed, ordinal)
    check("topk_weight", topk_weight, ordinal, FLOATS)
    check("topk_ids", topk_ids, ordinal, IDS)
    tokens, routing = count_tokens(x, described.model_dim), topk_ids.shape
    if not routing or routing[:-1] not in (x.shape[:-1], (tokens,)):
        raise wrong_shape("topk_ids", topk_ids, *x.shape[:-1], "topk")
    check_shape("topk_weight", topk_weight, *routing)
    readable = (dense(x, ordinal), packed, dense(topk_weight.float(), ordinal), int32(topk_ids, ordinal))
    return readable, (ordinal, described, (tokens, routing[-1]))


def run_into(
    out: Tensor | None,
    x: Tensor,
    packed: Tensor,
    weights: str,
    layout: Sequence[int],
    topk_weight: Tensor,
    topk_ids: Tensor,
    activations: str | None,
    activation: str,
    swiglu_limit: float | None,
    expert_mask: Tensor | None,
    expert_map: Tensor | None,
    doweight_stage1: bool,
    ue8m0: bool,
    beta: float | None,
    linear_beta: float | None,
    x_scale: Tensor | None,
    dtype: torch.dtype | None,
    optional: bool,
) -> Tensor:
    """Writes to `out` if kernels can, and otherwise to a new tensor."""
    (x, _, topk_weight, topk_ids), (ordinal, described, size) = _checked(
        (x, packed, topk_weight, topk_ids), weights, tuple(layout), x_scale is not None
    )
    local = kind = strides = None
    if expert_mask is not None or expert_map is not None:
        local = selector(expert_mask, expert_map, described.experts, ordinal)
        kind = (expert_map is None, local.shape[0])
    if x_scale is not None:
        x_scale = f32_scales("x_scale", x_scale, ordinal)
        check_shape("x_scale", x_scale, *x.shape[:-1], blocks(described.model_dim))
        x_scale = x_scale.reshape(size[0], blocks(described.model_dim))
        strides = (x_scale.stride(0), x_scale.stride(1), 0)
    dtype = dtype or x.dtype
    plan = _native.plan_moe(
        device(ordinal),
        described,
        size,
        HALVES[dtype],
        activations,
        activation,
        swiglu_limit,
        bool(doweight_stage1),
        bool(ue8m0),
        kind,
        betas(activation, beta, linear_beta),
        strides,
        None,
        None,
        optional,
    )
    if out is not None:
        check_out(out, x.shape, dtype, x.device)
    if out is None or not is_dense(out, ordinal):
        out = torch.empty_like(x) if x_scale is None else torch.empty_like(x, dtype=dtype)
    scratch = workspace(x, plan.workspace_bytes)
    plan.run(stream_of(ordinal), x, x_scale, packed, topk_weight, topk_ids, local, out, scratch)
    return out


def _output(x: Tensor, *others: object) -> Tensor:
    """The only type among the other arguments is the result's."""
    return x.new_empty(x.shape, dtype=next((other for other in others if isinstance(other, torch.dtype)), None))


_operator = torch.library.custom_op("tilehone::moe", run, mutates_args=())
_operator.register_fake(_output)
