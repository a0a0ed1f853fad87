"""The packed copies that `fused_moe` keeps of its callers' weights, and how they follow changes to those weights."""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ._memo import TensorMap, sample_bytes, write_counts
from ._moe import PackedExperts
from ._tensors import is_capturing, ordinal_of, refuse_capture

Pack = Callable[[PackedExperts | None, Sequence[Tensor]], PackedExperts]
"""Packs the tensors, over the earlier copy if there is one. It must hold no reference to them."""


class _WeakView:
    """Can make a tensor again for as long as its storage lives, without keeping that alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = weakref.ref(tensor.untyped_storage())
        self._dtype, self._negated = tensor.dtype, tensor.is_neg()
        self._geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())

    def tensor(self) -> Tensor | None:
        storage = self.storage()
        if storage is None:
            return None
        view = torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage).as_strided(*self._geometry)
        return torch._neg_view(view) if self._negated else view


class _PackedCopy:
    """One layer's packed experts, with the write counts and a sample of the tensors that they were packed from."""

    def __init__(self, tensors: Sequence[Tensor], pack: Pack) -> None:
        self.views = [_WeakView(tensor) for tensor in tensors]
        self._pack = pack
        self._ordinal = ordinal_of("w1", tensors[0])
        self._lock = threading.Lock()
        self._packed: PackedExperts | None = None
        self._write_counts: list[int] = []
        self._sample: Tensor | None = None
        self._captured = False

    def current(self, tensors: Sequence[Tensor]) -> PackedExperts:
        """The copy, packed again first if the tensors are seen to have changed."""
        counts, capturing = write_counts(tensors), is_capturing(self._ordinal)
        with self._lock:
            packed = self._packed
            if (
                packed is None
                or self._sample is None
                or counts != self._write_counts
                # Reading the sample back waits for the GPU, which a capture cannot do.
                or not (capturing or torch.equal(sample_bytes(tensors).cpu(), self._sample))
            ):
                refuse_capture("fused_moe", self._ordinal, "call it once on these weights before the capture")
                packed = self._pack_again(tensors)
                self._write_counts = counts
            self._captured |= capturing
            return packed

    def refresh(self) -> bool:
        """Packs again whether or not a change can be seen. Returns false if there is nothing to pack."""
        tensors = [tensor for view in self.views if (tensor := view.tensor()) is not None]
        with self._lock:
            if self._packed is None or len(tensors) < len(self.views):
                return False
            refuse_capture("repack", self._ordinal)
            self._pack_again(tensors)
            return True

    def _pack_again(self, tensors: Sequence[Tensor]) -> PackedExperts:
        # Packing that fails may leave the copy half written, so it is marked as stale until packing has succeeded.
        old, self._sample = self._packed, None
        packed = self._packed = self._pack(old, tensors)
        self._sample = sample_bytes(tensors).cpu()
        if self._captured and old is not None and old.data is not packed.data:
            self._captured = False
            warnings.warn(
                "fused_moe packed the new weights in another layout, because their MX scales have another range; "
                "a CUDA graph that captured this layer now reads freed memory, and must be captured again",
                stacklevel=1,
            )
        return packed


_copies: TensorMap[_PackedCopy] = TensorMap()


def packed_copy(tensors: Sequence[Tensor], options: Hashable, pack: Pack) -> PackedExperts:
    """The packed form of `tensors`, of which `w1` is the first. `options` holds all else that `pack` depends on."""
    return _copies.get(tensors, options, lambda: _PackedCopy(tensors, pack)).current(tensors)


def repack(*tensors: Tensor) -> int:
    """Packs `fused_moe`'s copies of weights again, now and in place, and returns how many it packed.

    With no argument it packs every layer's copy. Otherwise it packs those that read one of `tensors`, or a view of it.
    Call it after a write that `fused_moe` cannot notice: one that changes only a few values and that torch does not
    count, or any write that is followed by a CUDA graph's replay with no eager call in between.
    """
    for tensor in tensors:
        ordinal_of("tensors", tensor)
    wanted = {tensor.untyped_storage() for tensor in tensors}
    chosen = [copy for copy in _copies.values() if not wanted or any(view.storage() in wanted for view in copy.views)]
    return sum(copy.refresh() for copy in chosen)
