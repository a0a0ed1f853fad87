from collections.abc import Sequence

from torch import Tensor

VERSION: str
STEPS: list[str]

_Checkpoint = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]

class UntunedError(RuntimeError): ...

class Device:
    def __init__(self, ordinal: int) -> None: ...
    def reloaded(self) -> Device: ...
    def stats(self) -> list[tuple[str, int]]: ...
    def reset_stats(self) -> None: ...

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
) -> GemmPlan: ...
def expert_layout(
    device: Device, stream: int, weights: str, sizes: tuple[int, int, int], checkpoint: _Checkpoint
) -> list[int]: ...
def pack_experts(
    device: Device, stream: int, weights: str, layout: Sequence[int], checkpoint: _Checkpoint, packed: Tensor
) -> None: ...
def plan_moe(
    device: Device,
    weights: str,
    layout: Sequence[int],
    size: tuple[int, int],
    dtype: str,
    activations: str | None,
    activation: str,
    swiglu_limit: float | None,
    doweight_stage1: bool,
    filter: tuple[bool, int] | None,
) -> MoePlan: ...
