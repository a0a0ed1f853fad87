import sys
import threading
import time

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import tilehone
from plain_torch import Experts, Linear, same_bits, tokens

pytestmark = pytest.mark.filterwarnings("ignore:fused_moe")


@pytest.fixture(scope="module")
def layer(device):
    return Linear(device, 256, 256)


@pytest.fixture(scope="module")
def experts(device):
    return Experts(device)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_full_graph_serves_every_token_count(layer, experts, backend):
    shuffled, w1, w2 = (tilehone.shuffle_weight(w) for w in (layer.w, experts.w1, experts.w2))
    scales = {"w1_scale": experts.w1_scale, "w2_scale": experts.w2_scale}

    def block(x, gains, ids, claimed):
        codes, x_scale = tilehone.quantize(tilehone.linear(x, layer.packed), "fp8_1x128")
        x = tilehone.gemm_a8w8_blockscale(codes, layer.w, x_scale, layer.w_scale)
        x = tilehone.moe(x, experts.packed, gains, ids, swiglu_limit=10.0)
        return (
            tilehone.linear(codes, layer.packed, x_scale),
            tilehone.gemm_a8w8_blockscale_bpreshuffle(codes, shuffled, claimed, layer.w_scale),
            tilehone.fused_moe(x, w1, w2, gains, ids, quant_type=tilehone.QuantType.per_1x128, **scales),
        )

    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
    for count in (5, 9, 40):
        inputs = (*experts.inputs(count), torch.rand(count, 2, device=layer.w.device))
        assert all(map(same_bits, compiled(*inputs), block(*inputs)))
    assert counter.frame_count == 1


def test_fakes_agree_with_the_operators(device, layer, experts):
    x, gains, ids = experts.inputs(5)
    (codes, scales), packed, ops = tilehone.quantize(x, "fp8_1x128"), experts.packed, torch.ops.tilehone
    routed = (gains, ids, None, "silu", None, None, None, False)
    samples = [
        *((ops.quantize, (x[None], scheme)) for scheme in ("fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4")),
        (ops.linear, (x.t().contiguous().t(), None, layer.packed.weight, layer.packed.scale, 256, None, None)),
        (ops.gemm_a8w8_blockscale, (codes, layer.w, scales, layer.w_scale, torch.float16, False)),
        (ops.moe, (x, packed.data, packed.weights, packed.layout, *routed)),
    ]
    for operator, arguments in samples:
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")


def test_tracers_see_the_call(device, layer):
    first, second = tokens(device, 5, 256), tokens(device, 5, 256)
    traced = make_fx(lambda x: tilehone.linear(x, layer.packed))(first)
    layer.check(traced(second), second)


def test_other_threads_run_during_a_call():
    """With thread switches off, the watcher can only see the output half written if the call gave up the GIL."""
    w, w_scale = tilehone.quantize(torch.randn(1024, 1024), "fp8_128x128")
    w, x = tilehone.shuffle_weight(w), torch.ones(512, 1024).to(w.dtype)
    out = torch.empty(512, 1024, dtype=torch.bfloat16)
    view, seen, stop = out.view(torch.int16).numpy(), threading.Event(), threading.Event()

    def watch():
        while not stop.is_set():
            if (view[0, 0] == 0) != (view[-1, -1] == 0):
                seen.set()
            time.sleep(1e-4)

    interval, watcher = sys.getswitchinterval(), threading.Thread(target=watch)
    sys.setswitchinterval(1000)
    watcher.start()
    try:
        for _ in range(200):
            view[0, 0] = view[-1, -1] = 0
            tilehone.gemm_a8w8_blockscale_bpreshuffle(x, w, torch.ones(512, 8), w_scale, out=out)
            if seen.is_set():
                break
    finally:
        stop.set()
        watcher.join()
        sys.setswitchinterval(interval)
    assert seen.is_set()
