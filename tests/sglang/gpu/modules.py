"""modules.py MODEL NAME: runs each module of a real model on the same inputs, and saves the outputs in MODEL/NAME.pt.

The one named `tilehone` runs beside `stock`, and routes by stock's logits, so that a near tie cannot change an expert.
"""

import os
import re
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
from loopback import meeting_in
from runners import first, load
from sglang_server import use_lifelike_weights

MODULES = re.compile(r"layers\.\d+\.(mlp|self_attn\.\w+_proj\w*)$")
ROUTERS = re.compile(r"mlp\.(gate|router)$")
TOKENS = (1, 8, 64, 200)


def watch_router(module, outputs, stock):
    def after(_, __, output):
        outputs.append(first(output).clone())
        if stock:
            logits = stock.pop(0).to(first(output).dtype)
            return (logits, *output[1:]) if isinstance(output, tuple) else logits
        return None

    module.register_forward_hook(after)


@torch.no_grad()
def main(folder, name):
    use_lifelike_weights()
    os.environ.update(meeting_in(folder))
    runner = load(folder, load_format="dummy")
    saved, outputs = folder / "stock.pt", defaultdict(list)
    while name != "stock" and not saved.exists():
        time.sleep(0.2)
    stock = {} if name == "stock" else torch.load(saved)["outputs"]
    for path, module in runner.model.named_modules():
        if ROUTERS.search(path):
            watch_router(module, outputs[path], stock.get(path))
    for path, module in runner.model.named_modules():
        for count in TOKENS if MODULES.search(path) else ():
            torch.manual_seed(count)
            width = getattr(module, "input_size", runner.model_config.hidden_size)
            outputs[path].append(first(module(torch.randn(count, width, device="cuda").bfloat16())).clone())
    calls = sum(sys.modules["tilehone"].stats().values()) if "tilehone" in sys.modules else 0
    torch.save({"outputs": dict(outputs), "calls": calls}, folder / f"{name}.part")
    (folder / f"{name}.part").rename(folder / f"{name}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
    # Shutting down takes many seconds.
    sys.stdout.flush()
    os._exit(0)
