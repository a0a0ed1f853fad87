"""Random weights that behave somewhat as trained ones do, for any engine."""

import math
import zlib

import torch
from torch import Tensor

# A group's largest weight is about 2.3 deviations from zero, and takes the code 7.
_INT4_DEVIATION, _INT4_GROUP = 3.0, 32


def fill(name: str, w: Tensor) -> None:
    """Fills a parameter from a seed that is its name, so engines on different kernels get the same weights."""
    torch.manual_seed(zlib.crc32(name.encode()))
    gain = 0.3 if "o_proj" in name else 2 if "lm_head" in name else 1
    if w.dtype == torch.float8_e4m3fn:
        for part in w.view(-1, w.shape[-1]).split(1 << 15):
            part.copy_(torch.randn(part.shape, device=w.device).mul_(64))
    elif w.dtype == torch.uint8 and "scale" in name:
        w.fill_(127 - round(math.log2(3 * math.sqrt(32 * w.shape[-1]))))
    elif w.dtype == torch.uint8:
        w.copy_(torch.randint(256, w.shape, dtype=w.dtype, device=w.device))
    elif w.dtype == torch.int32 and name.endswith("weight_packed"):
        _fill_int4(w)
    elif w.dim() == 3 and w.itemsize == 2 and name.endswith("weight_scale"):
        w.uniform_(0.75, 1.25).div_(_INT4_DEVIATION * math.sqrt(_INT4_GROUP * w.shape[-1]))
    elif name.endswith("scale_inv"):
        # These are powers of two, because vLLM would requantise other weights for DeepGEMM.
        exponent = round(math.log2(gain / 64 / math.sqrt(128 * w.shape[-1])))
        w.copy_(torch.randint(exponent - 1, exponent + 1, w.shape, device=w.device).float().exp2())
    elif "bias" in name or "sinks" in name:
        w.copy_(torch.randn(w.shape, device=w.device) * (0.002 if "correction" in name else 0.02))
    elif w.is_floating_point() and w.dim() < 2:
        w.fill_(1)
    elif w.is_floating_point():
        w.normal_(0, 1 if "embed" in name else gain / math.sqrt(w.shape[-1]))


def _fill_int4(w: Tensor) -> None:
    """Draws each word from a pool, which is far quicker than drawing each code."""
    codes = (torch.randn(1 << 20, 8, device=w.device) * _INT4_DEVIATION).round().clamp(-7, 7).long() + 8
    pool = (codes << torch.arange(0, 32, 4, device=w.device)).sum(1).int()
    for part in w.view(-1).split(1 << 24):
        part.copy_(pool[torch.randint(len(pool), part.shape, device=w.device)])
