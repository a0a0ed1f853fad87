"""vLLM's routers in front of our experts, in the published models' own classes."""

import json
from unittest import mock

import pytest
import torch
from layers import calls
from published import engine_for
from real_models import engine, load, without_a_checkpoint
from test_architectures import small
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

import checkpoints
import tilehone
from plain_torch import same_bits, tokens
from tilehone.vllm import _experts
from tilehone.vllm._routers import TilehoneRouter

# Each model's score, groups, and whether it has a bias.
ROUTINGS = {
    "configs/Qwen3-30B-A3B-FP8": ("softmax", 1, False),
    "configs/gpt-oss-20b": ("softmax", 1, False),
    "models/DeepSeek-V3": ("sigmoid", 8, True),
    "models/GLM-5.2-FP8": ("sigmoid", 1, True),
    "models/Kimi-K2.5": ("sigmoid", 1, True),
    "configs/DeepSeek-V4-Flash": ("sqrtsoftplus", 1, True),
}


def runners_of(model):
    return [module for module in model.modules() if isinstance(module, MoERunner)]


@pytest.mark.parametrize("name", ROUTINGS)
def test_a_published_router_chooses_as_vllms_own_torch_code_does(shared, monkeypatch, name):
    config, (score, groups, is_biased) = small(json.loads((shared / name / "config.json").read_text())), ROUTINGS[name]
    with engine_for(shared, name, config, tp=1 if "Qwen" in name else 8) as config:
        *earlier, router = (runner.router for runner in runners_of(without_a_checkpoint(config)))
        logits, bias = torch.randn(9, router.global_num_experts, dtype=torch.float32), router.routing.bias
        assert (router.routing.score, router.routing.groups, bias is not None) == (score, groups, is_biased)
        if is_biased:
            router.e_score_correction_bias.normal_(std=0.1)
        weights, ids = router.select_experts(logits, logits)
        if score == "sqrtsoftplus":
            # The first layers look experts up by token id. vLLM has no torch code for this score, but takes its logit.
            assert not any(isinstance(each, TilehoneRouter) for each in earlier[:3])
            logits, score, bias = torch.logit(torch.nn.functional.softplus(logits).sqrt() / 4), "sigmoid", bias / 4
        monkeypatch.setattr("vllm.envs.VLLM_USE_FUSED_MOE_GROUPED_TOPK", False, raising=False)
        sizes = (router.top_k, router.renormalize, groups, getattr(router, "topk_group", 1))
        want = grouped_topk(logits, logits, *sizes, score, getattr(router, "routed_scaling_factor", 1.0), bias)
    dense = [torch.zeros_like(logits).scatter(1, each[1].long(), each[0]) for each in ((weights, ids), want)]
    torch.testing.assert_close(*dense)


@pytest.mark.parametrize("is_watched", [False, True])
def test_experts_route_in_their_own_call_unless_vllm_wants_the_ids(tmp_path, is_watched):
    checkpoints.qwen(tmp_path)
    x, logits, seen = tokens("cpu", 4, checkpoints.HIDDEN), torch.randn(4, checkpoints.EXPERTS), []
    with engine(tmp_path) as config, set_forward_context(None, config):
        (runner,) = runners_of(load(config))
        get_forward_context().is_padding = padding = torch.tensor([False, False, False, True])
        runner.gate, method = None, runner.routed_experts.quant_method
        runner.router.set_capture_fn(seen.append if is_watched else None)
        with mock.patch.object(_experts, "routed_moe", wraps=tilehone.routed_moe) as routed, calls(1):
            got = runner(x.clone(), logits)
        routes = tilehone.route(logits, tilehone.Routing(2), padding=padding)
        assert same_bits(got, tilehone.moe(x, method.storage.packed, *routes, **method.options))
    assert (routed.call_count, len(seen)) == (not is_watched, is_watched) and not got[3].any()
