"""`tilehone shapes` against the layers of vLLM's own models, built whole and with no weights."""

from collections import Counter

import pytest
import torch
from published import engine_for
from real_models import engine, skeleton
from test_architectures import EXPECTED
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.interfaces import supports_multimodal

import checkpoints
from published_configs import has_experts, read, shapes
from tilehone.vllm._layers import reason_left

# Each layout is a TP degree and an EP degree.
LAYOUTS = [(1, 1), (4, 1), (8, 8)]
# vLLM can cut neither of these in four, and the second not at all.
OTHER_LAYOUTS = {"SmolLM2-135M": [(1, 1), (3, 1)], "SmolLM2-360M": [(1, 1)]}
# These are convolutions and single vectors.
NOT_GEMMS = ("conv1d", "_res_proj")
RUNS_AS = {"fp8_tensor": "fp8_channel"}


def format_of(layer, prefix, n, k):
    """The format of a matrix, from nothing but its parameters' types and shapes."""
    found = {
        name.removeprefix(prefix): p for name, p in layer.named_parameters(recurse=False) if name.startswith(prefix)
    }
    codes = next((found[name] for name in ("weight_packed", "qweight", "weight") if name in found), None)
    scales = next((found[name] for name in ("weight_scale_inv", "weight_scale", "scales") if name in found), None)
    if scales is None or type(layer.quant_method).__name__ == "DequantLinearMethod":
        return "bf16"
    if codes.dtype == torch.int32:
        return "int4"
    if codes.dtype != torch.float8_e4m3fn:
        return "nvfp4" if scales.dtype == torch.float8_e4m3fn else "mxfp4"
    rows, groups = scales.shape[-2:] if scales.dim() == codes.dim() else (0, 0)
    if groups <= 1 and k > 128:
        return "fp8_channel" if rows == n else "fp8_tensor"
    if groups == k // 32 and not getattr(layer.quant_method, "weight_scale_refine", None):
        # vLLM repeats each scale of a 32x32 block for the block's rows.
        return "fp8_32x32" if getattr(layer.quant_config, "weight_block_size", None) == [32, 32] else "mxfp8"
    return "fp8"


def layers_of(model):
    """How many layers have each shape, format and way of running."""
    found, names = Counter(), {}
    language = set((model.get_language_model() if supports_multimodal(model) else model).modules())
    indexers = [module for module in language if hasattr(module, "wk_weights_proj")]
    run_as_one = {part for indexer in indexers for part in (indexer.wk, indexer.weights_proj)}
    for name, layer in model.named_modules():
        if layer in run_as_one or (layer not in language and name != "lm_head"):
            continue
        if hasattr(layer, "kv_b_proj") and hasattr(layer, "_v_up_proj"):
            heads, rank = getattr(layer, "num_local_heads", layer.num_heads), layer.kv_lora_rank
            for n, k in ((rank, layer.qk_nope_head_dim), (layer.v_head_dim, rank)):
                found[key := (f"B={heads} N={n} K={k}", "bf16", "bf16")] += 1
                names[key] = name
            continue
        if isinstance(layer, RoutedExperts):
            n, k, method = layer.hidden_size, layer.intermediate_size_per_partition, layer.quant_method
            shape = f"model_dim={n} inter_dim={k} expert={layer.local_num_experts} topk={layer.top_k}"
            weights, runs_as = format_of(layer, "w2_", n, k), "not run"
            if not reason_left(layer):
                activations = "unquantized" if method.activations == "bf16" else method.activations
                runs_as = f"{method.source.weights}, {activations} activations, {method.options['activation']}"
        elif isinstance(layer, LinearBase | ParallelLMHead) and not name.endswith(NOT_GEMMS):
            if isinstance(layer, ParallelLMHead):
                n, k = layer.num_embeddings_per_partition, layer.embedding_dim
            else:
                n, k = sum(layer.output_partition_sizes), getattr(layer, "input_size_per_partition", layer.input_size)
            weights, batch = format_of(layer, "", n, k), getattr(layer, "is_bmm", False) and layer.bmm_batch_size
            shape = f"B={batch} N={n // batch} K={k}" if batch else f"N={n} K={k}"
            # A config does not say for which layers one release of vLLM has 16-bit kernels of its own.
            is_left = (reason := reason_left(layer)) and not (weights == "bf16" and reason.startswith("the model"))
            # These become 16-bit only once they have loaded.
            is_left = is_left and type(layer.quant_method).__name__ != "DequantLinearMethod"
            runs_as = "not run" if is_left else RUNS_AS.get(weights, weights)
        else:
            continue
        found[shape, weights, runs_as] += 1
        names[shape, weights, runs_as] = name
    return found, names


def listed(folder, *flags):
    found, names = Counter(), {}
    for row in shapes(folder, *flags):
        found[row["shape"], row["weights"], row["runs_as"]] += row["count"]
        names[row["shape"], row["weights"], row["runs_as"]] = row["layer"]
    return found, names


def compare(model, folder, *flags):
    (theirs, their_names), (ours, our_names) = layers_of(model), listed(folder, *flags)
    lines = [f"vLLM also has {count} of {their_names[key]}: {key}" for key, count in (theirs - ours).items()]
    lines += [f"shapes also has {count} of {our_names[key]}: {key}" for key, count in (ours - theirs).items()]
    assert not lines, "\n".join(lines)


def cases():
    for name in EXPECTED:
        for tp, ep in next((layouts for family, layouts in OTHER_LAYOUTS.items() if family in name), LAYOUTS):
            yield name, tp, ep


@pytest.mark.parametrize(("name", "tp", "ep"), list(cases()))
def test_a_published_config_has_vllms_layers(shared, name, tp, ep):
    config = read(shared, name)
    ep = ep if has_experts(config) else 1
    with engine_for(shared, name, config, tp=tp, enable_expert_parallel=ep > 1) as config:
        compare(skeleton(config), shared / name, "--tp", tp, "--ep", ep)


@pytest.mark.parametrize("style", [style for style, (_, settings) in checkpoints.STYLES.items() if settings])
@pytest.mark.parametrize("source", ["config", "headers"])
def test_each_tools_checkpoint_has_vllms_layers(tmp_path, style, source):
    checkpoints.qwen(tmp_path, style, 256)
    with engine(tmp_path, tp=2) as config:
        compare(skeleton(config), tmp_path / "config.json" if source == "config" else tmp_path, "--tp", 2)
