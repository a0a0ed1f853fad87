"""The formats, as the Rust core describes them."""

from typing import NamedTuple, TypeVar

import torch

from . import _native
from ._tensors import blocks, refusal

T = TypeVar("T")


class Scheme(NamedTuple):
    """A way to quantise a matrix. Of each kind of torch type, the first is the one that tilehone makes."""

    name: str
    codes_per_byte: int
    code_types: tuple[torch.dtype, ...]
    scale_types: tuple[torch.dtype, ...]
    group: tuple[int, int]
    """The rows and columns that share a scale."""

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return blocks(rows, self.group[0]), blocks(columns, self.group[1])


class WeightFormat(NamedTuple):
    scheme: Scheme
    activations: tuple[str, ...]
    """The formats of activations that run with these weights, the usual one first."""


def _torch_types(names: list[str]) -> tuple[torch.dtype, ...]:
    return tuple(getattr(torch, name) for name in names)


SCHEMES = {
    name: Scheme(name, 8 // bits, _torch_types(codes), _torch_types(scales), group)
    for name, bits, codes, scales, group in _native.schemes()
}
WEIGHTS = {name: WeightFormat(SCHEMES[scheme], tuple(usable)) for name, scheme, usable in _native.weight_formats()}


def named(argument: str, name: str, choices: dict[str, T]) -> T:
    """The choice that an argument names."""
    if name not in choices:
        raise refusal(argument, f"is `{name}`, but must be one of {', '.join(choices)}")
    return choices[name]
