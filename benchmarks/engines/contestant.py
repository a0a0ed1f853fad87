"""One engine of a race, which `race.py` starts: `contestant.py SETTINGS_AS_JSON RESULT.json`.

Engines start side by side, each holding a lock file shared. They then hold it exclusively, in turns, to be timed.
"""

import fcntl
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

LOCK = Path(tempfile.gettempdir(), "tilehone-engine-race.lock").open("w")  # noqa: SIM115
fcntl.flock(LOCK, fcntl.LOCK_SH)

import torch  # noqa: E402
from lifelike import greedy, prompts, start  # noqa: E402

from vllm import LLM  # noqa: E402

PREFILL = 8192
STEPS, TRACED_STEPS = 48, 4
# By then every request of a batch has had its prompt read.
LEAD_STEPS = 14


def context(batch: int) -> int:
    """The prompts' length, which falls with the batch so that the cache fits beside the other engines."""
    return 1024 if batch <= 8 else 512 if batch <= 64 else 64


def decode(llm: LLM, batch: int, steps: int, measure: Callable[[Callable[[], int]], Any]) -> Any:
    """Gives `measure` some steps in which every request is decoding, as a function that counts their tokens."""
    engine = llm.llm_engine
    for index, prompt in enumerate(prompts(llm, batch, context(batch))):
        engine.add_request(f"{time.time()}-{index}", prompt, greedy(steps + LEAD_STEPS + 10))
    for _ in range(LEAD_STEPS):
        engine.step()
    figure = measure(lambda: sum(len(engine.step()) for _ in range(steps)))
    while engine.has_unfinished_requests():
        engine.step()
    return figure


def prefill(llm: LLM, measure: Callable[[Callable[[], int]], Any]) -> Any:
    request = prompts(llm, 1, PREFILL)
    return measure(lambda: len(llm.generate(request, greedy(1), use_tqdm=False)))


def milliseconds(work: Callable[[], int]) -> float:
    """The time for each token that `work` gives."""
    begun = time.perf_counter()
    tokens = work()
    return (time.perf_counter() - begun) * 1e3 / tokens


def kernels(work: Callable[[], int]) -> list[tuple[str, float, float]]:
    """Each kernel that `work` runs, as its name, start and microseconds."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [(event.name[:140], event.time_range.start, event.time_range.elapsed_us()) for event in events]


def likeliest_tokens(llm: LLM) -> list[int]:
    """The likeliest next token at each position of some prompts."""
    scored = llm.generate(prompts(llm, 8, 128), greedy(1, prompt_logprobs=1), use_tqdm=False)
    return [max(p, key=lambda token: p[token].logprob) for request in scored for p in request.prompt_logprobs[1:]]


def take_turn() -> None:
    fcntl.flock(LOCK, fcntl.LOCK_UN)
    time.sleep(0.1)
    fcntl.flock(LOCK, fcntl.LOCK_EX)


def main(settings: dict[str, Any], path: Path) -> None:
    batches, rounds = settings["batches"], settings["rounds"]
    sizes = {"max_model_len": PREFILL + 256, "max_num_seqs": max(8, *batches), "max_num_batched_tokens": PREFILL}
    llm = start(settings["model"], **sizes | settings["engine"])
    result: dict[str, Any] = {
        "card": torch.cuda.get_device_name(),
        "weight_bytes": llm.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)[0],
        "likeliest": likeliest_tokens(llm),
        "ms": {},
    }

    def time_all(steps: int) -> dict[str, list[float]]:
        times = {f"decode {batch}": [batch * decode(llm, batch, steps, milliseconds)] for batch in batches}
        return times | {f"prefill {PREFILL}": [prefill(llm, milliseconds) for _ in range(3)]}

    if rounds:
        time_all(TRACED_STEPS)
        torch.cuda.empty_cache()
    for _ in range(rounds):
        take_turn()
        for work, times in time_all(STEPS).items():
            result["ms"].setdefault(work, []).extend(times)
    if "tilehone" in sys.modules:
        result["calls"] = sys.modules["tilehone"].stats()
    path.write_text(json.dumps(result))

    if rounds and settings["profile"]:
        # This comes last, because the profiler slows every later launch.
        take_turn()
        traces = {f"decode {batch}": (TRACED_STEPS, decode(llm, batch, TRACED_STEPS, kernels)) for batch in batches}
        result["traces"] = traces | {f"prefill {PREFILL}": (1, prefill(llm, kernels))}
        path.write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
    # An engine takes many seconds to shut down, during which the others would wait for the lock.
    sys.stdout.flush()
    os._exit(0)
