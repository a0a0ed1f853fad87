"""Low-precision kernels for LLM inference, tuned to the model being served.

Operands are torch tensors, on the CPU or an NVIDIA GPU, and work is enqueued on torch's current stream.
"""

# ruff: noqa: F403, F405

import sys
from typing import TYPE_CHECKING

from . import _native
from ._devices import reload, reset_stats, stats
from ._native import UntunedError
from ._tune import TuneSummary, tune

__version__ = _native.VERSION
__all__ = [
    "ActivationType",
    "PackedExperts",
    "PackedLinear",
    "QuantType",
    "Routing",
    "TuneSummary",
    "UntunedError",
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
    "reload",
    "repack",
    "reset_stats",
    "route",
    "routed_moe",
    "shuffle_scale",
    "shuffle_weight",
    "stats",
    "tune",
]

# Importing torch takes seconds, which the `tilehone` command should not pay.
if TYPE_CHECKING or "torch" in sys.modules:
    from ._operators import *
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tilehone' has no attribute {name!r}")
        from . import _operators

        globals().update((public, getattr(_operators, public)) for public in _operators.__all__)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
