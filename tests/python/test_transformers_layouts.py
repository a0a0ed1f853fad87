"""`transformers.load` on small checkpoints in each quantising tool's layout."""

import json
from functools import partial

import pytest
import torch

pytest.importorskip("transformers", minversion="5.25")

from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import checkpoints
import tilehone
import tool_layouts
from plain_torch import GEMM_LIMIT, assert_rows_close, dequantize, tokens
from tilehone.transformers import _convert, load

EXPERTS, O_PROJ = "model.layers.0.mlp.experts", "model.layers.0.self_attn.o_proj"
TOKENS = torch.arange(3, 15).view(2, 6)


def _layouts():
    tiles = partial(tool_layouts.fp8_with_e8m0, rows=32, name="scale")
    in_tiles = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
    gptq = checkpoints.LAYOUTS["gptq"]
    with_zeros = partial(tool_layouts.int4, tool="gptq", group=-1, is_symmetric=False)
    return {name: layout for name, layout in checkpoints.LAYOUTS.items() if layout.quantization} | {
        "fp8 in 32x32 blocks": checkpoints.Layout("mxfp8", in_tiles, tiles, tiles, "fp8_32x32"),
        "gptq with zero points for whole rows": gptq._replace(
            quantization=gptq.quantization | {"sym": False, "group_size": -1}, experts=with_zeros
        ),
    }


LAYOUTS = _layouts()
KIMI = LAYOUTS["compressed-tensors int4"]


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def check_experts(module, experts, device):
    x, gains, ids = (tensor.to(device) for tensor in experts.inputs(7))
    experts.check(module(x, ids, gains), x, gains, ids)


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_is_taken_as_stored(device, tmp_path, name):
    layout = LAYOUTS[name]
    experts, values = checkpoints.deepseek_in(tmp_path, layout)
    model = load(tmp_path, device=device)
    report = model.tilehone_report
    assert f"{layout.weights}, as stored" in report.taken[EXPERTS]
    check_experts(model.get_submodule(EXPERTS), experts, device)
    for module, weights in values.items() if layout.linear_weights != "bf16" else ():
        assert f"{layout.linear_weights}, as stored" in report.taken[f"model.layers.0.{module}"]
        x, is_by_token = tokens(device, 5, weights.shape[1]), layout.linear_weights == "fp8_channel"
        codes = tilehone.quantize(x, "fp8_channel" if is_by_token else "fp8_1x128_ue8m0")
        want = dequantize(*codes, "fp8_channel" if is_by_token else "fp8_1x128") @ weights.t()
        assert_rows_close(model.get_submodule(f"model.layers.0.{module}")(x), want, GEMM_LIMIT)
    tilehone.reset_stats()
    assert model(TOKENS.to(device)).logits.isfinite().all()
    assert sum(tilehone.stats().values()) == len(report.taken)


@pytest.mark.parametrize("name", ["compressed-tensors int4 with zero points", "awq", "modelopt nvfp4"])
def test_4_bit_linear_layers_are_dequantised_and_the_logits_match(tmp_path, name):
    layout = LAYOUTS[name]._replace(linear=LAYOUTS[name].experts)
    experts, values = checkpoints.qwen_in(tmp_path / "stored", layout)
    model = load(tmp_path / "stored", device_map="cpu")
    assert model.tilehone_report.left[O_PROJ] == f"no kernel runs linear layers in {layout.weights}; dequantised"

    config = AutoConfig.from_pretrained(tmp_path / "stored")
    del config.quantization_config
    reference = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    state = {f"model.layers.0.{module}.weight": weights for module, weights in values.items()}
    state |= {f"{EXPERTS}.gate_up_proj": experts.gate_up, f"{EXPERTS}.down_proj": experts.down}
    state = load_file(tmp_path / "stored/model.safetensors") | state
    assert not reference.load_state_dict(state, strict=False).missing_keys
    assert_rows_close(model(TOKENS).logits.detach(), reference(TOKENS).logits.detach(), 0.02)


def test_experts_keep_their_order_past_the_tenth(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "EXPERTS", 12)
    experts, _ = checkpoints.qwen_in(tmp_path, KIMI)
    check_experts(load(tmp_path, device="cpu").get_submodule(EXPERTS), experts, "cpu")


