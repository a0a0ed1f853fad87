"""Small random checkpoints of real architectures, on disk as each quantising tool writes them."""

import json
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import save_file

import tool_layouts
from plain_torch import Experts, Linear, dequantize

HIDDEN, HEAD, EXPERTS, VOCABULARY = 256, 128, 4, 128
RANK, ROPE, ROUTED_SCALE = 128, 64, 2.5
SIZES = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1024,
    "dtype": "bfloat16",
}
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8_BLOCKS["modules_to_not_convert"] = ["lm_head", "model.layers.0.mlp.gate"]


def compressed_tensors(form, weights, activations, ignore):
    common = {"type": "float", "symmetric": True}
    activations = activations and common | activations | {"dynamic": True}
    group = {"targets": ["Linear"], "weights": common | weights, "input_activations": activations}
    ignore = ["lm_head", "re:.*mlp.gate$", *ignore]
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"all": group}, "ignore": ignore}


def quark(weights, activations, exclude):
    scheme = {
        "weight": weights | {"is_dynamic": False},
        "input_tensors": activations and activations | {"is_dynamic": True},
    }
    return {
        "quant_method": "quark",
        "global_quant_config": scheme,
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": ["lm_head", "re:.*mlp.gate$", *exclude],
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    }


def _styles():
    def ct_mx(bits):
        return {"num_bits": bits, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}

    def quark_mx(dtype):
        return {"dtype": dtype, "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "ch_axis": -1}

    ct_blocks = {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
    ct_groups = {"num_bits": 8, "strategy": "group", "group_size": 128}
    quark_blocks = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128], "symmetric": True}
    quark_groups = {"dtype": "fp8_e4m3", "qscheme": "per_group", "group_size": 128, "symmetric": True}
    attention, mxfp4 = ["re:.*self_attn.*"], "mxfp4-pack-quantized"
    modelopt = {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": ["lm_head", "*mlp.gate", "*self_attn*"]}
    return {
        "fp8": ("fp8", FP8_BLOCKS),
        "compressed-tensors fp8": ("fp8", compressed_tensors("float-quantized", ct_blocks, ct_groups, [])),
        "compressed-tensors mxfp4": ("mxfp4", compressed_tensors(mxfp4, ct_mx(4), ct_mx(4), attention)),
        "compressed-tensors mxfp4a16": ("mxfp4", compressed_tensors(mxfp4, ct_mx(4), None, attention)),
        "compressed-tensors mxfp8": ("mxfp8", compressed_tensors("mxfp8-quantized", ct_mx(8), ct_mx(8), attention)),
        "quark fp8": ("fp8", quark(quark_blocks, quark_groups, [])),
        "quark mxfp4": ("mxfp4", quark(quark_mx("fp4"), quark_mx("fp4"), attention)),
        "quark mxfp4a16": ("mxfp4", quark(quark_mx("fp4"), None, attention)),
        "quark mxfp8": ("mxfp8", quark(quark_mx("fp8_e4m3"), quark_mx("fp8_e4m3"), attention)),
        "modelopt mxfp8": ("mxfp8", modelopt),
        "unquantised fp8": ("fp8", None),
        "unquantised mxfp8": ("mxfp8", None),
        "unquantised mxfp4": ("mxfp4", None),
    }


STYLES = _styles()
"""Each style's format of experts, and its `quantization_config`. Unquantised ones hold its values in bf16."""


class Layout(NamedTuple):
    """A way to store a checkpoint. `experts` and `linear` make matrices, as the functions of `tool_layouts` do."""

    weights: str
    """The experts' format, by tilehone's name."""
    quantization: dict | None
    experts: object
    linear: object = tool_layouts.bf16
    linear_weights: str = "bf16"


def _layouts():
    others = ["re:.*self_attn.*", "re:.*shared_experts.*"]

    def int4(tool, quantization, group, is_symmetric):
        matrix = partial(tool_layouts.int4, tool=tool, group=group, is_symmetric=is_symmetric)
        return Layout("int4", quantization, matrix)

    def ct_int4(group, is_symmetric):
        weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group, "symmetric": is_symmetric}
        quantization = compressed_tensors("pack-quantized", weights, None, others)
        return int4("compressed-tensors", quantization, group, is_symmetric)

    def fp8(quantization, scale_shape, is_static=False):
        matrix = partial(tool_layouts.fp8, scale_shape=scale_shape, is_static=is_static)
        return Layout("fp8_channel", quantization, matrix, matrix, "fp8_channel")

    def ct_fp8(scale_shape):
        strategies = (scale_shape, "token" if scale_shape == "channel" else "tensor")
        weights, tokens = ({"num_bits": 8, "strategy": strategy} for strategy in strategies)
        return fp8(compressed_tensors("float-quantized", weights, tokens, []), scale_shape)

    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    awq["modules_to_not_convert"] = ["self_attn", "shared_experts", "layers.0.mlp.gate"]
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
    gptq["dynamic"] = {"-:.*self_attn.*": {}, "-:.*shared_experts.*": {}, "-:.*mlp\\.gate$": {}}
    modelopt = {"quant_method": "modelopt", "ignore": ["lm_head", "*mlp.gate"]}
    modelopt_nvfp4 = modelopt | {"quant_algo": "NVFP4", "group_size": 16}
    modelopt_nvfp4["ignore"] = [*modelopt["ignore"], "*self_attn*", "*shared_experts*"]
    sixteens = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    ct_nvfp4 = compressed_tensors("nvfp4-pack-quantized", sixteens, sixteens, others)
    ct_nvfp4["config_groups"]["all"]["input_activations"]["dynamic"] = "local"
    per_tensor = {"quant_method": "fp8", "ignored_layers": FP8_BLOCKS["modules_to_not_convert"]}
    thirty_twos = {"num_bits": 8, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    ct_mxfp8 = compressed_tensors("mxfp8-quantized", thirty_twos, thirty_twos, [])
    mxfp8 = partial(tool_layouts.fp8_with_e8m0, rows=1, name="weight_scale")
    return {
        "compressed-tensors int4": ct_int4(32, True),
        "compressed-tensors int4 with zero points": ct_int4(64, False),
        "awq": int4("awq", awq, 128, False),
        "gptq": int4("gptq", gptq, 64, True),
        "modelopt nvfp4": Layout("nvfp4", modelopt_nvfp4, partial(tool_layouts.nvfp4, tool="modelopt")),
        "compressed-tensors nvfp4": Layout("nvfp4", ct_nvfp4, partial(tool_layouts.nvfp4, tool="compressed-tensors")),
        "compressed-tensors fp8 per channel": ct_fp8("channel"),
        "compressed-tensors fp8 per tensor": ct_fp8("tensor"),
        "fp8 per tensor": fp8(per_tensor | {"activation_scheme": "dynamic"}, "tensor"),
        "modelopt fp8 per tensor": fp8(modelopt | {"quant_algo": "FP8"}, "tensor", is_static=True),
        "compressed-tensors mxfp8 throughout": Layout("mxfp8", ct_mxfp8, mxfp8, mxfp8, "mxfp8"),
        "modelopt mxfp8 throughout": Layout("mxfp8", modelopt | {"quant_algo": "MXFP8"}, mxfp8, mxfp8, "mxfp8"),
        "bf16": Layout("bf16", None, tool_layouts.bf16),
    }


LAYOUTS = _layouts()
"""What `qwen_in` and `deepseek_in` write. Kimi K2.5 is `deepseek_in` with "compressed-tensors int4"."""


def _save(folder, config, tensors):
    shapes = {"model.embed_tokens": (VOCABULARY, HIDDEN), "lm_head": (VOCABULARY, HIDDEN)}
    tensors |= {f"{name}.weight": torch.randn(shape).bfloat16() / 4 for name, shape in shapes.items()}
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{norm}.weight"] = torch.ones(HIDDEN).bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SIZES | config))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def qwen(folder, style="fp8", inter=128):
    """Writes a Qwen3 MoE of one layer. Returns its experts and its `o_proj`, to compare with."""
    weights, quantization = STYLES[style]
    experts, tensors = Experts("cpu", weights, EXPERTS, HIDDEN, inter), {}
    is_packed = style.startswith("compressed-tensors mxfp4")

    def add(name, codes, scales, values, is_quantised):
        name = f"model.layers.0.{name}"
        if not is_quantised:
            tensors[f"{name}.weight"] = values.bfloat16()
            return
        tensors[f"{name}.{'weight_packed' if is_packed else 'weight'}"] = codes
        tensors[f"{name}.{'weight_scale_inv' if style == 'fp8' else 'weight_scale'}"] = scales

    for index in range(EXPERTS):
        halves = zip(*(t[index].chunk(2) for t in (experts.w1, experts.w1_scale, experts.gate_up)), strict=True)
        down = (experts.w2[index], experts.w2_scale[index], experts.down[index])
        for name, parts in zip(("gate", "up", "down"), (*halves, down), strict=True):
            add(f"mlp.experts.{index}.{name}_proj", *parts, quantization)
    for name in "qkvo":
        layer = Linear("cpu", HIDDEN, HIDDEN)
        values = dequantize(layer.w, layer.w_scale, "fp8_128x128")
        add(f"self_attn.{name}_proj", layer.w, layer.w_scale, values, quantization and weights == "fp8")
    _save_qwen(folder, inter, quantization, tensors)
    return experts, layer


def _save_qwen(folder, inter, quantization, tensors):
    tensors["model.layers.0.mlp.gate.weight"] = torch.randn(EXPERTS, HIDDEN).bfloat16() / 16
    tensors |= {f"model.layers.0.self_attn.{name}_norm.weight": torch.ones(HEAD).bfloat16() for name in "qk"}
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "head_dim": HEAD}
    config |= {"num_experts": EXPERTS, "moe_intermediate_size": inter, "norm_topk_prob": True}
    _save(folder, config | ({"quantization_config": quantization} if quantization else {}), tensors)


