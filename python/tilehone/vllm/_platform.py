"""What layers of either kind must know of this process: what rules them out, and how vLLM would round."""

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms import current_platform
from vllm.utils import deep_gemm

from vllm import envs

from .._serving import dtype_obstacle, gpu_obstacle


def obstacle(dtype: torch.dtype) -> str | None:
    """Why tilehone should run no layer of this type in this process, if it should not."""
    if current_platform.is_cuda():
        if reason := gpu_obstacle(*current_platform.get_device_capability()):
            return reason
    elif not current_platform.is_cpu():
        return "tilehone runs on NVIDIA GPUs and on CPUs"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and tilehone's kernels depend on the batch size"
    return dtype_obstacle(dtype)


def model_dtype() -> torch.dtype:
    """The type of the model that is loading. While vLLM builds one, that is also torch's default."""
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    return torch.get_default_dtype() if model is None else model.dtype


def offloading_obstacle() -> str | None:
    offload = getattr(get_current_vllm_config_or_none(), "offload_config", None)
    if offload is not None and (offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0):
        return "weights are offloaded, and tilehone's must stay on the device"
    return None


def uses_ue8m0() -> bool:
    """Whether vLLM's own kernels would round the scales of FP8 activations up to powers of two, as is its default."""
    return bool(deep_gemm.is_deep_gemm_e8m0_used())
