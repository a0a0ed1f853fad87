"""Both of DeepEP's modes through vLLM's own dispatch classes. A stand-in for DeepEP's buffer moves the tokens."""

import sys
from unittest import mock

import pytest
import torch
from layers import calls, check_experts, routed_by, runner_of
from real_models import engine, load
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.v1.worker import workspace

import checkpoints
import tilehone
from plain_torch import FP8

RANKS, LOCAL, OWN = 2, checkpoints.EXPERTS // 2, 4
NO_EVENT = mock.Mock(event=None)


class Buffer:
    """Delivers every rank's tokens to one rank, and keeps that rank's share of every token's result."""

    capture = staticmethod(lambda: None)

    def __init__(self, rank, x, gains, ids):
        local = ids - rank * LOCAL
        self.x, self.gains, self.ids = x, gains, torch.where((local >= 0) & (local < LOCAL), local, -1).long()
        self.own = slice(rank * OWN, (rank + 1) * OWN)
        self.result, self.in_fp8 = torch.zeros(x.shape, dtype=torch.float32), None

    def get_dispatch_layout(self, **_):
        return None, None, None, None, NO_EVENT

    def dispatch(self, x, **_):
        self.in_fp8, rows = isinstance(x, tuple), (self.ids >= 0).any(1)
        sent = tilehone.quantize(self.x[rows], "fp8_1x128") if self.in_fp8 else self.x[rows]
        counts = [int((self.ids == expert).sum()) for expert in range(LOCAL)]
        return sent, self.ids[rows], self.gains[rows], counts, rows, NO_EVENT

    def combine(self, x, handle, **_):
        self.result[handle] = x.float()
        return self.result[self.own], None, NO_EVENT

    def low_latency_dispatch(self, x, ids, capacity, experts, use_fp8, **_):
        assert torch.equal(x, self.x[self.own]) and ids.dtype == torch.int64
        self.in_fp8, places = use_fp8, [(self.ids == expert).nonzero(as_tuple=True) for expert in range(LOCAL)]
        sent = torch.full((LOCAL, capacity * RANKS, x.shape[1]), torch.nan)
        codes, scales = sent.to(FP8), torch.full((LOCAL, x.shape[1] // 128, capacity * RANKS), torch.nan).float().mT
        for expert, (rows, _) in enumerate(places):
            sent[expert, : len(rows)] = self.x[rows]
            codes[expert, : len(rows)], scales[expert, : len(rows)] = tilehone.quantize(self.x[rows], "fp8_1x128")
        counts = torch.tensor([len(rows) for rows, _ in places], dtype=torch.int32)
        return (codes, scales) if use_fp8 else sent, counts, places, None, lambda: None

    def low_latency_combine(self, x, ids, gains, handle, out, **_):
        for expert, (rows, slots) in enumerate(handle):
            self.result[rows] += x[expert, : len(rows)].float() * self.gains[rows, slots, None]
        out.copy_(self.result[self.own])
        return out, None, lambda: None


@pytest.fixture
def manager(monkeypatch):
    """What gives vLLM its buffer, with DeepEP's classes imported as they are where DeepEP is installed."""
    monkeypatch.setitem(sys.modules, "deep_ep", mock.MagicMock())
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll

    for kind in (deepep_ht.DeepEPHTPrepareAndFinalize, deepep_ll.DeepEPLLPrepareAndFinalize):
        monkeypatch.setattr(all2all_utils, kind.__name__, kind, raising=False)
    monkeypatch.setattr(all2all_utils, "DEEPEP_QUANT_BLOCK_SHAPE", deepep_ll.DEEPEP_QUANT_BLOCK_SHAPE, raising=False)
    monkeypatch.setattr(deepep_ll.DeepEPLLPrepareAndFinalize, "SUPPORTED_HIDDEN_SIZES", [checkpoints.HIDDEN])
    # vLLM's quantiser needs a GPU.
    monkeypatch.setattr(deepep_ht, "moe_kernel_quantize_input", quantised_if_asked)
    monkeypatch.setattr(workspace, "_manager", workspace.WorkspaceManager(torch.device("cpu")))
    manager = mock.Mock(world_size=RANKS, dp_world_size=RANKS)
    monkeypatch.setattr(all2all_utils, "get_ep_all2all_manager", lambda *_: manager)
    return manager


def quantised_if_asked(x, scale, quant_dtype, **_):
    return (x, None) if quant_dtype is None else tilehone.quantize(x, "fp8_1x128")


@pytest.mark.parametrize("backend", ["deepep_high_throughput", "deepep_low_latency"])
@pytest.mark.parametrize(
    ("style", "activations"), [("fp8", "fp8"), ("compressed-tensors int4", "bf16"), ("quark mxfp4", "mxfp8")]
)
def test_two_ranks_sum_to_the_whole(tmp_path, manager, backend, style, activations):
    layout = checkpoints.LAYOUTS.get(style)
    want, _ = checkpoints.qwen_in(tmp_path, layout) if layout else checkpoints.qwen(tmp_path, style)
    x, gains, ids = inputs = want.inputs(RANKS * OWN)
    options = {"enable_expert_parallel": True, "all2all_backend": backend, "max_num_batched_tokens": 512}
    buffers = [Buffer(rank, *inputs) for rank in range(RANKS)]
    for rank, buffer in enumerate(buffers):
        manager.configure_mock(rank=rank, get_handle=lambda _, buffer=buffer: buffer)

        def route(topk_indices_dtype, own=buffer.own, **_):
            return gains[own], ids[own].to(topk_indices_dtype)

        with engine(tmp_path, dp=RANKS, rank=rank, **options) as config:
            runner = runner_of(load(config))
            step = set_forward_context(None, config, num_tokens=OWN, num_tokens_across_dp=torch.tensor([OWN] * RANKS))
            with step, routed_by(runner, route), calls(1):
                got = runner(x[buffer.own], gains[buffer.own])
        assert torch.equal(got, buffer.result[buffer.own].bfloat16())
        assert buffer.in_fp8 == (activations == "fp8")
    check_experts(sum(buffer.result for buffer in buffers), want, inputs, activations)
