import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilehone
from plain_torch import FP8, Linear, column_major, misaligned, same_bits, tokens


@pytest.fixture(scope="module")
def layer(device):
    return Linear(device)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 256, 384), (33, 200, 576), (130, 77, 100)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_linear_quantises_16_bit_input_of_any_size(device, m, n, k, dtype):
    layer, x, bias = Linear(device, n, k), tokens(device, m, k, dtype=dtype), torch.randn(n, device=device).to(dtype)
    out = tilehone.linear(x, layer.packed, bias=bias)
    assert out.dtype == dtype
    layer.check(out, x, bias)


@pytest.mark.parametrize(
    "view",
    [lambda s: s, column_major, lambda s: column_major(torch.cat([s, s]))[:5], misaligned],
    ids=["row-major", "column-major", "padded", "misaligned"],
)
def test_activation_scales_are_read_by_their_strides(device, layer, view):
    x = tokens(device, 5, 384)
    codes, scales = tilehone.quantize(x, "fp8_1x128")
    layer.check(tilehone.linear(codes, layer.packed, view(scales)), x)
    layer.check(tilehone.gemm_a8w8_blockscale(codes, layer.w, view(scales), layer.w_scale), x)


@pytest.mark.parametrize("view", [column_major, misaligned, lambda t: torch.cat([t, t], 1)[:, : t.shape[1]]])
def test_strided_and_misaligned_operands_are_handled(device, layer, view):
    x = tokens(device, 5, 384)
    codes, scales = tilehone.quantize(x, "fp8_1x128")
    codes, w = (view(t.view(torch.uint8)).view(FP8) for t in (codes, layer.w))
    layer.check(tilehone.gemm_a8w8_blockscale(codes, w, scales, view(layer.w_scale)), x)
    layer.check(tilehone.linear(view(x), tilehone.pack_linear(w, view(layer.w_scale))), x)


@pytest.mark.parametrize("lead", [(), (2, 3), (0,), (2, 0)])
def test_leading_dimensions_are_kept(device, layer, lead):
    x = tokens(device, *lead, 384)
    codes, scales = tilehone.quantize(x, "fp8_1x128")
    for out in (tilehone.linear(x, layer.packed), tilehone.linear(codes, layer.packed, scales)):
        assert out.shape == (*lead, 256)
        layer.check(out.view(-1, 256), x.view(-1, 384))


@pytest.mark.parametrize("m", [1, 5])
def test_preshuffled_scales_are_column_major_whatever_they_claim(device, layer, m):
    x, w = tokens(device, m, 384), tilehone.shuffle_weight(layer.w)
    codes, scales = tilehone.quantize(x, "fp8_1x128")
    padded = column_major(torch.cat([scales, scales]))[:m]
    for given in (column_major(scales), scales.t().contiguous().view(m, 3), padded):
        layer.check(tilehone.gemm_a8w8_blockscale_bpreshuffle(codes, w, given, layer.w_scale), x)


@pytest.mark.parametrize("view", [lambda t: t, column_major, misaligned])
def test_out_is_filled_and_returned(device, layer, view):
    x, out = tokens(device, 5, 384), view(torch.zeros(5, 256, dtype=torch.float16, device=device))
    codes, scales = tilehone.quantize(x, "fp8_1x128")
    operands = (codes, tilehone.shuffle_weight(layer.w), column_major(scales), layer.w_scale)
    assert tilehone.gemm_a8w8_blockscale_bpreshuffle(*operands, torch.float16, out) is out
    layer.check(out, x)


def test_e8m0_scales_mean_powers_of_two(device, layer):
    codes, _ = tilehone.quantize(tokens(device, 5, 384), "fp8_1x128")
    x_scale, w_scale = (torch.randint(115, 122, (n, 3), dtype=torch.uint8, device=device) for n in (5, 2))
    floats = [torch.exp2(scale.double() - 127).float() for scale in (x_scale, w_scale)]
    want = tilehone.gemm_a8w8_blockscale(codes, layer.w, *floats)
    assert same_bits(tilehone.gemm_a8w8_blockscale(codes, layer.w, x_scale, w_scale.view(torch.float8_e8m0fnu)), want)
    assert same_bits(tilehone.pack_linear(layer.w, w_scale).scale, floats[1])


