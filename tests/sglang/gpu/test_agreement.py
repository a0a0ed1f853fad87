"""Published architectures, cut to a few layers, against SGLang's own kernels on a GPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from cut import cut

HERE = Path(__file__).resolve().parent
LIMIT = 0.03
TOKEN_COUNTS = 4
# The layers kept, the TP degree, and the least of our calls for each count of tokens.
MODELS = {
    "configs/Qwen3-30B-A3B-FP8": (1, 1, 3),
    "models/DeepSeek-V3": (4, 8, 23),
    "configs/gpt-oss-20b": (1, 1, 1),
}


def run_side_by_side(folder, names):
    paths = [HERE.parent, HERE.parents[2] / "benchmarks/engines", os.environ.get("PYTHONPATH", "")]
    running = {}
    try:
        for name in names:
            variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "TILEHONE_SGLANG": str(int(name != "stock"))}
            with (folder / f"{name}.log").open("w") as log:
                command = [sys.executable, HERE / "modules.py", folder, name]
                running[name] = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
        while not all(process.poll() == 0 for process in running.values()):
            for name, process in running.items():
                assert not process.poll(), f"{name} failed:\n{(folder / f'{name}.log').read_text()[-3000:]}"
            time.sleep(0.2)
    finally:
        for process in running.values():
            process.kill()
    return [torch.load(folder / f"{name}.pt", map_location="cpu") for name in names]


@pytest.mark.parametrize("model", MODELS)
def test_each_module_agrees_with_sglangs_own_kernels(model, shared, tmp_path):
    layers, tp, calls = MODELS[model]
    stock, ours = run_side_by_side(cut(shared / model / "config.json", tmp_path, layers, tp), ["stock", "tilehone"])
    worst = {}
    for module, outputs in stock["outputs"].items():
        got, want = (torch.cat(each).float() for each in (ours["outputs"][module], outputs))
        rows = (got - want).norm(dim=-1) / want.norm(dim=-1)
        worst[module] = float(rows.max())
        print(f"{model} {module}: median row {rows.median():.4f}, worst {rows.max():.4f}, of {len(rows)}")
    assert stock["calls"] == 0
    assert ours["calls"] >= calls * TOKEN_COUNTS
    assert any(module.endswith("mlp") for module in worst)
    assert not {module: error for module, error in worst.items() if not error <= LIMIT}
