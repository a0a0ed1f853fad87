"""INT4, NVFP4, per-channel FP8 and unquantised experts, from each tool's checkpoint through vLLM's loader."""

import copy

import pytest
import torch
import torch.nn.functional as F
from layers import check_experts, run_experts, runner_of
from real_models import engine, load, skeleton
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.activation import SituAndMul
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

import checkpoints
from plain_torch import MOE_LIMITS, assert_rows_close
from tilehone.vllm._layers import reason_left

ACTIVATIONS = {"int4": "bf16", "nvfp4": "bf16", "bf16": "bf16", "fp8_channel": "fp8", "mxfp8": "mxfp8"}
KIMI = checkpoints.LAYOUTS["compressed-tensors int4"]


@pytest.fixture(autouse=True)
def unquantised_experts_too(monkeypatch):
    monkeypatch.setenv("TILEHONE_BF16_EXPERTS", "1")


@pytest.mark.parametrize("ranks", ["one", "tensor parallel", "expert parallel"])
@pytest.mark.parametrize("name", checkpoints.LAYOUTS)
def test_each_layouts_experts_give_the_stored_weights_result(tmp_path, log, name, ranks):
    want, _ = checkpoints.qwen_in(tmp_path, checkpoints.LAYOUTS[name], inter=256)
    inputs, total, tp = want.inputs(9), 0, 1 if ranks == "one" else 2
    for rank in range(tp):
        with engine(tmp_path, tp=tp, rank=rank, enable_expert_parallel=ranks == "expert parallel") as config:
            model = load(config)
            total += run_experts(config, model, *inputs).float()
    check_experts(total, want, inputs, ACTIVATIONS[want.weights])
    assert any(line.startswith(f"tilehone runs the {want.weights.upper()} experts") for line in log), log
    held = {part.untyped_storage().data_ptr(): part for part in runner_of(model).routed_experts.parameters()}
    assert sum(part.untyped_storage().nbytes() for part in held.values()) <= 1.05 * want.nbytes / tp


@pytest.mark.parametrize("name", ["awq", "gptq"])
def test_a_width_that_marlin_lacks_is_taken_too(tmp_path, name):
    want, _ = checkpoints.qwen_in(tmp_path, checkpoints.LAYOUTS[name], inter=384)
    # Four ranks need four heads of attention.
    stored = load_file(tmp_path / "model.safetensors")
    narrowed = {
        name: part[:64].clone() for name, part in stored.items() if name.endswith(("q_norm.weight", "k_norm.weight"))
    }
    save_file(stored | narrowed, tmp_path / "model.safetensors")
    inputs, total = want.inputs(9), 0
    for rank in range(4):
        with engine(tmp_path, tp=4, rank=rank, hf_overrides={"num_attention_heads": 4, "head_dim": 64}) as config:
            model = load(config)
            total += run_experts(config, model, *inputs).float()
    assert type(runner_of(model).routed_experts.quant_method).__name__ == "MoeWNA16Method"
    check_experts(total, want, inputs, "bf16")


def test_unquantised_experts_are_left_unless_asked_for(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEHONE_BF16_EXPERTS")
    checkpoints.qwen_in(tmp_path, checkpoints.LAYOUTS["bf16"])
    with engine(tmp_path) as config:
        assert "TILEHONE_BF16_EXPERTS=1" in reason_left(runner_of(skeleton(config)).routed_experts)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [({"num_bits": 8}, "8 bits"), ({"actorder": "weight"}, None)],
)
def test_integer_weights_that_no_kernel_runs_are_declined_by_name(tmp_path, setting, reason):
    quantization = copy.deepcopy(KIMI.quantization)
    quantization["config_groups"]["all"]["weights"] |= setting
    checkpoints.qwen_in(tmp_path, KIMI._replace(quantization=quantization))
    with engine(tmp_path) as config:
        found = reason_left(runner_of(skeleton(config)).routed_experts)
    assert reason in found if reason else found is None


@pytest.mark.parametrize(("beta", "linear_beta"), [(None, None), (0.5, 0.75), (0.5, None)])
def test_tanh_gelu_and_situ_are_vllms(tmp_path, monkeypatch, beta, linear_beta):
    finish = FusedMoEConfig.__post_init__

    def with_activation(config):
        finish(config)
        config.activation = MoEActivation.SITU if beta else MoEActivation.GELU_TANH
        config.activation_situ_beta, config.activation_situ_linear_beta = beta, linear_beta

    monkeypatch.setattr(FusedMoEConfig, "__post_init__", with_activation)
    experts, _ = checkpoints.qwen_in(tmp_path, KIMI)
    x, gains, ids = inputs = experts.inputs(9)
    with engine(tmp_path) as config:
        got = run_experts(config, load(config), *inputs)
        z = torch.einsum("mh,mkih->mki", x.float(), experts.gate_up[ids])
        gate, up = z.chunk(2, -1)
        h = SituAndMul(beta, linear_beta).forward_native(z) if beta else F.gelu(gate, approximate="tanh") * up
    assert_rows_close(got, torch.einsum("mki,mkhi,mk->mh", h, experts.down[ids], gains), MOE_LIMITS["bf16"])
