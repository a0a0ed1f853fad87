"""FP8 linear layers whose scales are not in 128x128 blocks, run on the memory in which an engine keeps them."""

import torch
from torch import Tensor

from ._conversions import as_e8m0
from ._formats import LINEAR_WEIGHTS
from ._gemm import LinearWeights, pack_linear
from ._tensors import BLOCK, E8M0


def channel_scales(scales: Tensor, rows: int) -> Tensor:
    """f32 `[N, 1]`, from a scale for each row or one for the tensor."""
    return scales.float().reshape(-1, 1).expand(rows, 1).clone(memory_format=torch.contiguous_format)


def fold_in_place(w: Tensor, scales: Tensor, weights: LinearWeights = "mxfp8") -> tuple[Tensor | None, Tensor | None]:
    """Gives each 128x128 block of "mxfp8" or "fp8_32x32" weights one scale. They keep their format, for any code of the
    engine that reads them.

    Returns the blocks' f32 scales, or else a bf16 copy of weights whose scales vary too widely, and None for the other.
    K must be a multiple of 128, and `scales` E8M0 or powers of two in f32.
    """
    scheme = LINEAR_WEIGHTS[weights].scheme
    (rows, columns), (height, width) = scheme.scale_shape(*w.shape), scheme.group
    scales = scales[:rows, :columns]
    packed = pack_linear(w, as_e8m0(scales), weights=weights)
    if packed.scale is None:
        return None, packed.weight
    folded = packed.scale.repeat_interleave(BLOCK // height, 0)[:rows].repeat_interleave(BLOCK // width, 1)
    w.copy_(packed.weight)
    scales.copy_(folded.to(torch.float8_e8m0fnu).view(scales.dtype) if scales.dtype in E8M0 else folded)
    return packed.scale, None
