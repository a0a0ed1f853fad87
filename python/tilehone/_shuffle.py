"""AITER's orders of weights and E8M0 scales, their inverses, and how a tensor's order is known.

AITER's mark, the attribute `is_shuffled`, is lost by every view and by `nn.Parameter`. So a shuffle also leaves a
record on its result's storage, which all of those share. Only a copy has neither.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _native
from ._memo import sample_bytes, storage_bytes
from ._tensors import (
    E8M0,
    INT4,
    MX_GROUP,
    check_shape,
    is_capturing,
    needs_dispatcher,
    refusal,
    wrong_dtype,
    wrong_shape,
)

TILE_ROWS = _native.TILE_ROWS
UNMARKED = -1
_RECORD_ATTRIBUTE = "_tilehone_shuffle"
_TILE_BYTES = _native.PIECE_BYTES


def shuffle_weight(
    x: Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> Tensor:
    """Reorders the bytes of each `[N, K]` matrix as AITER does, and marks the result `is_shuffled`.

    tilehone still knows a view of the result, or an `nn.Parameter` around it, but a copy must be marked again. With
    `is_guinterleave` and `gate_up`, gate and up rows alternate in runs of 16 (`gate_mode="interleave"`). `pad_k_to`
    first pads the last axis with zeros to a multiple.
    """
    if use_int4:
        raise refusal("use_int4", "is set, but that order is for INT4 weights with FP8 tokens, which tilehone lacks")
    if gate_up and not is_guinterleave:
        raise refusal("gate_up", "needs is_guinterleave=True")
    if len(layout) != 2 or min(layout) < 1 or (is_guinterleave and layout[0] != TILE_ROWS):
        raise refusal("layout", f"is {layout}, but must be two positive sizes, the first 16 with is_guinterleave")
    if x.dim() < 2:
        raise wrong_shape("x", x, "...", "N", "K")
    refuse_shuffled("x", x, "a weight that is already shuffled must not be shuffled again")
    x = x.resolve_neg()
    data = x.view(torch.uint8) if x.itemsize == 1 else x
    if pad_k_to:
        data = torch.nn.functional.pad(data, (0, -x.shape[-1] % pad_k_to))
    rows, row_multiple = layout[0], layout[0] * (2 if gate_up else 1)
    column_multiple = max(64 if is_guinterleave else 2 * layout[1], _TILE_BYTES // x.itemsize)
    if data.shape[-2] % row_multiple or data.shape[-1] % column_multiple or data.shape[-1] * x.itemsize % _TILE_BYTES:
        raise wrong_shape("x", x, "...", f"a multiple of {row_multiple}", f"a multiple of {column_multiple}")
    data = data.contiguous().view(torch.uint8)
    if gate_up:
        data = _reordered(data, "gate_up", data.shape[-2])
    shuffled = _reordered(data, "weights", rows).view(x.dtype)
    shuffled.is_shuffled, shuffled.shuffled_rows = True, rows  # type: ignore[attr-defined]
    return _recorded(shuffled, rows, gate_up)


def shuffle_scale(scales: Tensor, *, gate_up: bool = False) -> Tensor:
    """Reorders E8M0 scales as `fused_moe` takes them beside shuffled weights. f32 scales are returned as they are.

    `[rows, K/32]` or `[E, rows, K/32]` becomes one matrix, padded with zeros to multiples of 256 rows and 8 columns.
    `gate_up` needs the second form, and goes with `shuffle_weight(..., is_guinterleave=True, gate_up=True)`.
    """
    if scales.dtype == torch.float32:
        return scales
    if scales.dtype not in E8M0:
        raise wrong_dtype("scales", scales.dtype, (*E8M0, torch.float32))
    if gate_up and (scales.dim() != 3 or scales.shape[1] % (2 * TILE_ROWS)):
        raise wrong_shape("scales", scales, "E", "a multiple of 32", "K/32")
    if scales.dim() < 2:
        raise wrong_shape("scales", scales, "rows", "K/32")
    data = scales.view(torch.uint8)
    data = (_reordered(data, "gate_up", data.shape[1]) if gate_up else data).flatten(0, -2)
    _, rows, columns = _padded_scales(len(data), int(data.shape[1]))
    data = torch.nn.functional.pad(data, (0, columns - data.shape[1], 0, rows - len(data)))
    return _recorded(_reordered(data, "scales", rows).view(scales.dtype), 2 * TILE_ROWS, gate_up)


@dataclass
class ShuffleRecord:
    """How a storage was shuffled, with a sample of the result to tell whether it has since been overwritten."""

    tile_rows: int
    gate_up: bool
    sample: Tensor | None

    def is_intact(self, tensor: Tensor) -> bool:
        """Whether the storage of `tensor` still holds the shuffle's result. This waits for the GPU if it may."""
        if self.sample is not None and not is_capturing(tensor.get_device()):
            now = sample_bytes([storage_bytes(tensor.untyped_storage())])
            self.sample = self.sample if torch.equal(now, self.sample) else None
        return self.sample is not None


def _recorded(shuffled: Tensor, tile_rows: int, gate_up: bool) -> Tensor:
    if not needs_dispatcher(shuffled):
        record = ShuffleRecord(tile_rows, gate_up, sample_bytes([shuffled]))
        setattr(shuffled.untyped_storage(), _RECORD_ATTRIBUTE, record)
    return shuffled


def shuffle_record(tensor: Tensor) -> ShuffleRecord | None:
    """The record on a tensor's storage. A compiler cannot trace this, so operators look again when they run."""
    if is_compiling() or not isinstance(tensor, Tensor):
        return None
    return getattr(tensor.untyped_storage(), _RECORD_ATTRIBUTE, None)


