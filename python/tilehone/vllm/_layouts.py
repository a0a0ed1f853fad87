"""The layouts in which vLLM loads experts, turned into the one that `pack_experts` takes. No value changes."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._moe import PackedExperts, Weights, pack_experts
from .._tensors import BLOCK


class Checkpoint(NamedTuple):
    """One rank's share of a layer's experts."""

    w1: Tensor
    w2: Tensor
    w1_scale: Tensor
    w2_scale: Tensor
    bias1: Tensor | None
    bias2: Tensor | None

    def blank_expert(self) -> "Checkpoint":
        """One expert of these sizes, all zeros."""
        parts: list[Any] = [part if part is None else part.new_zeros(1, *part.shape[1:]) for part in self]
        return Checkpoint(*parts)

    def pack(self, weights: Weights) -> PackedExperts:
        return pack_experts(self.w1, self.w2, self.w1_scale, self.w2_scale, weights, self.bias1, self.bias2)


def gate_first(given: Checkpoint) -> Checkpoint:
    """gpt-oss alternates gate and up rows."""

    def parted(rows: Tensor) -> Tensor:
        return torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=1)

    bias1 = None if given.bias1 is None else parted(given.bias1)
    return given._replace(w1=parted(given.w1), w1_scale=parted(given.w1_scale), bias1=bias1)


def whole_blocks(given: Checkpoint, block: int, rank: int) -> Checkpoint:
    """Gives 128x128 scales back to an FP8 shard that begins or ends inside one of the checkpoint's blocks.

    vLLM repeats the scales of such a shard over smaller blocks, of side `block`. The order of the intermediate's
    columns is free, so each piece of a checkpoint's block can move to the start of a block of ours. The shortest piece
    goes last, and any other short one is padded with zeros. A shard of 192 thus stays 192 wide on every rank.
    """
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
