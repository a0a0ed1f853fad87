"""Results that are kept for as long as the tensors that they came from, and ways to notice that those have changed."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_SAMPLE_RUNS, _RUN_BYTES = 2048, 4


class TensorMap(Generic[T]):
    """A dictionary keyed by where tensors' elements lie, so that a fresh view of the same weights finds its entry.

    An entry is dropped when one of its tensors' storages is freed. A value must therefore not hold on to them.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[T, list[weakref.ref[torch.UntypedStorage]]]] = {}

    def get(self, tensors: Sequence[Tensor], options: Hashable, make: Callable[[], T]) -> T:
        """The entry for these tensors and options, which `make` creates if there is none."""
        views = [
            (id(t.untyped_storage()), t.storage_offset(), t.dtype, t.shape, t.stride(), t.is_neg()) for t in tensors
        ]
        key = (options, *views)
        entry = self._entries.get(key)
        if entry is None:
            watchers = [weakref.ref(t.untyped_storage(), lambda _: self._entries.pop(key, None)) for t in tensors]
            entry = self._entries.setdefault(key, (make(), watchers))
        return entry[0]

    def values(self) -> list[T]:
        return [value for value, _ in self._entries.copy().values()]


class TensorMemo(Generic[T]):
    """Keeps a result until torch counts a write to one of its tensors, which it does not do for every write."""

    def __init__(self) -> None:
        self._results: TensorMap[list[tuple[T, list[int]]]] = TensorMap()

    def get(self, tensors: Sequence[Tensor], options: Hashable, make: Callable[[T | None], T]) -> T:
        """`make` is given the stale result, if there is one."""
        latest, versions = self._results.get(tensors, options, list), write_counts(tensors)
        if not latest or latest[0][1] != versions:
            latest[:] = [(make(latest[0][0] if latest else None), versions)]
        return latest[0][0]


def write_counts(tensors: Sequence[Tensor]) -> list[int]:
    """Torch's counts of in-place writes. It keeps none in inference mode, and misses writes through `.data`."""
    return [0 if t.is_inference() else t._version for t in tensors]


def sample_bytes(tensors: Sequence[Tensor]) -> Tensor:
    """Copies four bytes from each of about 2,000 evenly spaced places in each tensor, and does not wait for that."""
    samples = []
    for tensor in tensors:
        elements = tensor.numel()
        if not tensor.is_contiguous():
            elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start, length = tensor.storage_offset() * tensor.itemsize, elements * tensor.itemsize
        data = storage_bytes(tensor.untyped_storage())[start : start + length]
        # The step is odd so that the runs do not all fall at the same place in a row or a block.
        step = length // _SAMPLE_RUNS | 1
        samples.append(data.unfold(0, _RUN_BYTES, step) if length >= _RUN_BYTES else data.expand(_RUN_BYTES, -1).t())
    return torch.cat(samples).view(torch.int32)


def storage_bytes(storage: torch.UntypedStorage) -> Tensor:
    """A view of all of a storage."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
