"""The activation of a dense MLP runs inside its down projection."""

import json

import pytest
import torch
from layers import calls
from real_models import engine, load, without_a_checkpoint
from test_linear_formats import QUANTISED, named

import checkpoints
from plain_torch import FP8, GEMM_LIMIT, assert_rows_close, tokens
from tilehone.vllm._mlps import _MLPS

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "vocab_size": 512, "dtype": "bfloat16"}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 512}
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELS = {
    "DeepseekV2MLP": ("DeepseekV3", "deepseek_v3", {"first_k_dense_replace": 1}),
    "Glm4MoeMLP": (
        "Glm4Moe",
        "glm4_moe",
        {"head_dim": 128, "num_hidden_layers": 2, "n_routed_experts": 8, "first_k_dense_replace": 1},
    ),
    "LlamaMLP": ("Llama", "llama", {}),
    "Qwen2MLP": ("Qwen2", "qwen2", {}),
    "Qwen2MoeMLP": ("Qwen2Moe", "qwen2_moe", {"mlp_only_layers": [0]}),
    "Qwen3MLP": ("Qwen3", "qwen3", {}),
    "Qwen3MoeMLP": ("Qwen3Moe", "qwen3_moe", {"mlp_only_layers": [0], "num_hidden_layers": 2, "num_experts": 8}),
}


def write_config(folder, name, quantization=FP8_BLOCKS):
    architecture, model_type, more = MODELS[name]
    config = {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type, **SIZES, **more}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def result_of(output):
    """The layers of models from Transformers give no bias beside it."""
    return output[0] if isinstance(output, tuple) else output


def has_vllms_activation(mlp):
    return any(type(module).__name__ == "SiluAndMul" for module in mlp.modules())


def check_folded(mlp):
    """The down projection still takes activated tokens, so it can give the reference."""
    assert not has_vllms_activation(mlp)
    for count, run in ((3, mlp), (70, torch.compile(mlp, backend="aot_eager", fullgraph=True))):
        x = tokens("cpu", count, 256)
        gate, up = result_of(mlp.gate_up_proj(x)).float().chunk(2, -1)
        want = result_of(mlp.down_proj((torch.nn.functional.silu(gate) * up).bfloat16()))
        with calls(2), torch.compiler.set_stance("default"):
            assert_rows_close(run(x), want.float(), GEMM_LIMIT)
    torch.compiler.reset()


@pytest.mark.parametrize("name", _MLPS)
def test_each_class_keeps_its_result(tmp_path, name):
    write_config(tmp_path, name)
    with engine(tmp_path) as config:
        mlp = named(without_a_checkpoint(config), "layers.0.mlp")
        assert type(mlp).__name__ == name
        for layer in (mlp.gate_up_proj, mlp.down_proj):
            layer.weight.copy_(torch.randn(layer.weight.shape).to(FP8))
            layer.weight_scale_inv.uniform_(0.05, 0.1)
        check_folded(mlp)


@pytest.mark.parametrize("name", QUANTISED)
def test_a_shared_expert_with_other_scales_keeps_its_result(tmp_path, name):
    checkpoints.deepseek_in(tmp_path, checkpoints.LAYOUTS[name])
    with engine(tmp_path) as config:
        check_folded(named(load(config), "mlp.shared_experts"))


@pytest.mark.parametrize(("quantization", "arguments"), [(None, {}), (FP8_BLOCKS, {"enable_lora": True})])
def test_16_bit_layers_and_those_with_adapters_keep_vllms_activation(tmp_path, quantization, arguments):
    write_config(tmp_path, "LlamaMLP", quantization)
    with engine(tmp_path, **arguments) as config:
        assert has_vllms_activation(named(without_a_checkpoint(config), "layers.0.mlp"))
