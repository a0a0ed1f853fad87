"""A module's weights, read from wherever its checkpoint format keeps them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import tilehone

from .._conversions import Matrix
from .._formats import WEIGHTS
from ._files import ROOM, Stored, stored_in
from ._tools import as_floats

WIDE = "bf16"
_E2M1 = [sign * size for sign in (1.0, -1.0) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
_INT4_ZERO = 8


def each(parts: Matrix, change: Callable[[torch.Tensor], torch.Tensor]) -> Matrix:
    changed: list[Any] = [part if part is None else change(part) for part in parts]
    return Matrix(*changed)


@dataclass(frozen=True)
class Matrices:
    """A stack of [outputs, inputs] matrices in one format. FP8 blocks start afresh in each matrix."""

    format: str
    parts: Matrix

    @classmethod
    def stacked(cls, format: str, matrices: Iterable[Matrix]) -> Matrices:
        parts: list[Any] = [None if part[0] is None else torch.stack(part) for part in zip(*matrices, strict=True)]
        return cls(format, Matrix(*parts))

    def values(self, index: int) -> torch.Tensor:
        """One matrix as numbers."""
        codes, scales, zeros, global_scale = each(self.parts, lambda part: part[index])
        if scales is None:
            return codes
        scheme, scales = WEIGHTS[self.format].scheme, as_floats(scales)
        if scheme.codes_per_byte == 2:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()
        (n, k), (rows, columns) = codes.shape, scheme.group
        columns = min(k, -(-k // (scales.shape[1] * columns)) * columns)

        def spread(groups: torch.Tensor) -> torch.Tensor:
            return groups.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]

        if self.format == "int4":
            codes = codes - (_INT4_ZERO if zeros is None else spread(zeros))
        elif scheme.codes_per_byte == 2:
            codes = scales.new_tensor(_E2M1)[codes]
        return codes.float() * spread(scales if global_scale is None else scales * global_scale)

    def to(self, format: str, device: torch.device, dtype: torch.dtype) -> Matrices:
        """The same weights in `format`, for tokens of `dtype`, converted a matrix at a time to bound the memory."""
        moved = Matrices(self.format, each(self.parts, lambda part: part.to(device)))
        codes, scales = moved.parts[:2]
        if format == self.format == "int4" and scales is not None:
            return Matrices(format, moved.parts._replace(scales=scales.to(dtype)))
        if format == self.format:
            return moved
        if (self.format, format) == ("fp8_32x32", "mxfp8") and scales is not None:
            rows = scales.repeat_interleave(WEIGHTS[self.format].scheme.group[0], 1)
            return Matrices(format, Matrix(codes, rows[:, : codes.shape[1]]))
        if format == WIDE:
            return Matrices(format, Matrix(moved.dequantised(dtype)))
        scheme: Any = WEIGHTS[format].scheme.name

        def quantised(values: torch.Tensor) -> Matrix:
            # INT4's scales take the type of the values.
            codes, scales, *factor = tilehone.quantize(values.to(dtype) if format == "int4" else values, scheme)
            return Matrix(codes, scales, None, *factor)

        return Matrices.stacked(format, (quantised(moved.values(index)) for index in range(len(codes))))

    def dequantised(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.stack([self.values(index).to(dtype) for index in range(len(self.parts.codes))])


def is_quantised(module: nn.Module) -> bool:
    return any(parameter.element_size() == 1 for parameter in module.parameters(recurse=False))


def format_of(module: nn.Module, name: str) -> str:
    """The format of what `read` would give, found without reading it all."""
    stored = stored_in(module).get(name)
    return next(stored.matrices())[0] if stored else read(module, name).format


def read(module: nn.Module, name: str) -> Matrices:
    """The weight `name` of a linear layer or of a set of experts."""
    if stored := stored_in(module).get(name):
        return _from_files(stored, getattr(module, ROOM).device)
    if hasattr(module, f"{name}_blocks"):
        codes = getattr(module, f"{name}_blocks").flatten(-2)
        return Matrices("mxfp4", Matrix(codes, getattr(module, f"{name}_scales")))
    weight = getattr(module, name).detach()
    if weight.element_size() > 1:
        weight = weight.mT if getattr(module, "is_transposed", False) else weight
        return Matrices(WIDE, Matrix(weight.reshape(-1, *weight.shape[-2:])))
    weight = weight.reshape(-1, *weight.shape[-2:])
    scales = getattr(module, f"{name}_scale_inv").detach()
    scales = scales.reshape(-1, *scales.shape[-2:])
    if weight.is_floating_point():
        return Matrices("fp8", Matrix(weight, as_floats(scales)))
    return Matrices("mxfp4", Matrix(weight.view(torch.uint8), scales.to(torch.float8_e8m0fnu).view(torch.uint8)))


def _from_files(stored: Stored, device: torch.device) -> Matrices:
    formats, matrices = zip(*stored.matrices(), strict=True)
    kinds = [
        (format, *(part if part is None else (part.shape, part.dtype) for part in matrix))
        for format, matrix in zip(formats, matrices, strict=True)
    ]
    for name, kind in zip(stored.names, kinds, strict=True):
        if kind != kinds[0]:
            raise ValueError(f"{name} is stored unlike {stored.names[0]}, but a layer's experts need one format")
    return Matrices.stacked(formats[0], (each(matrix, lambda part: part.to(device)) for matrix in matrices))


def gate_and_up(tensor: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """Turns [E, 2I, ...] into [2E, I, ...]: each expert's gate, then its up."""
    halves = torch.unflatten(tensor, 1, (-1, 2) if interleaved else (2, -1))
    return (halves.transpose(1, 2) if interleaved else halves).flatten(0, 1)


def joined(halves: torch.Tensor) -> torch.Tensor:
    """Turns [2E, I, ...] into [E, 2I, ...], gate rows first, and [2E] into [E, 2]."""
    pairs = torch.unflatten(halves, 0, (-1, 2))
    return pairs if halves.dim() == 1 else pairs.flatten(1, 2).contiguous()


def read_gate_and_up(module: nn.Module) -> Matrices:
    """The first projection of a set of experts, with gate and up as separate matrices."""
    found = read(module, "gate_up_proj")
    if "gate_up_proj" in stored_in(module):
        return found
    return Matrices(found.format, each(found.parts, lambda part: gate_and_up(part, not module.is_concatenated)))
