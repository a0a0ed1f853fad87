"""Runs the layers of a loaded model, and counts tilehone's calls."""

import contextlib
from unittest import mock

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.utils.torch_utils import set_default_torch_dtype

import tilehone
from plain_torch import MOE_LIMITS, assert_rows_close


def runner_of(model):
    return next(module for module in model.modules() if isinstance(module, MoERunner))


@contextlib.contextmanager
def calls(count):
    """Asserts that the block calls tilehone this many times."""
    before = sum(tilehone.stats().values())
    yield
    assert sum(tilehone.stats().values()) == before + count


@contextlib.contextmanager
def routed_by(runner, route):
    """Stands in for vLLM's router, whose kernels need a GPU."""
    gate, runner.gate = runner.gate, None
    with mock.patch.object(runner.router, "select_experts", route):
        yield
    runner.gate = gate


def run_experts(config, model, x, gains, ids):
    runner = runner_of(model)
    with routed_by(runner, lambda **_: (gains, ids)), set_forward_context(None, config), calls(1):
        return runner(x.clone(), gains)


def check_experts(got, want, inputs, activations, **options):
    with set_default_torch_dtype(torch.float32):
        assert_rows_close(got, want.reference(*inputs, activations, **options), MOE_LIMITS[activations])