def _layer_in(layout, inter, linear_sizes):
    """One layer's tensors, its routed experts, and the f32 values of its linear layers by their names."""
    experts = tool_layouts.StoredExperts("cpu", layout.weights, EXPERTS, HIDDEN, inter, matrix=layout.experts)
    stored, values = {}, {}
    for index, expert in enumerate(experts.stored):
        stored |= {f"mlp.experts.{index}.{name}_proj": tensors for name, tensors in expert.items()}
    for name, (n, k) in linear_sizes.items():
        stored[name], values[name] = layout.linear(n, k)
    tensors = {f"{name}.{ending}": tensor for name, parts in stored.items() for ending, tensor in parts.items()}
    return tensors, experts, values


def qwen_in(folder, layout, inter=128):
    """Writes a Qwen3 MoE of one layer in a `Layout`. Returns its experts, and its linear layers' values by name."""
    sizes = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
    tensors, experts, values = _layer_in(layout, inter, sizes)
    _save_qwen(folder, inter, layout.quantization, {f"model.layers.0.{name}": t for name, t in tensors.items()})
    return experts, values


def _latent_attention(rope):
    return {
        "self_attn.q_a_proj": (RANK, HIDDEN),
        "self_attn.q_b_proj": (2 * (HEAD + rope), RANK),
        "self_attn.kv_a_proj_with_mqa": (RANK + rope, HIDDEN),
        "self_attn.kv_b_proj": (4 * HEAD, RANK),
        "self_attn.o_proj": (HIDDEN, 2 * HEAD),
    }


