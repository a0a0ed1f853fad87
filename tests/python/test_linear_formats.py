"""Linear layers in other formats than FP8 blocks, and batches of them."""

import io
import re

import pytest
import torch

import tilehone
from plain_torch import FP8, GEMM_LIMIT, Linear, assert_rows_close, dequantize, rounded, same_bits, tokens

FORMATS = ["bf16", "fp8_channel", "fp8_32x32", "mxfp8"]


@pytest.mark.parametrize(("m", "n", "k"), [(1, 256, 384), (33, 200, 576), (130, 77, 100)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weights", FORMATS)
def test_each_format_takes_any_size(device, weights, dtype, m, n, k):
    layer = Linear(device, n, k, weights, dtype=dtype)
    x, bias = tokens(device, m, k, dtype=dtype), torch.randn(n, device=device).to(dtype)
    out = tilehone.linear(x, layer.packed, bias=bias)
    assert (out.dtype, layer.packed.runs_as) == (dtype, weights if weights in FORMATS[:2] else "fp8")
    layer.check(out, x, bias)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("weights", ["bf16", "fp8", "fp8_32x32"])
def test_each_matrix_of_a_batch_has_its_own_part_of_a_token(device, weights, batch):
    layer, x = Linear(device, 128, 256, weights, batch), tokens(device, 2, 5, batch, 256)
    bias = torch.randn(batch, 128, device=device)
    layer.check(tilehone.linear(x, layer.packed, bias=bias), x, bias)
    if weights == "fp8":
        codes, scales = tilehone.quantize(x[0], "fp8_1x128")
        for given in (scales, scales.permute(1, 2, 0).contiguous().permute(2, 0, 1)):
            layer.check(tilehone.linear(codes, layer.packed, given), x[0])


def test_16_bit_weights_stay_where_they_are(device):
    w = torch.nn.Parameter(tokens(device, 64, 128))
    packed = tilehone.pack_linear(w, weights="bf16")
    assert packed.weight.data_ptr() == w.data_ptr() and packed.nbytes == w.nbytes and not packed.weight.requires_grad


@pytest.mark.parametrize("m", [1, 5])
@pytest.mark.parametrize(
    ("view", "is_copied"),
    [
        (lambda x: x.transpose(0, 1).contiguous().transpose(0, 1), False),
        (lambda x: torch.cat([x, x], 2)[..., 64:], False),
        (lambda x: torch.cat([x, x], 1)[:, 1:4], False),
        (lambda x: x.mT.contiguous().mT, True),
        (lambda x: x[:, :1].expand(-1, 3, -1), True),
    ],
    ids=["by matrix", "columns of a wider one", "parts of a longer one", "column-major", "repeated"],
)
def test_16_bit_weights_read_strided_tokens_in_place(device, view, is_copied, m):
    layer, x = Linear(device, 40, 64, "bf16", 3), view(tokens(device, m, 3, 64))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = tilehone.linear(x, layer.packed)
    assert any(event.name == "aten::clone" for event in profile.events()) == is_copied
    layer.check(out, x)


def test_16_bit_weights_give_f32_results(device):
    layer, x = Linear(device, 48, 1000, "bf16"), tokens(device, 5, 2000)[:, 1000:]
    out = tilehone.linear(x, layer.packed, dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_rows_close(out, x.cpu().float() @ layer.values.t(), 1e-4)


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.transpose(0, 1).contiguous().transpose(0, 1)])
def test_out_is_filled_and_returned(device, view):
    layer, x = Linear(device, 40, 64, "bf16", 3), tokens(device, 5, 3, 64)
    out = view(torch.zeros(5, 3, 40, dtype=x.dtype, device=device))
    assert tilehone.linear(x, layer.packed, out=out) is out
    layer.check(out, x)


def test_scales_per_channel_may_be_one_for_the_tensor(device):
    layer, x = Linear(device, weights="fp8_channel"), tokens(device, 5, 384)
    (codes, scales), one = tilehone.quantize(x, "fp8_channel"), torch.tensor(0.01, device=device)
    layer.check(tilehone.linear(codes, layer.packed, scales), x)
    assert same_bits(tilehone.pack_linear(layer.w, layer.w_scale[:, 0], weights="fp8_channel").scale, layer.w_scale)
    got = tilehone.linear(codes, tilehone.pack_linear(layer.w, one, weights="fp8_channel"), one)
    assert_rows_close(got, codes.cpu().float() @ layer.w.cpu().float().t() * 1e-4, GEMM_LIMIT)


@pytest.mark.parametrize("spread", range(0, 24, 3))
@pytest.mark.parametrize("weights", ["mxfp8", "fp8_32x32"])
def test_folding_never_changes_a_row_by_over_a_thousandth(device, weights, spread):
    layer = Linear(device, 160, 200, weights)
    scales = layer.w_scale - torch.randint(spread + 1, (len(layer.w_scale), 1)).to(device, torch.uint8)
    packed, want = tilehone.pack_linear(layer.w, scales, weights=weights), dequantize(layer.w, scales, weights)
    if packed.runs_as == "bf16":
        assert spread > 3 and torch.equal(packed.weight.cpu().float(), want)
    else:
        assert_rows_close(dequantize(packed.weight, packed.scale, "fp8_128x128")[:, :200], want, 0.001)


def test_a_group_of_zeros_does_not_set_its_blocks_scale(device):
    layer, x = Linear(device, weights="mxfp8"), tokens(device, 5, 384)
    layer.w.view(torch.uint8)[3, :32], layer.w_scale[3, 0], layer.values[3, :32] = 0, 140, 0
    layer.check(tilehone.linear(x, tilehone.pack_linear(layer.w, layer.w_scale, weights="mxfp8")), x)


def test_a_layer_that_cannot_be_folded_says_so_and_takes_the_same_calls(device, capfd):
    layer, x = Linear(device, weights="mxfp8"), tokens(device, 5, 384)
    layer.w_scale[130] -= 20
    packed = tilehone.pack_linear(layer.w, layer.w_scale, weights="mxfp8")
    assert (packed.weights, packed.runs_as) == ("mxfp8", "bf16")
    assert re.search("runs as bf16.*row 130", capfd.readouterr().err)
    values, (codes, scales) = dequantize(layer.w, layer.w_scale, "mxfp8").t(), tilehone.quantize(x, "fp8_1x128_ue8m0")
    for got, given, dtype in [
        (tilehone.linear(x, packed, ue8m0_from=0), x, torch.bfloat16),
        (tilehone.linear(x.half(), packed), x, torch.float16),
        (tilehone.linear(codes, packed, scales), dequantize(codes, scales, "fp8_1x128"), torch.bfloat16),
    ]:
        assert got.dtype == dtype
        assert_rows_close(got, rounded(given, "bf16") @ values, GEMM_LIMIT)


@pytest.mark.parametrize("weights", FORMATS)
def test_pickled_and_compiled_layers_give_the_same_bits(device, weights):
    layer, x, file = Linear(device, weights=weights), tokens(device, 5, 384), io.BytesIO()
    torch.save(layer.packed, file)
    packed = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: tilehone.linear(x, packed), backend="aot_eager", fullgraph=True)
    assert same_bits(compiled(x), tilehone.linear(x, layer.packed))


