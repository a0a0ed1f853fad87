"""`tilehone shapes --engine sglang` against what the plug-in takes of SGLang's own models: a few layers of one rank."""

from importlib.metadata import version

import pytest
import torch
from blocks import calls

from plain_torch import tokens
from published_configs import folder_of, names, read, shapes, small

DP8 = {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True}
# Each layout has SGLang's arguments, and the flags that describe it to `shapes`.
LAYOUTS = {
    "one rank": ({}, ""),
    "tp8": ({"tp_size": 8}, "--tp 8"),
    "ep8": ({"tp_size": 8, "ep_size": 8}, "--tp 8 --ep 8"),
    "dp8": (DP8, "--tp 8 --dp 8"),
    "dp8 ep8": (DP8 | {"ep_size": 8}, "--tp 8 --dp 8 --ep 8"),
}
ONE, TP8, ALL = ["one rank"], ["tp8"], ["tp8", "ep8", "dp8", "dp8 ep8"]
COMPARED = {
    "models/DeepSeek-R1": TP8,
    "models/DeepSeek-V3": TP8,
    "models/DeepSeek-V3.2": TP8,
    "models/DeepSeek-V4-Pro": ALL,
    "models/GLM-5-FP8": TP8,
    "models/GLM-5.2-FP8": ALL,
    "models/Kimi-K2.5": ALL,
    "models/Llama-3.3-70B-Instruct": TP8,
    "models/MiniMax-M2.5": ["ep8"],
    "models/Mixtral-8x7B-v0.1": TP8,
    "models/Qwen3-235B-A22B-FP8": ["ep8", "dp8 ep8"],
    "models/Qwen3-32B-FP8": TP8,
    "models/Qwen3.5-397B-A17B": TP8,
    "models/SmolLM2-135M-Instruct": ONE,
    "models/SmolLM2-360M-Instruct": ONE,
    "models/gpt-oss-120b": ["tp8", "ep8"],
    "models/granite-3.1-1b-a400m-instruct": ONE,
    "configs/DeepSeek-V4-Flash": TP8,
    "configs/DeepSeek-V4.1-Flash": TP8,
    "configs/GLM-5.2-NVFP4": TP8,
    "configs/GLM-5.3-Flash": TP8,
    "configs/Kimi-K2.6-NVFP4": TP8,
    "configs/Llama-3.1-70B-Instruct-FP8": TP8,
    "configs/Llama-4-Scout-17B-16E-Instruct": TP8,
    "configs/MiniMax-M2.7": ["ep8"],
    "configs/Qwen3-30B-A3B-FP8": ONE,
    "configs/Qwen3.5-27B": TP8,
    "configs/Qwen3.5-35B-A3B": TP8,
    "configs/Qwen3.8-2.4T-A95B-FP8": TP8,
    "configs/gpt-oss-20b": ONE,
}
# 0.5.17 does not know these. SGLang arranges some of their 16-bit layers in ways that `shapes` does not follow.
NEWEST = {"configs/DeepSeek-V4.1-Flash", "configs/GLM-5.3-Flash"}
# MiniMax-M2.5's config names no type, and `shapes` has a note that asks for this one.
OWN_ARGUMENTS = {"gpt-oss": {"attention_backend": "triton"}, "MiniMax-M2.5": {"dtype": "bfloat16"}}
NOT_COMPARED = {
    "configs/DeepSeek-V4-Flash-FP8": "SGLang does not know it",
    "configs/Step-3.7-Flash-FP8": "SGLang does not know it",
    "configs/MiMo-V2-Flash": "SGLang cannot build it from its config alone",
    "configs/Gemma-4-31B-IT-NVFP4": "SGLang needs a GPU to load it",
    "configs/Kimi-K3": "SGLang needs a GPU to load it",
    "configs/NVIDIA-Nemotron-3-Super-120B-A12B-FP8": "SGLang needs a GPU to load it",
    "configs/gemma-4-26B-A4B": "SGLang gives a cut copy's last layer another kind of attention",
    "configs/Muse-Glimmer-30B": "it has only 16-bit layers, and SGLang pads the last more than `shapes` does",
}


def as_on_hopper():
    import no_gpu

    no_gpu.build_as_on_hopper()


def taken(runner):
    """The name of a layer for each shape that we run, and each way of running it. Each is called once."""
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    from tilehone.sglang._summary import _sizes

    assert runner.dtype is torch.bfloat16
    found = {}
    for name, layer in runner.model.named_modules():
        if isinstance(choice := getattr(layer, "tilehone", ""), str):
            continue
        before = calls()
        if packed := getattr(choice, "packed", None):
            ids = torch.arange(layer.top_k, dtype=torch.int32)[None]
            layer(tokens("cpu", 1, packed.model_dim), StandardTopKOutput(torch.rand(ids.shape), ids, None))
            shape = f"model_dim={packed.model_dim} inter_dim={packed.inter_dim} expert={packed.experts}"
            activations = "unquantized" if choice.activations == "bf16" else choice.activations
            runs_as = f"{packed.weights}, {activations} activations, {choice.options['activation']}"
            found[f"{shape} topk={layer.top_k}", runs_as] = name
        else:
            n, k = _sizes(layer)
            assert choice(layer, tokens("cpu", 1, k)).shape == (1, n), name
            found[f"N={n} K={k}", choice.weights] = name
        assert calls() == before + 1, name
    return found


def test_no_published_config_is_missing(shared):
    assert names(shared) == COMPARED.keys() | NOT_COMPARED.keys()


@pytest.mark.parametrize(("name", "layout"), [(name, layout) for name, some in COMPARED.items() for layout in some])
def test_shapes_lists_the_layers_that_the_plugin_takes(ranks, shared, name, layout):
    if name in NEWEST and version("sglang") == "0.5.17":
        pytest.skip("this release of SGLang does not know the model")
    arguments, flags = LAYOUTS[layout]
    arguments = arguments | {"load_format": "dummy", "disable_radix_cache": True}
    arguments |= next((own for family, own in OWN_ARGUMENTS.items() if family in name), {})
    with folder_of(small(read(shared, name)), shared / name) as folder:
        [found] = ranks(folder, taken, before=as_on_hopper, alone=True, **arguments)
        rows = shapes(folder, "--engine", "sglang", *flags.split())
    listed = {(row["shape"], row["runs_as"]): row["layer"] for row in rows if row["runs_as"] != "not run"}
    different = {key for key in found.keys() ^ listed.keys() if name not in NEWEST or key[1] != "bf16"}
    assert found
    assert not different, "\n".join(
        f"{'the plug-in' if key in found else 'shapes'} also has {(found | listed)[key]}: {key}" for key in different
    )