def deepseek_in(folder, layout, inter=128):
    """As `qwen_in`, for a DeepSeek-V3, whose shared expert is among the linear layers."""
    shared = {"gate": (inter, HIDDEN), "up": (inter, HIDDEN), "down": (HIDDEN, inter)}
    sizes = _latent_attention(ROPE) | {f"mlp.shared_experts.{name}_proj": shape for name, shape in shared.items()}
    tensors, experts, values = _layer_in(layout, inter, sizes)
    _save_deepseek(folder, inter, layout.quantization, tensors)
    return experts, values


def deepseek(folder, inter=256, rope=ROPE):
    """Writes a DeepSeek-V3 of one layer. Returns its experts, of which the last is the shared one, and its `o_proj`."""
    experts, tensors = Experts("cpu", "fp8", EXPERTS + 1, HIDDEN, inter), {}
    for index, name in enumerate([*(f"experts.{index}" for index in range(EXPERTS)), "shared_experts"]):
        for suffix, first, down in (("", experts.w1, experts.w2), ("_scale_inv", experts.w1_scale, experts.w2_scale)):
            parts = zip(("gate", "up", "down"), (*first[index].chunk(2), down[index]), strict=True)
            tensors |= {f"mlp.{name}.{part}_proj.weight{suffix}": tensor for part, tensor in parts}
    for name, (n, k) in _latent_attention(rope).items():
        layer = Linear("cpu", n, k)
        tensors |= {f"{name}.weight": layer.w, f"{name}.weight_scale_inv": layer.w_scale}
    _save_deepseek(folder, inter, FP8_BLOCKS, tensors, rope)
    return experts, layer


