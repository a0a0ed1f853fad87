"""What both kinds of layer need."""

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform

from vllm import envs

from .._tensors import HALVES

# vLLM prints only the loggers under its own name.
logger = init_logger("vllm.tilehone")


def obstacle(dtype: torch.dtype) -> str | None:
    """Why tilehone can run no layer of this type in this process, if it cannot."""
    if not (current_platform.is_cpu() or (current_platform.is_cuda() and current_platform.has_device_capability(80))):
        return "tilehone runs on NVIDIA GPUs from sm_80, and on CPUs"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and tilehone's kernels depend on the batch size"
    if dtype not in HALVES:
        return f"its type is {dtype}, not bf16 or fp16"
    return None
