"""Works out the format and the layout of experts as `fused_moe` is given them, and packs them."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _moe
from ._expert_operands import expert_sizes
from ._formats import WEIGHTS
from ._shuffle import UNMARKED, from_aiter_int4, shuffle_record, unshuffle_scale, unshuffle_weight
from ._tensors import E8M0, FP8, INT4, check, ordinal_of, refusal, wrong_dtype


class Description(NamedTuple):
    """What a call says about its experts, beyond the tensors' types and shapes."""

    grouping: str
    """What `quant_type` says of the scales: "block", "mx", "channel" or "none"."""
    w1_mark: int
    """The result of `marked_rows`, as is `w2_mark`."""
    w2_mark: int
    interleaved: bool
    given: tuple[bool, ...]
    """Which of the weights, scales, biases and global scales the call has, each of `w1` and then of `w2`."""

    def pack(self, old: _moe.PackedExperts | None, tensors: Sequence[Tensor]) -> _moe.PackedExperts:
        """`tensors` holds those that are given."""
        rest = iter(tensors)
        w1, w2, w1_scale, w2_scale, bias1, bias2, *global_scales = (next(rest) if has else None for has in self.given)
        assert w1 is not None and w2 is not None
        weights = weight_format(w1, w1_scale, self.grouping, any(self.given[-2:]))
        if w1.dtype is INT4:
            if self.interleaved:
                raise refusal("gate_mode", "is interleave, but AITER has no such order of INT4 weights")
            (w1, w1_scale), (w2, w2_scale) = from_aiter_int4("w1", w1, w1_scale), from_aiter_int4("w2", w2, w2_scale)
        else:
            expert_sizes(w1, w2, weights)
            w1, w1_scale = _in_checkpoint_order("w1", w1, w1_scale, weights, self.w1_mark, self.interleaved)
            w2, w2_scale = _in_checkpoint_order("w2", w2, w2_scale, weights, self.w2_mark, False)
        packed = _moe.pack_into(old, weights, w1, w2, w1_scale, w2_scale, bias1, bias2, None, None, *global_scales)
        if old is None:
            _warn(
                f"keeps a repacked copy of each layer's experts, {packed.nbytes / 1e6:.1f} MB for this one; "
                "to keep only one copy, use pack_experts and moe and free the originals"
            )
        return packed


def weight_format(w1: Tensor, w1_scale: Tensor | None, grouping: str, has_global_scales: bool) -> _moe.Weights:
    if w1_scale is None:
        return "bf16"
    if grouping != "mx":
        if w1.dtype != FP8:
            raise wrong_dtype("w1", w1.dtype, (FP8,))
        return "fp8" if grouping == "block" else "fp8_channel"
    if w1.dtype in (INT4, torch.int32):
        return "int4"
    if has_global_scales:
        return "nvfp4"
    if w1_scale.dtype not in E8M0:
        others = "INT4 weights are torch.int4 or int32, and NVFP4 ones come with w1_global_scale"
        raise refusal("w1_scale", f"is {w1_scale.dtype}, but MX weights need E8M0; {others}")
    if w1.dtype not in (FP8, torch.float4_e2m1fn_x2, torch.uint8):
        raise wrong_dtype("w1", w1.dtype, (FP8, torch.float4_e2m1fn_x2, torch.uint8))
    return "mxfp8" if w1.dtype == FP8 else "mxfp4"


def _warn(message: str) -> None:
    warnings.warn(f"fused_moe {message}", stacklevel=1)


def _in_checkpoint_order(
    name: str, w: Tensor, scales: Tensor | None, weights: str, mark: int, interleaved: bool
) -> tuple[Tensor, Tensor | None]:
    tile_rows = _tile_rows(w, mark)
    if weights in ("int4", "nvfp4"):
        if tile_rows or interleaved:
            raise refusal(name, f"is shuffled or interleaved, but {w.dtype} {weights} weights must be in plain rows")
        return w, scales
    if interleaved and not tile_rows:
        raise refusal("gate_mode", "is interleave, but w1 is not marked is_shuffled")
    _check_interleaving(name, w, interleaved)
    codes = unshuffle_weight(name, w, tile_rows, interleaved) if tile_rows else w
    scheme = WEIGHTS[weights].scheme
    row_groups, groups = scheme.scale_shape(w.shape[1], w.shape[2])
    if scales is not None and scheme.scale_types == E8M0:
        scales = _mx_scales(name, w, scales, weights, tile_rows > 0, interleaved)
    elif scales is not None and scales.shape == (w.shape[0], row_groups * groups):
        # AITER reads block scales as flat memory, so its callers also pass them as [E, blocks].
        scales = torch.unflatten(scales, 1, (-1, groups))
    if mark == UNMARKED and not _is_known_shuffled(w):
        layout = "the shuffled layout that it had before it was written" if tile_rows else "the unshuffled layout"
        _warn(
            f"reads {name} in {layout}, since it has no is_shuffled mark. Copies of a shuffled weight lose the mark, "
            f"and the wrong layout gives wrong numbers: set {name}.is_shuffled to True or False"
        )
    return codes.view(w.dtype), scales


def _is_known_shuffled(tensor: Tensor) -> bool:
    record = shuffle_record(tensor)
    return record is not None and record.is_intact(tensor)


def _tile_rows(w: Tensor, mark: int) -> int:
    """The rows in a tile of a shuffled weight, or 0. The record outranks the mark until the weight is overwritten."""
    record = shuffle_record(w)
    if record is not None and (mark == UNMARKED or record.is_intact(w)):
        return record.tile_rows
    return max(mark, 0)


def _check_interleaving(name: str, tensor: Tensor, interleaved: bool) -> None:
    record = shuffle_record(tensor)
    if record is None or record.gate_up == interleaved or not record.is_intact(tensor):
        return
    if record.gate_up:
        raise refusal(
            name, 'was shuffled with gate_up=True, which is the layout of w1 under gate_mode="interleave" alone'
        )
    # This is right if the caller interleaved the rows before shuffling them, so it cannot be refused.
    _warn(f"reads {name} in the interleaved layout that gate_mode names, but it was shuffled without gate_up=True")


def _mx_scales(name: str, w: Tensor, scales: Tensor, weights: str, shuffled: bool, interleaved: bool) -> Tensor:
    """The E8M0 scales of the weight `name` as `[E, rows, groups]`."""
    scales_name = f"{name}_scale"
    check(scales_name, scales, ordinal_of(name, w), E8M0)
    if not shuffled:
        if scales.dim() != 3 or _is_known_shuffled(scales):
            raise refusal(
                scales_name,
                f"is in the shuffled layout, but {name} is not marked is_shuffled (copies lose the mark); "
                "set the mark, or pass unshuffled scales as [E, rows, groups]",
            )
        return scales
    _check_interleaving(scales_name, scales, interleaved)
    scheme = WEIGHTS[weights].scheme
    shape = (w.shape[0], *scheme.scale_shape(w.shape[1], w.shape[2] * scheme.codes_per_byte))
    unshuffled = unshuffle_scale(scales_name, scales.resolve_neg(), shape, interleaved)
    if scales.shape == shape and shuffle_record(scales) is None:
        _warn(
            f"reads {scales_name} in the shuffled layout, like {name}, but it has the shape of unshuffled scales: "
            "pass it through shuffle_scale or, if that has been done, pass it as one matrix"
        )
    return unshuffled
