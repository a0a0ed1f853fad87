"""16-bit, per-channel FP8 and MXFP8 linear layers, and the batched projections, in vLLM's own layers."""

import contextlib
import json
from unittest import mock

import pytest
import torch
from layers import calls
from published import engine_for
from real_models import engine, load, without_a_checkpoint
from test_architectures import small
from vllm.model_executor.layers.attention import MLAAttention

import checkpoints
from plain_torch import FP8, GEMM_LIMIT, assert_rows_close, dequantize, rounded, tokens

KIMI = checkpoints.LAYOUTS["compressed-tensors int4"]
QUANTISED = [name for name, layout in checkpoints.LAYOUTS.items() if layout.linear_weights != "bf16"]


@contextlib.contextmanager
def ours_up_to_64(count):
    """Packing weights again would wait for the GPU."""
    with calls(int(0 < count <= 64)), mock.patch("tilehone._gemm._kept", side_effect=AssertionError):
        yield


def named(model, ending):
    return next(module for name, module in model.named_modules() if name.endswith(ending))


@pytest.mark.parametrize("count", [1, 64, 65])
def test_16_bit_layers_are_ours_for_few_tokens_and_stay_in_place(tmp_path, log, count):
    _, values = checkpoints.deepseek_in(tmp_path, KIMI)
    x = tokens("cpu", count, checkpoints.HIDDEN)
    with engine(tmp_path) as config:
        model = load(config)
        first = torch.cat([values["self_attn.q_a_proj"], values["self_attn.kv_a_proj_with_mqa"]])
        wanted = {"o_proj": values["self_attn.o_proj"], "fused_qkv_a_proj": first}
        for name, want in (wanted | {"mlp.gate": named(model, "mlp.gate").weight.float()}).items():
            with ours_up_to_64(count):
                assert_rows_close(named(model, name)(x)[0], (x.float() @ want.T).bfloat16().float(), GEMM_LIMIT)
            assert torch.equal(named(model, name).weight.float(), want)
        with ours_up_to_64(count):
            assert_rows_close(model.compute_logits(x), x.float() @ model.lm_head.weight.float().T, GEMM_LIMIT)
    assert "tilehone runs the 16-bit linear layers with N=256, K=256, for up to 64 tokens" in log


def test_one_compiled_graph_chooses_by_the_count_of_tokens(tmp_path):
    checkpoints.gpt_oss(tmp_path)
    with engine(tmp_path) as config, torch.compiler.set_stance("default"):
        layer = named(load(config), "qkv_proj")
        layer.bias.normal_()
        compiled, example = torch.compile(layer, backend="aot_eager", fullgraph=True), tokens("cpu", 200, 256)
        torch._dynamo.mark_dynamic(example, 0)
        compiled(example)
        for count in (5, 100, 64):
            x = tokens("cpu", count, 256)
            with torch.compiler.set_stance("fail_on_recompile"), ours_up_to_64(count):
                got = compiled(x)[0]
            assert_rows_close(got, x.float() @ layer.weight.float().T + layer.bias, GEMM_LIMIT)


@pytest.mark.parametrize("limit", [0, 8])
def test_the_limit_on_tokens_can_be_set(tmp_path, monkeypatch, log, limit):
    monkeypatch.setenv("TILEHONE_BF16_TOKENS", str(limit))
    checkpoints.qwen_in(tmp_path, KIMI)
    with engine(tmp_path) as config:
        layer = named(load(config), "o_proj")
        with calls(int(limit > 0)):
            layer(tokens("cpu", 8, 256))
            layer(tokens("cpu", 9, 256))
    assert limit or any(line.endswith("to vLLM: TILEHONE_BF16_TOKENS is 0") for line in log), log


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("models/Kimi-K2.5", "fused_qkv_a_proj"),
        ("models/GLM-5.2-FP8", "mlp.gate"),
        ("models/gpt-oss-120b", "router"),
        ("configs/DeepSeek-V4-Flash", "fused_wkv_wgate"),
    ],
)
def test_layers_that_bypass_their_method_are_taken(shared, name, ending):
    with engine_for(shared, name, small(json.loads((shared / name / "config.json").read_text())), tp=8) as config:
        layer = named(without_a_checkpoint(config), ending)
        x = tokens("cpu", 3, layer.weight.normal_().shape[1])
        bias = 0 if layer.bias is None else layer.bias.normal_()
        with calls(1):
            got = layer(x)
    got = got[0] if isinstance(got, tuple) else got
    in_f32 = "GLM" in name or "V4" in name
    assert got.dtype == (torch.float32 if in_f32 else torch.bfloat16)
    assert_rows_close(got, x.float() @ layer.weight.float().T + bias, 1e-5 if in_f32 else GEMM_LIMIT)


