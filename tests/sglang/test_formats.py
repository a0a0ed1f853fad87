"""INT4, NVFP4, per-channel FP8, MXFP8 and 16-bit layers, from each tool's checkpoint through SGLang's loader."""

import pytest
import torch
from blocks import calls, run_block, sigmoid_routing, softmax_routing

import checkpoints
from checkpoints import HIDDEN, LAYOUTS
from plain_torch import GEMM_LIMIT, MOE_LIMITS, assert_rows_close, tokens

ACTIVATIONS = {"int4": "bf16", "nvfp4": "bf16", "bf16": "bf16", "fp8_channel": "fp8", "mxfp8": "mxfp8"}
# SGLang cannot load the first of these, and loads the others only on Blackwell.
UNLOADABLE = ("int4 with zero points", "compressed-tensors nvfp4", "mxfp8")
NAMES = [name for name in LAYOUTS if not any(words in name for words in UNLOADABLE)]
KIMI = LAYOUTS["compressed-tensors int4"]


def as_on_hopper():
    import no_gpu

    no_gpu.offer_hoppers_formats()


@pytest.mark.parametrize("name", NAMES)
def test_each_layout_gives_the_stored_weights_result(ranks, tmp_path, name):
    layout, x = LAYOUTS[name], tokens("cpu", 9, HIDDEN)
    experts, values = checkpoints.qwen_in(tmp_path, layout, inter=256)
    # A scale for each token leaves these as they are.
    x = (x.float() * 100).to(torch.float8_e4m3fn).bfloat16().index_fill(1, torch.tensor(0), 448) / 128

    def work(runner):
        layer = runner.model.model.layers[0]
        formats = layer.self_attn.o_proj.tilehone.weights, layer.mlp.experts.tilehone.packed.weights
        return layer.self_attn.o_proj(x)[0], calls(), run_block(runner, x), formats

    [(projected, count, block, formats)] = ranks(tmp_path, work, {"TILEHONE_BF16_EXPERTS": "1"}, as_on_hopper)
    assert (count, block.calls, formats) == (1, 2, (layout.linear_weights, layout.weights))
    assert_rows_close(projected, x.float() @ values["self_attn.o_proj"].T, GEMM_LIMIT)
    activations = ACTIVATIONS[layout.weights]
    assert_rows_close(
        block.out, experts.reference(x, *softmax_routing(block.logits), activations), MOE_LIMITS[activations]
    )


def test_kimis_experts_on_two_ranks_sum_to_the_whole(ranks, tmp_path):
    (experts, values), x = checkpoints.deepseek_in(tmp_path, KIMI, inter=256), tokens("cpu", 9, HIDDEN)
    gate, up, down = (values[f"mlp.shared_experts.{name}_proj"] for name in ("gate", "up", "down"))
    shared = (torch.nn.functional.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T
    for block in ranks(tmp_path, lambda runner: run_block(runner, x), before=as_on_hopper, tp_size=2):
        assert_rows_close(block.out, experts.reference(x, *sigmoid_routing(block.logits), "bf16") + shared, 0.01)
        assert block.calls == 3


@pytest.mark.parametrize(("count", "ours"), [(64, 1), (65, 0)])
def test_the_output_layer_is_ours_for_few_tokens(ranks, tmp_path, count, ours):
    checkpoints.qwen(tmp_path)
    x = tokens("cpu", count, HIDDEN)

    def work(runner):
        head = runner.model.lm_head
        return runner.model.logits_processor._compute_lm_head(x, head), calls(), head.weight.data

    [(logits, made, weight)] = ranks(tmp_path, work)
    assert made == ours
    assert_rows_close(logits, x.float() @ weight.float().T, GEMM_LIMIT)


@pytest.mark.parametrize("model", ["qwen", "kimi"])
def test_experts_route_for_themselves_as_sglangs_top_k_would(ranks, tmp_path, model):
    (checkpoints.qwen_in if model == "qwen" else checkpoints.deepseek_in)(tmp_path, KIMI)
    x, logits = tokens("cpu", 9, HIDDEN), torch.randn(9, checkpoints.EXPERTS)

    def before():
        from tilehone.sglang import _experts

        as_on_hopper()
        _experts._EXPERTS_APPLY_THE_FACTOR = True

    def work(runner):
        block = runner.model.model.layers[0].mlp
        if model == "kimi":
            block.gate.e_score_correction_bias.normal_(std=0.3)
        # On CUDA the top-k passes its logits on, and elsewhere it always chooses.
        passed, chosen = block.topk.forward_cuda(x, logits), block.topk.forward_native(x, logits)
        return type(passed).__name__, block.experts(x, passed), block.experts(x, chosen), calls()

    [(form, got, want, count)] = ranks(tmp_path, work, before=before)
    assert (form, count) == ("BypassedTopKOutput", 2)
    assert_rows_close(got, want, GEMM_LIMIT)
