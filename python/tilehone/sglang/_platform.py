"""What rules out layers of either kind."""

import torch
from sglang.srt.utils import is_cpu

from .. import _serving
from ._internals import setting


def obstacle(kind: _serving.Kind, weight: torch.Tensor, dtype: torch.dtype) -> str | None:
    """Why a layer with this weight, and tokens of this type, should stay on SGLang's kernels whatever its format."""
    if kind not in (kinds := _serving.kinds("TILEHONE_SGLANG")):
        return f"TILEHONE_SGLANG is `{','.join(kinds)}`"
    if setting("cpu_offload_gb") or (setting("offload_group_size") or 0) > 0:
        return "weights are offloaded, and ours must stay on the device"
    if torch.version.hip or not (weight.is_cuda or weight.is_cpu):
        return "tilehone runs on NVIDIA GPUs and on CPUs"
    if is_cpu():
        return "SGLang's CPU engine rearranges weights for kernels of its own"
    if weight.is_cuda and (reason := _serving.gpu_obstacle(*torch.cuda.get_device_capability(weight.device))):
        return reason
    if setting("enable_deterministic_inference") or setting("rl_on_policy_target"):
        return "deterministic inference was asked for, and tilehone's kernels depend on the batch size"
    return _serving.dtype_obstacle(dtype)
