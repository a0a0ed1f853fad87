"""The public names that need torch."""

from ._aiter_gemm import gemm_a8w8_blockscale, gemm_a8w8_blockscale_bpreshuffle
from ._fused_moe import ActivationType, QuantType, fused_moe
from ._gemm import PackedLinear, linear, pack_linear
from ._masked_moe import masked_moe
from ._moe import PackedExperts, moe, pack_experts
from ._quantize import quantize
from ._repack import repack
from ._shuffle import shuffle_scale, shuffle_weight

__all__ = [
    "ActivationType",
    "PackedExperts",
    "PackedLinear",
    "QuantType",
    "fused_moe",
    "gemm_a8w8_blockscale",
    "gemm_a8w8_blockscale_bpreshuffle",
    "linear",
    "masked_moe",
    "moe",
    "pack_experts",
    "pack_linear",
    "quantize",
    "repack",
    "shuffle_scale",
    "shuffle_weight",
]
