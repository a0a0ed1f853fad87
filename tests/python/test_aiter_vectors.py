"""Answers from AITER's own reference code."""

import pytest
import torch
from safetensors import safe_open

import tilehone
from plain_torch import FP8, GEMM_LIMIT, MOE_LIMITS, assert_rows_close, same_bits
from tilehone import ActivationType, QuantType

SCHEMES = {
    "fp8": ("fp8", "fp8"),
    "a4w4": ("mxfp4", "mxfp4"),
    "a8w4": ("mxfp4", "mxfp8"),
    "a16w4": ("mxfp4", "bf16"),
    "mxfp8": ("mxfp8", "mxfp8"),
}
MOES = [
    "a16w4_swiglu_bias",
    "a4w4_silu",
    "a4w4_swiglu_bias",
    "a8w4_silu_limit",
    "a8w4_swiglu_bias",
    "fp8_expert_mask",
    "fp8_gelu_doweight",
    "fp8_silu",
    "mxfp8_silu",
    "mxfp8_swiglu",
]


@pytest.fixture
def load(shared, device):
    def read(name):
        with safe_open(shared / "aiter" / "vectors" / f"{name}.safetensors", "pt") as file:
            return {key: file.get_tensor(key).to(device) for key in file.keys()}, file.metadata()  # noqa: SIM118

    return read


@pytest.mark.parametrize(
    ("name", "scheme"), [("fp8_1x128_e4m3fn", "fp8_1x128"), ("mxfp8_e4m3fn", "mxfp8"), ("mxfp4", "mxfp4")]
)
def test_quantisers_are_bit_exact(load, name, scheme):
    t, _ = load(f"quant_{name}")
    for dtype in ("bf16", "f32"):
        codes, scales = tilehone.quantize(t[f"{dtype}.x"], scheme)
        assert same_bits(codes, t[f"{dtype}.q"])
        assert same_bits(scales, t[f"{dtype}.scale"])


def test_shuffles_are_bit_exact(load):
    t, metadata = load("shuffle")
    weights = {
        "w_16x16": {},
        "w_16x16_experts": {},
        "w_16x16_bf16": {},
        "w_32x16": {"layout": (32, 16)},
        "w_interleave_gate_up": {"is_guinterleave": True, "gate_up": True},
        "w_interleave_down": {"is_guinterleave": True},
    }
    for case, options in weights.items():
        assert same_bits(tilehone.shuffle_weight(t[f"{case}.x"], **options), t[f"{case}.y"]), case
    for case in ("scale", "scale_padded"):
        assert same_bits(tilehone.shuffle_scale(t[f"{case}.x"]), t[f"{case}.y"]), case
    for case, gate_up in (("scale_interleave_gate_up", True), ("scale_interleave_down", False)):
        x, y = t[f"{case}.x"].unflatten(0, (int(metadata["experts"]), -1)), t[f"{case}.y"]
        assert same_bits(tilehone._shuffle.unshuffle_scale(case, y, x.shape, gate_up), x), case


@pytest.mark.parametrize("name", ["m1_n256_k512", "m33_n208_k384", "m64_n128_k1024", "m7_n200_k256"])
def test_gemms_match(load, name):
    t, _ = load(f"gemm_e4m3fn_{name}")
    x, w = t["XQ"].view(FP8), t["WQ"].view(FP8)
    results = [
        tilehone.gemm_a8w8_blockscale(x, w, t["x_scale"], t["w_scale"]),
        tilehone.linear(x, tilehone.pack_linear(w, t["w_scale"]), t["x_scale"]),
    ]
    if "WQ_shuffled" in t:
        w = t["WQ_shuffled"].view(FP8)
        results.append(tilehone.gemm_a8w8_blockscale_bpreshuffle(x, w, t["x_scale_t"], t["w_scale"]))
    for out in results:
        assert_rows_close(out, t["out_f32"], GEMM_LIMIT)


@pytest.mark.filterwarnings("ignore:fused_moe keeps")
@pytest.mark.parametrize("name", MOES)
def test_moes_match(load, name):
    t, metadata = load(f"moe_{name}")
    weights, activations = SCHEMES[metadata["scheme"]]

    def fused(order):
        w1, w2 = (t[f"{w}{order}"].view(torch.float4_e2m1fn_x2 if weights == "mxfp4" else FP8) for w in ("w1", "w2"))
        w1.is_shuffled = w2.is_shuffled = bool(order)
        return tilehone.fused_moe(
            t["hidden_states"],
            w1,
            w2,
            t["topk_weight"],
            t["topk_ids"],
            t.get("expert_mask"),
            ActivationType[metadata["act_type"].removeprefix("ActivationType.")],
            QuantType[metadata["q_type"].removeprefix("QuantType.")],
            metadata["doweight_stage1"] in ("1", "True"),
            *(t.get(f"{w}_scale{order}", t[f"{w}_scale"]) for w in ("w1", "w2")),
            bias1=t.get("bias1"),
            bias2=t.get("bias2"),
            swiglu_limit=float(metadata.get("swiglu_limit", 0)),
            gate_mode=metadata["gate_mode"] if order else "separated",
            activations=activations,
        )

    out = fused("")
    assert_rows_close(out, t["out_f32"], MOE_LIMITS[activations])
    if "w1_shuffled" in t:
        assert same_bits(fused("_shuffled"), out)