def test_16_bit_weights_can_be_packed_in_compiled_code(device):
    layer, x = Linear(device, 40, 64, "bf16", 3), tokens(device, 3, 5, 64)

    def project(x, w):
        return tilehone.linear(x.transpose(0, 1), tilehone.pack_linear(w, weights="bf16"), dtype=torch.float32)

    layer.check(torch.compile(project, backend="aot_eager", fullgraph=True)(x, layer.w), x.transpose(0, 1))


def test_a_bad_operand_is_refused_by_name(device):
    wide, channel, tiles = (Linear(device, weights=weights) for weights in FORMATS[:3])
    batch, x = Linear(device, 128, 128, batch=2), tokens(device, 4, 384)
    pack, linear, (codes, scales) = tilehone.pack_linear, tilehone.linear, tilehone.quantize(x, "fp8_1x128")
    cases = {
        "`weights`: is `int4`": lambda: pack(channel.w, channel.w_scale, weights="int4"),
        "`w_scale`: is missing": lambda: pack(channel.w, weights="fp8_channel"),
        "`w_scale`: is given": lambda: pack(wide.w, channel.w_scale, weights="bf16"),
        "`w`: is torch.float8_e4m3fn": lambda: pack(channel.w, weights="bf16"),
        "`w`: has shape [0, 384]": lambda: pack(wide.w[:0], weights="bf16"),
        "`w_scale`: has shape [1, 256], but needs [256, 1]": lambda: pack(
            channel.w, channel.w_scale.t(), weights="fp8_channel"
        ),
        "`w_scale`: has shape [8, 12], but needs [256, 12]": lambda: pack(tiles.w, tiles.w_scale, weights="mxfp8"),
        "`w_scale`: is torch.float32": lambda: pack(tiles.w, tiles.w_scale.float(), weights="fp8_32x32"),
        "a batch needs 16-bit weights, or block scales": lambda: pack(batch.w[:, :64], batch.w_scale),
        "`x`: has shape [4, 128], but needs [..., 2, 128]": lambda: linear(x[:, :128], batch.packed),
        "`x`: is torch.float16, but must be torch.bfloat16": lambda: linear(x.half(), wide.packed),
        f"`x`: is {FP8}": lambda: linear(codes, wide.packed, scales),
        "`x_scale`: has shape [4, 3], but needs [4, 1]": lambda: linear(codes, channel.packed, scales),
        "`dtype`: is torch.float16": lambda: linear(x, wide.packed, dtype=torch.float16),
        "`dtype`: is torch.float32": lambda: linear(x, channel.packed, dtype=torch.float32),
        "`ue8m0_from`: is given": lambda: linear(x, channel.packed, ue8m0_from=100),
        "`out`: has shape [4, 384]": lambda: linear(x, wide.packed, out=x),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=re.escape(message)):
            call()


@pytest.mark.parametrize(
    ("weights", "batch"), [("fp8", None), ("fp8", 2), ("fp8_channel", None), ("mxfp8", None), ("bf16", None)]
)
def test_gated_tokens_stand_for_silu_of_the_gate_times_up(device, weights, batch):
    layer, lead = Linear(device, weights=weights, batch=batch), (2, 5, *[batch] * bool(batch))
    x = tokens(device, *lead, 2 * 384)
    gate, up = x.float().chunk(2, -1)
    compiled = torch.compile(tilehone.linear, backend="aot_eager", fullgraph=True)
    for linear in (tilehone.linear, compiled):
        layer.check(linear(x, layer.packed, gated=True), (torch.nn.functional.silu(gate) * up).bfloat16())
    with pytest.raises(ValueError, match=r"`x`: has shape .*384\], but needs .*768\]"):
        tilehone.linear(x[..., :384], layer.packed, gated=True)


def test_gated_tokens_cannot_be_quantised_already(device):
    codes, scales = tilehone.quantize(tokens(device, 3, 2 * 384), "fp8_1x128")
    with pytest.raises(ValueError, match="`x`: is already quantised, but gated tokens must be 16-bit"):
        tilehone.linear(codes, Linear(device).packed, scales, gated=True)
