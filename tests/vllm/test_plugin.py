import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.utils.torch_utils import set_default_torch_dtype

import tilehone
from plain_torch import MOE_LIMITS, Experts, Linear, assert_rows_close, same_bits, tokens

CHOICES = """
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm import envs
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.kernels.linear import _POSSIBLE_FP8_BLOCK_KERNELS as kernels, PlatformEnum
first = kernels[PlatformEnum.CUDA][0].__name__
print("result", "Tilehone" in first, "RoutedExperts" in op_registry_oot, envs.compile_factors().get("TILEHONE_VLLM"))
"""


def fp8(**options):
    return Fp8Config(weight_block_size=[128, 128], **options)


def calls():
    return sum(tilehone.stats().values())


def reference(kind, *arguments, **options):
    with set_default_torch_dtype(torch.float32):
        return kind("cpu", *arguments, **options)


@pytest.mark.parametrize(
    ("setting", "want"), [("", "False False None"), ("1", "True True linear,moe"), ("moe", "False True moe")]
)
def test_the_plug_in_is_off_until_asked_for_and_then_changes_the_compile_cache_key(python, setting, want):
    done = python("-c", CHOICES, TILEHONE_VLLM=setting)
    assert f"result {want}\n" in done.stdout, done.stderr


def test_a_mistyped_setting_stops_the_server(monkeypatch):
    from tilehone.vllm import register

    monkeypatch.setenv("TILEHONE_VLLM", "experts")
    with pytest.raises(ValueError, match="TILEHONE_VLLM is `experts`"):
        register()


def loaded_linear(want, config, bias=None):
    layer = MergedColumnParallelLinear(384, [128, 128], bias=bias is not None, quant_config=config, prefix="up")
    for shard in range(2):
        rows = slice(128 * shard, 128 * shard + 128)
        layer.weight.weight_loader(layer.weight, want.w[rows], shard)
        scale = layer.weight_scale_inv
        scale.weight_loader(scale, want.w_scale[shard : shard + 1].to(scale.dtype), shard)
    if bias is not None:
        layer.bias.copy_(bias)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


@pytest.mark.parametrize("e8m0", [False, True])
def test_a_linear_layer_runs_on_tilehone_and_keeps_its_weights(engine, log, e8m0):
    want, config, bias = reference(Linear), fp8(), torch.randn(256)
    config.is_scale_e8m0 = e8m0
    want.w_scale = want.w_scale.log2().ceil().exp2() if e8m0 else want.w_scale
    layer, x, before = loaded_linear(want, config, bias), tokens("cpu", 5, 384), calls()
    want.check(layer(x)[0], x, bias)
    assert calls() == before + 1
    assert "tilehone runs the FP8 linear layers with N=256, K=384" in log
    assert same_bits(layer.weight.data, want.w)
    codes, scales = tilehone.quantize(x, "fp8_1x128")
    want.check(layer.quant_method.fp8_linear.apply_block_scaled_mm(codes, layer.weight, scales, want.w_scale), x)


def test_a_linear_layer_compiles_to_one_graph(engine):
    want = reference(Linear)
    compiled = torch.compile(loaded_linear(want, fp8()), backend="aot_eager", fullgraph=True)
    first = tokens("cpu", 5, 384)
    torch._dynamo.mark_dynamic(first, 0)
    want.check(compiled(first)[0], first)
    with torch.compiler.set_stance("fail_on_recompile"):
        second = tokens("cpu", 8, 384)
        want.check(compiled(second)[0], second)


@pytest.fixture
def stock_kernel(monkeypatch):
    """Stands in for vLLM's own CPU kernels, which its CUDA wheel lacks."""
    from vllm.model_executor.kernels import linear as kernels
    from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import Fp8BlockScaledMMLinearKernel

    class Stock(Fp8BlockScaledMMLinearKernel):
        apply_input_quant = False
        is_supported = classmethod(lambda cls, capability=None: (True, None))

        def apply_block_scaled_mm(self, A, B, As, Bs):
            return torch.full((len(A), len(B)), 7.0)

    ours = kernels._POSSIBLE_FP8_BLOCK_KERNELS[kernels.PlatformEnum.CPU][0]
    monkeypatch.setitem(kernels._POSSIBLE_FP8_BLOCK_KERNELS, kernels.PlatformEnum.CPU, [ours, Stock])


@pytest.mark.parametrize(
    ("block", "is_bmm", "reason"), [(64, False, "its scales are not"), (128, True, "multiplies its weights itself")]
)
def test_other_linear_layers_are_left_to_vllm_with_a_reason(engine, log, stock_kernel, block, is_bmm, reason):
    layer = ReplicatedLinear(256, 128, bias=False, quant_config=Fp8Config(weight_block_size=[block, block]))
    layer.is_bmm = is_bmm
    layer.quant_method.process_weights_after_loading(layer)
    assert (layer(tokens("cpu", 2, 256))[0] == 7).all()
    assert any("leaves a linear layer (N=128, K=256)" in line and reason in line for line in log)


def route(hidden_states, gating_output, topk, renormalize):
    gains, ids = gating_output.float().softmax(-1).topk(topk)
    return gains, ids.int()


def build_moe(want, config, topk=2, **options):
    options = {"custom_routing_function": route, "quant_config": config, "prefix": "layers.0.experts", **options}
    return FusedMoEFactory(want.count, topk, want.hidden, want.inter, **options)


