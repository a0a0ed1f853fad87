import pytest
import torch
import torch.nn.functional as F

import tilehone
from plain_torch import FP8, assert_rows_close, dequantize, same_bits, tokens


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("scheme", "rows"), [("fp8_1x128", 1), ("fp8_128x128", 128)])
def test_fp8_blocks_never_straddle_matrices_and_may_be_partial(device, scheme, rows, dtype):
    x = tokens(device, 2, 130, 200, dtype=dtype)
    codes, scales = tilehone.quantize(x, scheme)
    values = x.cpu().float()
    want = F.max_pool2d(values.abs(), (rows, 128), ceil_mode=True) / 448
    assert same_bits(scales, want)
    assert same_bits(codes, (values / want.repeat_interleave(rows, 1).repeat_interleave(128, 2)[:, :130, :200]).to(FP8))


@pytest.mark.parametrize(("scheme", "width", "limit"), [("mxfp8", 200, 0.04), ("mxfp4", 100, 0.2)])
def test_mx_codes_and_scales_give_back_the_values(device, scheme, width, limit):
    x = tokens(device, 3, 2, 200).transpose(0, 1)
    codes, scales = tilehone.quantize(x, scheme)
    assert (codes.shape, scales.shape, scales.dtype) == ((2, 3, width), (2, 3, 7), torch.uint8)
    assert_rows_close(dequantize(codes, scales, scheme), x, limit)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("group", [None, 64, 128])
def test_int4_spans_each_group_with_its_sixteen_values(device, group, dtype):
    x = tokens(device, 2, 5, 200, dtype=dtype)
    codes, scales = tilehone.quantize(x, "int4", group=group)
    values, group = x.cpu().float(), group or 32
    want = F.max_pool1d(values.abs(), group, ceil_mode=True) / 7.5
    assert same_bits(scales, want.to(torch.float16 if dtype == torch.float16 else torch.bfloat16))
    steps = scales.cpu().float().repeat_interleave(group, -1)[..., :200]
    assert torch.equal(dequantize(codes, scales, "int4", group), (values / steps).round().clamp(-8, 7) * steps)


def test_nvfp4_scales_each_matrix_into_the_range_of_its_groups_scales(device):
    x = tokens(device, 3, 5, 200) * torch.tensor([1e-6, 1e4, 0], device=device).bfloat16()[:, None, None]
    codes, scales, global_scale = tilehone.quantize(x, "nvfp4")
    values = x.cpu().float()
    assert same_bits(global_scale, torch.cat([values[:2].abs().amax((1, 2)) / torch.tensor(2688.0), torch.ones(1)]))
    factors = global_scale.cpu()[:, None, None]
    assert same_bits(scales[:2], (F.max_pool1d((values / factors).abs(), 16, ceil_mode=True) / 6)[:2].to(FP8))
    assert_rows_close(dequantize(codes, scales, "nvfp4") * factors, x, 0.13)


def test_fp8_per_channel_has_one_scale_a_row(device):
    x = tokens(device, 2, 5, 1000)
    codes, scales = tilehone.quantize(x, "fp8_channel")
    want = x.cpu().float().abs().amax(-1, keepdim=True) / 448
    assert same_bits(scales, want) and same_bits(codes, (x.cpu().float() / want).to(FP8))


def test_fp8_in_32x32_blocks_has_scales_that_are_powers_of_two(device):
    x = tokens(device, 2, 40, 200)
    codes, scales = tilehone.quantize(x, "fp8_32x32")
    want = (F.max_pool2d(x.cpu().double().abs(), 32, ceil_mode=True) / 448).log2().ceil() + 127
    assert same_bits(scales, want.byte())
    assert_rows_close(dequantize(codes, scales, "fp8_32x32"), x, 0.04)


def test_a_bad_operand_is_refused_by_name(device):
    x = tokens(device, 4, 128)
    with pytest.raises(ValueError, match="`scheme`: is `int8`"):
        tilehone.quantize(x, "int8")
    for scheme, group in (("int4", 16), ("mxfp4", 32)):
        with pytest.raises(ValueError, match=f"`group`: is {group}"):
            tilehone.quantize(x, scheme, group=group)
    with pytest.raises(ValueError, match=r"`x`: is torch\.float64"):
        tilehone.quantize(x.double(), "mxfp4")
    with pytest.raises(ValueError, match="`x`: has shape"):
        tilehone.quantize(x[0], "fp8_128x128")
    with pytest.raises(ValueError, match="a multiple of 16"):
        tilehone.shuffle_weight(x)
