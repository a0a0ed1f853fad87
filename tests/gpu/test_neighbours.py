"""Calls finish, with the same bits, beside other work: another stream, a collective, or a process under MPS."""

import ctypes
import time
from contextlib import contextmanager

import pytest
import torch

import tilehone
from plain_torch import Experts, Linear, same_bits, tokens

# Each CTA says that it runs, and then goes on until the host lets it go, or for about a minute. With pages, it stores
# to random ones meanwhile, which holds up the loads of every CTA on its SM.
NEIGHBOUR = """
extern "C" __global__ void neighbour(volatile int* running, volatile int* released, int* memory, int pages) {
  unsigned state = blockIdx.x * blockDim.x + threadIdx.x;
  running[blockIdx.x] = 1;
  for (long long start = clock64(); clock64() - start < 1ll << 37; __nanosleep(2000)) {
    if (__syncthreads_or(threadIdx.x == 0 && *released)) return;
    for (int i = 0; pages && i < 64; i++) {
      state = state * 1664525 + 1013904223;
      memory[(unsigned long long)(state >> 8) % pages * 1024] = i;
    }
  }
}
"""
# No other large CTA fits beside this much shared memory.
WHOLE_SM = 200 << 10
PREFERRED_SHARED_MEMORY_CARVEOUT = 9


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return bool(condition())


@pytest.fixture(scope="module")
def neighbour():
    kernel = torch.cuda._compile_kernel(NEIGHBOUR, "neighbour")
    kernel.set_shared_memory_config(WHOLE_SM)
    # Our kernels can share an SM only with one that leaves them its shared memory.
    assert ctypes.CDLL("libcuda.so.1").cuFuncSetAttribute(kernel.func, PREFERRED_SHARED_MEMORY_CARVEOUT, 100) == 0
    memory = torch.empty(2 << 20, 1024, dtype=torch.int32, device="cuda")

    @contextmanager
    def beside(share, holds):
        """Runs on this share of the SMs. It either `holds` them whole, or floods them with stores."""
        sms = int(share * torch.cuda.get_device_properties().multi_processor_count)
        running, released = (torch.zeros(size, dtype=torch.int32).pin_memory() for size in (sms, 1))
        side, arguments = torch.cuda.Stream(), [running, released, memory, 0 if holds else len(memory)]
        kernel((sms, 1, 1), (32, 1, 1), arguments, WHOLE_SM if holds else 0, side)
        try:
            assert soon(running.all)
            yield
            assert not side.query()
        finally:
            released[0] = 1
            side.synchronize()

    return beside


@pytest.mark.parametrize("weights", ["fp8", "mxfp4", "int4"])
def test_a_layer_keeps_its_bits_where_sms_are_held_or_flooded(device, neighbour, weights):
    layer, experts = Linear(device, 2048, 7168), Experts(device, weights, count=16, hidden=2048, inter=1024)

    def block(x, logits):
        return tilehone.routed_moe(tilehone.linear(x, layer.packed), experts.packed, logits, tilehone.Routing(4))

    inputs = [(tokens(device, count, 7168), torch.randn(count, 16, device=device)) for count in (1, 8, 16, 64, 2048)]
    wanted = [block(*operands) for operands in inputs]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        outs = [[block(*operands) for operands in inputs] for _ in range(20)]
    for share, holds in ((0.1, True), (0.3, True), (0.5, True), (0.25, False), (0.6, False)):
        for out in (out for turn in outs for out in turn):
            out.fill_(float("nan"))
        torch.cuda.synchronize()
        with neighbour(share, holds), torch.cuda.stream(stream):
            graph.replay()
            assert soon(stream.query), f"the layer still waits for a neighbour on {share:.0%} of the SMs"
        assert all(all(map(same_bits, turn, wanted)) for turn in outs)