def load_experts(runner, want, scale_name):
    layer = runner.routed_experts
    for expert in range(want.count):
        for suffix, first, second in (("weight", want.w1, want.w2), (scale_name, want.w1_scale, want.w2_scale)):
            gate, up = first[expert].chunk(2)
            for name, shard, tensor in (("w13", "w1", gate), ("w13", "w3", up), ("w2", "w2", second[expert])):
                parameter = getattr(layer, f"{name}_{suffix}")
                parameter.weight_loader(parameter, tensor, f"{name}_{suffix}", shard, expert)
    layer.quant_method.process_weights_after_loading(layer)


def run_moe(engine, runner, want, topk=2):
    """The result, and the tokens and routing that gave it."""
    x, logits, before = tokens("cpu", 9, want.hidden), torch.randn(9, want.count), calls()
    with set_forward_context(None, engine):
        out = runner(x.clone(), logits)
    assert calls() == before + 1
    return out, (x, *route(x, logits, topk, False))


def expect(want, inputs, *arguments, **options):
    with set_default_torch_dtype(torch.float32):
        return want.reference(*inputs, *arguments, **options)


def test_fp8_experts_run_on_tilehone_beside_a_shared_expert(engine, log):
    want, shared = reference(Experts), torch.nn.Linear(256, 256)
    runner = build_moe(want, fp8(), shared_experts=shared)
    load_experts(runner, want, "weight_scale_inv")
    out, inputs = run_moe(engine, runner, want)
    assert_rows_close(out, expect(want, inputs, "fp8") + shared(inputs[0]), 0.02)
    assert "tilehone runs the FP8 experts with model_dim=256, inter_dim=128, expert=4, on fp8 activations" in log
    assert runner.routed_experts.w13_weight.untyped_storage().nbytes() == 0


def test_router_weights_may_apply_to_the_input(engine):
    want = reference(Experts)
    runner = build_moe(want, fp8(), 1, apply_router_weight_on_input=True)
    load_experts(runner, want, "weight_scale_inv")
    out, inputs = run_moe(engine, runner, want, 1)
    assert_rows_close(out, expect(want, inputs, "fp8", early=True), MOE_LIMITS["fp8"])


def test_vllms_expert_map_selects_a_ranks_experts(engine):
    want = reference(Experts)
    runner = build_moe(want, fp8())
    load_experts(runner, want, "weight_scale_inv")
    layer, (x, gains, ids) = runner.routed_experts, want.inputs(9, experts=8)
    layer._expert_map = determine_expert_map(2, 1, 8)[1]
    out = layer.forward_modular(x, gains, ids)
    assert_rows_close(out, expect(want, (x, gains, ids - 4), "fp8"), MOE_LIMITS["fp8"])


def test_mxfp4_experts_in_an_fp8_checkpoint_are_capped_as_deepseek_v4_asks(engine, log):
    want = reference(Experts, "mxfp4")
    runner = build_moe(want, fp8(store_dtype="mxfp4"), swiglu_limit=0.5)
    load_experts(runner, want, "weight_scale")
    out, inputs = run_moe(engine, runner, want)
    assert_rows_close(out, expect(want, inputs, "mxfp8", limit=0.5), MOE_LIMITS["mxfp8"])
    assert any("runs the MXFP4 experts" in line for line in log)


def test_gpt_oss_experts_have_biases_and_alternating_rows(engine, monkeypatch):
    monkeypatch.setenv("TILEHONE_VLLM_ACTIVATIONS", "bf16")
    want = reference(Experts, "mxfp4", hidden=320, inter=96, biased=True)
    want.bias1, want.bias2 = want.bias1.mul(4).bfloat16().float(), want.bias2.bfloat16().float()
    runner = build_moe(want, GptOssMxfp4Config(), activation="swigluoai", has_bias=True)
    layer = runner.routed_experts
    for name, first, second in [
        ("weight", want.w1, want.w2),
        ("weight_scale", want.w1_scale, want.w2_scale),
        ("bias", want.bias1, want.bias2),
    ]:
        getattr(layer, f"w13_{name}").copy_(first.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2))
        getattr(layer, f"w2_{name}").copy_(second)
    layer.quant_method.process_weights_after_loading(layer)
    out, inputs = run_moe(engine, runner, want)
    assert_rows_close(out, expect(want, inputs, "bf16", activation="swiglu"), MOE_LIMITS["bf16"])
    assert "mxfp4" in layer.quant_method.weight_dtype


@pytest.mark.parametrize(
    ("inter", "options", "reason"),
    [(128, {"activation": "gelu_tanh"}, "lacks the activation gelu_tanh"), (192, {}, "not in whole 128x128 blocks")],
)
def test_other_experts_are_left_to_vllm_with_a_reason(engine, log, monkeypatch, inter, options, reason):
    from vllm.model_executor.layers.quantization import fp8 as module

    # vLLM's CUDA wheel has no kernel of its own to choose here.
    monkeypatch.setattr(module, "select_fp8_moe_backend", lambda **_: (None, None))
    runner = build_moe(reference(Experts, inter=inter), fp8(), **options)
    assert type(runner.routed_experts.quant_method) is module.Fp8MoEMethod
    assert any("leaves a layer of experts" in line and reason in line for line in log)
