"""What torch keeps beside a tensor's bytes (gradients, tangents and lazy negation), for each operand of each call."""

import pytest
import torch
from torch.autograd import forward_ad

import tilehone
from plain_torch import Experts, Linear, same_bits, tokens

pytestmark = pytest.mark.filterwarnings("ignore:fused_moe")

OPERANDS = {
    "quantize": ["x"],
    "linear": ["x", "bias"],
    "linear_on_codes": ["codes", "x_scale", "bias"],
    "gemm": ["codes", "w", "x_scale", "w_scale"],
    "preshuffled_gemm": ["codes", "shuffled", "x_scale", "w_scale"],
    "moe": ["x", "gains"],
    "fused_moe": ["x", "gains", "w1", "w2", "w1_scale", "w2_scale", "bias1", "bias2"],
}
DIFFERENTIABLE = [(call, name) for call, names in OPERANDS.items() for name in names]
# Torch cannot negate FP8 values, lazily or otherwise.
NEGATABLE = [
    *(case for case in DIFFERENTIABLE if case[1] not in ("codes", "w", "shuffled", "w1", "w2")),
    *(("moe", name) for name in ("ids", "mask")),
    ("pack_linear", "w_scale"),
    *(("pack_experts", name) for name in ("w1_scale", "w2_scale", "bias1", "bias2")),
    ("shuffle_weight", "wide"),
]


class Calls:
    """Every operator, on one set of operands."""

    def __init__(self, device):
        layer, experts = Linear(device, 128, 256), Experts(device, biased=True)
        self.x, self.gains, self.ids = experts.inputs(5)
        self.codes, self.x_scale = tilehone.quantize(self.x, "fp8_1x128")
        self.w, self.w_scale, self.layer = layer.w, layer.w_scale, layer.packed
        self.shuffled, self.wide = tilehone.shuffle_weight(layer.w), tokens(device, 16, 64)
        self.bias, self.mask = tokens(device, 128), torch.tensor([1, 1, 1, 0], dtype=torch.int32, device=device)
        self.w1, self.w2, self.w1_scale, self.w2_scale = experts.tensors
        self.bias1, self.bias2, self.experts = experts.bias1, experts.bias2, experts.packed

    def quantize(self):
        codes, scales = tilehone.quantize(self.x, "fp8_1x128")
        return codes.detach().float() * scales.repeat_interleave(128, 1)

    def linear(self):
        return tilehone.linear(self.x, self.layer, bias=self.bias)

    def linear_on_codes(self):
        return tilehone.linear(self.codes, self.layer, self.x_scale, self.bias)

    def gemm(self):
        return tilehone.gemm_a8w8_blockscale(self.codes, self.w, self.x_scale, self.w_scale)

    def preshuffled_gemm(self, out=None):
        return tilehone.gemm_a8w8_blockscale_bpreshuffle(self.codes, self.shuffled, self.x_scale, self.w_scale, out=out)

    def moe(self):
        return tilehone.moe(self.x, self.experts, self.gains, self.ids, expert_mask=self.mask)

    def fused_moe(self):
        options = {name: getattr(self, name) for name in ("w1_scale", "w2_scale", "bias1", "bias2")}
        quant_type = tilehone.QuantType.per_1x128
        return tilehone.fused_moe(self.x, self.w1, self.w2, self.gains, self.ids, quant_type=quant_type, **options)

    def pack_linear(self):
        return tilehone.linear(self.x, tilehone.pack_linear(self.w, self.w_scale))

    def pack_experts(self):
        packed = tilehone.pack_experts(self.w1, self.w2, self.w1_scale, self.w2_scale, "fp8", self.bias1, self.bias2)
        return tilehone.moe(self.x, packed, self.gains, self.ids)

    def shuffle_weight(self):
        return tilehone.shuffle_weight(self.wide)


@pytest.fixture
def calls(device):
    return Calls(device)


@pytest.mark.parametrize(("call", "name"), DIFFERENTIABLE)
def test_a_backward_pass_raises_whichever_operand_needs_a_gradient(calls, call, name):
    run = getattr(calls, call)
    want = run()
    getattr(calls, name).requires_grad_()
    out = run()
    assert same_bits(out.detach(), want)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (out.sum() + torch.zeros((), device=out.device, requires_grad=True)).backward()
    with torch.no_grad():
        assert same_bits(run(), want)


@pytest.mark.parametrize(("call", "name"), DIFFERENTIABLE)
def test_a_tangent_raises_whichever_operand_has_it(calls, call, name):
    run, operand = getattr(calls, call), getattr(calls, name)
    want = run()
    with forward_ad.dual_level():
        assert same_bits(run(), want)
        setattr(calls, name, forward_ad.make_dual(operand, operand.clone()))
        with pytest.raises(RuntimeError, match="forward-mode tangent"):
            run()


@pytest.mark.parametrize(("call", "name"), NEGATABLE)
def test_a_lazy_negation_is_resolved(calls, call, name):
    run, operand = getattr(calls, call), getattr(calls, name)
    want = run()
    setattr(calls, name, torch._neg_view(-operand))
    assert same_bits(run(), want)


def test_autograd_learns_of_a_write_to_out(calls):
    out = calls.preshuffled_gemm()
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    calls.preshuffled_gemm(out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_lazily_negated_out_holds_the_result(calls):
    want = calls.preshuffled_gemm()
    assert torch.equal(calls.preshuffled_gemm(torch._neg_view(torch.empty_like(want))), want)


def test_out_may_be_made_in_inference_mode(calls):
    want = calls.preshuffled_gemm()
    with torch.inference_mode():
        assert same_bits(calls.preshuffled_gemm(torch.empty_like(want)), want)
