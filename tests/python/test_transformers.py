"""The transformers integration, on small checkpoints that the tests write in the published layouts."""

import csv
import functools
import io
import json
import re

import pytest
import torch

pytest.importorskip("transformers", minversion="5.25")

from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, FineGrainedFP8Config, Mxfp4Config

import tilehone
import tilehone.transformers
from tilehone.transformers import convert, load

SMALL = {"vocab_size": 96, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.05}
GROUPED = SMALL | {"num_key_value_heads": 1, "head_dim": 64, "intermediate_size": 128}
# Every token goes to every expert, with its own weights, so that no rounding can change the routing.
EXPERTS = {"num_experts_per_tok": 4, "num_local_experts": 4}
# transformers' dequantiser takes the block size to be rows / scales, so it is right only on whole blocks.
LATENT = SMALL | {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 128}
LATENT |= {"v_head_dim": 64, "num_key_value_heads": 2, "first_k_dense_replace": 1, "intermediate_size": 384}
LATENT |= {"moe_intermediate_size": 128, "n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
INDEXER = {"index_n_heads": 2, "index_head_dim": 160, "index_topk": 64}
ARCHITECTURES = {
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | INDEXER,
    "glm_moe_dsa": LATENT | INDEXER,
    "deepseek_v4": SMALL
    | INDEXER
    | {"head_dim": 128, "q_lora_rank": 128, "o_groups": 2, "o_lora_rank": 96, "moe_intermediate_size": 128}
    | {"n_routed_experts": 4, "num_experts_per_tok": 4, "mlp_layer_types": ["moe", "moe"], "swiglu_limit": 1.0}
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]},
    "gpt_oss": GROUPED | EXPERTS | {"hidden_size": 160, "intermediate_size": 96},
    "granitemoe": GROUPED | EXPERTS,
    "llama": GROUPED | {"attention_bias": True},
    "minimax_m2": GROUPED | EXPERTS,
    "mixtral": GROUPED | EXPERTS,
    "qwen3_moe": GROUPED | QWEN_EXPERTS,
    "qwen3_5_moe_text": GROUPED
    | QWEN_EXPERTS
    | {"shared_expert_intermediate_size": 96, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
}
TOKENS = torch.arange(3, 27).view(2, 12)
# transformers leaves activations unquantised. Each e4m3 rounding adds about 0.027 of relative error: once in a linear
# layer, three times in the experts (gate, up, down), and up to 14 times on the way to the logits.
WITH_8_BITS = {"linear": 0.04, "experts": 0.08, "logits": 0.12}
WITH_16_BITS = {"experts": 0.01, "logits": 0.02}
# Quantising the weights as well doubles the number of roundings.
WITH_8_BIT_WEIGHTS = {part: 2**0.5 * WITH_8_BITS[part] for part in ("linear", "experts")}


