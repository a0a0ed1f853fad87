"""Published architectures, cut to a few layers, against vLLM's own kernels."""

from statistics import median

import pytest
from cut import cut

LIMIT = 0.03
STEPS = 6
# The layers kept, the TP degree, our calls in one step, and the streams that a layer of experts uses.
MODELS = {
    "configs/Qwen3-30B-A3B-FP8": (2, 1, 6, 1),
    "models/GLM-5.2-FP8": (4, 8, 21, 2),
    "configs/gpt-oss-20b": (2, 1, 2, 1),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, shared, engines, tmp_path_factory):
    layers, tp, calls, streams = MODELS[request.param]
    folder = cut(shared / request.param / "config.json", tmp_path_factory.mktemp("model"), layers, tp)
    return engines("modules.py", folder, False, True), calls, streams


def test_each_module_agrees_with_vllms_own_kernels(model):
    findings, calls, _ = model
    assert findings["calls"] >= calls * STEPS
    assert any(name.endswith("mlp") for name in findings["errors"])
    for name, rows in findings["errors"].items():
        print(f"{name}: median row {median(rows):.4f}, worst {max(rows):.4f}, of {len(rows)}")
    wrong = {name: [row for row in rows if not row <= LIMIT] for name, rows in findings["errors"].items()}
    assert not {name: rows for name, rows in wrong.items() if rows}


def test_replayed_graphs_give_the_bits_of_eager_calls_beside_the_shared_experts_stream(model):
    findings, _, streams = model
    assert findings["replays"] == [{"different": 0, "streams": streams}] * 4
