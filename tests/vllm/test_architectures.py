"""Every published config, in vLLM's own model class: a few layers of one rank, with few experts and no checkpoint."""

import re

import pytest
import torch
from layers import calls
from published import UNKNOWN_TO_VLLM, engine_for
from real_models import without_a_checkpoint
from vllm.model_executor.layers.fused_moe import RoutedExperts

from published_configs import names, read, small
from tilehone.vllm import _batched, _layers

BOTH, NEITHER, EXPERTS = {"linear", "experts"}, set(), {"experts"}
NO_KERNEL, ITSELF = "has no linear kernel for its format", "multiplies its weights itself"
# The kinds of quantised layer that are taken, and a part of each reason for leaving one.
EXPECTED = {
    "models/DeepSeek-R1": (BOTH, []),
    "models/DeepSeek-V3": (BOTH, []),
    "models/DeepSeek-V3.2": (BOTH, []),
    "models/DeepSeek-V4-Pro": (BOTH, []),
    "models/GLM-5-FP8": (BOTH, []),
    "models/GLM-5.2-FP8": (BOTH, []),
    "models/Kimi-K2.5": (EXPERTS, []),
    "models/Llama-3.3-70B-Instruct": (NEITHER, []),
    "models/MiniMax-M2.5": (BOTH, []),
    "models/Mixtral-8x7B-v0.1": (NEITHER, []),
    "models/Qwen3-235B-A22B-FP8": (BOTH, []),
    "models/Qwen3-32B-FP8": ({"linear"}, []),
    "models/Qwen3.5-397B-A17B": (NEITHER, []),
    "models/SmolLM2-135M-Instruct": (NEITHER, []),
    "models/SmolLM2-360M-Instruct": (NEITHER, []),
    "models/gpt-oss-120b": (EXPERTS, []),
    "models/granite-3.1-1b-a400m-instruct": (NEITHER, []),
    "configs/DeepSeek-V4-Flash": (BOTH, []),
    "configs/DeepSeek-V4.1-Flash": (BOTH, [ITSELF]),
    "configs/GLM-5.2-NVFP4": (EXPERTS, []),
    "configs/GLM-5.3-Flash": (BOTH, []),
    "configs/Gemma-4-31B-IT-NVFP4": (NEITHER, [NO_KERNEL]),
    "configs/Kimi-K2.6-NVFP4": (EXPERTS, []),
    "configs/Kimi-K3": (EXPERTS, []),
    "configs/Llama-3.1-70B-Instruct-FP8": ({"linear"}, []),
    "configs/Llama-4-Scout-17B-16E-Instruct": (NEITHER, []),
    "configs/MiMo-V2-Flash": (BOTH, []),
    "configs/MiniMax-M2.7": (BOTH, []),
    "configs/Muse-Glimmer-30B": (NEITHER, []),
    "configs/NVIDIA-Nemotron-3-Super-120B-A12B-FP8": (
        {"linear"},
        ["lacks the activation", "K is not a multiple of 128"],
    ),
    "configs/Qwen3-30B-A3B-FP8": (BOTH, []),
    "configs/Qwen3.5-27B": (NEITHER, []),
    "configs/Qwen3.5-35B-A3B": (NEITHER, []),
    "configs/Qwen3.8-2.4T-A95B-FP8": (EXPERTS, []),
    "configs/gemma-4-26B-A4B": (NEITHER, []),
    "configs/gpt-oss-20b": (EXPERTS, []),
}
TP = {"SmolLM2": 1, "Qwen3-30B": 1, "MiMo": 4}


def run(layer):
    if not isinstance(layer, RoutedExperts):
        k = getattr(layer, "input_size_per_partition", layer.weight.shape[1])
        return layer.quant_method.apply(layer, torch.randn(2, k))
    ids = torch.arange(2 * layer.top_k, dtype=torch.int32).view(2, -1) % layer.global_num_experts
    return layer.forward_modular(torch.randn(2, layer.hidden_size), torch.rand(ids.shape), ids)


def test_no_published_config_is_missing(shared):
    assert names(shared) == EXPECTED.keys() | UNKNOWN_TO_VLLM


@pytest.mark.parametrize("name", EXPECTED)
def test_each_quantised_layer_is_taken_or_left_with_a_reason(shared, log, name):
    config = small(read(shared, name))
    tp = next((degree for family, degree in TP.items() if family in name), 8)
    with engine_for(shared, name, config, tp=tp) as config:
        model = without_a_checkpoint(config)
        layers, decoding = _layers.layers_of(model), _layers.decoding_modules(model)
        quantised = [layer for layer in layers if not _layers.is_unquantised(layer)]
        taken = [
            layer for layer in layers if (layer in decoding or layer in quantised) and not _layers.reason_left(layer)
        ]
        plain = [layer for layer in taken if not getattr(layer, "is_bmm", False)]
        with calls(len(plain)):
            for layer in plain:
                run(layer)

    kinds, reasons = EXPECTED[name]
    warned = {_layers.reason_left(layer) for layer in quantised} - {None}
    left = [line for line in log if line.startswith("tilehone leaves") and line.partition(" to vLLM: ")[2] in warned]
    assert {
        "experts" if isinstance(each, RoutedExperts) else "linear" for each in taken if each in quantised
    } == kinds, log
    assert any(layer not in quantised for layer in taken), log
    assert all(any(reason in line for line in left) for reason in reasons), left
    assert all(any(reason in line for reason in reasons) for line in left), left
    counts = re.match(r"tilehone takes (\d+) layers .* leaves (\d+) quantised", log[-1])
    absorbed = sum(len(_batched.absorbed_by(module)) for module in model.modules())
    assert tuple(map(int, counts.groups())) == (len(taken) + absorbed, len(set(quantised) - set(taken))), log[-1]