@pytest.mark.parametrize("count", [1, 64, 65])
def test_latent_attention_decodes_through_our_batched_kernel(tmp_path, log, count):
    _, values = checkpoints.deepseek_in(tmp_path, KIMI)
    keys, outputs = values["self_attn.kv_b_proj"].view(2, -1, checkpoints.RANK).chunk(2, 1)
    query, latent = (tokens("cpu", count, 2, size) for size in (checkpoints.HEAD + checkpoints.ROPE, checkpoints.RANK))
    with engine(tmp_path) as config:
        attention = next(module for module in load(config).modules() if isinstance(module, MLAAttention))
        out = torch.empty(count, 2 * checkpoints.HEAD)
        with ours_up_to_64(count):
            absorbed, _ = attention._prepare_mqa_query(query, False)
        with ours_up_to_64(count):
            attention._v_up_proj(latent, out)
    assert_rows_close(absorbed, torch.einsum("mgp,gpl->mgl", query[..., : checkpoints.HEAD].float(), keys), GEMM_LIMIT)
    assert_rows_close(out, torch.einsum("mgl,gvl->mgv", latent.float(), outputs).flatten(1), GEMM_LIMIT)
    assert "tilehone runs the 16-bit linear layers with G=2, N=128, K=128, for up to 64 tokens" in log


@pytest.mark.parametrize("count", [3, 65])
def test_deepseek_v4s_grouped_projection_is_ours_for_few_tokens(shared, count):
    name = "configs/DeepSeek-V4-Flash"
    with engine_for(shared, name, small(json.loads((shared / name / "config.json").read_text())), tp=4) as config:
        attention = named(without_a_checkpoint(config), "layers.0.attn")
        layer, groups = attention.wo_a, attention.n_local_groups
        layer.weight.copy_(torch.randn(layer.weight.shape).to(FP8))
        layer.weight_scale_inv.copy_(torch.randint(-3, 3, layer.weight_scale_inv.shape).float().exp2())
        x = tokens("cpu", groups, count, layer.weight.shape[-1]).transpose(0, 1)
        attention.wo_b.forward = lambda z: z
        # vLLM's rotation, and its own GEMM, need a GPU.
        with (
            mock.patch("vllm.models.deepseek_v4.common.grouped_wo_a.fused_inv_rope_fp8_quant", return_value=(x, None)),
            mock.patch("vllm.models.deepseek_v4.nvidia.ops.o_proj.deep_gemm_fp8_o_proj") as stock,
            ours_up_to_64(count),
        ):
            got = attention._o_proj(x, torch.arange(count))
    assert groups > 1 and stock.called == (count > 64)
    if not stock.called:
        values = dequantize(layer.weight.data.flatten(0, -2), layer.weight_scale_inv.flatten(0, -2), "fp8_128x128")
        want = torch.einsum("mgk,gnk->mgn", rounded(x, "fp8"), values.unflatten(0, (groups, -1)))
        assert_rows_close(got, want.flatten(1), GEMM_LIMIT)


def as_the_layer_sees(x, weights):
    groups = x.float().unflatten(-1, (-1, x.shape[-1] if weights == "fp8_channel" else 128))
    scales = groups.abs().amax(-1, keepdim=True) / 448
    scales = scales if weights == "fp8_channel" else scales.log2().ceil().exp2()
    return ((groups / scales).to(FP8).float() * scales).flatten(-2)


@pytest.mark.parametrize("name", QUANTISED)
def test_fp8_layers_with_other_scales_give_the_stored_weights_result(tmp_path, log, name):
    layout = checkpoints.LAYOUTS[name]
    _, values = checkpoints.qwen_in(tmp_path, layout)
    with engine(tmp_path) as config, torch.compiler.set_stance("default"):
        layer = named(load(config), "o_proj")
        for count, run in ((5, layer), (100, torch.compile(layer, backend="aot_eager", fullgraph=True))):
            x = tokens("cpu", count, 256)
            with calls(1):
                got = run(x)[0]
            want = as_the_layer_sees(x, layout.linear_weights) @ values["self_attn.o_proj"].T
            assert_rows_close(got, want, GEMM_LIMIT)
    assert f"tilehone runs the {layout.linear_weights.upper()} linear layers with N=256, K=256" in log
