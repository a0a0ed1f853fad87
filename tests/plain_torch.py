"""The operators in slow, obvious PyTorch on the CPU, and random layers to try them on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import tilehone

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
WEIGHT_SCHEMES = {"fp8": "fp8_128x128", "mxfp8": "mxfp8", "mxfp4": "mxfp4"}
GEMM_LIMIT = 0.003
MOE_LIMITS = {"bf16": 0.01, "fp8": 0.06, "mxfp8": 0.06, "mxfp4": 0.25}


def dequantize(codes, scales, scheme):
    codes, scales = codes.cpu(), scales.cpu()
    if scheme == "mxfp4":
        codes = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    if scheme.startswith("mx"):
        scales = torch.exp2(scales.double() - 127).repeat_interleave(32, -1)
    else:
        scales = scales.repeat_interleave(128, -1)
    if scheme == "fp8_128x128":
        scales = scales.repeat_interleave(128, -2)[..., : codes.shape[-2], :]
    return codes.float() * scales[..., : codes.shape[-1]].float()


def rounded(x, activations):
    """`x` as the operators see it. The quantiser's bits have tests of their own."""
    if activations == "bf16":
        return x.cpu().float()
    scheme = "fp8_1x128" if activations == "fp8" else activations
    return dequantize(*tilehone.quantize(x.cpu(), scheme), scheme)


def rounded_with_ue8m0(x):
    """`x` in FP8 with a scale for each 128 that is a power of two. Its width is whole blocks."""
    groups = x.cpu().float().unflatten(-1, (-1, 128))
    scales = (groups.abs().amax(-1, keepdim=True).clamp_min(1e-10) / 448).log2().ceil().exp2()
    return ((groups / scales).to(FP8).float() * scales).flatten(-2)


def assert_rows_close(got, want, limit):
    assert got.shape == want.shape
    got, want = got.cpu().float().flatten(0, -2), want.cpu().float().flatten(0, -2)
    errors = (got - want).norm(dim=1) / want.norm(dim=1).clamp_min(1e-30)
    wrong = (~(errors <= limit)).nonzero().flatten().tolist()
    assert not wrong, f"{len(wrong)} rows are wrong; row {wrong[0]} by {errors[wrong[0]]:.4f}"


def same_bits(a, b):
    def raw(t):
        return t.cpu().contiguous().view(torch.uint8)

    return a.shape == b.shape and torch.equal(raw(a), raw(b))


def tokens(device, *shape, dtype=torch.bfloat16):
    """Random values whose size differs from row to row, so that mixed-up scales show."""
    return (torch.randn(shape) * (torch.rand(*shape[:-1], 1) + 0.5)).to(device, dtype)


def quantized(x, scheme, device):
    return [part.to(device) for part in tilehone.quantize(x.cpu(), scheme)]


class Linear:
    def __init__(self, device, n=256, k=384):
        self.w, self.w_scale = quantized(torch.randn(n, k) * torch.linspace(0.3, 3, k) / k**0.5, "fp8_128x128", device)
        self.packed = tilehone.pack_linear(self.w, self.w_scale)

    def check(self, got, x, bias=None):
        want = rounded(x, "fp8") @ dequantize(self.w, self.w_scale, "fp8_128x128").t()
        assert_rows_close(got, want if bias is None else want + bias.cpu().float(), GEMM_LIMIT)


@dataclass
class Experts:
    device: torch.device
    weights: str = "fp8"
    count: int = 4
    hidden: int = 256
    inter: int = 128
    biased: bool = False

    def __post_init__(self):
        scheme, (e, h, i) = WEIGHT_SCHEMES[self.weights], (self.count, self.hidden, self.inter)
        halves = quantized(torch.randn(e, 2, i, h) / h**0.5, scheme, self.device)
        self.w1, self.w1_scale = (part.flatten(1, 2) for part in halves)
        self.w2, self.w2_scale = quantized(torch.randn(e, h, i) / i**0.5, scheme, self.device)
        self.gate_up = dequantize(*halves, scheme).flatten(1, 2)
        self.down = dequantize(self.w2, self.w2_scale, scheme)
        self.bias1, self.bias2 = (torch.randn(e, n).to(self.device) if self.biased else None for n in (2 * i, h))
        self.tensors = (self.w1, self.w2, self.w1_scale, self.w2_scale)
        self.packed = tilehone.pack_experts(*self.tensors, self.weights, self.bias1, self.bias2)

    def inputs(self, count, topk=2, experts=None):
        """Tokens, routing weights and ids."""
        gains, ids = torch.rand(count, experts or self.count).topk(topk)
        return tokens(self.device, count, self.hidden), gains.to(self.device), ids.to(self.device, torch.int32)

    def reference(self, x, gains, ids, activations, activation="silu", limit=None, early=False):
        gains, ids = gains.cpu().float(), ids.cpu()
        limit = limit or (7.0 if activation == "swiglu" else float("inf"))
        values, out = rounded(x, activations), torch.zeros(x.shape)
        for expert in range(self.count):
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            gain = gains[rows, slots, None]
            z = values[rows] @ self.gate_up[expert].t() * (gain if early else 1)
            gate, up = (z + (self.bias1[expert].cpu() if self.biased else 0)).chunk(2, -1)
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            if activation == "swiglu":
                h = gate * torch.sigmoid(1.702 * gate) * (up + 1)
            else:
                h = (F.silu if activation == "silu" else F.gelu)(gate) * up
            y = rounded(h.to(x.dtype), activations) @ self.down[expert].t()
            out.index_add_(0, rows, (y + (self.bias2[expert].cpu() if self.biased else 0)) * (1 if early else gain))
        return out

    def reference_with_ue8m0(self, x, gains, ids):
        values, out = rounded_with_ue8m0(x), torch.zeros(x.shape)
        for expert in range(self.count):
            rows, slots = (ids.cpu() == expert).nonzero(as_tuple=True)
            gate, up = (values[rows] @ self.gate_up[expert].t()).bfloat16().chunk(2, -1)
            y = rounded_with_ue8m0(F.silu(gate) * up) @ self.down[expert].t()
            out.index_add_(0, rows, y * gains.cpu().float()[rows, slots, None])
        return out

    def check(self, got, x, gains, ids, activations=None, **options):
        activations = activations or ("fp8" if self.weights == "fp8" else "mxfp8")
        assert got.dtype == x.dtype
        assert_rows_close(got, self.reference(x, gains, ids, activations, **options), MOE_LIMITS[activations])
