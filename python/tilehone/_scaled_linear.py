"""FP8 linear layers whose scales are not in 128x128 blocks, run on the memory in which an engine keeps them."""

import torch
from torch import Tensor

from ._gemm import pack_linear
from ._tensors import BLOCK, MX_GROUP


def channel_scales(scales: Tensor, rows: int) -> Tensor:
    """f32 `[N, 1]`, from a scale for each row or one for the tensor."""
    return scales.float().reshape(-1, 1).expand(rows, 1).clone(memory_format=torch.contiguous_format)


def fold_in_place(w: Tensor, scales: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Gives each 128x128 block of MXFP8 weights one scale. They stay MXFP8, for any code of the engine that reads them.

    Returns the blocks' f32 scales, or else a bf16 copy of weights whose scales vary too widely, and None for the other.
    K must be a multiple of 128.
    """
    n, k = w.shape
    scales = scales.view(torch.uint8)[:n, : k // MX_GROUP]
    packed = pack_linear(w, scales, weights="mxfp8")
    if packed.scale is None:
        return None, packed.weight
    exponents = packed.scale.to(torch.float8_e8m0fnu).view(torch.uint8)
    w.copy_(packed.weight)
    scales.copy_(exponents.repeat_interleave(BLOCK, 0)[:n].repeat_interleave(BLOCK // MX_GROUP, 1))
    return packed.scale, None
