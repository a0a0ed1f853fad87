"""SGLang's server on lifelike random weights. It takes the arguments of `sglang serve`.

Its `/server_info` also gives what a race needs, such as tilehone's calls. SGLang's workers import this file again,
which is how they get the same changes.
"""

import runpy
import sys
from typing import Any


def use_lifelike_weights() -> None:
    """Replaces what `--load-format dummy` loads, whose layers are all alike and whose logits have no spread."""
    import torch
    from random_weights import fill
    from sglang.srt.model_loader import loader

    @torch.no_grad()
    def initialize(model: torch.nn.Module) -> None:
        for name, w in model.named_parameters():
            fill(name, w.data)

    loader.initialize_dummy_weights = initialize


def extend_server_info() -> None:
    import torch
    from sglang.srt.managers.scheduler import Scheduler

    def get_internal_state(scheduler: Any, request: Any, stock: Any = Scheduler.get_internal_state) -> Any:
        reply = stock(scheduler, request)
        reply.internal_state |= {
            "card": torch.cuda.get_device_name(),
            "steps": scheduler.forward_ct,
            "weight_bytes": sum(w.nbytes for w in scheduler.tp_worker.model_runner.model.parameters()),
            "tilehone": sys.modules["tilehone"].stats() if "tilehone" in sys.modules else {},
        }
        return reply

    Scheduler.get_internal_state = get_internal_state


if __name__ == "__mp_main__":
    use_lifelike_weights()
    extend_server_info()

if __name__ == "__main__":
    sys.argv += ["--load-format", "dummy"]
    runpy.run_module("sglang.launch_server", run_name="__main__")
