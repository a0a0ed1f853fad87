import io
import re

import pytest
import torch

import tilehone
from plain_torch import Experts, same_bits


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("group", "zero_points"), [(32, True), (64, False), (128, True)])
def test_int4_takes_its_group_from_the_scales(device, group, zero_points, dtype):
    layer = Experts(device, "int4", hidden=320, inter=192, dtype=dtype, group=group, zero_points=zero_points)
    x, gains, ids = layer.inputs(9)
    layer.check(tilehone.moe(x, layer.packed, gains, ids), x, gains, ids)


def test_a_hidden_size_of_one_group_leaves_the_choice_to_the_down_projection(device):
    layer = Experts(device, "int4", hidden=64, inter=256, group=128)
    x, gains, ids = layer.inputs(3)
    layer.check(tilehone.moe(x, layer.packed, gains, ids), x, gains, ids)


def test_int4_codes_may_come_eight_to_an_int32(device):
    layer = Experts(device, "int4")
    w1, w2 = (w.view(torch.int32).mT.contiguous().mT for w in (layer.w1, layer.w2))
    assert same_bits(tilehone.pack_experts(w1, w2, *layer.tensors[2:], "int4").data, layer.packed.data)


@pytest.mark.parametrize("shape", [(), (4,), (4, 1), (4, 1, 1), (4, 2), (4, 2, 1), (4, 256)])
def test_fp8_scales_for_a_matrix_or_more_are_repeated_for_its_rows(device, shape):
    layer, first, second = (
        Experts(device, "fp8_channel"),
        torch.rand(shape, device=device),
        torch.rand(4, device=device),
    )
    by_expert = first.reshape(4, -1, 1) if shape else first.expand(4, 1, 1)
    rows = (by_expert.repeat_interleave(256 // by_expert.shape[1], 1), second[:, None, None].repeat(1, 256, 1))
    got, want = (
        tilehone.pack_experts(layer.w1, layer.w2, *scales, "fp8_channel") for scales in ((first, second), rows)
    )
    assert same_bits(got.data, want.data)


def test_one_global_scale_serves_gate_and_up(device):
    layer = Experts(device, "nvfp4")
    one = layer.extras["w1_global_scale"][:, 0]
    got, want = (
        tilehone.pack_experts(*layer.tensors, "nvfp4", **layer.extras | {"w1_global_scale": scales})
        for scales in (one, torch.stack([one, one], 1))
    )
    assert same_bits(got.data, want.data) and not same_bits(got.data, layer.packed.data)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "int4", "group": 64, "zero_points": True, "dtype": torch.float16},
        {"weights": "bf16", "dtype": torch.float16},
        {"weights": "nvfp4", "biased": True},
        {"weights": "fp8_channel"},
    ],
    ids=lambda options: options["weights"],
)
def test_pickled_experts_give_the_same_bits(device, options):
    layer, file = Experts(device, **options), io.BytesIO()
    torch.save(layer.packed, file)
    packed, (x, *routing) = torch.load(io.BytesIO(file.getvalue()), weights_only=False), layer.inputs(5)
    out = tilehone.moe(x, packed, *routing)
    layer.check(out, x, *routing)
    assert same_bits(out, tilehone.moe(x, layer.packed, *routing))


def test_a_bad_operand_is_refused_by_name(device):
    int4, nvfp4 = Experts(device, "int4", zero_points=True), Experts(device, "nvfp4")
    channel, wide = Experts(device, "fp8_channel"), Experts(device, "bf16")
    zeros, (x, *routing) = int4.extras["w1_zero"], int4.inputs(3)

    def pack(layer, **changes):
        operands = dict(zip(("w1", "w2", "w1_scale", "w2_scale"), layer.tensors, strict=True)) | layer.extras
        return lambda: tilehone.pack_experts(**operands | changes, weights=layer.weights)

    cases = {
        "`w1_scale`: has shape [4, 256, 16], but needs [4, 256, 8 for groups of 32 or 4 for groups of 64": pack(
            int4, w1_scale=int4.w1_scale.repeat(1, 1, 2)
        ),
        "`w1_scale`: has shape [4, 128, 8], but needs [4, 256, 8]": pack(int4, w1_scale=int4.w1_scale[:, :128]),
        "`w2_scale`: has shape [4, 256, 2], but needs [4, 256, 4]": pack(int4, w2_scale=int4.w2_scale[..., :2]),
        "`w1_scale`: is torch.float32": pack(int4, w1_scale=int4.w1_scale.float()),
        "`w2_scale`: is torch.float16, but must be torch.bfloat16": pack(int4, w2_scale=int4.w2_scale.half()),
        "`w2_scale`: is missing": pack(int4, w2_scale=None),
        "`w2_zero`: is missing": pack(int4, w2_zero=None),
        "`w1_zero`: holds 16": pack(int4, w1_zero=torch.full_like(zeros, 16)),
        "`w1_zero`: is torch.int32": pack(int4, w1_zero=zeros.int()),
        "`w1_zero`: has shape [4, 256, 4], but needs [4, 256, 8]": pack(int4, w1_zero=zeros[..., :4]),
        "`w1`: has shape [4, 256, 16], but needs [4, 256, 32]": pack(int4, w1=int4.w1.view(torch.int32)[..., :16]),
        "`w1_zero`: is given, but nvfp4 weights have none": pack(nvfp4, w1_zero=zeros),
        "`w2_global_scale`: is missing": pack(nvfp4, w2_global_scale=None),
        "`w2_global_scale`: has shape [4, 2]": pack(nvfp4, w2_global_scale=nvfp4.extras["w1_global_scale"]),
        "`w1_global_scale`: is given, but int4": pack(int4, **nvfp4.extras),
        "`w2_scale`: has shape [4, 2, 1], but needs [4, 256, 1]": pack(channel, w2_scale=channel.w2_scale[:, :2]),
        "`w1_scale`: is given, but bf16 weights have none": pack(wide, w1_scale=channel.w1_scale),
        "`w2`: is torch.float16, but must be torch.bfloat16": pack(wide, w2=wide.w2.half()),
        "is f16, but the experts were packed from bf16": lambda: tilehone.moe(x.half(), int4.packed, *routing),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=re.escape(message)):
            call()
