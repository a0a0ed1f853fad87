import re

import pytest
import torch

import tilehone
from plain_torch import Experts, rounded, same_bits, tokens

CAPACITY = 20


@pytest.fixture(scope="module")
def layer(device):
    return Experts(device)


def arrivals(layer, counts=(3, 0, 25, 17)):
    """Tokens with NaN past each count, the counts, and which rows are in use."""
    counts = torch.tensor(counts, dtype=torch.int32, device=layer.device)
    used = torch.arange(CAPACITY, device=layer.device) < counts[:, None]
    x = tokens(layer.device, layer.count, CAPACITY, layer.hidden, dtype=layer.dtype)
    return x.masked_fill(~used[..., None], torch.nan), counts, used


def check(layer, out, x, used, **options):
    ids = used.nonzero()[:, :1].int()
    layer.check(out[used], x.to(used.device)[used], torch.ones(ids.shape), ids, **options)


@pytest.mark.parametrize("weights", ["fp8", "mxfp4", "mxfp8", "int4", "nvfp4", "fp8_channel", "bf16"])
def test_rows_past_a_count_are_neither_read_nor_written(device, weights):
    layer = Experts(device, weights, hidden=320, inter=192, biased=True)
    x, counts, used = arrivals(layer)
    out = torch.full_like(x, 7)
    assert tilehone.masked_moe(x, layer.packed, counts, out=out) is out
    check(layer, out, x, used)
    assert (out[~used] == 7).all()


@pytest.mark.parametrize("view", [lambda s: s, lambda s: s.mT.contiguous().mT], ids=["row-major", "column-major"])
@pytest.mark.parametrize("weights", ["fp8", "int4"])
def test_fp8_tokens_come_with_scales_of_any_strides(device, weights, view):
    layer = Experts(device, weights)
    x, counts, used = arrivals(layer)
    codes, scales = tilehone.quantize(x, "fp8_1x128")
    out = tilehone.masked_moe(codes, layer.packed, counts, view(scales))
    check(layer, out, x if weights == "fp8" else rounded(x, "fp8").bfloat16(), used)


@pytest.mark.parametrize("expected_rows", [0, 1, 1000])
def test_any_expectation_gives_the_right_rows(layer, expected_rows):
    x, counts, used = arrivals(layer, (-2, 20, 1, 9))
    check(layer, tilehone.masked_moe(x, layer.packed, counts.long(), expected_rows=expected_rows), x, used)


def test_options_reach_the_kernels(device):
    layer = Experts(device, "mxfp4", dtype=torch.float16)
    x, counts, used = arrivals(layer)
    options = {"activations": "bf16", "activation": "situv2"}
    out = tilehone.masked_moe(x * 4, layer.packed, counts, swiglu_limit=3.0, beta=1.5, linear_beta=2.0, **options)
    check(layer, out, x * 4, used, limit=3.0, betas=(1.5, 2.0), **options)


def test_a_strided_out_keeps_its_other_rows(layer):
    x, counts, used = arrivals(layer)
    out = torch.full_like(x, 7).mT.contiguous().mT
    check(layer, tilehone.masked_moe(x, layer.packed, counts, out=out), x, used)
    assert (out[~used] == 7).all()


def test_no_capacity_gives_an_empty_result(layer):
    x, counts, _ = arrivals(layer)
    assert tilehone.masked_moe(x[:, :0], layer.packed, counts).shape == (4, 0, 256)


def test_a_compiled_call_leaves_the_same_rows_alone(layer):
    x, counts, used = arrivals(layer)

    def both(x, counts, out):
        codes, scales = tilehone.quantize(x, "fp8_1x128")
        tilehone.masked_moe(codes, layer.packed, counts, scales, 4, out)
        return tilehone.masked_moe(x, layer.packed, counts, expected_rows=4)

    got, want = torch.full_like(x, 7), torch.full_like(x, 7)
    fresh = torch.compile(both, backend="aot_eager", fullgraph=True)(x, counts, got)
    assert same_bits(fresh[used], both(x, counts, want)[used]) and same_bits(got, want)
    check(layer, got, x, used)


def test_a_bad_operand_is_refused_by_name(layer):
    x, counts, _ = arrivals(layer)
    codes, scales = tilehone.quantize(x, "fp8_1x128")

    def call(x=x, counts=counts, **options):
        return lambda: tilehone.masked_moe(x, layer.packed, counts, **options)

    cases = {
        "`x`: has shape [3, 20, 256], but needs [4, capacity, 256]": call(x[:3]),
        "`counts`: has shape [3], but needs [4]": call(counts=counts[:3]),
        "`counts`: is torch.float32": call(counts=counts.float()),
        "`x_scale`: is missing": call(codes),
        "`x_scale`: has shape [4, 2, 20], but needs [4, 20, 2]": call(codes, x_scale=scales.mT),
        "`expected_rows`: is -1": call(expected_rows=-1),
        "`out`: is torch.float16": call(out=x.half()),
        "`out`: shares memory": call(out=x),
        "`out`: is given, but an operand needs a gradient": call(x.clone().requires_grad_(), out=x.clone()),
    }
    for message, refused in cases.items():
        with pytest.raises(ValueError, match=re.escape(message)):
            refused()
