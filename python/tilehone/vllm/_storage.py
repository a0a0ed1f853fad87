"""The memory of a layer's experts."""

import dataclasses
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from .._moe import PackedExperts
from .._tensors import blocks

_ALIGNMENT = 256
NEEDS_OTHER_KERNELS = (
    "the new weights' scales need other kernels than those that vLLM's CUDA graphs captured for the old weights; "
    "restart the server on the new checkpoint"
)


class ExpertStorage:
    """One allocation, which holds the checkpoint's codes and scales while they load, and the packed experts after that.

    The layer's parameters are always views of it. After packing, the first holds the packed bytes, and the others are
    empty but keep their offsets. That gives vLLM what it expects of any layer:

    - Reloading views each parameter in the checkpoint's layout again, loads it in place, and has us pack again.
    - The packed experts never move, so captured CUDA graphs see the new weights.
    - Sleep mode, which goes by the parameters' storage, saves or discards them.
    - Loading frees nothing large, which the memory pool of sleep mode could not use again.
    """

    def __init__(self) -> None:
        self.packed: PackedExperts | None = None
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def reserve(self, parameters: Sequence[Tensor], packed_bytes: int) -> None:
        """Moves parameters that are yet to be loaded into a new allocation, with room for the packed experts too."""
        *offsets, end = _offsets(parameters)
        self._bytes = parameters[0].data.new_empty(max(end, packed_bytes), dtype=torch.uint8)
        for parameter, offset in zip(parameters, offsets, strict=True):
            view = self._bytes[offset : offset + parameter.nbytes].view(parameter.dtype).view(parameter.shape)
            # Loaders skip padding, which must be zero.
            parameter.data = view.zero_()

    def is_packed(self, parameters: Sequence[Tensor]) -> bool:
        """Whether nothing has been loaded since the last packing."""
        return self.packed is not None and not parameters[-1].numel()

    def store(self, packed: PackedExperts, parameters: Sequence[Tensor], layer_name: str) -> None:
        """Overwrites the checkpoint's tensors with the experts that were packed from them."""
        if self.packed is not None and self.packed.layout != packed.layout:
            raise RuntimeError(f"{layer_name}: {NEEDS_OTHER_KERNELS}")
        *offsets, end = _offsets(parameters)
        if len(self._bytes) < max(end, packed.nbytes):
            self._bytes = packed.data.new_empty(max(end, packed.nbytes))
        self.packed = dataclasses.replace(self.packed or packed, data=self._bytes[: packed.nbytes].copy_(packed.data))
        for index, (parameter, offset) in enumerate(zip(parameters, offsets, strict=True)):
            parameter.data = self._bytes[offset : offset + (0 if index else packed.nbytes)].view(parameter.dtype)


def _offsets(parameters: Sequence[Tensor]) -> list[int]:
    """Where each parameter starts, and where the last one ends."""
    return [0, *accumulate(blocks(parameter.nbytes, _ALIGNMENT) * _ALIGNMENT for parameter in parameters)]
