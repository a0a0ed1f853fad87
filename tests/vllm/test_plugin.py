"""Turning the plug-in on, and what it says when it takes nothing or cannot work."""

import re

import hopper
import pytest
from real_models import engine, load, skeleton, without_a_checkpoint
from vllm.model_executor.layers.fused_moe import RoutedExperts

import checkpoints
import tilehone.vllm
from tilehone.vllm._experts import TilehoneExperts
from tilehone.vllm._linear import kernel_of

START = """
import hopper
from vllm import envs
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import utils
from vllm.plugins import load_general_plugins
"""
CHOICES = """
load_general_plugins()
kernel = linear._POSSIBLE_FP8_BLOCK_KERNELS[linear.PlatformEnum.CUDA][0]
changed = ["tilehone" in part.__module__ for part in (kernel, RoutedExperts._get_quant_method)]
print("result", *changed, envs.compile_factors().get("TILEHONE_VLLM"))
"""
A_LATER_VLLM = "del utils.finalize_model_weights\n"


@pytest.mark.parametrize(
    ("setting", "want"), [("", "False False None"), ("1", "True True linear,moe"), ("moe", "False True moe")]
)
def test_the_plug_in_is_off_until_asked_for_and_then_changes_the_compile_cache_key(in_vllm, setting, want):
    done = in_vllm(START + CHOICES, TILEHONE_VLLM=setting)
    assert f"result {want}" in done.stdout, done.stderr


def test_a_vllm_that_has_changed_gets_one_warning_and_keeps_its_kernels(in_vllm):
    done = in_vllm(START + A_LATER_VLLM + CHOICES + "import tilehone.vllm; tilehone.vllm.register()")
    assert "result False False None" in done.stdout, done.stderr
    warnings = [line for line in (done.stdout + done.stderr).splitlines() if "cannot plug into" in line]
    assert len(warnings) == 1
    assert re.search("supports vLLM 0.35.0 and 0.36.0.*finalize_model_weights.*own kernels", warnings[0])


def test_a_vllm_that_has_changed_stops_a_strict_server(in_vllm):
    done = in_vllm(START + A_LATER_VLLM + CHOICES, TILEHONE_STRICT=1)
    assert done.returncode != 0
    assert re.search("TILEHONE_STRICT is set, but .* supports vLLM 0.35.0 and 0.36.0", done.stderr)


@pytest.mark.parametrize("variable", ["TILEHONE_VLLM", "TILEHONE_VLLM_ACTIVATIONS", "TILEHONE_ANY_GPU"])
def test_a_mistyped_setting_stops_the_server(monkeypatch, variable):
    monkeypatch.setattr(tilehone.vllm, "_registered", False)
    monkeypatch.setenv(variable, "experts")
    with pytest.raises(ValueError, match=f"{variable} is `experts`"):
        tilehone.vllm.register()


def start_with_no_weights(folder, **arguments):
    with engine(folder, **arguments) as config:
        without_a_checkpoint(config)


def test_the_summary_gives_our_share_of_the_bytes_that_one_token_reads(tmp_path, monkeypatch, log):
    monkeypatch.setenv("TILEHONE_BF16_TOKENS", "0")
    checkpoints.qwen(tmp_path)
    with engine(tmp_path) as config:
        load(config)
    hidden, inter, topk = checkpoints.HIDDEN, 128, 2
    ours = 4 * hidden * hidden + topk * 3 * hidden * inter
    head_router_and_norms = 2 * (hidden * (checkpoints.VOCABULARY + checkpoints.EXPERTS + 3) + 2 * checkpoints.HEAD)
    summaries = [line for line in log if line.startswith("tilehone takes")]
    assert len(summaries) == 1
    assert "3 layers of Qwen3MoeForCausalLM (2 linear, 1 of experts), and leaves 0 quantised and 2 un" in summaries[0]
    assert f"That is {ours / (ours + head_router_and_norms):.0%} of" in summaries[0]


@pytest.mark.parametrize(("capability", "any_gpu", "taken"), [((8, 9), "0", 0), ((8, 9), "1", 5), ((12, 0), "0", 0)])
def test_other_cards_than_hopper_are_taken_only_on_request(tmp_path, monkeypatch, log, capability, any_gpu, taken):
    monkeypatch.setattr(hopper.Hopper, "capability", capability)
    monkeypatch.setenv("TILEHONE_ANY_GPU", any_gpu)
    checkpoints.qwen(tmp_path)
    start_with_no_weights(tmp_path)
    assert log[-1].startswith(f"tilehone takes {taken} layers")
    assert taken or all("need Hopper" in line and "TILEHONE_ANY_GPU=1" in line for line in log[:-1]), log


@pytest.mark.parametrize(
    ("style", "capability", "reason"),
    [("unquantised fp8", (9, 0), "TILEHONE_BF16_TOKENS is 0"), ("fp8", (8, 9), "this GPU is sm_89")],
)
def test_a_strict_server_stops_if_nothing_was_taken(tmp_path, monkeypatch, style, capability, reason):
    monkeypatch.setattr(hopper.Hopper, "capability", capability)
    monkeypatch.setenv("TILEHONE_STRICT", "1")
    monkeypatch.setenv("TILEHONE_BF16_TOKENS", "0")
    checkpoints.qwen(tmp_path, style)
    with pytest.raises(RuntimeError, match=f"TILEHONE_STRICT is set, but tilehone takes no layer of .*: {reason}"):
        start_with_no_weights(tmp_path)


@pytest.mark.parametrize("beside_released_formats", [False, True])
def test_strict_mode_needs_rows_for_newer_formats_only_where_there_is_no_other(tmp_path, beside_released_formats):
    layout = checkpoints.LAYOUTS["compressed-tensors mxfp8 throughout" if beside_released_formats else "fp8 per tensor"]
    checkpoints.qwen_in(tmp_path, layout)
    with engine(tmp_path) as config:
        layer = load(config).model.layers[0]
    assert kernel_of(layer.self_attn.o_proj).optional == beside_released_formats
    assert not layer.mlp.experts.routed_experts.quant_method.storage.packed.optional


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        ({"moe_backend": "triton"}, r"a layer of experts \(model_dim=256, inter_dim=128\).*--moe-backend triton"),
        ({"linear_backend": "triton"}, r"a linear layer \(N=256, K=256\).*vLLM was told to use Triton"),
        ({"dp": 2, "enable_expert_parallel": True, "enable_eplb": True}, "a layer of experts.*load balancing"),
    ],
)
def test_a_setting_that_needs_vllms_kernels_leaves_the_layer_with_a_reason(tmp_path, log, arguments, line):
    checkpoints.qwen(tmp_path)
    start_with_no_weights(tmp_path, **arguments)
    assert any(re.match(f"tilehone leaves {line}", logged) for logged in log), log


def test_a_subclass_of_experts_that_we_have_not_read_is_left_with_a_reason(tmp_path, log):
    checkpoints.qwen(tmp_path)
    with engine(tmp_path) as config:
        layer = next(module for module in skeleton(config).modules() if isinstance(module, RoutedExperts))
        assert isinstance(layer.quant_method, TilehoneExperts)
    RoutedExperts.__name__ = "NovelExperts"
    try:
        start_with_no_weights(tmp_path)
    finally:
        RoutedExperts.__name__ = "RoutedExperts"
    assert any("leaves a layer of experts" in line and "class of its own, NovelExperts" in line for line in log), log