def new_model(kind, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **ARCHITECTURES[kind] | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("proj.bias", "proj_bias")):
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def rewrite(folder, change_tensors=lambda tensors: None, **fields):
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    change_tensors(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return folder


def write_fp8(folder, kind="deepseek_v3", wide=(), **changes):
    """DeepSeek-V3's layout: a tensor for each expert's each projection, and f32 `weight_scale_inv` beside it."""

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith(("_proj.weight", "_mqa.weight"))]:
            if not any(f"{module}." in name for module in wide):
                rows, columns = tensors[name].shape
                scales = (0.3 + torch.rand(-(-rows // 128), -(-columns // 128))) / 1000
                tensors[name] = (tensors[name].float() * 1000).clamp(-448, 448).to(torch.float8_e4m3fn)
                tensors[f"{name}_scale_inv"] = scales

    new_model(kind, **changes).save_pretrained(folder)
    stored = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return rewrite(folder, quantise, quantization_config=stored | {"modules_to_not_convert": list(wide) or None})


def write_gpt_oss(folder):
    """gpt-oss's layout: stacked experts as `_blocks` and `_scales`, with gate and up interleaved."""

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, columns, rows = tensors.pop(name).shape
            least = 123 if "gate_up" in name else 118  # Many pre-activations pass the cap of 7.
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(
                least, least + 3, (experts, rows, columns // 32), dtype=torch.uint8
            )

    new_model("gpt_oss").save_pretrained(folder)
    wide = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return rewrite(folder, quantise, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": wide})


def write_deepseek_v4(folder):
    """DeepSeek-V4's layout: E8M0 scales named `scale`, and experts of FP4 pairs as int8."""

    def quantise(tensors):
        for name in [name for name in tensors if re.search(r"\.(w[123]|wq_[ab]|wo_[ab]|wkv)\.weight$", name)]:
            rows, columns = tensors[name].shape
            if ".experts." in name:
                tensors[name] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
                scales = torch.randint(120, 123, (rows, columns // 32), dtype=torch.uint8)
            elif "compressor" not in name:
                tensors[name] = (tensors[name].float() * 1024).clamp(-448, 448).to(torch.float8_e4m3fn)
                scales = torch.randint(116, 118, (rows // 128, columns // 128), dtype=torch.uint8)
            else:
                continue
            tensors[name.removesuffix("weight") + "scale"] = scales.view(torch.float8_e8m0fnu)

    new_model("deepseek_v4", o_lora_rank=128, index_head_dim=128).save_pretrained(folder)
    stored = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    return rewrite(folder, quantise, quantization_config=stored, expert_dtype="fp4")


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits.float()


def dequantised(folder, config):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=config)


def assert_runs_and_matches(model, reference, limits):
    """Compares each module that was taken with the reference's on the same input, and then the logits."""

    def compare(name, part, found, wanted):
        errors = (found.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1)
        assert errors.max() < limits[part], name

    def hook(name, module, args, kwargs, found):
        part = "linear" if isinstance(module, tilehone.transformers.Linear) else "experts"
        compare(name, part, found, reference.get_submodule(name)(*args, **kwargs))

    for name in model.tilehone_report.taken:
        model.get_submodule(name).register_forward_hook(functools.partial(hook, name), with_kwargs=True)
    tilehone.reset_stats()
    found = logits(model)
    assert sum(tilehone.stats().values()) == len(model.tilehone_report.taken) > 0
    if "logits" in limits:
        compare("logits", "logits", found, logits(reference))


@pytest.fixture(scope="module")
def fp8_folder(tmp_path_factory):
    return write_fp8(tmp_path_factory.mktemp("fp8"))


def test_deepseek_v3_fp8_matches_transformers_dequantised_result(fp8_folder):
    model = load(fp8_folder, device="cpu")
    assert_runs_and_matches(model, dequantised(fp8_folder, FineGrainedFP8Config(dequantize=True)), WITH_8_BITS)
    assert len(model.tilehone_report.taken) == 17
    assert all("fp8, as stored" in how for how in model.tilehone_report.taken.values())
    assert model.tilehone_report.left == {"lm_head": "the output layer keeps its precision"}


def test_fp8_weights_reach_the_kernels_bit_for_bit(fp8_folder):
    stored, name = load_file(fp8_folder / "model.safetensors"), "model.layers.0.self_attn.kv_a_proj_with_mqa"
    packed = load(fp8_folder, device="cpu").get_submodule(name).packed
    assert torch.equal(packed.weight.view(torch.uint8), stored[f"{name}.weight"].view(torch.uint8))
    assert torch.equal(packed.scale, stored[f"{name}.weight_scale_inv"])


def test_fp8_experts_are_requantised_to_mxfp8_on_request(fp8_folder):
    model = load(fp8_folder, weights="mxfp8", device="cpu")
    assert "mxfp8, quantised from fp8" in model.tilehone_report.taken["model.layers.1.mlp.experts"]
    assert_runs_and_matches(model, dequantised(fp8_folder, FineGrainedFP8Config(dequantize=True)), WITH_8_BIT_WEIGHTS)


def test_experts_whose_width_ends_in_half_a_block_keep_their_own_scales(tmp_path):
    def dequantise(tensors):
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            codes = tensors[name.removesuffix("_scale_inv")].float()
            scales = tensors.pop(name).repeat_interleave(128, 0).repeat_interleave(128, 1)
            tensors[name.removesuffix("_scale_inv")] = codes * scales[: codes.shape[0], : codes.shape[1]]

    model = load(write_fp8(tmp_path, "qwen3_moe", moe_intermediate_size=192), device="cpu")
    rewrite(tmp_path, dequantise, quantization_config=None)
    assert_runs_and_matches(model, dequantised(tmp_path, None), WITH_8_BITS)


@pytest.mark.parametrize(("activations", "limit"), [(None, WITH_8_BITS), ("bf16", WITH_16_BITS)])
def test_gpt_oss_mxfp4_matches_transformers_dequantised_result(tmp_path, activations, limit):
    model = load(write_gpt_oss(tmp_path), activations=activations, device="cpu")
    assert_runs_and_matches(model, dequantised(tmp_path, Mxfp4Config(dequantize=True)), limit)
    assert "mxfp4, as stored" in model.tilehone_report.taken["model.layers.0.mlp.experts"]
    assert "left   2 model.layers.*.self_attn.q_proj: the checkpoint keeps it in 16 bits" in str(model.tilehone_report)


def test_modules_that_an_fp8_checkpoint_keeps_wide_are_left_unless_asked_for(tmp_path):
    name = "model.layers.1.self_attn.o_proj"
    write_fp8(tmp_path, wide=[name])
    assert "16 bits" in load(tmp_path, device="cpu").tilehone_report.left[name]
    assert "quantised from 16-bit" in load(tmp_path, weights="fp8", device="cpu").tilehone_report.taken[name]


def test_experts_with_another_gating_function_are_left_and_still_right(tmp_path):
    model = load(write_fp8(tmp_path, hidden_act="relu"), device="cpu")
    assert "gating function" in model.tilehone_report.left["model.layers.1.mlp.experts"]
    assert_runs_and_matches(model, dequantised(tmp_path, FineGrainedFP8Config(dequantize=True)), WITH_8_BITS)


def test_deepseek_v4_fp4_modules_match_transformers_dequantised_ones(tmp_path):
    model = load(write_deepseek_v4(tmp_path), device="cpu")
    report = model.tilehone_report
    assert "mxfp4, as stored" in report.taken["model.layers.0.mlp.experts"]
    reference, batched = (
        dequantised(tmp_path, FineGrainedFP8Config(dequantize=True)),
        "model.layers.0.self_attn.o_a_proj",
    )
    assert "dequantised" in report.left[batched]
    assert torch.equal(model.get_submodule(batched).weight, reference.get_submodule(batched).weight)
    assert_runs_and_matches(model, reference, {part: WITH_8_BITS[part] for part in ("linear", "experts")})


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_16_bit_model_runs_the_shapes_that_the_command_lists(kind, tmp_path, python):
    model = new_model(kind)
    model.config.save_pretrained(tmp_path)
    convert(model)
    assert_runs_and_matches(model, new_model(kind), WITH_8_BIT_WEIGHTS)

    ran = python("-m", "tilehone", "shapes", tmp_path, "--engine", "transformers", "--format", "csv")
    rows = csv.DictReader(io.StringIO(ran.stdout))
    listed = {row["shape"].removesuffix(" topk=4") for row in rows}
    assert listed == {how.partition(",")[0] for how in model.tilehone_report.taken.values()}


# One rounding to INT4 or NVFP4 adds about 0.1 of relative error, and the experts have three.
@pytest.mark.parametrize(
    ("weights", "linear", "limits"),
    [
        ("int4", "fp8", WITH_8_BIT_WEIGHTS | {"experts": 0.25}),
        ("nvfp4", "fp8", WITH_8_BIT_WEIGHTS | {"experts": 0.25}),
        ("fp8_channel", "fp8_channel", WITH_8_BIT_WEIGHTS),
        ("bf16", "bf16", WITH_16_BITS | {"linear": 0.003}),
    ],
)
def test_a_16_bit_model_takes_the_format_that_is_asked_for(weights, linear, limits):
    model = new_model("qwen3_moe")
    convert(model, weights=weights)
    layer = model.model.layers[0]
    assert (layer.mlp.experts.packed.weights, layer.self_attn.o_proj.packed.weights) == (weights, linear)
    assert_runs_and_matches(model, new_model("qwen3_moe"), limits)


def test_experts_with_gelu_in_its_tanh_form_are_taken():
    model, reference = (new_model("mixtral", hidden_act="gelu_pytorch_tanh") for _ in range(2))
    convert(model, weights="bf16")
    assert model.model.layers[0].mlp.experts.options["activation"] == "gelu_tanh"
    assert_runs_and_matches(model, reference, WITH_16_BITS | {"linear": 0.003})


def test_a_converted_model_compiles_to_one_graph():
    model = new_model("granitemoe")
    convert(model)
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="eager")), logits(model))


def test_a_plain_call_with_gradients_on_works_under_a_device_map_and_in_float16(fp8_folder):
    found = load(fp8_folder, device_map="cpu", dtype=torch.float16)(TOKENS).logits
    wanted = logits(dequantised(fp8_folder, FineGrainedFP8Config(dequantize=True)))
    assert found.dtype == torch.float16
    assert (found - wanted).norm() / wanted.norm() < WITH_8_BITS["logits"]


def test_a_models_log_gives_the_shapes_that_its_config_does(tmp_path, python, settings, capfd):
    model = new_model("granitemoe")
    model.config.save_pretrained(tmp_path)
    convert(model)
    settings(TILEHONE_TABLES="")
    logits(model)
    (tmp_path / "log").write_text(capfd.readouterr().err)
    for source, folder in [(("--from-log", "log"), "logged"), ((".", "--engine", "transformers"), "listed")]:
        assert (
            python("-m", "tilehone", "shapes", *source, "--max-tokens", 2, "-o", folder, cwd=tmp_path).returncode == 0
        )
    for name in ("a8w8_blockscale_untuned_gemm.csv", "untuned_fmoe.csv"):
        logged, listed = (set((tmp_path / folder / name).read_text().split()) for folder in ("logged", "listed"))
        assert logged == listed


def test_a_checkpoint_that_lacks_a_scale_is_refused(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight_scale_inv"
    rewrite(write_fp8(tmp_path), lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=name):
        load(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"quant_method": "quark"}, "quant_method is 'quark'"),
        ({"quant_method": "awq", "version": "gemv"}, "version is gemv"),
        ({"quant_method": "gptq", "bits": 8}, "8 bits"),
        ({"quant_method": "gptq", "group_size": 128, "desc_act": True}, r"reordered \(desc_act\)"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format is marlin"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": 1}}, "transform_config"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["o_proj"]}, "o_proj"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, stored, message):
    with pytest.raises(ValueError, match=message):
        load(rewrite(write_fp8(tmp_path), quantization_config=stored), device="cpu")


def test_a_refused_conversion_leaves_the_model_as_it_was():
    model = new_model("mixtral")
    wanted = logits(model)
    for options, message in [({"weights": "int8"}, "weights is 'int8'"), ({"activations": "mxfp4"}, "fp8 experts")]:
        with pytest.raises(ValueError, match=message):
            convert(model, **options)
    assert torch.equal(logits(model), wanted)
    with pytest.raises(ValueError, match="float32"):
        convert(model.float())
    with pytest.raises(ValueError, match="apply to experts"):
        convert(new_model("llama"), weights="mxfp4")


def test_a_converted_model_refuses_to_be_saved_without_its_weights(tmp_path):
    model = new_model("llama")
    convert(model)
    with pytest.raises(RuntimeError, match="cannot be saved"):
        model.save_pretrained(tmp_path)


def test_smollm2_whose_widths_are_not_whole_blocks_writes_sensible_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    model = load(name, device="cpu")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tilehone.reset_stats()
    reply = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(reply).startswith("The capital of France is Paris")
    assert sum(tilehone.stats().values()) == len(reply) * 30 * 7


@pytest.mark.parametrize(
    ("kind", "sizes", "left"),
    [
        ("mamba", {"state_size": 8}, {"dt_proj", "x_proj", "out_proj"}),
        ("jamba", GROUPED | {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1}, {"dt_proj"}),
    ],
)
def test_a_layer_whose_weight_the_models_code_reads_is_left(kind, sizes, left):
    config = AutoConfig.for_model(kind, **SMALL | sizes | {"use_mamba_kernels": False})
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        want = model(TOKENS).logits.float()
        report = convert(model)
        before = sum(tilehone.stats().values())
        got = model(TOKENS).logits.float()
    assert sum(tilehone.stats().values()) - before == len(report.taken) > 0
    assert {name.split(".")[-1] for name, why in report.left.items() if "reads its weight directly" in why} == left
    assert (got - want).norm() / want.norm() < 2**0.5 * WITH_8_BITS["logits"]


def test_a_state_dict_never_passes_over_packed_weights():
    model = new_model("qwen3_moe")
    state = model.state_dict()
    convert(model)
    for part in (model, model.model.layers[0].mlp):
        with pytest.raises(RuntimeError, match="is packed, and cannot be saved"):
            part.state_dict()
    with pytest.raises(RuntimeError, match=r"layers\.0\.self_attn\.q_proj\.weight is packed, and cannot be replaced"):
        model.load_state_dict(state, strict=False)
    model.load_state_dict({"model.norm.weight": torch.zeros(256)}, strict=False)
    assert not model.model.norm.weight.any()
