"""Each rank is built in turn in this process, and the test does the collectives' work."""

import random

import pytest
import torch
from layers import calls, check_experts, routed_by, run_experts, runner_of
from real_models import engine, load
from vllm.distributed import get_ep_group
from vllm.forward_context import set_forward_context

import checkpoints
from plain_torch import Experts, dequantize
from tilehone._layouts import Checkpoint, whole_blocks


def sum_over_ranks(folder, ranks, work, **arguments):
    total = 0
    for rank in range(ranks):
        with engine(folder, tp=ranks, rank=rank, **arguments) as config:
            total += work(config, load(config), rank).float()
    return total


@pytest.mark.parametrize(
    ("style", "inter", "activations"),
    [
        ("fp8", 256, "fp8"),
        ("fp8", 384, "fp8"),
        ("quark mxfp4a16", 192, "bf16"),
        ("compressed-tensors mxfp8", 192, "mxfp8"),
    ],
)
def test_two_ranks_experts_sum_to_the_whole(tmp_path, log, style, inter, activations):
    want, _ = checkpoints.qwen(tmp_path, style, inter)
    inputs = want.inputs(9)
    total = sum_over_ranks(tmp_path, 2, lambda config, model, _: run_experts(config, model, *inputs))
    check_experts(total, want, inputs, activations)
    assert any(f"experts with model_dim=256, inter_dim={inter // 2}," in line for line in log)


def test_two_ranks_linear_layers_sum_to_the_whole(tmp_path):
    experts, want = checkpoints.qwen(tmp_path, inter=256)
    x = experts.inputs(9)[0]

    def work(config, model, rank):
        with calls(1):
            return model.model.layers[0].self_attn.o_proj(x.chunk(2, -1)[rank])[0]

    want.check(sum_over_ranks(tmp_path, 2, work), x)


def test_gpt_oss_is_cut_along_whole_groups_and_adds_its_bias_once(tmp_path):
    want = checkpoints.gpt_oss(tmp_path, inter=96)
    inputs = want.inputs(9)
    total = sum_over_ranks(tmp_path, 2, lambda config, model, _: run_experts(config, model, *inputs))
    check_experts(total, want, inputs, "bf16", activation="swiglu")


def test_expert_parallel_ranks_sum_to_the_whole(tmp_path, log):
    want, _ = checkpoints.qwen(tmp_path)
    inputs = want.inputs(9)
    total = sum_over_ranks(
        tmp_path, 2, lambda config, model, _: run_experts(config, model, *inputs), enable_expert_parallel=True
    )
    check_experts(total, want, inputs, "fp8")
    assert any("inter_dim=128, expert=2," in line for line in log)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_data_parallel_ranks_route_their_own_tokens_by_their_own_ids(tmp_path, expert_parallel):
    """A router that reads the tokens' ids, as DeepSeek-V4's first layers have, must not see other ranks' tokens."""
    want, _ = checkpoints.qwen(tmp_path, inter=256)
    inputs = x, gains, ids = want.inputs(9)
    shares, partial_sums = torch.arange(9).split([4, 5]), []

    def route(hidden_states, input_ids, **_):
        assert torch.equal(hidden_states, x[input_ids])
        return gains[input_ids], ids[input_ids]

    for rank, own in enumerate(shares):

        def dispatch(*given, own=own):
            assert all(torch.equal(part, whole[own]) for part, whole in zip(given[:3], inputs, strict=True))
            return inputs

        def combine(out, _, own=own):
            partial_sums.append(out.float())
            return out[own]

        with engine(tmp_path, dp=2, rank=rank, enable_expert_parallel=expert_parallel) as config:
            runner = runner_of(load(config))
            get_ep_group().configure_mock(dispatch=dispatch, combine=combine)
            sizes = torch.tensor([len(share) for share in shares])
            step = set_forward_context(None, config, num_tokens=len(own), num_tokens_across_dp=sizes)
            with step, routed_by(runner, route), calls(1):
                assert runner(x[own], gains[own], own).shape == x[own].shape
    check_experts(sum(partial_sums), want, inputs, "fp8")


@pytest.mark.parametrize("seed", range(8))
def test_any_shard_of_fp8_blocks_keeps_every_value(seed):
    draw = random.Random(seed)
    block = draw.choice([32, 64])
    width, ranks = block * draw.choice([1, 3, 5, 7]), 128 // block
    whole = Experts("cpu", count=1, inter=width * ranks)
    step = 128 // block
    w1, w1_scale = (tensor.unflatten(1, (2, -1)) for tensor in (whole.w1, whole.w1_scale))
    fine = [s.repeat_interleave(step, -1).repeat_interleave(step, -2) for s in (w1_scale, whole.w2_scale)]
    for rank in range(ranks):
        own, groups = slice(rank * width, (rank + 1) * width), slice(rank * width // block, (rank + 1) * width // block)
        shard = (
            w1[:, :, own].flatten(1, 2),
            whole.w2[..., own],
            fine[0][:, :, groups].flatten(1, 2),
            fine[1][..., groups],
        )
        got = whole_blocks(Checkpoint(*shard, None, None), block, rank)
        gate, up = dequantize(got.w1.unflatten(1, (2, -1)), got.w1_scale.unflatten(1, (2, -1)), "fp8_128x128")[0]
        columns = torch.cat([gate, up, dequantize(got.w2, got.w2_scale, "fp8_128x128")[0].t()], 1)
        wanted = torch.cat([*whole.gate_up[0].unflatten(0, (2, -1))[:, own], whole.down[0].t()[own]], 1)
        assert sorted(columns[columns.any(1)].tolist()) == sorted(wanted.tolist()), f"rank {rank} of width {width}"
