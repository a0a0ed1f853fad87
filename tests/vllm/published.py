"""What vLLM needs to build each published config's model without a GPU."""

import contextlib
import os
from unittest import mock

from real_models import engine

from published_configs import folder_of

# vLLM knows neither the `model_type` of the first, which is for DeepSeek's reference code, nor the second's class.
UNKNOWN_TO_VLLM = {"configs/DeepSeek-V4-Flash-FP8", "configs/Step-3.7-Flash-FP8"}
_ARGUMENTS = {
    # This checkpoint asks for an FP8 cache, for which its attention has no kernel here.
    "configs/GLM-5.2-NVFP4": {"kv_cache_dtype": "bfloat16"},
}


@contextlib.contextmanager
def engine_for(shared, name, config, **arguments):
    """One rank's configuration for the published model `name`, whose config may have been edited."""
    with contextlib.ExitStack() as stack:
        if "V4.1" in name:
            if config.get("text_config", config)["engram_layer_ids"]:
                arguments["engram_config"] = {"cpu_offload": False}
            # Humming, which vLLM asks about the layers that we leave, needs the driver.
            stack.enter_context(mock.patch.dict(os.environ, VLLM_DISABLED_KERNELS="HummingMxfp8LinearKernel"))
            # The first needs a tokeniser, and the others a GPU.
            stack.enter_context(mock.patch("vllm.models.deepseek_v41.nvidia.model.NgramHashState"))
            stack.enter_context(
                mock.patch("torch.cuda.get_device_properties", return_value=mock.Mock(multi_processor_count=132))
            )
            stack.enter_context(mock.patch("vllm.models.deepseek_v41.nvidia.model.prepare_ampere_mhc"))
        folder = stack.enter_context(folder_of(config, shared / name))
        yield stack.enter_context(engine(folder, **_ARGUMENTS.get(name, {}) | arguments))
