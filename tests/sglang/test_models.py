"""Small checkpoints of real architectures, through SGLang's loader and its model classes."""

import pytest
import torch
from blocks import calls, run_block, sigmoid_routing, softmax_routing

import checkpoints
from checkpoints import EXPERTS, HIDDEN, ROUTED_SCALE
from plain_torch import MOE_LIMITS, assert_rows_close, tokens

PARALLEL = {"one rank": {}, "tensor parallel": {"tp_size": 2}, "expert parallel": {"tp_size": 2, "ep_size": 2}}
FUSED = {"enforce_shared_experts_fusion": True}


@pytest.mark.parametrize("style", ["fp8", "compressed-tensors fp8"])
def test_fp8_blocks(ranks, tmp_path, style):
    (experts, projection), x = checkpoints.qwen(tmp_path, style), tokens("cpu", 9, HIDDEN)

    def work(runner):
        projected = runner.model.model.layers[0].self_attn.o_proj(x)[0]
        return projected, calls(), run_block(runner, x)

    [(projected, count, block)] = ranks(tmp_path, work, {"TILEHONE_BF16_TOKENS": "0"})
    projection.check(projected, x)
    experts.check(block.out, x, *softmax_routing(block.logits))
    assert count == 1 and block.calls == 1


@pytest.mark.parametrize("parallel", ["one rank", "tensor parallel"])
def test_deepseek_with_its_shared_expert_fused(ranks, tmp_path, parallel):
    # Each rank's one head must fill whole blocks.
    (experts, _), x = checkpoints.deepseek(tmp_path, rope=128), tokens("cpu", 9, HIDDEN)

    def work(runner):
        return run_block(runner, x), runner.model.model.layers[0].mlp.experts.tilehone.packed

    for block, packed in ranks(tmp_path, work, **FUSED, **PARALLEL[parallel]):
        assert packed.experts == EXPERTS + 1
        gains, ids = sigmoid_routing(block.logits)
        gains, ids = torch.cat([gains, torch.ones(9, 1)], 1), torch.cat([ids, torch.full((9, 1), EXPERTS)], 1)
        experts.check(block.out, x, gains, ids)


@pytest.mark.parametrize("parallel", ["one rank", "expert parallel"])
def test_deepseek_with_its_shared_expert_as_linear_layers(ranks, tmp_path, parallel):
    (experts, _), x = checkpoints.deepseek(tmp_path, rope=128), tokens("cpu", 9, HIDDEN)
    arguments = {"disable_shared_experts_fusion": True} | PARALLEL[parallel]
    for block in ranks(tmp_path, lambda runner: run_block(runner, x), **arguments):
        routed = experts.reference(x, *sigmoid_routing(block.logits), "fp8")
        shared = experts.reference(x, torch.ones(9, 1), torch.full((9, 1), EXPERTS), "fp8")
        # SGLang rounds the shared expert's gate and up to bf16, which moves some of the FP8 roundings after them.
        assert_rows_close(block.out, routed + shared, 2 * MOE_LIMITS["fp8"])
        assert block.calls >= 3


def test_on_cuda_the_experts_apply_the_routed_scaling_factor(ranks, tmp_path):
    experts, _ = checkpoints.deepseek(tmp_path)
    x, gains, ids = experts.inputs(5, experts=EXPERTS)

    def work(runner):
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        return runner.model.model.layers[0].mlp.experts(x, StandardTopKOutput(gains, ids, None))

    def as_on_cuda():
        from tilehone.sglang import _experts

        _experts._EXPERTS_APPLY_THE_FACTOR = True

    [out] = ranks(tmp_path, work, before=as_on_cuda)
    experts.check(out, x, gains * ROUTED_SCALE, ids)


@pytest.mark.parametrize(
    ("parallel", "runner"),
    [("one rank", "triton_kernel"), ("one rank", "marlin"), ("tensor parallel", "auto"), ("expert parallel", "auto")],
)
def test_gpt_oss_whichever_runner_sglang_chose(ranks, tmp_path, parallel, runner):
    experts, x = checkpoints.gpt_oss(tmp_path, inter=160), tokens("cpu", 9, HIDDEN)

    def work(loaded):
        block = loaded.model.model.layers[0].mlp
        return run_block(loaded, x), block.experts.tilehone.packed.inter_dim, block.topk.topk_config.output_format.name

    arguments = {"moe_runner_backend": runner, "attention_backend": "triton"} | PARALLEL[parallel]
    for block, width, routing in ranks(tmp_path, work, **arguments):
        experts.check(block.out, x, *softmax_routing(block.logits), "bf16", activation="swiglu")
        assert width == (96 if parallel == "tensor parallel" else 160)
        assert routing == ("STANDARD" if parallel == "expert parallel" else "BYPASSED")


def test_a_linear_layer_compiles_into_one_graph(ranks, tmp_path):
    (_, projection), x = checkpoints.qwen(tmp_path), tokens("cpu", 9, HIDDEN)

    def work(runner):
        torch.compiler.set_stance("default")
        layer = runner.model.model.layers[0].self_attn.o_proj
        return torch.compile(lambda x: layer.quant_method.apply(layer, x), fullgraph=True, backend="eager")(x), calls()

    [(out, count)] = ranks(tmp_path, work)
    projection.check(out, x)
    assert count == 1
