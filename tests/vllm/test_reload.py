"""New weights for a loaded model, in both of vLLM's ways."""

import pytest
from layers import check_experts, run_experts, runner_of
from real_models import engine, load
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.model_executor.model_loader.reload.inplace import reload_weights

import checkpoints


def reloaded(config, model, folder):
    """Loads the folder's weights over memory that has been spoilt, as waking from sleep at level 2 leaves it."""
    for parameter in model.parameters():
        parameter.untyped_storage().fill_(0xFF)
    reload_weights(config, model, None, str(folder), True)


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize(
    ("style", "activations", "online"),
    [("fp8", "fp8", None), ("compressed-tensors mxfp4a16", "bf16", None), ("unquantised fp8", "fp8", "fp8_per_block")],
)
def test_a_reload_gives_the_new_weights_result_from_the_same_memory(
    tmp_path, monkeypatch, mode, style, activations, online
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    layers = {name: checkpoints.qwen(tmp_path / name, style) for name in ("old", "new")}
    inputs = layers["old"][0].inputs(9)
    with engine(tmp_path / "old", quantization=online) as config:
        model = load(config)
        assert reloads_directly(model) == (mode == "direct")
        storage = runner_of(model).routed_experts.quant_method.storage
        address = storage.packed.data.data_ptr()
        for name in ("new", "old", "new"):
            reloaded(config, model, tmp_path / name)
            experts, projection = layers[name]
            check_experts(run_experts(config, model, *inputs), experts, inputs, activations)
            if style == "fp8":
                projection.check(model.model.layers[0].self_attn.o_proj(inputs[0])[0], inputs[0])
            assert storage.packed.data.data_ptr() == address


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_the_padding_of_gpt_oss_last_rank_is_zero_after_a_reload(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    checkpoints.gpt_oss(tmp_path / "old")
    want = checkpoints.gpt_oss(tmp_path / "new")
    inputs, total = want.inputs(9), 0
    for rank in range(2):
        with engine(tmp_path / "old", tp=2, rank=rank) as config:
            model = load(config)
            reloaded(config, model, tmp_path / "new")
            total += run_experts(config, model, *inputs).float()
    check_experts(total, want, inputs, "bf16", activation="swiglu")
