"""Expert ids, and the masks and maps that make global ones local."""

import torch
from torch import Tensor

from ._memo import TensorMemo
from ._tensors import check, dense, is_capturing, refusal, wrong_shape

IDS = (torch.int32, torch.int64)
_MASKS = (*IDS, torch.bool)
_INT32_MAX = 2**31 - 1


def int32(ids: Tensor, ordinal: int) -> Tensor:
    if ids.dtype is not torch.int32:
        # Without the clamp, an id past 2^32 would wrap round to a real expert.
        ids = (ids.clamp(-1, _INT32_MAX) if ids.dtype is torch.int64 else ids).int()
    return dense(ids, ordinal)


class _Unreadable(Exception):
    """A tensor cannot be read during a graph capture."""


_inspected: TensorMemo[None] = TensorMemo()


def selector(mask: Tensor | None, mapping: Tensor | None, experts: int, ordinal: int) -> Tensor:
    """The mask or the map as int32. Its values are checked once, on the first call that may read them back."""
    if mask is not None and mapping is not None:
        raise refusal("expert_map", "was given with expert_mask; give one or the other")
    name, given = ("expert_mask", mask) if mapping is None else ("expert_map", mapping)
    assert given is not None
    check(name, given, ordinal, _MASKS if mapping is None else IDS)
    if given.dim() != 1:
        raise wrong_shape(name, given, "global experts")

    def inspect(_: None) -> None:
        if is_capturing(ordinal):
            raise _Unreadable
        (_check_mask if mapping is None else _check_map)(given.tolist(), experts)

    try:  # noqa: SIM105 (contextlib.suppress is slow)
        _inspected.get((given,), (name, experts), inspect)
    except _Unreadable:
        pass
    return int32(given, ordinal)


def _check_mask(values: list[int], experts: int) -> None:
    if strays := set(values) - {0, 1}:
        raise refusal("expert_mask", f"holds {min(strays)}, but must hold only 0 and 1; pass a map as expert_map")
    if sum(values) > experts:
        raise refusal("expert_mask", f"marks {sum(values)} experts as local, but the weights hold {experts}")


def _check_map(values: list[int], experts: int) -> None:
    local = [value for value in values if value != -1]
    if len(set(local)) < len(local):
        raise refusal("expert_map", "sends two experts to one local index; pass a 0/1 mask as expert_mask")
    if strays := [value for value in local if not 0 <= value < experts]:
        raise refusal("expert_map", f"holds {strays[0]}, but must hold -1 or a local index below {experts}")
