import re

import pytest
import torch

import tilehone
from plain_torch import MOE_LIMITS, Experts, assert_rows_close, rounded, same_bits


@pytest.fixture(scope="module")
def layer(device):
    return Experts(device)


@pytest.mark.parametrize(
    ("weights", "activations"),
    [
        *((weights, None) for weights in ("fp8", "mxfp4", "mxfp8", "int4", "nvfp4", "fp8_channel", "bf16")),
        *((weights, "bf16") for weights in ("mxfp4", "mxfp8", "fp8_channel")),
        ("mxfp4", "mxfp4"),
    ],
)
def test_each_scheme_runs_widths_that_are_not_whole_blocks(device, weights, activations):
    layer = Experts(device, weights, hidden=320, inter=192)
    inputs = layer.inputs(9)
    layer.check(tilehone.moe(inputs[0], layer.packed, *inputs[1:], activations), *inputs, activations)


@pytest.mark.parametrize(
    ("activation", "limit", "early"),
    [("swiglu", None, False), ("gelu", 0.5, True), ("gelu_tanh", None, False), ("situv2", None, True)],
)
def test_options_reach_the_kernels(device, activation, limit, early):
    layer = Experts(device, "mxfp4", biased=True)
    x, gains, ids = layer.inputs(9)
    x = x.half() * 4
    out = tilehone.moe(x, layer.packed, gains, ids, "bf16", activation, limit, doweight_stage1=early)
    layer.check(out, x, gains, ids, "bf16", activation=activation, limit=limit, early=early)


@pytest.mark.parametrize("betas", [(1.5, 2.0), (2.0, float("inf"))])
def test_situv2_takes_its_bounds(device, betas):
    layer = Experts(device, "bf16")
    x, gains, ids = layer.inputs(9)
    out = tilehone.moe(x * 8, layer.packed, gains, ids, activation="situv2", beta=betas[0], linear_beta=betas[1])
    layer.check(out, x * 8, gains, ids, activation="situv2", betas=betas)


@pytest.mark.parametrize("view", [lambda s: s, lambda s: torch.cat([s, s]).t().contiguous().t()[:9]])
@pytest.mark.parametrize("weights", ["fp8", "mxfp4", "int4"])
def test_fp8_tokens_come_with_scales_of_any_strides(device, weights, view):
    layer = Experts(device, weights, hidden=320)
    x, gains, ids = layer.inputs(9)
    codes, scales = tilehone.quantize(x, "fp8_1x128")
    out = tilehone.moe(codes, layer.packed, gains, ids, x_scale=view(scales))
    layer.check(out, x if weights == "fp8" else rounded(x, "fp8").bfloat16(), gains, ids)


def test_fp8_tokens_give_the_type_that_is_asked_for_or_that_the_experts_have(device, layer):
    x, gains, ids = layer.inputs(3)
    codes, scales = tilehone.quantize(x, "fp8_1x128")
    layer.check(tilehone.moe(codes, layer.packed, gains, ids, x_scale=scales, dtype=torch.half), x.half(), gains, ids)
    halves = Experts(device, "int4", dtype=torch.half)
    halves.check(tilehone.moe(codes, halves.packed, gains, ids, x_scale=scales), rounded(x, "fp8").half(), gains, ids)


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.t().contiguous().t()])
def test_out_is_filled_and_returned(layer, view):
    x, gains, ids = layer.inputs(5)
    out = view(torch.zeros_like(x))
    assert tilehone.moe(x, layer.packed, gains, ids, out=out) is out
    assert same_bits(out, tilehone.moe(x, layer.packed, gains, ids))


def test_routing_may_come_as_torch_topk_gives_it(layer):
    x, gains, ids = layer.inputs(6)
    gains = gains.bfloat16()
    want = tilehone.moe(x, layer.packed, gains.float(), ids)
    strided = torch.cat([ids, ids], 1).long()[:, :2]
    assert same_bits(tilehone.moe(x.t().contiguous().t(), layer.packed, gains, strided), want)
    batched = tilehone.moe(x.view(2, 3, -1), layer.packed, gains.view(2, 3, 2), ids.view(2, 3, 2))
    assert same_bits(batched, want.view(2, 3, -1))


def test_a_64_bit_id_does_not_wrap_round_to_an_expert(layer):
    x, gains, ids = layer.inputs(6)
    ids = ids.long()
    ids[:, 0] += 2**32
    ids[0, 0] = -(2**32)
    layer.check(tilehone.moe(x, layer.packed, gains, ids), x, gains, ids)


def test_no_tokens_give_an_empty_result(layer):
    x, gains, ids = layer.inputs(0)
    assert tilehone.moe(x, layer.packed, gains, ids).shape == (0, 256)


