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


def test_a_bad_operand_is_refused_by_name(device):
    x = tokens(device, 4, 128)
    with pytest.raises(ValueError, match="`scheme`: is `int4`"):
        tilehone.quantize(x, "int4")
    with pytest.raises(ValueError, match=r"`x`: is torch\.float64"):
        tilehone.quantize(x.double(), "mxfp4")
    with pytest.raises(ValueError, match="`x`: has shape"):
        tilehone.quantize(x[0], "fp8_128x128")
    with pytest.raises(ValueError, match="a multiple of 16"):
        tilehone.shuffle_weight(x)
