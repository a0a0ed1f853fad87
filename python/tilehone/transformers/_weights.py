"""A module's weights, read from wherever its checkpoint format keeps them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import tilehone

from .._formats import WEIGHTS

WIDE = "16-bit"
_E2M1 = [sign * size for sign in (1.0, -1.0) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


def _float_scales(scales: torch.Tensor) -> torch.Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.element_size() == 1 else scales).float()


@dataclass(frozen=True)
class Matrices:
    """A stack of [outputs, inputs] matrices in one format. FP8 blocks start afresh in each matrix."""

    format: str
    codes: torch.Tensor
    scales: torch.Tensor

    def values(self, index: int) -> torch.Tensor:
        """One matrix as numbers."""
        codes = self.codes[index]
        if self.format == WIDE:
            return codes
        scales = _float_scales(self.scales[index])
        if self.format == "mxfp4":
            nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
            codes = scales.new_tensor(_E2M1)[nibbles.int()]
        rows, columns = WEIGHTS[self.format].scheme.group
        scales = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        return codes.float() * scales[: codes.shape[0], : codes.shape[1]]

    def to(self, format: str, device: torch.device) -> Matrices:
        """The same weights in `format`, converted a matrix at a time to bound the memory."""
        moved = Matrices(self.format, self.codes.to(device), self.scales.to(device))
        if format == self.format:
            return moved
        scheme: Any = WEIGHTS[format].scheme.name
        pairs = [tilehone.quantize(moved.values(i).contiguous(), scheme) for i in range(len(self.codes))]
        return Matrices(format, torch.stack([pair[0] for pair in pairs]), torch.stack([pair[1] for pair in pairs]))

    def dequantised(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.stack([self.values(index).to(dtype) for index in range(len(self.codes))])


def is_quantised(module: nn.Module) -> bool:
    return any(parameter.element_size() == 1 for parameter in module.parameters(recurse=False))


def read(module: nn.Module, name: str) -> Matrices:
    """The weight `name` of a linear layer or of a set of experts."""
    if hasattr(module, f"{name}_blocks"):
        return Matrices("mxfp4", getattr(module, f"{name}_blocks").flatten(-2), getattr(module, f"{name}_scales"))
    weight = getattr(module, name).detach()
    if weight.element_size() > 1:
        weight = weight.mT if getattr(module, "is_transposed", False) else weight
        return Matrices(WIDE, weight.reshape(-1, *weight.shape[-2:]), torch.empty(0))
    weight = weight.reshape(-1, *weight.shape[-2:])
    scales = getattr(module, f"{name}_scale_inv").detach()
    scales = scales.reshape(-1, *scales.shape[-2:])
    if weight.is_floating_point():
        return Matrices("fp8", weight, _float_scales(scales))
    return Matrices("mxfp4", weight.view(torch.uint8), scales.to(torch.float8_e8m0fnu).view(torch.uint8))


def gate_and_up(tensor: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """Turns [E, 2I, ...] into [2E, I, ...]: each expert's gate, then its up."""
    halves = torch.unflatten(tensor, 1, (-1, 2) if interleaved else (2, -1))
    return (halves.transpose(1, 2) if interleaved else halves).flatten(0, 1)


def joined(halves: torch.Tensor) -> torch.Tensor:
    """Turns [2E, I, ...] into [E, 2I, ...], gate rows first."""
    return torch.unflatten(halves, 0, (-1, 2)).flatten(1, 2).contiguous()


def read_gate_and_up(module: nn.Module) -> Matrices:
    """The first projection of a set of experts, with gate and up as separate matrices."""
    fused, interleaved = read(module, "gate_up_proj"), not module.is_concatenated
    scales = fused.scales if fused.format == WIDE else gate_and_up(fused.scales, interleaved)
    return Matrices(fused.format, gate_and_up(fused.codes, interleaved), scales)