@pytest.mark.parametrize("kind", ["expert_mask", "expert_map"])
def test_the_ranks_sum_to_the_whole_layer(device, kind):
    whole = Experts(device, count=8)
    x, gains, ids = whole.inputs(9, topk=3)
    total = 0
    for rank in range(2):
        packed = tilehone.pack_experts(*(t[rank::2] for t in whole.tensors))
        local = torch.arange(8, device=device) % 2 == rank
        selector = local if kind == "expert_mask" else torch.where(local, torch.arange(8, device=device) // 2, -1)
        total += tilehone.moe(x, packed, gains, ids, **{kind: selector}).float()
    assert_rows_close(total, whole.reference(x, gains, ids, "fp8"), MOE_LIMITS["fp8"])


def test_a_map_is_checked_again_once_it_is_written(device, layer):
    x, gains, ids = layer.inputs(3)
    mapping = torch.tensor([0, 1, 2, 3, -1], dtype=torch.int32, device=device)
    layer.check(tilehone.moe(x, layer.packed, gains, ids, expert_map=mapping), x, gains, ids)
    mapping[4] = 4
    with pytest.raises(ValueError, match="`expert_map`: holds 4"):
        tilehone.moe(x, layer.packed, gains, ids, expert_map=mapping)


def test_a_bad_operand_is_refused_by_name(device, layer):
    (x, gains, ids), (w1, w2, s1, s2) = layer.inputs(3), layer.tensors
    mask = torch.tensor([1, 1, 1, 1, 0, 0], dtype=torch.int32, device=device)
    mapping = torch.tensor([0, 1, 2, 3, -1, -1], dtype=torch.int32, device=device)
    pack, (codes, scales) = tilehone.pack_experts, tilehone.quantize(x, "fp8_1x128")

    def moe(x=x, gains=gains, ids=ids, **options):
        return tilehone.moe(x, layer.packed, gains, ids, **options)

    cases = [
        ("pass a 0/1 mask as expert_mask", lambda: moe(expert_map=mask)),
        ("pass a map as expert_map", lambda: moe(expert_mask=mapping)),
        ("marks 6 experts as local", lambda: moe(expert_mask=torch.ones_like(mask))),
        ("one or the other", lambda: moe(expert_mask=mask, expert_map=mapping)),
        ("`x`: has shape [3, 128]", lambda: moe(x=x[:, :128])),
        ("`x`: is torch.float32", lambda: moe(x=x.float())),
        ("`topk_ids`: has shape [2, 2], but needs [3, topk]", lambda: moe(ids=ids[:2])),
        ("`topk_weight`: has shape [3, 1]", lambda: moe(gains=gains[:, :1])),
        ("`topk_weight`: is torch.int32", lambda: moe(gains=ids, ids=gains)),
        ("`activations`: is `mxfp4`, but these weights run only with fp8", lambda: moe(activations="mxfp4")),
        ("`activation`: is `relu`", lambda: moe(activation="relu")),
        ("`beta`: belongs to situv2", lambda: moe(beta=2.0)),
        ("`linear_beta`: is 0", lambda: moe(activation="situv2", linear_beta=0.0)),
        ("`x_scale`: is missing", lambda: moe(x=codes)),
        ("`x`: is torch.bfloat16", lambda: moe(x_scale=scales)),
        ("`x_scale`: has shape [2, 3], but needs [3, 2]", lambda: moe(x=codes, x_scale=scales.t())),
        ("`dtype`: is torch.float32", lambda: moe(x=codes, x_scale=scales, dtype=torch.float32)),
        ("`dtype`: is torch.float16", lambda: moe(dtype=torch.float16)),
        ("`out`: has shape [2, 256]", lambda: moe(out=x[:2].clone())),
        ("`out`: shares memory", lambda: moe(out=x)),
        ("`swiglu_limit`: is -1", lambda: moe(swiglu_limit=-1)),
        ("`weights`: is `fp8_32x32`", lambda: pack(w1, w2, s1, s2, "fp8_32x32")),
        ("`w1`: is torch.float8_e4m3fn", lambda: pack(w1, w2, s1, s2, "mxfp4")),
        ("`w1_scale`: is torch.float32", lambda: pack(w1, w2, s1, s2, "mxfp8")),
        ("FNUZ", lambda: pack(w1.view(torch.float8_e4m3fnuz), w2, s1, s2)),
        ("only gated experts", lambda: pack(w1[:, :128], w2, s1, s2)),
        ("`w1`: is shuffled", lambda: pack(tilehone.shuffle_weight(w1), w2, s1, s2)),
        ("`w2_scale`: has shape [4, 2, 2], but needs [4, 2, 1]", lambda: pack(w1, w2, s1, s1)),
        ("`bias2`: has shape [3, 256]", lambda: pack(w1, w2, s1, s2, bias2=x)),
    ]
    for message, call in cases:
        with pytest.raises(ValueError, match=re.escape(message)):
            call()


@pytest.mark.parametrize("count", [3, 200])
def test_ue8m0_rounds_each_step_as_vllm_does(device, count):
    layer = Experts(device)
    x, gains, ids = layer.inputs(count)
    got = tilehone.moe(x, layer.packed, gains, ids, ue8m0=True)
    want = layer.reference_with_ue8m0(x, gains, ids)
    # Without these roundings a row differs by 0.06. What is left is the odd code that a last bit flips.
    assert (got.cpu().float() - want).norm() < 0.012 * want.norm()
    with pytest.raises(ValueError, match="`ue8m0`: is set, but needs FP8 experts"):
        tilehone.moe(x, Experts(device, "mxfp4").packed, gains, ids, ue8m0=True)
