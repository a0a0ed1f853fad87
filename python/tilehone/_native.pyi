import os
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

BLOCK: int
GPU_ALIGNMENT: int
MX_GROUP: int
INT4_GROUPS: list[int]
TILE_ROWS: int
PIECE_BYTES: int
VERSION: str
STEPS: list[str]

_Checkpoint = Sequence[Tensor | None]
_Scheme = tuple[str, int, list[str], list[str], tuple[int, int]]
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

class Folded:
    @property
    def runs_as(self) -> str: ...
    def upload(self, device: Device, stream: int, w: Tensor, w_scale: Tensor | None) -> None: ...

class GemmPlan:
    @property
    def workspace_bytes(self) -> int: ...
    def run(
        self,
        stream: int,
        x: Tensor,
        x_scale: Tensor | None,
        w: Tensor,
        w_scale: Tensor | None,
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
        x_scale: Tensor | None,
        packed: Tensor,
        topk_weight: Tensor | None,
        topk_ids: Tensor,
        filter: Tensor | None,
        out: Tensor,
        workspace: Tensor | None,
    ) -> None: ...

class Router: ...

def main(launcher: Sequence[str], arguments: Sequence[str]) -> int: ...
def form_of(operands: tuple[object, ...]) -> bytes | None: ...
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
def schemes() -> list[_Scheme]: ...
def weight_formats() -> list[tuple[str, _Scheme, list[str], str | None]]: ...
def shuffle(kind: str, rows: int, row_bytes: int, inverse: bool) -> tuple[list[int], list[int]]: ...
def padded_scales(rows: int, columns: int) -> list[int]: ...
def expert_tensors(weights: str, sizes: Sequence[int]) -> list[tuple[str, str, list[int]]]: ...
def quantize(
    device: Device,
    stream: int,
    scheme: tuple[str, int],
    dtype: str,
    size: tuple[int, int],
    tensors: tuple[Tensor, Tensor, Tensor],
) -> None: ...
def pack_linear(device: Device, stream: int, weights: str, size: Sequence[int], w: Tensor, packed: Tensor) -> None: ...
def fold(device: Device, stream: int, weights: str, size: Sequence[int], w: Tensor, w_scale: Tensor) -> Folded: ...
def plan_gemm(
    device: Device,
    weights: str,
    size: tuple[int, int, int, int],
    preshuffled: bool,
    values: str | None,
    strides: tuple[int, ...] | None,
    out: str,
    bias: str | None,
    constant_weights: bool,
    ue8m0: bool,
    optional: bool,
    gated: bool,
) -> GemmPlan: ...
def expert_layout(
    device: Device, stream: int, weights: str, sizes: Sequence[int], checkpoint: _Checkpoint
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
    betas: tuple[float | None, float | None] | None,
    x_scale_strides: tuple[int, int, int] | None,
    capacity: int | None,
    router: Router | None,
    optional: bool,
) -> MoePlan: ...
def router(
    sizes: tuple[int, int, int, int], dtype: str, score: str, flags: tuple[bool, bool, bool], scale: float
) -> Router: ...
def route(device: Device, stream: int, router: Router, tokens: int, tensors: tuple[Tensor | None, ...]) -> None: ...
