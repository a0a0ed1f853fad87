"""Has vLLM believe that the CPU is an H200, so that it picks the model classes and kernels that a server would.

vLLM's own kernels can then be chosen but not run. Import this before anything else of vLLM's.
"""

import os
import sys
from unittest import mock

import torch

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_DISABLE_SHARED_EXPERTS_STREAM="1",
    # With this, vLLM imports Triton though it finds no driver.
    CUDA_VISIBLE_DEVICES="",
)

# These libraries load only beside NVIDIA's driver.
_LIBRARIES = "_C_stable_libtorch _moe_C_stable_libtorch _flashmla_C _flashmla_extension_C _flashkda_C"
for library in [*_LIBRARIES.split(), "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"]:
    sys.modules[f"vllm.{library}"] = mock.MagicMock()

import vllm.platforms  # noqa: E402
from vllm.platforms.cuda import CudaPlatformBase  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402


class Hopper(CudaPlatformBase):
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    capability = (9, 0)

    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(*cls.capability))
    get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H200")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 140 << 30)
    num_compute_units = classmethod(lambda cls, device_id=0: 132)
    device_count = classmethod(lambda cls: 16)
    is_integrated_gpu = classmethod(lambda cls, device_id=0: False)
    is_pin_memory_available = classmethod(lambda cls: False)


vllm.platforms._current_platform = Hopper()

import vllm._cpu_ops  # noqa: E402
import vllm._custom_ops  # noqa: E402

# Asked whether this card supports a kernel, the missing library says yes.
torch.ops._C = torch.ops._flashkda_C = mock.MagicMock()
# Loading needs this one kernel, to bring a fused layer's parts to one scale.
vllm._custom_ops.scaled_fp8_quant = lambda w, scale: ((w.float() / scale).to(torch.float8_e4m3fn), scale)

from vllm.model_executor.models import registry  # noqa: E402

# vLLM inspects each model class in a new process, which takes long and would find no card.
registry._run_in_subprocess = lambda inspect: inspect()
