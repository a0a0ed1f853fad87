"""Runs the first block of experts in a loaded model, and routes as its model does."""

from importlib.metadata import version
from typing import NamedTuple

import torch

import tilehone
from checkpoints import ROUTED_SCALE


class Block(NamedTuple):
    out: torch.Tensor
    logits: torch.Tensor
    calls: int


def calls():
    return sum(tilehone.stats().values())


def run_block(runner, x):
    block, before = runner.model.model.layers[0].mlp, calls()
    out, count = block(x.clone()), calls() - before
    if version("sglang") != "0.5.17":
        from sglang.srt.distributed import tensor_model_parallel_all_reduce

        # Later releases sum over the ranks outside the block.
        out = tensor_model_parallel_all_reduce(out)
    logits = (getattr(block, "gate", None) or block.router)(x)
    return Block(out, (logits[0] if isinstance(logits, tuple) else logits).float(), count)


def softmax_routing(logits):
    chosen = logits.topk(2)
    return chosen.values.softmax(-1), chosen.indices


def sigmoid_routing(logits):
    chosen = logits.sigmoid().topk(2)
    return ROUTED_SCALE * chosen.values / chosen.values.sum(-1, keepdim=True), chosen.indices
