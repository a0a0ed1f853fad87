"""SGLang's layer for DeepEP, fed its own dispatch types by a dispatcher that stands in for the library."""

from unittest import mock

import pytest
import torch
from blocks import calls
from test_layers import loaded_layer

import checkpoints
import tilehone
from checkpoints import EXPERTS, HIDDEN
from plain_torch import Experts

CAPACITY = 16


class OneRank:
    """Sends every token to this rank, in the type that the layer asked for."""

    def __init__(self, mode):
        self.mode, self.dtype = mode, None

    def set_quant_config(self, config):
        self.dtype = config["dispatcher_output_dtype"]

    def dispatch(self, hidden_states, topk_output):
        from sglang.srt.layers.moe.token_dispatcher import DeepEPLLDispatchOutput, DeepEPNormalDispatchOutput

        weights, ids = topk_output.topk_weights, topk_output.topk_ids.long()
        if self.mode == "normal":
            return DeepEPNormalDispatchOutput(*self.sent(hidden_states), ids, weights, [])
        chosen = torch.stack([(ids == expert).any(1) for expert in range(EXPERTS)])
        self.places = chosen.cumsum(1) - 1
        rows = torch.full((EXPERTS, CAPACITY, HIDDEN), torch.nan, dtype=hidden_states.dtype)
        for expert, tokens in enumerate(chosen):
            rows[expert, : tokens.sum()] = hidden_states[tokens]
        return DeepEPLLDispatchOutput(*self.sent(rows), ids, weights, chosen.sum(1).int(), 4)

    def sent(self, x):
        if self.dtype == "bf16":
            return x, None
        codes, scales = tilehone.quantize(x, "fp8_1x128")
        return codes, scales.mT.contiguous().mT

    def combine(self, combine_input):
        rows, ids, weights = combine_input
        assert type(combine_input).__name__ == f"DeepEP{'Normal' if self.mode == 'normal' else 'LL'}CombineInput"
        if self.mode == "normal":
            return rows
        results = rows[ids, self.places[ids, torch.arange(len(ids))[:, None]]].float()
        return (results * weights[..., None]).where(ids[..., None] >= 0, 0).sum(1).bfloat16()


@pytest.mark.parametrize("mode", ["normal", "low_latency"])
@pytest.mark.parametrize(("weights", "travels_as"), [("fp8", "fp8"), ("mxfp4", "bf16")])
def test_both_modes_reach_our_experts(ranks, tmp_path, mode, weights, travels_as):
    checkpoints.qwen(tmp_path)
    experts = Experts("cpu", weights, EXPERTS, HIDDEN, 128)
    x, gains, ids = experts.inputs(7)
    ids[::2, 1] = -1
    settings = {"weight_block_size": [128, 128], "is_fp4_experts": weights == "mxfp4"}

    def work(_):
        from sglang.srt.layers.moe import MoeA2ABackend
        from sglang.srt.layers.moe.ep_moe import layer as deepep
        from sglang.srt.layers.moe.topk import StandardTopKOutput
        from sglang.srt.runtime_context import get_flags

        get_flags().moe.a2a_backend, dispatcher = MoeA2ABackend("deepep"), OneRank(mode)
        with (
            mock.patch("sglang.srt.layers.moe.fused_moe_triton.layer.create_moe_dispatcher", return_value=dispatcher),
            mock.patch.object(deepep.deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True),
        ):
            layer = loaded_layer(experts, settings, deepep.DeepEPMoE, routed_scaling_factor=2.5)
        return layer(x, StandardTopKOutput(gains, ids, None)), dispatcher.dtype, calls()

    [(out, dtype, count)] = ranks(tmp_path, work)
    assert (dtype, count) == (travels_as, 1)
    experts.check(out, x, gains, ids)
