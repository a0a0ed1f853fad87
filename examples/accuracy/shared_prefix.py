"""Greedy decoding of prompts that begin alike, with one copy of the keys and values of their common start.

A few-shot prompt is mostly its examples. On a CPU, computing and reading them once for each question costs more than
the rest of the model. This serves models whose layers all use plain causal attention.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

NAME = "shared_prefix"


class _Attention:
    """An attention function that keeps its own cache: the prefix once, and a row for what follows in each prompt."""

    def __init__(self, rows: int, capacity: int) -> None:
        self.size = (rows, capacity)
        self.prefix: dict[int, torch.Tensor] = {}  # by layer: [key or value, head, token, channel]
        self.tails: dict[int, torch.Tensor] = {}  # by layer: [key or value, row, head, token, channel]
        self.first_row = 0
        self.slots = torch.empty(0)  # [row, new token]: where in its tail each new token goes

    def __call__(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: Any,
        *,
        scaling: float,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        if key.shape != value.shape or any(options.get(o) is not None for o in ("sliding_window", "s_aux", "softcap")):
            raise ValueError("this model's attention is not plain causal attention; run it without --share-prefix")
        layer, new = module.layer_idx, torch.stack([key, value]).float()
        _, rows, heads, length, channels = new.shape
        if layer not in self.prefix:
            self.prefix[layer] = new[:, 0]
            self.tails[layer] = new.new_zeros(2, self.size[0], heads, self.size[1], channels)
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(query, key, value, is_causal=True, scale=scaling, enable_gqa=True).transpose(1, 2), None

        prefix, end = self.prefix[layer], int(self.slots.max()) + 1
        tail = self.tails[layer][:, self.first_row : self.first_row + rows, :, :end]
        tail.scatter_(3, self.slots[None, :, None, :, None].expand_as(new), new)
        q = (query.float() * scaling).reshape(rows, heads, -1, channels)
        future = torch.arange(end, device=q.device) > self.slots.repeat(1, q.shape[2] // length)[:, None, :, None]
        scores = [torch.einsum("rhqc,htc->rhqt", q, prefix[0]), (q @ tail[0].mT).masked_fill_(future, -torch.inf)]
        on_prefix, on_tail = torch.cat(scores, -1).softmax(-1).split([prefix.shape[2], end], -1)
        out = torch.einsum("rhqt,htc->rhqc", on_prefix, prefix[1]) + on_tail @ tail[1]
        return out.reshape(query.shape).transpose(1, 2).to(query.dtype), None

    def move_row(self, source: int, target: int) -> None:
        for tails in self.tails.values():
            tails[:, target] = tails[:, source]


@torch.inference_mode()
def generate(
    model: PreTrainedModel, prompts: list[list[int]], max_new_tokens: int, is_done: Callable[[list[int]], bool]
) -> Iterator[tuple[int, list[int]]]:
    """Yields the index and the new tokens of each prompt as it finishes. The prompts share at least one token."""
    shared = min(map(len, prompts)) - 1
    while any(prompt[:shared] != prompts[0][:shared] for prompt in prompts):
        shared -= 1
    attention = _Attention(len(prompts), max(map(len, prompts)) - shared + max_new_tokens)

    def next_tokens(tokens: list[list[int]], starts: list[int], first_row: int = 0) -> list[int]:
        ids = torch.tensor(tokens, device=model.device)
        positions = ids.new_tensor(starts)[:, None] + torch.arange(ids.shape[1], device=model.device)
        attention.first_row, attention.slots = first_row, positions - shared
        return model(ids, position_ids=positions, use_cache=False, logits_to_keep=1).logits[:, -1].argmax(-1).tolist()

    usual = model.config._attn_implementation
    AttentionInterface.register(NAME, attention)
    model.set_attn_implementation(NAME)
    try:
        next_tokens([prompts[0][:shared]], [0])
        running = [(row, next_tokens([prompt[shared:]], [shared], row)) for row, prompt in enumerate(prompts)]
        while True:
            for row in reversed(range(len(running))):
                if len(running[row][1]) >= max_new_tokens or is_done(running[row][1]):
                    yield running[row]
                    attention.move_row(len(running) - 1, row)
                    running[row] = running[-1]
                    running.pop()
            if not running:
                return
            starts = [len(prompts[index]) + len(new) - 1 for index, new in running]
            for (_, new), token in zip(running, next_tokens([new[-1:] for _, new in running], starts), strict=True):
                new.append(token)
    finally:
        model.set_attn_implementation(usual)
        attention.tails.clear()