def _save_deepseek(folder, inter, quantization, tensors, rope=ROPE):
    tensors |= {f"self_attn.{name}_a_layernorm.weight": torch.ones(RANK).bfloat16() for name in ("q", "kv")}
    tensors["mlp.gate.weight"] = torch.randn(EXPERTS, HIDDEN).bfloat16() / 16
    tensors["mlp.gate.e_score_correction_bias"] = torch.zeros(EXPERTS)
    config = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "first_k_dense_replace": 0}
    config |= {"q_lora_rank": RANK, "kv_lora_rank": RANK, "qk_rope_head_dim": rope}
    config |= {"qk_nope_head_dim": HEAD, "v_head_dim": HEAD, "n_routed_experts": EXPERTS, "n_shared_experts": 1}
    config |= {"moe_intermediate_size": inter, "moe_layer_freq": 1, "n_group": 1, "topk_group": 1}
    config |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "routed_scaling_factor": ROUTED_SCALE}
    config["rope_scaling"] = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}
    config |= {"quantization_config": quantization} if quantization else {}
    _save(folder, config, {f"model.layers.0.{name}": tensor for name, tensor in tensors.items()})


def gpt_oss(folder, inter=96):
    """Writes a gpt-oss of one layer, whose experts alternate gate and up rows and have biases. Returns the experts."""
    experts = Experts("cpu", "mxfp4", EXPERTS, HIDDEN, inter, biased=True)
    experts.bias1, experts.bias2 = experts.bias1.mul(4).bfloat16().float(), experts.bias2.bfloat16().float()

    def alternating(rows):
        return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)

    tensors = {}
    first = [alternating(tensor) for tensor in (experts.w1, experts.w1_scale, experts.bias1)]
    for name, (codes, scales, bias) in {
        "gate_up": first,
        "down": (experts.w2, experts.w2_scale, experts.bias2),
    }.items():
        parts = {"blocks": codes.unflatten(-1, (-1, 16)), "scales": scales, "bias": bias.bfloat16()}
        tensors |= {f"mlp.experts.{name}_proj_{part}": tensor for part, tensor in parts.items()}
    sizes = {f"self_attn.{name}_proj": (HEAD, HIDDEN) for name in "qkv"}
    for name, shape in (sizes | {"self_attn.o_proj": (HIDDEN, HEAD), "mlp.router": (EXPERTS, HIDDEN)}).items():
        tensors |= {
            f"{name}.weight": torch.randn(shape).bfloat16() / 16,
            f"{name}.bias": torch.zeros(shape[0]).bfloat16(),
        }
    tensors["self_attn.sinks"] = torch.zeros(2).bfloat16()
    config = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "head_dim": HEAD // 2}
    config |= {"num_local_experts": EXPERTS, "intermediate_size": inter, "layer_types": ["full_attention"]}
    config |= {"swiglu_limit": 7.0, "quantization_config": {"quant_method": "mxfp4"}}
    _save(folder, config, {f"model.layers.0.{name}": tensor for name, tensor in tensors.items()})
    return experts
