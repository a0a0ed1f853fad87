"""A layer of experts from its router's logits, for few tokens: `routed_moe`, and `route` followed by `moe`.

The floor is the time to read the chosen experts once, at the card's measured bandwidth.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import harness
import tilehone
import timing
from moe_models import Model, tokens_of, weights_of
from tilehone import PackedExperts, Routing

# One of eight tensor-parallel ranks, with the score of each model's router.
MODELS = {
    "glm-5.2": (Model(6144, 256, 256, 8, "fp8"), "sigmoid"),
    "deepseek-v4-pro": (Model(7168, 384, 384, 6, "mxfp4"), "sqrtsoftplus"),
    "kimi-k2.5": (Model(7168, 256, 384, 8, "int4"), "sigmoid"),
}
TOKENS = [1, 2, 4, 8]
ROUTINGS = 32


def in_two_calls(x: Tensor, packed: PackedExperts, logits: Tensor, routing: Routing) -> Tensor:
    return tilehone.moe(x, packed, *tilehone.route(logits, routing))


def main(out: Path) -> None:
    bandwidth, _ = timing.ceilings()
    table = harness.Table(out, ["card", "model", "token", "floor_us", "routed_moe_us", "two_calls_us"])
    for name, (model, score) in MODELS.items():
        w1, w2 = weights_of(model)
        packed = tilehone.pack_experts(w1[0], w2[0], w1[1], w2[1], model.weights)
        routing = Routing(model.topk, score, torch.randn(model.experts, device="cuda") / 100)
        for tokens in TOKENS:
            with harness.surviving(f"{name} at {tokens} tokens"):
                x, draws = tokens_of(model, tokens), torch.randn(ROUTINGS, tokens, model.experts, device="cuda")
                calls = {
                    form.__name__: [partial(form, x, packed, logits, routing) for logits in draws]
                    for form in (tilehone.routed_moe, in_two_calls)
                }
                if not torch.equal(*(turn[0]() for turn in calls.values())):
                    harness.fail(f"{name} at {tokens} tokens: the two forms differ")
                touched = sum(len(tilehone.route(logits, routing)[1].unique()) for logits in draws) / ROUTINGS
                floor = touched * sum(tensor[0].nbytes for tensor in (*w1, *w2)) / bandwidth
                times = (floor, *timing.race(calls).values())
                table.add([torch.cuda.get_device_name(), name, tokens, *(f"{us:.1f}" for us in times)])


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("out", type=Path, help="the CSV file to write")
    main(flags.parse_args().out)
    harness.finish()
