"""AITER's orders of weights and E8M0 scales, and their inverses."""

import torch
from torch import Tensor

from ._tensors import E8M0, blocks, refusal, wrong_dtype, wrong_shape

TILE_ROWS = 16
_TILE_BYTES = 16
_SCALE_ROWS, _SCALE_COLUMNS, _SCALE_PADDED_ROWS = 32, 8, 256


def shuffle_weight(
    x: Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> Tensor:
    """Reorders the bytes of each `[N, K]` matrix as AITER does, and marks the result `is_shuffled`.

    Views and copies lose the mark. With `is_guinterleave` and `gate_up`, gate and up rows alternate in runs of 16
    (`gate_mode="interleave"`). `pad_k_to` first pads the last axis with zeros to a multiple.
    """
    if use_int4:
        raise refusal("use_int4", "is set, but tilehone runs no INT4 weights")
    if gate_up and not is_guinterleave:
        raise refusal("gate_up", "needs is_guinterleave=True")
    if len(layout) != 2 or min(layout) < 1 or (is_guinterleave and layout[0] != TILE_ROWS):
        raise refusal("layout", f"is {layout}, but must be two positive sizes, the first 16 with is_guinterleave")
    if x.dim() < 2:
        raise wrong_shape("x", x, "...", "N", "K")
    if shuffled_rows(x):
        raise refusal("x", "is already shuffled")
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
        data = _interleave(data)
    tiles = data.reshape(-1, rows, data.shape[-1] // _TILE_BYTES, _TILE_BYTES).transpose(1, 2)
    shuffled = tiles.clone(memory_format=torch.contiguous_format).view(data.shape).view(x.dtype)
    shuffled.is_shuffled, shuffled.shuffled_rows = True, rows  # type: ignore[attr-defined]
    return shuffled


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
    data = (_interleave(data) if gate_up else data).flatten(0, -2)
    data = torch.nn.functional.pad(data, (0, -data.shape[1] % _SCALE_COLUMNS, 0, -len(data) % _SCALE_PADDED_ROWS))
    tiles = data.reshape(-1, 2, 16, data.shape[1] // _SCALE_COLUMNS, 2, 4).permute(0, 3, 5, 2, 4, 1)
    return tiles.reshape(data.shape).view(scales.dtype)


def shuffled_rows(w: Tensor) -> int:
    """The rows in a tile of a weight that is marked as shuffled, and 0 for any other."""
    return getattr(w, "shuffled_rows", TILE_ROWS) if getattr(w, "is_shuffled", False) else 0


def refuse_shuffled(name: str, w: Tensor, advice: str) -> None:
    if getattr(w, "is_shuffled", False):
        raise refusal(name, f"is shuffled; {advice}")


def check_gemm_layout(w: Tensor, preshuffled: bool) -> None:
    """Refuses a weight that is known to be in another layout than the GEMM reads."""
    if not preshuffled:
        refuse_shuffled("WQ", w, "call gemm_a8w8_blockscale_bpreshuffle")
    elif shuffled_rows(w) not in (0, TILE_ROWS):
        raise refusal("WQ", f"was shuffled in tiles of {shuffled_rows(w)} rows, but must have layout (16, 16)")


def unshuffle_weight(name: str, w: Tensor, rows: int, gate_up: bool) -> Tensor:
    """The bytes of `[E, N, K]` weights in the checkpoint's order."""
    row_multiple = rows * (2 if gate_up else 1)
    if w.shape[1] % row_multiple or w.shape[2] % _TILE_BYTES:
        raise wrong_shape(name, w, "E", f"a multiple of {row_multiple}", f"a multiple of {_TILE_BYTES}")
    data = w.view(torch.uint8).reshape(-1, w.shape[2] // _TILE_BYTES, rows, _TILE_BYTES).transpose(1, 2)
    return _deinterleave(data, w.shape) if gate_up else data.reshape(w.shape)


def unshuffle_scale(name: str, scales: Tensor, shape: tuple[int, int, int], gate_up: bool) -> Tensor:
    """Shuffled E8M0 scales, padded or not, as `[E, rows, groups]`."""
    rows, columns = shape[0] * shape[1], blocks(shape[2], _SCALE_COLUMNS) * _SCALE_COLUMNS
    tiled_rows = blocks(rows, _SCALE_ROWS) * _SCALE_ROWS
    padded_rows = blocks(rows, _SCALE_PADDED_ROWS) * _SCALE_PADDED_ROWS
    if scales.numel() not in (tiled_rows * columns, padded_rows * columns):
        raise wrong_shape(name, scales, padded_rows, columns)
    tiles = scales.view(torch.uint8).reshape(-1, columns // _SCALE_COLUMNS, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
    data = tiles.reshape(-1, columns)[:rows, : shape[2]]
    return _deinterleave(data, shape) if gate_up else data.reshape(shape)


def _interleave(data: Tensor) -> Tensor:
    return torch.unflatten(data, -2, (2, -1, TILE_ROWS)).transpose(-4, -3).flatten(-4, -2)


def _deinterleave(data: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`data`'s first axis runs over the rows, or over tiles of 16."""
    runs = torch.unflatten(data, 0, (shape[0], shape[1] // (2 * TILE_ROWS), 2, -1))
    return runs.transpose(1, 2).reshape(shape)
