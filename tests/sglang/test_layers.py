"""Formats whose models need a GPU to be built, in one of SGLang's layers of experts, through its weight loader."""

import pytest
import torch

import checkpoints
from checkpoints import EXPERTS, HIDDEN
from plain_torch import Experts


def loaded_layer(experts, settings, kind=None, **options):
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    config = Fp8Config(is_checkpoint_fp8_serialized=True, **settings)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": experts.inter, "num_experts": EXPERTS, "top_k": 2}
    layer = (kind or FusedMoE)(
        **sizes, layer_id=0, params_dtype=torch.bfloat16, quant_config=config, prefix="e", **options
    )
    stored = {"weight": (experts.w1, experts.w2), "weight_scale_inv": (experts.w1_scale, experts.w2_scale)}
    for name, (w1, w2) in stored.items():
        for index in range(EXPERTS):
            for shard, tensor in zip(("w1", "w3", "w2"), (*w1[index].chunk(2), w2[index]), strict=True):
                parameter = getattr(layer, f"{'w2' if shard == 'w2' else 'w13'}_{name}")
                if experts.weights == "mxfp4":
                    tensor = tensor.view(torch.int8 if name == "weight" else torch.float8_e8m0fnu)
                parameter.weight_loader(parameter, tensor, name, shard, index)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def run(layer, x, gains, ids):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    return layer(x, StandardTopKOutput(gains, ids, None))


@pytest.mark.parametrize(("runner", "asked"), [("auto", ""), ("marlin", "bf16"), ("flashinfer_mxfp4", "")])
def test_deepseek_v4s_mxfp4_experts(ranks, tmp_path, runner, asked):
    checkpoints.qwen(tmp_path)
    experts = Experts("cpu", "mxfp4", EXPERTS, HIDDEN, 128)
    x, gains, ids = experts.inputs(7)
    settings = {"weight_block_size": [128, 128], "is_fp4_experts": True}

    def work(_):
        from sglang.srt.layers.moe import MoeRunnerBackend
        from sglang.srt.runtime_context import get_flags

        get_flags().moe.runner_backend = MoeRunnerBackend(runner)
        return run(loaded_layer(experts, settings, swiglu_limit=1.0), x, gains, ids)

    [out] = ranks(tmp_path, work, {"TILEHONE_SGLANG_ACTIVATIONS": asked})
    experts.check(out, x, gains, ids, asked or "mxfp8", limit=1.0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"activation": "gelu"}, {"activation": "gelu"}),
        ({"apply_router_weight_on_input": True}, {"early": True}),
        (
            {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 2.0, "gate_up_interleaved": False},
            {"activation": "swiglu", "limit": 2.0},
        ),
    ],
)
def test_mxfp8_experts_with_each_option(ranks, tmp_path, options, expected):
    checkpoints.qwen(tmp_path)
    experts = Experts("cpu", "mxfp8", EXPERTS, HIDDEN, 96)
    x, gains, ids = experts.inputs(7)
    [out] = ranks(tmp_path, lambda _: run(loaded_layer(experts, {"use_mxfp8": True}, **options), x, gains, ids))
    experts.check(out, x, gains, ids, **expected)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"gemm1_clamp_limit": 7.0}, "lacks the activation silu with these constants"),
        ({"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}, "gate and up rows alternate"),
        ({"no_combine": True, "inplace": False}, "sums its experts' results itself"),
    ],
)
def test_what_we_cannot_compute_is_left(ranks, tmp_path, options, reason):
    experts, _ = checkpoints.qwen(tmp_path)
    [given] = ranks(tmp_path, lambda _: loaded_layer(experts, {"weight_block_size": [128, 128]}, **options).tilehone)
    assert reason in given


def test_dummy_mxfp4_experts_load_whatever_their_scales(ranks, tmp_path):
    checkpoints.qwen(tmp_path)

    def work(_):
        from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
        from sglang.srt.layers.quantization.fp8 import Fp8Config
        from sglang.srt.model_loader.weight_utils import initialize_dummy_weights

        config = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128], is_fp4_experts=True)
        layer = FusedMoE(EXPERTS, HIDDEN, 128, layer_id=0, top_k=2, params_dtype=torch.bfloat16, quant_config=config)
        initialize_dummy_weights(layer)
        layer.quant_method.process_weights_after_loading(layer)
        return layer.tilehone.packed.weights

    assert ranks(tmp_path, work, load_format="dummy") == ["mxfp4"]
