"""One timing method for every contestant: CUDA-graph replay with a cold L2."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

Call = Callable[[], Tensor]


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    """Records `calls` back to back. They differ only in their data, so running the first compiles for all."""
    calls[0]()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def replay_us(graph: torch.cuda.CUDAGraph, lead_in: int = 1, replays: int = 1) -> float:
    """Microseconds per replay. The untimed lead-in keeps the GPU busy while the timed replays are enqueued."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(lead_in):
        graph.replay()
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / replays


def race(contestants: Mapping[str, Sequence[Call]], rounds: int = 7) -> dict[str, float]:
    """Median microseconds per call. Contestants take turns, so they share the clock's drift."""
    graphs = {name: capture(calls) for name, calls in contestants.items()}
    samples = [{name: replay_us(graph) for name, graph in graphs.items()} for _ in range(rounds)]
    return {name: statistics.median(us[name] for us in samples) / len(contestants[name]) for name in graphs}


def sustained(contestants: Mapping[str, Sequence[Call]], seconds: float = 0.1) -> dict[str, float]:
    """Microseconds per call with each running alone, for `seconds` to settle its own clock and then as long again."""
    graphs = {name: capture(calls) for name, calls in contestants.items()}
    times = {}
    for name, graph in graphs.items():
        replays = max(1, round(seconds * 1e6 / replay_us(graph)))
        times[name] = replay_us(graph, replays, replays) / len(contestants[name])
    return times


def host_us(call: Call, batch: int = 50, batches: int = 15) -> float:
    """Median microseconds that a hot eager call holds its thread. A batch is too short to fill the launch queue."""
    samples = []
    for _ in range(batches):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(batch):
            call()
        samples.append((time.perf_counter() - start) * 1e6 / batch)
    return statistics.median(samples)


def relative_error(got: Tensor, want: Tensor) -> float:
    return float((got.float() - want).norm() / want.norm())


def random_fp8(*shape: int) -> Tensor:
    """Normal values scaled as a per-128 amax quantiser leaves them."""
    out = torch.empty(shape, dtype=torch.float8_e4m3fn, device="cuda")
    for part in out.view(-1).split(1 << 28):
        part.copy_(torch.randn(part.shape, device="cuda").mul_(150).clamp_(-448, 448))
    return out


@triton.jit
def block_sums(source, sums, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    tl.store(sums + block, tl.sum(tl.load(source + block * BLOCK + tl.arange(0, BLOCK))))


def ceilings() -> tuple[float, float]:
    """This card's read bandwidth (bytes/us) and per-tensor FP8 rate (FLOP/us), measured."""
    source = torch.randint(0, 1 << 31, (1 << 29,), dtype=torch.int32, device="cuda")
    sums = source.new_empty(len(source) // 4096)
    a, b, one = random_fp8(8192, 8192), random_fp8(8192, 8192), torch.ones((), device="cuda")

    def read() -> Tensor:
        block_sums[(len(sums),)](source, sums, 4096)
        return sums

    def multiply() -> Tensor:
        return torch._scaled_mm(a, b.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    us = race({"read": [read] * 4, "fp8": [multiply] * 4})
    bandwidth, rate = source.nbytes / us["read"], 2 * 8192**3 / us["fp8"]
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e6:.2f} TB/s, {rate / 1e6:.0f} TFLOP/s", flush=True)
    return bandwidth, rate
