"""What lets SGLang's models for CUDA load and run on CPU tensors."""

import sys
from unittest import mock

import torch

# On a CPU, SGLang imports vLLM's rotary embedding, but then runs its own.
sys.modules["vllm._custom_ops"] = mock.Mock()
# Its routing is otherwise compiled, which takes far longer than a test.
torch.compiler.set_stance("force_eager")

from sglang.srt.distributed import parallel_state  # noqa: E402
from sglang.srt.layers import quantization  # noqa: E402
from sglang.srt.layers.moe.token_dispatcher import standard  # noqa: E402
from sglang.srt.model_executor import model_runner  # noqa: E402
from sglang.srt.models import registry  # noqa: E402, F401


def prepare():
    make = parallel_state.init_model_parallel_group
    parallel_state.init_model_parallel_group = lambda *arguments, **options: make(
        *arguments, **options | {"use_pynccl": False, "use_custom_allreduce": False}
    )
    # Only on a CPU does SGLang pad a model's sizes.
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
    standard.get_device = lambda: "cpu"
    # SGLang offers this format only where it has a kernel for it.
    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config
    # Loading needs this one kernel, to bring a fused layer's parts to one scale.
    quantization.utils.scaled_fp8_quant = lambda w, scale: ((w.float() / scale).to(torch.float8_e4m3fn), scale)
    torch.cuda.get_device_capability = lambda *_: (9, 0)


def offer_hoppers_formats():
    """Has SGLang choose the methods that it would on Hopper, whose own kernels then never run."""
    from sglang.srt.layers.quantization import marlin_utils, modelopt_quant
    from sglang.srt.layers.quantization.awq import awq

    awq._is_cuda = True
    modelopt_quant.is_cuda = lambda: True
    modelopt_quant.get_device_capability = marlin_utils.get_device_capability = lambda *_: (9, 0)
    modelopt_quant.swizzle_blockscale = torch.clone


def do_without_other_ranks(count):
    from sglang.srt.distributed.device_communicators.shm_broadcast import MessageQueue
    from torch.testing._internal.distributed.fake_pg import FakeStore

    start, new_group = torch.distributed.init_process_group, torch.distributed.new_group
    torch.distributed.init_process_group = lambda *_, **__: start("fake", store=FakeStore(), rank=0, world_size=count)
    torch.distributed.new_group = lambda ranks, *_, **__: new_group(ranks, backend="fake")
    torch.distributed.monitored_barrier = MessageQueue.create_from_process_group = lambda *_, **__: None


def build_as_on_hopper():
    """Has the published models choose the layers that they would on Hopper. Their weights are zeros and ones."""
    from sglang.srt.layers.attention.dsa import dsa_indexer
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.model_loader import loader

    def fill(model, *_, **__):
        for weight in model.parameters():
            # One is a valid scale of any kind, and 0 a valid byte.
            weight.data.fill_(weight.element_size() > 1)

    offer_hoppers_formats()
    dsa_indexer._is_cuda = True
    dsa_indexer.deep_gemm = sys.modules["deep_gemm"] = mock.Mock(get_num_sms=lambda: 132)
    factory.get_rope_cpu = lambda *_: mock.MagicMock()
    loader.initialize_dummy_weights = fill
