"""Each quantising tool's tensors, turned into tilehone's layout, stand for the same weights."""

import pytest
import torch

import tool_layouts
from plain_torch import E2M1
from tilehone import _conversions


def nibbles(codes):
    pairs = codes.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).long()


def int4_values(matrix):
    codes = nibbles(matrix.codes)
    group = codes.shape[-1] // matrix.scales.shape[-1]
    assert group in (32, 64, 128)
    zeros = 8 if matrix.zeros is None else matrix.zeros.repeat_interleave(group, -1)
    return (codes - zeros) * matrix.scales.float().repeat_interleave(group, -1)


def stacked(make):
    made = [make() for _ in range(3)]
    names = set(made[0][0]) - {"weight_shape"}
    return {name: torch.stack([tensors[name] for tensors, _ in made]) for name in names}, [v for _, v in made]


@pytest.mark.parametrize("tool", ["compressed-tensors", "gptq", "awq"])
@pytest.mark.parametrize(("k", "group"), [(96, 32), (192, 64), (256, 128), (512, 256), (384, -1), (96, -1)])
@pytest.mark.parametrize("is_symmetric", [True, False])
def test_int4_weights_keep_their_values(tool, k, group, is_symmetric):
    tensors, want = stacked(lambda: tool_layouts.int4(24, k, tool, group, is_symmetric))
    convert = getattr(_conversions, f"from_{tool.replace('-', '_')}")
    assert torch.equal(int4_values(convert(**tensors)), torch.stack(want))
    assert torch.equal(int4_values(convert(**{name: tensor[1] for name, tensor in tensors.items()})), want[1])


def test_gptqs_second_version_stores_zero_points_as_they_are():
    tensors, want = tool_layouts.int4(8, 64, "gptq", 32, True)
    tensors["qzeros"] = tool_layouts.words(torch.full((2, 8), 8))
    assert torch.equal(int4_values(_conversions.from_gptq(**tensors, version=2)), want)


@pytest.mark.parametrize("tool", ["modelopt", "compressed-tensors"])
def test_nvfp4_weights_keep_their_values(tool):
    tensors, want = tool_layouts.nvfp4(8, 64, tool)
    matrix = _conversions.from_nvfp4(*list(tensors.values())[:3], divides=tool != "modelopt")
    got = E2M1[nibbles(matrix.codes)] * matrix.scales.float().repeat_interleave(16, -1) * matrix.global_scale
    torch.testing.assert_close(got, want, rtol=1e-6, atol=0)


def test_reordered_groups_are_declined_by_name():
    tensors, _ = tool_layouts.int4(8, 64, "gptq", 32, True)
    with pytest.raises(ValueError, match="`g_idx` reorders the groups"):
        _conversions.from_gptq(**tensors | {"g_idx": tensors["g_idx"].flip(0)})
    assert _conversions.int4_obstacle(4, 128, "desc_act") == "its groups are reordered (desc_act)"
    assert _conversions.int4_obstacle(4, -1, "desc_act") is None
    assert "8 bits" in _conversions.int4_obstacle(8, 128)
    assert "groups of 16" in _conversions.int4_obstacle(4, 16)
