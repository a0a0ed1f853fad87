"""Published architectures, cut to a few layers, against vLLM's own kernels.

By default vLLM rounds the scales of FP8 activations up to powers of two, and so rounds every activation to another
code than we do. The engine `plain` is vLLM's same kernels with that turned off, which is the recipe that we follow.
"""

import pytest
import torch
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
    runs = engines("modules.py", folder, stock={}, plain={"VLLM_USE_DEEP_GEMM_E8M0": "0"}, tilehone={})
    assert runs["plain"]["calls"] == 0
    assert runs["tilehone"]["calls"] >= calls * STEPS
    return runs, streams


def errors(runs, name, reference):
    """Each module's relative difference between two engines, for every row."""
    found = {}
    for module, outputs in runs[reference]["outputs"].items():
        got, want = (torch.cat(calls).float() for calls in (runs[name]["outputs"][module], outputs))
        found[module] = rows = (got - want).norm(dim=-1) / want.norm(dim=-1)
        print(f"{name} against {reference}, {module}: median row {rows.median():.4f}, worst {rows.max():.4f}")
    assert any(module.endswith("mlp") for module in found)
    return found


def test_each_module_agrees_with_vllms_own_kernels_on_the_same_scales(model):
    worst = {module: float(rows.max()) for module, rows in errors(model[0], "tilehone", "plain").items()}
    assert not {module: error for module, error in worst.items() if not error <= LIMIT}


def test_each_module_is_as_close_to_vllms_default_as_vllms_own_kernels_are(model):
    ours, control = (errors(model[0], name, "stock") for name in ("tilehone", "plain"))
    for module, rows in ours.items():
        assert rows.max() <= max(LIMIT, 1.1 * control[module].max()), module


def test_replayed_graphs_give_the_bits_of_eager_calls_beside_the_shared_experts_stream(model):
    runs, streams = model
    assert runs["tilehone"]["replays"] == [{"different": 0, "streams": streams}] * 4
