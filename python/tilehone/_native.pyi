import os
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

BLOCK: int
MX_GROUP: int
TILE_ROWS: int
PIECE_BYTES: int
VERSION: str
STEPS: list[str]

_Checkpoint = tuple[Tensor | None, ...]
_Path = str | os.PathLike[str]

class UntunedError(RuntimeError): ...

class Device:
    def __init__(self, ordinal: int) -> None: ...
    def reloaded(self) -> Device: ...
    def stats(self) -> list[tuple[str, int]]: ...
    def reset_stats(self) -> None: ...

class ExpertLayout:
    def __init__(self, weights: str, stored: Sequence[int]) -> None: ...
    def stored(self) -> list[int]: ...
    @property
    def experts(self) -> int: ...
    @property
    def model_dim(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

class GemmPlan:
    @property
    def workspace_bytes(self) -> int: ...
    def run(
        self,
        stream: int,
        x: Tensor,
        x_scale: Tensor | None,
        w: Tensor,
        w_scale: Tensor,
        bias: Tensor | None,
        out: Tensor,
        workspace: Tensor | None,
    ) -> None: ...

class MoePlan:
    @property
    def workspace_bytes(self) -> int: ...
    def run(
        self,
        stream: int,
        x: Tensor,
        packed: Tensor,
        topk_weight: Tensor,
        topk_ids: Tensor,
        filter: Tensor | None,
        out: Tensor,
        workspace: Tensor | None,
    ) -> None: ...

def main(launcher: Sequence[str], arguments: Sequence[str]) -> int: ...
def search_beside(folders: Sequence[str]) -> None: ...
def tune(
    launcher: Sequence[str],
    shapes: Sequence[_Path],
    table: _Path,
    device: str | None,
    retune: bool,
    fallback: bool,
    preshuffle: bool,
    libtypes: Sequence[str] | None,
) -> tuple[int, int, int, list[str], list[Path]]: ...
def schemes() -> list[tuple[str, int, list[str], list[str], tuple[int, int]]]: ...
def weight_formats() -> list[tuple[str, str, list[str]]]: ...
def shuffle(kind: str, rows: int, row_bytes: int, inverse: bool) -> tuple[list[int], list[int]]: ...
def padded_scales(rows: int, columns: int) -> list[int]: ...
def expert_tensors(weights: str, sizes: tuple[int, int, int]) -> list[tuple[str, str, list[int]]]: ...
def quantize(
    device: Device, stream: int, scheme: str, dtype: str, size: tuple[int, int], tensors: tuple[Tensor, Tensor, Tensor]
) -> None: ...
def pack_linear(device: Device, stream: int, size: tuple[int, int], w: Tensor, packed: Tensor) -> None: ...
def plan_gemm(
    device: Device,
    size: tuple[int, int, int],
    preshuffled: bool,
    values: str | None,
    scale_strides: tuple[int, ...],
    out: str,
    bias: str | None,
    constant_weights: bool,
    ue8m0: bool,
) -> GemmPlan: ...
def expert_layout(
    device: Device, stream: int, weights: str, sizes: tuple[int, int, int], checkpoint: _Checkpoint
) -> ExpertLayout: ...
def pack_experts(
    device: Device, stream: int, layout: ExpertLayout, checkpoint: _Checkpoint, packed: Tensor
) -> None: ...
def plan_moe(
    device: Device,
    layout: ExpertLayout,
    size: tuple[int, int],
    dtype: str,
    activations: str | None,
    activation: str,
    swiglu_limit: float | None,
    doweight_stage1: bool,
    ue8m0: bool,
    filter: tuple[bool, int] | None,
) -> MoePlan: ...
