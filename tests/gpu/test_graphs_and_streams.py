from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilehone
from aiter_calls import call
from plain_torch import Experts, Linear, same_bits, tokens
from tilehone import _half_linear

# tilehone has opened no device and compiled nothing when this capture starts.
COLD_CAPTURE = """
import torch, tilehone
x, w = (torch.ones(rows, 256, device="cuda").to(torch.float8_e4m3fn) for rows in (4, 128))
x_scale, w_scale = torch.ones(4, 2, device="cuda"), torch.ones(1, 2, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = tilehone.gemm_a8w8_blockscale(x, w, x_scale, w_scale)
    codes, scales = tilehone.quantize(out, "mxfp4")
x_scale *= 2
graph.replay()
print(out.unique().tolist(), scales.unique().tolist())
"""


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function()
    return graph, out


def test_a_process_may_make_its_first_call_inside_a_capture(device, python, tmp_path):
    done = python("-c", COLD_CAPTURE, TILEHONE_CACHE=tmp_path)
    assert done.stdout == "[512.0] [134]\n", done.stderr


def test_no_call_of_a_decoding_step_waits_for_the_gpu(device):
    layer, experts, w = Linear(device, 384, 256), Experts(device, "fp8"), tokens(device, 384, 256)
    x, (y, gains, ids) = tokens(device, 4, 256), experts.inputs(4)
    logits = torch.randn(4, experts.packed.experts, device=device)
    for step in (
        lambda: tilehone.linear(x, layer.packed),
        lambda: tilehone.gemm_a16w16(x, w),
        lambda: _half_linear.multiply(x, w, None, False, 64),
        lambda: tilehone.moe(y, experts.packed, gains, ids),
        lambda: tilehone.routed_moe(y, experts.packed, logits, tilehone.Routing(2)),
    ):
        step()
        torch.cuda._sleep(1 << 30)
        step()
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()


@pytest.mark.parametrize("m", [4, 300])
def test_a_linear_planned_in_a_capture_replays_between_eager_calls(device, settings, m):
    layer, x = Linear(device, 384, 7168), tokens(device, m, 7168)
    settings()
    graph, out = captured(lambda: tilehone.linear(x, layer.packed))
    for _ in range(100):
        x.normal_()
        graph.replay()
        assert same_bits(out, tilehone.linear(x, layer.packed))
    layer.check(out, x)


@pytest.mark.parametrize(("weights", "count"), [("fp8", 3), ("mxfp4", 70)])
def test_a_moe_planned_in_a_capture_serves_any_routing(device, settings, weights, count):
    layer = Experts(device, weights)
    mapping = torch.tensor([0, 1, 2, 3, -1, -1], device=device)
    x, gains, ids = inputs = layer.inputs(count, experts=6)
    ids = ids.long()
    settings()
    graph, out = captured(lambda: tilehone.moe(x, layer.packed, gains, ids, expert_map=mapping))
    for _ in range(100):
        inputs = layer.inputs(count, experts=6)
        for static, fresh in zip((x, gains, ids), inputs, strict=True):
            static.copy_(fresh)
        graph.replay()
        assert same_bits(out, tilehone.moe(x, layer.packed, gains, ids, expert_map=mapping))
    layer.check(out, *inputs)


@pytest.mark.filterwarnings("ignore:fused_moe", "ignore:The CUDA Graph is empty")
def test_fused_moe_is_captured_once_its_weights_are_packed(device):
    layer = Experts(device)
    inputs = layer.inputs(3)
    with pytest.raises(RuntimeError, match="call it once on these weights before the capture"):
        captured(lambda: call(layer, inputs))
    want = call(layer, inputs)
    graph, out = captured(lambda: call(layer, inputs))
    graph.replay()
    assert same_bits(out, want)


@pytest.mark.filterwarnings("ignore:fused_moe")
@pytest.mark.parametrize("weights", ["fp8", "mxfp4"])
def test_a_captured_fused_moe_follows_a_reload_after_repack_or_an_eager_call(device, weights):
    layer, *others = (Experts(device, weights) for _ in range(3))
    inputs = layer.inputs(3)
    call(layer, inputs)
    graph, out = captured(lambda: call(layer, inputs))
    for new, notice in zip(others, (lambda: tilehone.repack(layer.w1), lambda: call(layer, inputs)), strict=True):
        for tensor, values in zip(layer.tensors, new.tensors, strict=True):
            tensor.data.copy_(values)
        notice()
        graph.replay()
        assert same_bits(out, call(new, inputs))


def test_threads_enqueue_on_their_own_current_streams(device):
    layer, experts = Linear(device, 256, 7168), Experts(device)
    _, gains, ids = experts.inputs(4)
    inputs = [tokens(device, 4, 7168) for _ in range(2)]

    def block(x):
        return tilehone.moe(tilehone.linear(x, layer.packed), experts.packed, gains, ids)

    def on_a_side_stream(source):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros_like(source)
            torch.cuda._sleep(50_000_000)  # work on any other stream would now read zeros
            x.copy_(source)
            return [out.cpu() for out in [block(x) for _ in range(20)]]

    wanted = [block(x).cpu() for x in inputs]
    with ThreadPoolExecutor(2) as threads:
        for want, results in zip(wanted, threads.map(on_a_side_stream, inputs), strict=True):
            assert all(same_bits(out, want) for out in results)


def test_inductor_captures_its_own_graphs(device):
    layer, experts = Linear(device, 256, 256), Experts(device)

    def block(x, gains, ids):
        return tilehone.moe(tilehone.linear(x, layer.packed), experts.packed, gains, ids)

    compiled = torch.compile(block, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        inputs = experts.inputs(5)
        assert same_bits(compiled(*inputs), block(*inputs))


def test_operands_on_the_wrong_device_are_refused_by_name(device):
    layer, experts = Linear(device), Experts(device)
    x, gains, ids = experts.inputs(3)
    with pytest.raises(ValueError, match="`x`: is on cpu, but the operator runs on cuda:0"):
        tilehone.linear(tokens("cpu", 3, 384), layer.packed)
    with pytest.raises(ValueError, match="`topk_ids`: is on cpu"):
        tilehone.moe(x, experts.packed, gains, ids.cpu())


@pytest.mark.parametrize("scheme", ["fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4"])
def test_the_quantiser_gives_the_cpus_bits(device, scheme):
    x = tokens(device, 130, 328)
    assert all(map(same_bits, tilehone.quantize(x, scheme), tilehone.quantize(x.cpu(), scheme)))


GREEN = """
import torch, tilehone
from torch.cuda.green_contexts import GreenContext
from plain_torch import Linear, tokens

layer, x = Linear("cuda"), tokens("cuda", 4, 384)
green = GreenContext.create(num_sms=16, device_id=0)
green.set_context()
try:
    tilehone.linear(x, layer.packed)
except RuntimeError as error:
    print(error)
green.pop_context()
layer.check(tilehone.linear(x, layer.packed), x)
"""


def test_a_call_inside_a_green_context_is_refused_and_later_ones_work(python):
    done = python("-c", GREEN)
    assert done.returncode == 0, done.stderr
    assert "a green context is current" in done.stdout
