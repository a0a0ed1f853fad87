"""vLLM on CPU tensors, with no network, no usage statistics, and the plug-in loaded through its entry point."""

import json
import logging
import os
from unittest import mock

import pytest
import torch

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_TARGET_DEVICE="cpu",
    TILEHONE_VLLM="1",
)

MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "vocab_size": 128,
    "dtype": "bfloat16",
}


@pytest.fixture(scope="session")
def engine_config(tmp_path_factory):
    """A configuration and a world of one process, which vLLM's layers need in order to be built."""
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import (
        destroy_distributed_environment,
        destroy_model_parallel,
        init_distributed_environment,
        initialize_model_parallel,
    )
    from vllm.logger import configure_logging
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(MODEL))
    # This step prepares a CPU server, which needs kernels that vLLM's wheel lacks. No server starts here.
    with mock.patch.object(type(current_platform), "check_and_update_config"):
        config = VllmConfig(model_config=ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True))
    configure_logging(config.logging_config)
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel()
    yield config
    destroy_model_parallel()
    destroy_distributed_environment()


@pytest.fixture
def engine(engine_config):
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    engine_config.compilation_config.static_forward_context.clear()
    engine_config.compilation_config.static_all_moe_layers.clear()
    with set_current_vllm_config(engine_config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        yield engine_config


@pytest.fixture
def log(engine):
    """The lines that the plug-in logs through vLLM's handler."""
    from vllm import logger

    for once in (logger._print_info_once, logger._print_warning_once):
        once.cache_clear()
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vllm").addHandler(handler)
    yield lines
    logging.getLogger("vllm").removeHandler(handler)