def test_packing_copies(device):
    layer, x = Linear(device), tokens(device, 5, 384)
    before = tilehone.linear(x, layer.packed)
    layer.w.view(torch.uint8).zero_()
    layer.w_scale.zero_()
    assert same_bits(tilehone.linear(x, layer.packed), before)


def test_threads_share_a_packed_weight(device, layer):
    inputs = [tokens(device, 1 + i % 7, 384) for i in range(32)]
    with ThreadPoolExecutor(4) as threads:
        for x, out in zip(inputs, threads.map(lambda x: tilehone.linear(x, layer.packed), inputs), strict=True):
            layer.check(out, x)


def test_a_bad_operand_is_refused_by_name(device, layer):
    x = tokens(device, 4, 384)
    (q, s), w, ws, packed = tilehone.quantize(x, "fp8_1x128"), layer.w, layer.w_scale, layer.packed
    gemm, shuffled_gemm = tilehone.gemm_a8w8_blockscale, tilehone.gemm_a8w8_blockscale_bpreshuffle
    shuffled, fnuz = tilehone.shuffle_weight(w), torch.float8_e4m3fnuz
    over_w = shuffled.view(torch.bfloat16).flatten()[: 4 * 256].view(4, 256)
    cases = [
        ("`XQ`: is torch.float8_e4m3fnuz", lambda: gemm(q.view(fnuz), w, s, ws)),
        ("FNUZ", lambda: tilehone.pack_linear(w.view(fnuz), ws)),
        ("`XQ`: is torch.bfloat16", lambda: gemm(x, w, s, ws)),
        ("`XQ`: has shape [4, 256], but needs [M, 384]", lambda: gemm(q[:, :256], w, s, ws)),
        ("`WQ`: has K=100", lambda: gemm(q[:, :100], w[:, :100], s[:, :1], ws[:, :1])),
        ("`WQ`: is shuffled", lambda: gemm(q, shuffled, s, ws)),
        ("`WQ`: is on meta", lambda: gemm(q, w.to("meta"), s, ws)),
        ("`WQ`: was shuffled in tiles of 32", lambda: shuffled_gemm(q, tilehone.shuffle_weight(w, (32, 16)), s, ws)),
        ("`x_scale`: has shape [3, 4], but needs [4, 3]", lambda: gemm(q, w, s.t(), ws)),
        ("`x_scale`: is torch.float64", lambda: gemm(q, w, s.double(), ws)),
        ("`x_scale`: has strides", lambda: shuffled_gemm(q, shuffled, torch.cat([s, s], 1)[:, :3], ws)),
        ("`x_scale`: is missing", lambda: tilehone.linear(q, packed)),
        ("`w_scale`: has shape [3, 2], but needs [2, 3]", lambda: gemm(q, w, s, ws.t())),
        ("`w_scale`: has shape [1, 3]", lambda: tilehone.pack_linear(w, ws[:1])),
        ("`dtype`: is torch.float32", lambda: gemm(q, w, s, ws, torch.float32)),
        ("`isBpreshuffled`", lambda: gemm(q, w, s, ws, isBpreshuffled=True)),
        ("`out`: has shape [4, 384]", lambda: shuffled_gemm(q, shuffled, s, ws, out=x)),
        ("`out`: is torch.float16", lambda: shuffled_gemm(q, shuffled, s, ws, out=x[:, :256].half())),
        ("`out`: shares memory", lambda: shuffled_gemm(q, shuffled, s, ws, out=over_w)),
        ("`x`: is torch.float32", lambda: tilehone.linear(x.float(), packed)),
        ("`x`: is torch.bfloat16", lambda: tilehone.linear(x, packed, s)),
        ("`bias`: has shape [384], but needs [256]", lambda: tilehone.linear(x, packed, bias=x[0])),
        ("`w`: is shuffled", lambda: tilehone.pack_linear(shuffled, ws)),
        ("`packed`: is Tensor", lambda: tilehone.linear(x, w)),
        ("`x`: is list", lambda: tilehone.linear([1.0], packed)),
        ("N is 0", lambda: tilehone.pack_linear(w[:0], ws[:0])),
    ]
    for message, call in cases:
        with pytest.raises((ValueError, TypeError), match=re.escape(message)):
            call()
