"""The formats, as the Rust core describes them."""

from typing import NamedTuple, TypeVar

import torch

from . import _native
from ._tensors import blocks, refusal

T = TypeVar("T")


class Scheme(NamedTuple):
    """A way to quantise a matrix. Of each kind of torch type, the first is the one that tilehone makes."""

    name: str
    bits: int
    code_types: tuple[torch.dtype, ...]
    scale_types: tuple[torch.dtype, ...]
    group: tuple[int, int]
    """The rows and columns that share a scale."""

    @property
    def codes_per_byte(self) -> int:
        return 8 // self.bits

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return blocks(rows, self.group[0]), blocks(columns, self.group[1])


class WeightFormat(NamedTuple):
    scheme: Scheme
    activations: tuple[str, ...]
    """The formats of activations that run with such experts, the usual one first."""
    linear: str | None
    """The format that such a linear layer runs as, if it can be packed."""


def _torch_types(names: list[str]) -> tuple[torch.dtype, ...]:
    return tuple(getattr(torch, name) for name in names)


def _scheme(name: str, bits: int, codes: list[str], scales: list[str], group: tuple[int, int]) -> Scheme:
    return Scheme(name, bits, _torch_types(codes), _torch_types(scales), group)


SCHEMES: dict[str, Scheme] = {}
for _described in _native.schemes():
    SCHEMES.setdefault(_described[0], _scheme(*_described))
WEIGHTS = {
    name: WeightFormat(_scheme(*scheme), tuple(usable), linear)
    for name, scheme, usable, linear in _native.weight_formats()
}
EXPERT_WEIGHTS = {name: described for name, described in WEIGHTS.items() if described.activations}
LINEAR_WEIGHTS = {name: described for name, described in WEIGHTS.items() if described.linear}
INT4_GROUPS = tuple(_native.INT4_GROUPS)


def named(argument: str, name: str, choices: dict[str, T]) -> T:
    """The choice that an argument names."""
    if name not in choices:
        raise refusal(argument, f"is `{name}`, but must be one of {', '.join(choices)}")
    return choices[name]
