"""Checkpoints on disk, through vLLM's own loader and model classes."""

import pytest
import torch
from layers import calls, check_experts, run_experts, runner_of
from real_models import engine, load

import checkpoints
import tilehone
from plain_torch import GEMM_LIMIT, assert_rows_close, dequantize, rounded, rounded_with_ue8m0, same_bits, tokens

QUANTISED = [style for style, (_, quantization) in checkpoints.STYLES.items() if quantization]


def activations_of(style):
    if style.endswith("a16"):
        return "bf16"
    return "fp8" if style.split()[-1] == "fp8" else "mxfp8"


@pytest.mark.parametrize("style", QUANTISED)
def test_each_tools_checkpoint_runs_on_tilehone(tmp_path, log, style):
    want, projection = checkpoints.qwen(tmp_path, style)
    inputs, activations = want.inputs(9), activations_of(style)
    with engine(tmp_path) as config:
        model = load(config)
        check_experts(run_experts(config, model, *inputs), want, inputs, activations)
        if want.weights == "fp8":
            with calls(1):
                got = model.model.layers[0].self_attn.o_proj(inputs[0])[0]
            projection.check(got, inputs[0])
            assert "tilehone runs the FP8 linear layers with N=256, K=256" in log
    sizes = "model_dim=256, inter_dim=128, expert=4"
    assert f"tilehone runs the {want.weights.upper()} experts with {sizes}, on {activations} activations" in log


@pytest.mark.parametrize(("weights", "method"), [("fp8", "fp8_per_block"), ("mxfp8", "mxfp8"), ("mxfp4", "mxfp4")])
def test_experts_that_vllm_quantises_while_loading_run_on_tilehone(tmp_path, monkeypatch, weights, method):
    from vllm.model_executor.layers.quantization.online import mxfp4

    # vLLM's MXFP4 quantiser needs a GPU.
    monkeypatch.setattr(mxfp4, "_quantize_mxfp4_moe_weight", lambda w: tilehone.quantize(w, "mxfp4"))
    want, _ = checkpoints.qwen(tmp_path, f"unquantised {weights}")
    inputs = want.inputs(9)
    with engine(tmp_path, quantization="online", quantization_config={"moe": method}) as config:
        got = run_experts(config, load(config), *inputs)
    check_experts(got, want, inputs, activations_of(f"unquantised {weights}"))


def test_linear_layers_that_vllm_quantises_while_loading_run_on_tilehone(tmp_path):
    _, want = checkpoints.qwen(tmp_path, "unquantised fp8")
    x = tokens("cpu", 5, 256)
    with engine(tmp_path, quantization="fp8_per_block") as config:
        layer = load(config).model.layers[0].self_attn.o_proj
        with calls(1):
            got = layer(x)[0]
    # Going through bf16 changes each block's scale a little.
    assert_rows_close(got, rounded(x, "fp8") @ dequantize(want.w, want.w_scale, "fp8_128x128").t(), 3 * GEMM_LIMIT)


@pytest.mark.parametrize(("asked", "activations"), [("", "bf16"), ("MXFP8", "mxfp8")])
def test_gpt_oss_keeps_16_bit_tokens_unless_asked(tmp_path, monkeypatch, asked, activations):
    monkeypatch.setenv("TILEHONE_VLLM_ACTIVATIONS", asked)
    want = checkpoints.gpt_oss(tmp_path)
    inputs = want.inputs(9)
    with engine(tmp_path) as config:
        model = load(config)
        got = run_experts(config, model, *inputs)
    assert type(runner_of(model).routed_experts).__name__ == "GptOssRoutedExperts"
    check_experts(got, want, inputs, activations, activation="swiglu")


def test_a_linear_layer_keeps_its_weights_and_compiles_to_one_graph(tmp_path):
    _, want = checkpoints.qwen(tmp_path)
    first, second = tokens("cpu", 5, 256), tokens("cpu", 8, 256)
    with engine(tmp_path) as config, torch.compiler.set_stance("default"):
        layer = load(config).model.layers[0].self_attn.o_proj
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        torch._dynamo.mark_dynamic(first, 0)
        got = [compiled(first)[0]]
        with torch.compiler.set_stance("fail_on_recompile"):
            got.append(compiled(second)[0])
        codes, scales = tilehone.quantize(first, "fp8_1x128")
        got.append(layer.quant_method.fp8_linear.apply_block_scaled_mm(codes, layer.weight, scales, want.w_scale))
    for result, x in zip(got, (first, second, first), strict=True):
        want.check(result, x)
    assert same_bits(layer.weight.data, want.w)


@pytest.mark.parametrize("count", [31, 32])
def test_activations_take_ue8m0_scales_wherever_vllms_own_would(tmp_path, monkeypatch, count):
    monkeypatch.setattr("vllm.utils.deep_gemm.is_deep_gemm_e8m0_used", lambda: True)
    experts, projection = checkpoints.qwen(tmp_path)
    x, *_ = inputs = experts.inputs(count)
    with engine(tmp_path) as config:
        model = load(config)
        mixed, projected = run_experts(config, model, *inputs), model.model.layers[0].self_attn.o_proj(x)[0]
    values = rounded_with_ue8m0(x) if count >= 32 else rounded(x, "fp8")
    assert_rows_close(projected, values @ dequantize(projection.w, projection.w_scale, "fp8_128x128").t(), GEMM_LIMIT)
    want = experts.reference_with_ue8m0(*inputs)
    assert (mixed.float() - want).norm() < 0.012 * want.norm()


def test_router_weights_may_apply_to_the_input(tmp_path):
    want, _ = checkpoints.qwen(tmp_path)
    inputs = want.inputs(9, topk=1)
    with engine(tmp_path) as config:
        model = load(config)
        runner_of(model).routed_experts.apply_router_weight_on_input = True
        got = run_experts(config, model, *inputs)
    check_experts(got, want, inputs, "fp8", early=True)


@pytest.mark.parametrize("style", ["fp8", "compressed-tensors mxfp4", "quark mxfp8"])
def test_packed_experts_replace_the_checkpoints_in_one_allocation(tmp_path, style):
    want, _ = checkpoints.qwen(tmp_path, style)
    with engine(tmp_path) as config:
        layer = runner_of(load(config)).routed_experts
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in layer.parameters()}
    assert list(storages) == [layer.quant_method.storage.packed.data.data_ptr()]
    assert sum(storages.values()) <= 1.05 * sum(tensor.nbytes for tensor in want.tensors)