def test_kimi_loads_with_its_vision_tower(tmp_path):
    experts, _ = checkpoints.deepseek_in(tmp_path, KIMI)
    text = json.loads((tmp_path / "config.json").read_text()) | {"model_type": "kimi_k2"}
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    fields = {"text_config": text, "vision_config": vision, "projection_hidden_size": 32, "tie_word_embeddings": False}
    tower = AutoModelForImageTextToText.from_config(AutoConfig.for_model("kimi_k25", **fields), dtype=torch.bfloat16)
    language = {f"language_model.{name}": t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    tower.save_pretrained(tmp_path / "kimi")
    tensors = load_file(tmp_path / "kimi/model.safetensors")
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("language_model.")}
    save_file(tensors | language, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(fields | {"model_type": "kimi_k25"}))
    model = load(tmp_path, device="cpu")
    check_experts(model.get_submodule("model.language_model.layers.0.mlp.experts"), experts, "cpu")
    assert model(TOKENS).logits.isfinite().all()


def test_16_bit_layers_are_taken_for_a_few_tokens_where_that_is_faster(device, tmp_path, monkeypatch):
    _, values = checkpoints.qwen_in(tmp_path, KIMI)
    assert "16 bits" in load(tmp_path, device="cpu").tilehone_report.left[O_PROJ]
    monkeypatch.setattr(_convert, "is_fast", lambda device: True)
    model = load(tmp_path, device=device)
    assert model.tilehone_report.taken[O_PROJ].endswith("bf16, as stored, up to 64 tokens")
    for count, calls in ((64, 1), (65, 0)):
        x = tokens(device, count, 256)
        tilehone.reset_stats()
        assert_rows_close(model.get_submodule(O_PROJ)(x), x.cpu().float() @ values["self_attn.o_proj"].t(), GEMM_LIMIT)
        assert sum(tilehone.stats().values()) == calls


def test_int4_scales_that_the_models_type_cannot_hold_are_reported(tmp_path):
    checkpoints.qwen_in(tmp_path, LAYOUTS["awq"])
    edit(tmp_path, lambda tensors: tensors[f"{EXPERTS}.1.down_proj.scales"].mul_(1.001))
    assert "scales rounded to torch.bfloat16" in load(tmp_path, device="cpu").tilehone_report.taken[EXPERTS]
    assert "int4, as stored" in load(tmp_path, device="cpu", dtype=torch.float16).tilehone_report.taken[EXPERTS]


def test_modelopts_own_config_file_is_found(tmp_path):
    experts, _ = checkpoints.qwen_in(tmp_path, LAYOUTS["modelopt fp8 per tensor"]._replace(quantization=None))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    check_experts(load(tmp_path, device="cpu").get_submodule(EXPERTS), experts, "cpu")


UP = f"{EXPERTS}.2.up_proj"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"scales": None}, f"no scales for {UP}"),
        ("awq", {"qzeros": None}, f"{UP}: it has no qzeros"),
        ("awq", {"qweight": None}, "has 7 quantised matrices for .*gate_up_proj, which needs 8"),
        ("gptq", {"g_idx": torch.arange(256).int() % 4}, f"{UP}: `g_idx` reorders the groups"),
        ("gptq", {"scales": torch.ones(8, 128).half(), "g_idx": None}, f"{UP} is stored unlike"),
        ("modelopt nvfp4", {"weight_scale_2": None}, f"{UP}: it has no weight_scale_2"),
        ("modelopt nvfp4", {"pre_quant_scale": torch.ones(256)}, f"{UP}.pre_quant_scale, which tilehone cannot apply"),
        ("fp8 per tensor", {"weight_scale": torch.full((128, 8), 0.3)}, rf"{UP} is .* \[128, 8\], which is no format"),
    ],
)
def test_a_matrix_that_cannot_be_read_is_refused_by_name(tmp_path, name, changes, message):
    def change(tensors):
        for ending, tensor in changes.items():
            tensors.pop(f"{UP}.{ending}") if tensor is None else tensors.update({f"{UP}.{ending}": tensor})

    checkpoints.qwen_in(tmp_path, LAYOUTS[name])
    edit(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, device="cpu")
