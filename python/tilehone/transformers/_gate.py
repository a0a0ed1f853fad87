"""Which of the kernels' gating functions a set of experts uses.

Configs do not say it reliably (gpt-oss's says "silu"), so the module's own function is run and compared.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

_FUNCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "swiglu": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * (up + 1),
}


def identify(experts: Any) -> dict[str, Any] | None:
    """The `activation` and `swiglu_limit` with which `tilehone.moe` computes the same, if there are any."""
    points = torch.tensor([-4096, -30, -3, -1.5, -0.25, 0.5, 1.25, 2.5, 6, 9, 30, 4096], device="cpu")
    gate, up = torch.meshgrid(points, points, indexing="ij")
    fused = torch.cat([gate, up], -1) if experts.is_concatenated else torch.stack([gate, up], -1).flatten(-2)
    try:
        wanted = experts._apply_gate(fused).float()
    except (RuntimeError, AttributeError, TypeError):
        return None  # It has weights of its own, or needs more than gate and up.
    caps = [getattr(experts, name, None) for name in ("limit", "swiglu_limit")]
    for limit in [None, *(float(cap) for cap in caps if cap)]:
        capped = (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))
        for name, function in _FUNCTIONS.items():
            uncapped_swiglu = name == "swiglu" and limit is None  # The kernels would cap it at 7.
            if not uncapped_swiglu and torch.allclose(function(*capped), wanted, rtol=1e-5, atol=1e-5):
                return {"activation": name, "swiglu_limit": limit}
    return None