def marked_rows(w: Tensor) -> int:
    """The rows in a tile if `is_shuffled` is true, 0 if it is false, and `UNMARKED` if the weight has no such mark."""
    mark = getattr(w, "is_shuffled", None)
    if mark is None:
        return UNMARKED
    return getattr(w, "shuffled_rows", TILE_ROWS) if mark else 0


def refuse_shuffled(name: str, tensor: Tensor, advice: str) -> None:
    record = shuffle_record(tensor)
    if getattr(tensor, "is_shuffled", False) or (record is not None and record.is_intact(tensor)):
        raise refusal(name, f"is shuffled; {advice}")


def check_gemm_layout(w: Tensor, preshuffled: bool) -> None:
    """Refuses a weight that is known to be in another layout than the GEMM reads."""
    if not preshuffled:
        refuse_shuffled("WQ", w, "call gemm_a8w8_blockscale_bpreshuffle")
        return
    rows, record = marked_rows(w), shuffle_record(w)
    if record is not None and record.tile_rows != TILE_ROWS and record.is_intact(w):
        rows = record.tile_rows
    if rows > 0 and rows != TILE_ROWS:
        raise refusal("WQ", f"was shuffled in tiles of {rows} rows, but must have layout (16, 16)")


def unshuffle_weight(name: str, w: Tensor, rows: int, gate_up: bool) -> Tensor:
    """The bytes of `[E, N, K]` weights in the checkpoint's order."""
    row_multiple = rows * (2 if gate_up else 1)
    if w.shape[1] % row_multiple or w.shape[2] * w.itemsize % _TILE_BYTES:
        raise wrong_shape(name, w, "E", f"a multiple of {row_multiple}", f"a multiple of {_TILE_BYTES // w.itemsize}")
    data = _reordered(w.view(torch.uint8), "weights", rows, inverse=True)
    return _reordered(data, "gate_up", w.shape[1], inverse=True) if gate_up else data


def from_aiter_int4(name: str, w: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and scales that `pack_experts` takes, from `torch.int4` weights `[E, N, K/2]` in AITER's order.

    AITER shuffles signed values, a byte each, and then gives each four bytes the values 0 to 3 in their low nibbles and
    4 to 7 in their high ones. Its bf16 scales lie as `[E, K/64, N, 2]`.
    """
    if w.dtype is not INT4:
        raise wrong_dtype(name, w.dtype, (INT4,))
    if w.dim() != 3 or w.shape[1] % TILE_ROWS or w.shape[2] % MX_GROUP:
        raise wrong_shape(name, w, "E", f"a multiple of {TILE_ROWS}", f"a multiple of {MX_GROUP}")
    experts, rows, pairs = w.shape[0], w.shape[1], w.shape[2] // MX_GROUP
    if scales is None or scales.dtype is not torch.bfloat16 or scales.numel() != experts * pairs * rows * 2:
        raise refusal(f"{name}_scale", f"must be bf16 [{experts}, {pairs}, {rows}, 2], or that flattened")
    if scales.dim() != 1:
        check_shape(f"{name}_scale", scales, experts, pairs, rows, 2)
    stored = w.view(torch.uint8)
    codes = torch.empty_like(stored, memory_format=torch.contiguous_format)
    # One expert at a time, since a byte for each weight of them all might not fit in memory.
    for source, target in zip(stored, codes, strict=True):
        fours = source.reshape(-1, 4) ^ 0x88
        values = _reordered(torch.cat([fours & 15, fours >> 4], 1).view(rows, -1), "weights", TILE_ROWS, inverse=True)
        target.copy_(values[:, 0::2] | values[:, 1::2] << 4)
    return codes, scales.reshape(experts, pairs, rows, 2).transpose(1, 2).flatten(2)


def unshuffle_scale(name: str, scales: Tensor, shape: tuple[int, int, int], gate_up: bool) -> Tensor:
    """Shuffled E8M0 scales, padded or not, as `[E, rows, groups]`."""
    tiled_rows, padded_rows, columns = _padded_scales(shape[0] * shape[1], shape[2])
    if scales.numel() not in (tiled_rows * columns, padded_rows * columns):
        raise wrong_shape(name, scales, padded_rows, columns)
    data = _reordered(scales.view(torch.uint8).reshape(-1, columns), "scales", tiled_rows, inverse=True)
    data = data[: shape[0] * shape[1], : shape[2]].reshape(shape)
    return _reordered(data, "gate_up", shape[1], inverse=True) if gate_up else data


def _reordered(data: Tensor, kind: str, rows: int, inverse: bool = False) -> Tensor:
    """A copy of `data`, a tensor of bytes, after one of the core's shuffles."""
    axes, order = _shuffle(kind, int(rows), int(data.shape[-1]), inverse)
    runs = data.reshape(data.numel() // max(math.prod(axes), 1), *axes).permute(0, *(axis + 1 for axis in order))
    return runs.clone(memory_format=torch.contiguous_format).view(data.shape)


def _shuffle(kind: str, rows: int, row_bytes: int, inverse: bool) -> tuple[list[int], list[int]]:
    return _native.shuffle(kind, rows, row_bytes, inverse)


def _padded_scales(rows: int, columns: int) -> list[int]:
    return _native.padded_scales(rows, columns)


# A compiler cannot trace the extension. This does what `torch.compiler.assume_constant_result` does, without the
# seconds that importing it takes.
_shuffle._dynamo_marked_constant = _padded_scales._dynamo_marked_constant = True  # type: ignore[attr-defined]
