"""How the plug-in is turned on, what it says, and what it refuses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from blocks import calls
from loopback import LOOPBACK, meeting_in

import checkpoints
from listeners import LOOPBACK_ADDRESSES, listening_addresses

STRICT = {"TILEHONE_STRICT": "1"}


@pytest.fixture
def qwen(tmp_path):
    checkpoints.qwen(tmp_path)
    return tmp_path


def choices(runner):
    """For the experts and for `o_proj`, the reason why it was left, True if it was taken, or None."""
    layer = runner.model.model.layers[0]
    given = [getattr(part, "tilehone", None) for part in (layer.mlp.experts, layer.self_attn.o_proj)]
    return [choice if choice is None or isinstance(choice, str) else True for choice in given]


def test_it_is_off_unless_asked_for(ranks, qwen, capfd):
    assert ranks(qwen, choices, {"TILEHONE_SGLANG": ""}) == [[None, None]]
    assert "tilehone takes" not in capfd.readouterr().err


def test_the_log_says_what_was_taken(ranks, qwen, capfd):
    ranks(qwen, variables={"TILEHONE_BF16_TOKENS": "0"})
    log = capfd.readouterr().err
    assert "tilehone runs the FP8 linear layers with N=768, K=256" in log
    assert "tilehone runs the FP8 experts with model_dim=256, inter_dim=128, expert=4, on fp8 activations" in log
    # A token reads 256 KB of attention, half of the experts' 384 KB, and 68 KB in the output layer, router and norms.
    assert (
        "tilehone takes 3 layers of Qwen3MoeForCausalLM (2 linear, 1 of experts), and leaves 0 quantised and "
        "2 unquantised layers to SGLang. That is 87% of"
    ) in log


@pytest.mark.parametrize(
    ("kinds", "arguments", "experts", "linear"),
    [
        ("linear", {}, "TILEHONE_SGLANG is `linear`", True),
        ("moe", {}, True, "TILEHONE_SGLANG is `moe`"),
        ("1", {"fp8_gemm_runner_backend": "triton"}, True, "SGLang was told to use a kernel of its own"),
        ("1", {"moe_runner_backend": "humming"}, "the runner is --moe-runner-backend humming", True),
    ],
)
def test_each_reason_is_logged(ranks, qwen, capfd, kinds, arguments, experts, linear):
    assert ranks(qwen, choices, {"TILEHONE_SGLANG": kinds}, **arguments) == [[experts, linear]]
    log = capfd.readouterr().err
    assert all(f"to SGLang: {reason}" in log for reason in (experts, linear) if reason is not True)


def test_strict_mode_stops_a_server_of_which_nothing_is_taken(ranks, qwen):
    with pytest.raises(ranks.Failed, match=r"TILEHONE_STRICT is set, but tilehone takes no layer .* not bf16 or fp16"):
        ranks(qwen, variables=STRICT, before=allow_float32, dtype="float32")


def allow_float32():
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    Fp8Config.get_supported_act_dtypes = classmethod(lambda _: [torch.float32])


@pytest.mark.parametrize("variable", ["TILEHONE_SGLANG", "TILEHONE_SGLANG_ACTIVATIONS", "TILEHONE_STRICT"])
def test_a_mistyped_variable_stops_the_server(ranks, qwen, variable):
    with pytest.raises(ranks.Failed, match=f"SystemExit: error: {variable} is `mo`, but must be"):
        ranks(qwen, variables={variable: "mo"})


def test_a_package_that_cannot_be_imported_stops_the_server(ranks, qwen):
    def break_the_package():
        sys.modules["tilehone"] = None

    with pytest.raises(
        ranks.Failed, match="SystemExit: error: TILEHONE_SGLANG is set, but tilehone cannot be imported"
    ):
        ranks(qwen, before=break_the_package)


def test_a_release_that_lacks_a_hook_is_named_and_left_whole(ranks, qwen, capfd):
    def rename_a_target():
        from sglang.srt.model_executor.model_runner_components import weight_updater

        del weight_updater._unsupported_derived_weight_cache_error

    assert ranks(qwen, choices, before=rename_a_target) == [[None, None]]
    assert "supports SGLang 0.5.17 and 0.5.23, and cannot plug into SGLang" in capfd.readouterr().err
    with pytest.raises(ranks.Failed, match="SystemExit: error: TILEHONE_STRICT is set, but tilehone"):
        ranks(qwen, choices, STRICT, before=rename_a_target)


def test_an_untested_release_is_named(ranks, qwen, capfd):
    def pretend():
        from tilehone import _serving

        _serving.version = lambda _: "9.9"

    assert ranks(qwen, choices, before=pretend) == [[True, True]]
    assert "It has plugged into SGLang 9.9, with which it was not tested" in capfd.readouterr().err


def test_packed_experts_refuse_new_weights_and_linear_layers_take_them(ranks, qwen):
    _, projection = checkpoints.qwen(qwen / "new")
    x = torch.randn(3, checkpoints.HIDDEN).bfloat16()

    def update(runner):
        done, message, *_ = runner.weight_updater.update_weights_from_disk(str(qwen / "new"), "auto")
        return done, message, runner.model.model.layers[0].self_attn.o_proj(x)[0], calls()

    [(done, message, _, _)] = ranks(qwen, update)
    assert not done and "start the server with TILEHONE_SGLANG=linear" in message
    [(done, _, out, count)] = ranks(qwen, update, {"TILEHONE_SGLANG": "linear"})
    assert done and count == 1
    projection.check(out, x)


def test_the_ranks_of_these_tests_listen_on_loopback_alone(ranks, tmp_path):
    checkpoints.qwen(tmp_path, inter=256)
    for addresses in ranks(tmp_path, lambda _: listening_addresses([Path("/proc/self")]), tp_size=2):
        assert addresses and addresses <= LOOPBACK_ADDRESSES


def test_a_real_engine_generates_on_our_kernels(qwen):
    command = [sys.executable, Path(__file__).with_name("engine.py"), qwen]
    variables = LOOPBACK | meeting_in(qwen) | {"TILEHONE_SGLANG": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    assert "tokens: 3" in done.stdout, done.stderr[-3000:]
    assert "tilehone takes" in done.stderr
    # Each of the three steps calls two FP8 linear layers and the experts.
    assert int((qwen / "calls").read_text()) >= 9
