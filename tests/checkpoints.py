"""Small random checkpoints of real architectures, on disk as each quantising tool writes them."""

import json

import torch
from safetensors.torch import save_file

from plain_torch import Experts, Linear, dequantize

HIDDEN, HEAD, EXPERTS, VOCABULARY = 256, 128, 4, 128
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
    tensors["model.layers.0.mlp.gate.weight"] = torch.randn(EXPERTS, HIDDEN).bfloat16() / 16
    tensors |= {f"model.layers.0.self_attn.{name}_norm.weight": torch.ones(HEAD).bfloat16() for name in "qk"}
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "head_dim": HEAD}
    config |= {"num_experts": EXPERTS, "moe_intermediate_size": inter, "norm_topk_prob": True}
    _save(folder, config | ({"quantization_config": quantization} if quantization else {}), tensors)
    return experts, layer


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
    config["quantization_config"] = {"quant_method": "mxfp4"}
    _save(folder, config, {f"model.layers.0.{name}": tensor for name, tensor in tensors.items()})
    return experts
