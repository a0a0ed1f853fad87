"""Published architectures, cut to a few layers, against vLLM's own kernels."""

import pytest
import torch
from cut import cut

LIMIT = 0.03
STEPS = 9
# The layers kept, the TP degree, the fewest calls of ours in a step, and the streams that a layer of experts uses.
MODELS = {
    "configs/Qwen3-30B-A3B-FP8": (2, 1, 6, 1),
    "models/GLM-5.2-FP8": (4, 8, 21, 2),
    "models/Kimi-K2.5": (3, 8, 2, 2),
    "configs/gpt-oss-20b": (2, 1, 2, 1),
}


def row_errors(ours, theirs):
    got, want = (torch.cat(calls).float().flatten(0, -2) for calls in (ours, theirs))
    return (got - want).norm(dim=-1) / want.norm(dim=-1)


@pytest.fixture(scope="module", params=MODELS)
def model(request, shared, engines, tmp_path_factory):
    layers, tp, calls, streams = MODELS[request.param]
    folder = cut(shared / request.param / "config.json", tmp_path_factory.mktemp("model"), layers, tp)
    runs = engines("modules.py", folder, "stock", "tilehone")
    assert runs["tilehone"]["calls"] >= calls * STEPS
    return runs, streams


def test_each_module_agrees_with_vllms_own_kernels(model):
    runs, worst = model[0], {}
    for module, outputs in runs["stock"]["outputs"].items():
        rows = row_errors(runs["tilehone"]["outputs"][module], outputs)
        worst[module] = float(rows.max())
        print(f"{module}: median row {rows.median():.4f}, worst {rows.max():.4f}, of {len(rows)}")
    assert any(module.endswith("mlp") for module in worst)
    assert not {module: error for module, error in worst.items() if not error <= LIMIT}


def test_replayed_graphs_give_the_bits_of_eager_calls_beside_the_shared_experts_stream(model):
    runs, streams = model
    assert runs["tilehone"]["replays"] == [{"different": 0, "streams": streams}] * 4
