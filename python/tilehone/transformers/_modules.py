"""The modules that stand in for a model's own."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

import tilehone

from .._gemm import LinearWeights


class _Packed(nn.Module):
    """A module whose weights are not parameters, and which a state dict would otherwise pass over in silence."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        raise RuntimeError(f"{prefix}* is packed, and cannot be saved; keep the checkpoint that it was loaded from")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        given = [key for key in state_dict if key.startswith(prefix) and key != f"{prefix}bias"]
        if given:
            raise RuntimeError(f"{given[0]} is packed, and cannot be replaced; load the model again")
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class Linear(_Packed):
    """A linear layer whose weight is packed. With over `most_tokens` tokens, a 16-bit one is left to torch."""

    bias: torch.Tensor | None

    def __init__(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor | None,
        bias: torch.Tensor | None,
        *,
        weights: LinearWeights = "fp8",
        most_tokens: int | None = None,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = codes.shape
        self.packed = tilehone.pack_linear(codes, scales, weights=weights)
        self.most_tokens = most_tokens
        self.register_buffer("bias", bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.most_tokens is not None and x.numel() > self.most_tokens * self.in_features:
            return nn.functional.linear(x, self.packed.weight, self.bias)
        return tilehone.linear(x, self.packed, bias=self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Experts(_Packed):
    """A layer's routed experts, packed, and called as transformers calls its own. `options` go to `tilehone.moe`."""

    def __init__(self, packed: tilehone.PackedExperts, **options: Any) -> None:
        super().__init__()
        self.packed = packed
        self.options = options

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        return tilehone.moe(hidden_states, self.packed, top_k_weights, top_k_index.int(), **self.options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.options.items())
