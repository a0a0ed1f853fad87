"""One rank's experts as the operands of `pack_experts`, and the rearrangements that engines' layouts need."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._conversions import Matrix
from ._moe import PackedExperts, pack_experts
from ._tensors import BLOCK


class Checkpoint(NamedTuple):
    """One rank's share of a layer's experts. The fields have the names of `pack_experts`'s arguments."""

    w1: Tensor
    w2: Tensor
    w1_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    bias1: Tensor | None = None
    bias2: Tensor | None = None
    w1_zero: Tensor | None = None
    w2_zero: Tensor | None = None
    w1_global_scale: Tensor | None = None
    w2_global_scale: Tensor | None = None

    @classmethod
    def of(cls, w1: Matrix, w2: Matrix, bias1: Tensor | None = None, bias2: Tensor | None = None) -> "Checkpoint":
        """From the stacked gate and up matrices, and the stacked down matrices."""
        extras = (w1.zeros, w2.zeros, w1.global_scale, w2.global_scale)
        return cls(w1.codes, w2.codes, w1.scales, w2.scales, bias1, bias2, *extras)

    def blank_expert(self) -> "Checkpoint":
        """One expert of these sizes, all zeros."""
        parts: list[Any] = [part if part is None else part.new_zeros(1, *part.shape[1:]) for part in self]
        return Checkpoint(*parts)

    def pack(self, weights: str) -> PackedExperts:
        operands: dict[str, Any] = {name: part for name, part in self._asdict().items() if part is not None}
        operands["weights"] = weights
        return pack_experts(**operands)


def gate_first(given: Checkpoint) -> Checkpoint:
    """gpt-oss alternates gate and up rows."""

    def parted(rows: Tensor | None) -> Any:
        # A scale for the whole tensor has no rows to part.
        return rows if rows is None or rows.dim() < 2 else torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=1)

    return given._replace(**{name: parted(getattr(given, name)) for name in ("w1", "w1_scale", "bias1", "w1_zero")})


def whole_blocks(given: Checkpoint, block: int, rank: int) -> Checkpoint:
    """Gives 128x128 scales back to an FP8 shard that begins or ends inside one of the checkpoint's blocks.

    An engine repeats the scales of such a shard over smaller blocks, of side `block`. The order of the intermediate's
    columns is free, so each piece of a checkpoint's block can move to the start of a block of ours. The shortest piece
    goes last, and any other short one is padded with zeros. A shard of 192 thus stays 192 wide on every rank.
    """
    assert given.w1_scale is not None and given.w2_scale is not None
    width, step = given.w2.shape[2], BLOCK // block
    cuts = sorted({0, *range(-rank * width % BLOCK, width, BLOCK), width})
    pieces = sorted(pairwise(cuts), key=lambda piece: piece[0] - piece[1])
    firsts = [start // block for start, _ in pieces]

    def moved(tensor: Tensor) -> Tensor:
        """Rearranges axis 2, which runs along the intermediate."""
        last = pieces[-1][1] - pieces[-1][0]
        out = tensor.new_zeros(*tensor.shape[:2], BLOCK * (len(pieces) - 1) + last, *tensor.shape[3:])
        for index, (start, end) in enumerate(pieces):
            out[:, :, BLOCK * index : BLOCK * index + end - start] = tensor[:, :, start:end]
        return out

    def gate_and_up(tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 1, (2, -1))

    return Checkpoint(
        moved(gate_and_up(given.w1)).flatten(1, 2),
        moved(given.w2),
        gate_and_up(given.w1_scale)[:, :, firsts, ::step].flatten(1, 2),
        given.w2_scale[:, ::step, firsts],
        None if given.bias1 is None else moved(gate_and_up(given.bias1)).flatten(1, 2),
        given.bias2,
    )
