"""vLLM's real model classes, built in this process from a config, as one rank of a deployment."""

import contextlib
from unittest import mock

import hopper  # noqa: F401
import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm import distributed

_ACCELERATOR = ("current_device_index", "empty_cache", "max_memory_allocated", "synchronize")


@contextlib.contextmanager
def engine(folder, tp=1, dp=1, rank=0, **arguments):
    """The current configuration and process groups of one rank. Its collectives return what they are given."""
    load_general_plugins()
    config = EngineArgs(
        str(folder),
        tensor_parallel_size=tp,
        data_parallel_size=dp,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=512,
        language_model_only=True,
        **arguments,
    ).create_engine_config()
    config.parallel_config.data_parallel_rank = rank // tp
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        torch.no_grad(),
        _groups(tp, dp, rank),
    ):
        yield config


def _group(size, rank):
    group = mock.MagicMock(
        distributed.GroupCoordinator, world_size=size, rank_in_group=rank, rank=rank, local_rank=rank
    )
    group.configure_mock(ranks=list(range(size)), is_first_rank=rank == 0, is_last_rank=rank == size - 1)
    group.configure_mock(device_communicator=mock.Mock(ca_comm=None), device=torch.device("cpu"))
    group.device_group = group.cpu_group = mock.Mock(size=lambda: size, rank=lambda: rank)
    group.all_reduce = lambda tensor: tensor
    return group


@contextlib.contextmanager
def _groups(tp, dp, rank):
    groups = {"_TP": _group(tp, rank % tp), "_DP": _group(dp, rank // tp), "_EP": _group(tp * dp, rank)}
    groups |= {name: _group(1, 0) for name in ("_PP", "_PCP", "_DCP")} | {"_WORLD": groups["_EP"]}
    with (
        mock.patch.multiple(distributed.parallel_state, **groups),
        # vLLM collects garbage often while loading, which is slow beside so many modules.
        mock.patch("gc.collect"),
        # Its quantisers would each take a minute to compile for the CPU.
        torch.compiler.set_stance("force_eager"),
        mock.patch("vllm.v1.attention.ops.cp_common.symm_mem_available", False),
        mock.patch("torch.cuda.Stream"),
        mock.patch("torch.cuda.Event"),
        mock.patch.multiple(torch.accelerator, **dict.fromkeys(_ACCELERATOR, lambda *_: 0)),
    ):
        yield


def prepare(model):
    """Takes the first steps of processing, on which it depends whether DeepSeek's linear layers are ours."""
    from tilehone.vllm._linear import restore_mxfp8_kernel

    for layer in model.modules():
        if getattr(layer, "is_bmm", False) and hasattr(layer, "weight_scale_inv"):
            # On a GPU, vLLM's DeepGEMM kernel does this.
            layer.weight_scale_inv.data = layer.weight_scale_inv.data.float()
        if hasattr(getattr(layer, "quant_method", None), "kernel"):
            restore_mxfp8_kernel(layer.quant_method)
    return model


def skeleton(config):
    """The model with no weights: its parameters are on the meta device."""
    with torch.device("meta"):
        return prepare(initialize_model(config))


def load(config):
    """The model, with the folder's weights loaded and processed by vLLM's own loader."""
    return get_model_loader(config.load_config).load_model(config, config.model_config)


def without_a_checkpoint(config):
    """The model with its weights uninitialised, and processed as after a load."""
    from tilehone.vllm._layers import is_unquantised, kind_of, layers_of, reason_left

    model = prepare(initialize_model(config))
    for layer in layers_of(model):
        if reason_left(layer) and (kind_of(layer) == "moe" or not is_unquantised(layer)):
            # vLLM's kernels for the layers that it keeps cannot rearrange their weights without a GPU.
            layer.quant_method.process_weights_after_loading = lambda _: None
    process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    return model
