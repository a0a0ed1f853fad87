"""AITER's functions on INT4, NVFP4, 16-bit and per-channel FP8 weights."""

import pytest
import torch

import tilehone
from plain_torch import FP8, GEMM_LIMIT, Experts, assert_rows_close, same_bits, tokens
from tilehone import ActivationType, QuantType
from tool_layouts import words

pytestmark = pytest.mark.filterwarnings("ignore:fused_moe")
SHAPES = [(4, 256, 256), (4, 256, 128)]


def both(device, packed, w1, w2, options=(), **arguments):
    x, *routing = Experts(device).inputs(5)
    got = tilehone.fused_moe(x, w1, w2, *routing, **arguments)
    return got, tilehone.moe(x, packed, *routing, **dict(options))


def as_aiter_stores(codes, scales):
    """Follows AITER's `pack_int8_to_packed_int4` of shuffled weights, and its `shuffle_scale_for_int4`."""
    eights = tilehone.shuffle_weight((codes - 8).to(torch.int8)).view(-1, 8).view(torch.uint8) & 15
    packed = (eights[:, :4] | eights[:, 4:] << 4).view(*codes.shape[:2], -1).view(torch.int4)
    return packed, scales.mT.unflatten(1, (-1, 2)).mT.contiguous().view(-1)


def test_int4_runs_from_aiters_order_and_from_the_checkpoints(device):
    codes = [torch.randint(16, shape, device=device) for shape in SHAPES]
    scales = [(torch.rand(*shape[:2], shape[2] // 32, device=device) / 40).bfloat16() for shape in SHAPES]
    plain = [words(matrix) for matrix in codes]
    packed = tilehone.pack_experts(*plain, *scales, "int4")
    (w1, w1_scale), (w2, w2_scale) = map(as_aiter_stores, codes, scales)
    for w, (first, second) in ((plain, scales), ((w1, w2), (w1_scale, w2_scale))):
        arguments = {"quant_type": QuantType.per_1x32, "w1_scale": first, "w2_scale": second}
        assert same_bits(*both(device, packed, *w, **arguments, quant_type_a=QuantType.No))
    for wrong in (scales[0], w1_scale[1:], w1_scale.float()):
        with pytest.raises(ValueError, match="`w1_scale`"):
            both(device, packed, w1, w2, **arguments | {"w1_scale": wrong})


def test_global_scales_mean_nvfp4(device):
    quantised = [tilehone.quantize(torch.randn(shape, device=device), "nvfp4")[:2] for shape in SHAPES]
    (w1, w1_scale), (w2, w2_scale) = quantised
    scales = {"w1_scale": w1_scale, "w2_scale": w2_scale}
    scales |= {"w1_global_scale": torch.rand(4, 2, device=device) / 9, "w2_global_scale": torch.rand(4, device=device)}
    packed = tilehone.pack_experts(w1, w2, weights="nvfp4", **scales)
    assert same_bits(*both(device, packed, w1, w2, quant_type=QuantType.per_1x32, **scales))
    with pytest.raises(ValueError, match="`w1`: is shuffled"):
        both(device, packed, tilehone.shuffle_weight(w1), w2, quant_type=QuantType.per_1x32, **scales)


@pytest.mark.parametrize("quant_type", [QuantType.No, QuantType.per_Token, QuantType.per_Tensor])
def test_16_bit_and_per_channel_experts_run_plain_and_shuffled_with_situv2(device, quant_type):
    w, scales = [torch.randn(shape, device=device).bfloat16() / 16 for shape in SHAPES], {}
    if quant_type != QuantType.No:
        w, rows = [(matrix * 1000).to(FP8) for matrix in w], (256, 1) if quant_type == QuantType.per_Token else (1,)
        scales = {name: torch.rand(4, *rows, device=device) / 500 for name in ("w1_scale", "w2_scale")}
    packed = tilehone.pack_experts(*w, weights="fp8_channel" if scales else "bf16", **scales)
    betas = {"beta": 0.5, "linear_beta": 0.75}
    arguments = {"quant_type": quant_type, "activation": ActivationType.Situv2, **betas, **scales}
    for given in (w, map(tilehone.shuffle_weight, w)):
        assert same_bits(*both(device, packed, *given, {"activation": "situv2", **betas}, **arguments))


@pytest.mark.parametrize("compiled", [False, True])
def test_gemm_a16w16_takes_a_bias_any_k_and_f32_results(device, compiled):
    x, w, bias = tokens(device, 2, 3, 200), tokens(device, 70, 200), tokens(device, 70)
    torch.compiler.reset()
    gemm = (
        torch.compile(tilehone.gemm_a16w16, backend="aot_eager", fullgraph=True) if compiled else tilehone.gemm_a16w16
    )
    for otype, limit in ((None, GEMM_LIMIT), (torch.float32, 1e-5)):
        got = gemm(x, w, bias, otype)
        assert got.dtype == (otype or x.dtype)
        assert_rows_close(got, x.float() @ w.float().T + bias, limit)


@pytest.mark.parametrize(("x_shape", "w_shape"), [((5, 1), (70, 1)), ((5,), (1, 70)), ((1,), (1,))])
def test_gemm_a8w8_takes_each_shape_of_scale(device, x_shape, w_shape):
    x, w, bias = tokens(device, 5, 256).to(FP8), tokens(device, 70, 256).to(FP8), tokens(device, 1, 70)
    x_scale, w_scale = (torch.rand(shape, device=device) + 0.5 for shape in (x_shape, w_shape))
    want = (x.float() * x_scale.view(-1, 1)) @ (w.float() * w_scale.view(-1, 1)).T + bias
    assert_rows_close(tilehone.gemm_a8w8(x, w, x_scale, w_scale, bias), want, GEMM_LIMIT)


def test_the_gemms_name_what_they_refuse(device):
    x, w, one = tokens(device, 5, 256), tokens(device, 64, 256), torch.ones(1, device=device)
    for name, call in [
        ("scale_a", lambda: tilehone.gemm_a16w16(x, w, scale_a=one)),
        ("B", lambda: tilehone.gemm_a16w16(x, w.half())),
        ("B", lambda: tilehone.gemm_a16w16(x, tilehone.shuffle_weight(w))),
        ("A", lambda: tilehone.gemm_a16w16(x[:, :8], w)),
        ("XQ", lambda: tilehone.gemm_a8w8(x.to(torch.int8), w.to(torch.int8), one, one)),
        ("WQ", lambda: tilehone.gemm_a8w8(x[:, :64].to(FP8), w[:, :64].to(FP8), one, one)),
        ("w_scale", lambda: tilehone.gemm_a8w8(x.to(FP8), w.to(FP8), one, one.repeat(3))),
        ("splitK", lambda: tilehone.gemm_a8w8(x.to(FP8), w.to(FP8), one, one, splitK=2)),
    ]:
        with pytest.raises(ValueError, match=f"`{name}`"):
            call()
