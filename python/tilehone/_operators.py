"""The public names that need torch."""

from ._aiter_gemm import gemm_a8w8_blockscale, gemm_a8w8_blockscale_bpreshuffle
from ._aiter_linear import gemm_a8w8, gemm_a16w16
from ._aiter_topk import biased_grouped_topk, fused_topk
from ._fused_moe import ActivationType, QuantType, fused_moe
from ._gemm import PackedLinear, linear, pack_linear
from ._masked_moe import masked_moe
from ._moe import PackedExperts, moe, pack_experts
from ._quantize import quantize
from ._repack import repack
from ._route import Routing, route
from ._routed_moe import routed_moe
from ._shuffle import shuffle_scale, shuffle_weight

__all__ = [
    "ActivationType",
    "PackedExperts",
    "PackedLinear",
    "QuantType",
    "Routing",
    "biased_grouped_topk",
    "fused_moe",
    "fused_topk",
    "gemm_a8w8",
    "gemm_a8w8_blockscale",
    "gemm_a8w8_blockscale_bpreshuffle",
    "gemm_a16w16",
    "linear",
    "masked_moe",
    "moe",
    "pack_experts",
    "pack_linear",
    "quantize",
    "repack",
    "route",
    "routed_moe",
    "shuffle_scale",
    "shuffle_weight",
]
