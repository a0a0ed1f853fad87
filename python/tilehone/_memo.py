"""Results that are kept for as long as the tensors that they came from."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


class TensorMemo(Generic[T]):
    """Keyed by where the tensors' elements lie, so a fresh view of the same weights finds its entry.

    An entry goes when one of its tensors' storages is freed, and so before that memory can hold anything else.
    It is stale once torch has counted a write to one of them.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[T, list[int], list[weakref.ref[object]]]] = {}

    def get(self, tensors: Sequence[Tensor], options: Hashable, make: Callable[[T | None], T]) -> T:
        """`make` is given the stale result, if there is one."""
        key = (options, *[(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors])
        versions = [0 if t.is_inference() else t._version for t in tensors]
        entry = self._entries.get(key)
        if entry is not None and entry[1] == versions:
            return entry[0]
        result = make(None if entry is None else entry[0])
        watchers = [weakref.ref(t.untyped_storage(), lambda _: self._entries.pop(key, None)) for t in tensors]
        self._entries[key] = (result, versions, watchers)  # type: ignore[assignment]
        return result
