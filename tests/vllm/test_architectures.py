"""Every published config, in vLLM's own model class: a few layers of one rank, with few experts and no checkpoint."""

import json
import re

import pytest
import torch
from layers import calls
from published import UNKNOWN_TO_VLLM, engine_for, names
from real_models import cut, skip_vllms_own_packing
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading

from tilehone.vllm import _summary

BOTH, NEITHER, EXPERTS = {"linear", "experts"}, set(), {"experts"}
NOT_BLOCKS, NOT_OURS = "are not FP8 in 128x128 blocks", "are not MXFP4, MXFP8 or FP8"
WO_A, SCALES, WIDENED = "multiplies its weights itself", "its scales are not", "converts its weights to 16 bits"
# The kinds of layer that are taken, and a part of each reason for leaving a quantised one.
EXPECTED = {
    "models/DeepSeek-R1": (BOTH, []),
    "models/DeepSeek-V3": (BOTH, []),
    "models/DeepSeek-V3.2": (BOTH, [WIDENED]),
    "models/DeepSeek-V4-Pro": (BOTH, [WO_A]),
    "models/GLM-5-FP8": (BOTH, [WIDENED]),
    "models/GLM-5.2-FP8": (BOTH, [WIDENED]),
    "models/Kimi-K2.5": (NEITHER, [NOT_OURS]),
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
    "configs/DeepSeek-V4-Flash": (BOTH, [WO_A]),
    "configs/DeepSeek-V4.1-Flash": (EXPERTS, [NOT_BLOCKS]),
    "configs/GLM-5.2-NVFP4": (NEITHER, [NOT_OURS]),
    "configs/GLM-5.3-Flash": (BOTH, [WIDENED]),
    "configs/Gemma-4-31B-IT-NVFP4": (NEITHER, [NOT_BLOCKS]),
    "configs/Kimi-K2.6-NVFP4": (NEITHER, [NOT_OURS]),
    "configs/Kimi-K3": (NEITHER, ["lacks the activation situ"]),
    "configs/Llama-3.1-70B-Instruct-FP8": (NEITHER, [SCALES]),
    "configs/Llama-4-Scout-17B-16E-Instruct": (NEITHER, []),
    "configs/MiMo-V2-Flash": (BOTH, []),
    "configs/MiniMax-M2.7": (BOTH, []),
    "configs/Muse-Glimmer-30B": (NEITHER, []),
    "configs/NVIDIA-Nemotron-3-Super-120B-A12B-FP8": (NEITHER, [SCALES, NOT_OURS]),
    "configs/Qwen3-30B-A3B-FP8": (BOTH, []),
    "configs/Qwen3.5-27B": (NEITHER, []),
    "configs/Qwen3.5-35B-A3B": (NEITHER, []),
    "configs/Qwen3.8-2.4T-A95B-FP8": (EXPERTS, []),
    "configs/gemma-4-26B-A4B": (NEITHER, []),
    "configs/gpt-oss-20b": (EXPERTS, []),
}
TP = {"SmolLM2": 1, "Qwen3-30B": 1, "MiMo": 4}


def small(config):
    config = cut(config, 4)
    text = config.get("text_config", config)
    for key in ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"):
        if text.get(key):
            text[key] = min(text[key], 16)
    if "engram_layer_ids" in text:
        # These are lookup tables of hundreds of GB.
        text["engram_layer_ids"] = []
    if text.get("model_type") == "nemotron_h":
        # Its own file does not name the tool that made it, so vLLM would not see that it is quantised.
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8"}
    return config


def run(layer):
    if isinstance(layer, LinearBase):
        return layer.quant_method.apply(layer, torch.randn(2, layer.weight.shape[1]))
    ids = torch.arange(2 * layer.top_k, dtype=torch.int32).view(2, -1) % layer.global_num_experts
    return layer.forward_modular(torch.randn(2, layer.hidden_size), torch.rand(ids.shape), ids)


def test_no_published_config_is_missing(shared):
    assert names(shared) == EXPECTED.keys() | UNKNOWN_TO_VLLM


@pytest.mark.parametrize("name", EXPECTED)
def test_each_quantised_layer_is_taken_or_left_with_a_reason(shared, log, name):
    config = small(json.loads((shared / name / "config.json").read_text()))
    tp = next((degree for family, degree in TP.items() if family in name), 8)
    with engine_for(shared, name, config, tp=tp) as config:
        model = initialize_model(config)
        skip_vllms_own_packing(model)
        process_weights_after_loading(model, config.model_config, torch.device("cpu"))
        layers = [layer for layer in model.modules() if isinstance(layer, LinearBase | RoutedExperts | ParallelLMHead)]
        quantised = [layer for layer in layers if any("scale" in part for part, _ in layer.named_parameters())]
        taken = [layer for layer in quantised if not _summary._reason_left(layer)]
        with calls(len(taken)):
            for layer in taken:
                run(layer)

    kinds, reasons = EXPECTED[name]
    left = [line for line in log if line.startswith("tilehone leaves")]
    assert {"linear" if isinstance(layer, LinearBase) else "experts" for layer in taken} == kinds, log
    assert all(any(reason in line for line in left) for reason in reasons), left
    assert all(any(reason in line for reason in reasons) for line in left), left
    counts = re.match(r"tilehone takes (\d+) layers .* leaves (\d+) quantised", log[-1])
    assert tuple(map(int, counts.groups())) == (len(taken), len(quantised) - len(taken)), log[-1]
