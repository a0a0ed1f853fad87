"""The operators in slow, obvious PyTorch on the CPU, and random layers to try them on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import tilehone

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUPS = {"fp8_128x128": (128, 128), "fp8_1x128": (1, 128), "fp8_32x32": (32, 32), "nvfp4": (1, 16)}
USUAL_ACTIVATIONS = {"fp8": "fp8", "fp8_channel": "fp8", "mxfp4": "mxfp8", "mxfp8": "mxfp8"}
GEMM_LIMIT = 0.003
MOE_LIMITS = {"bf16": 0.01, "fp8": 0.06, "mxfp8": 0.06, "mxfp4": 0.25}


def dequantize(codes, scales, scheme, group=32, zeros=None):
    codes, scales = codes.cpu(), scales.cpu()
    if scheme in ("mxfp4", "nvfp4", "int4"):
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
        codes = nibbles - 8 if scheme == "int4" else E2M1[nibbles]
    rows, columns = GROUPS.get(scheme, (1, codes.shape[-1] if scheme == "fp8_channel" else group))

    def spread(values):
        values = values.repeat_interleave(columns, -1)[..., : codes.shape[-1]]
        return values if rows == 1 else values.repeat_interleave(rows, -2)[..., : codes.shape[-2], :]

    scales = torch.exp2(scales.double() - 127) if scales.dtype == torch.uint8 else scales
    return (codes.float() - (0 if zeros is None else spread(zeros.cpu().float() - 8))) * spread(scales.float())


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


def misaligned(t):
    return torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape)


def column_major(t):
    return t.t().contiguous().t()


def same_bits(a, b):
    def raw(t):
        return t.cpu().contiguous().view(torch.uint8)

    return a.shape == b.shape and torch.equal(raw(a), raw(b))


def tokens(device, *shape, dtype=torch.bfloat16):
    """Random values whose size differs from row to row, so that mixed-up scales show."""
    return (torch.randn(shape) * (torch.rand(*shape[:-1], 1) + 0.5)).to(device, dtype)


def quantized(x, scheme, device, **options):
    return [part.to(device) for part in tilehone.quantize(x.cpu(), scheme, **options)]


def scheme_of(weights):
    return "fp8_128x128" if weights == "fp8" else weights


class Linear:
    """`batch` is the size of the first axis, if there are three. `dtype` is that of 16-bit weights."""

    def __init__(self, device, n=256, k=384, weights="fp8", batch=None, dtype=torch.bfloat16):
        values = torch.randn(*([batch] if batch else []), n, k) * torch.linspace(0.3, 3, k) / k**0.5
        if weights == "bf16":
            self.w, self.w_scale = values.to(device, dtype), None
            self.values = self.w.cpu().float()
        else:
            self.w, self.w_scale = quantized(values, scheme_of(weights), device)
            self.values = dequantize(self.w, self.w_scale, scheme_of(weights))
        self.weights, self.packed = weights, tilehone.pack_linear(self.w, self.w_scale, weights=weights)

    def check(self, got, x, bias=None):
        scheme = {"fp8": "fp8_1x128", "fp8_channel": "fp8_channel"}.get(self.weights, "fp8_1x128_ue8m0")
        x = x.cpu().float()
        if self.weights != "bf16":
            x = dequantize(*tilehone.quantize(x, scheme), scheme.removesuffix("_ue8m0"))
        want = x @ self.values.t() if self.values.dim() == 2 else torch.einsum("...gk,gnk->...gn", x, self.values)
        assert_rows_close(got, want if bias is None else want + bias.cpu().float(), GEMM_LIMIT)


@dataclass
class Experts:
    device: torch.device
    weights: str = "fp8"
    count: int = 4
    hidden: int = 256
    inter: int = 128
    biased: bool = False
    dtype: torch.dtype = torch.bfloat16
    group: int = 32
    zero_points: bool = False

    def __post_init__(self):
        e, h, i = self.count, self.hidden, self.inter
        halves, self.gate_up = self._matrices(torch.randn(e, 2, i, h) / h**0.5)
        down, self.down = self._matrices(torch.randn(e, h, i) / i**0.5)
        self.gate_up = self.gate_up.flatten(1, 2)
        operands = {f"w1{name}": part if part.dim() == 2 else part.flatten(1, 2) for name, part in halves.items()}
        operands |= {f"w2{name}": part for name, part in down.items()}
        self.tensors = tuple(operands.pop(name, None) for name in ("w1", "w2", "w1_scale", "w2_scale"))
        (self.w1, self.w2, self.w1_scale, self.w2_scale), self.extras = self.tensors, operands
        self.bias1, self.bias2 = (torch.randn(e, n).to(self.device) if self.biased else None for n in (2 * i, h))
        self.packed = tilehone.pack_experts(*self.tensors, self.weights, self.bias1, self.bias2, **self.extras)

    def _matrices(self, values):
        """The operands by their names' endings, and the values that they stand for."""
        if self.weights == "bf16":
            return {"": values.to(self.device, self.dtype)}, values.to(self.dtype).float()
        scheme, options = scheme_of(self.weights), {}
        if scheme == "int4":
            values, options = values.to(self.dtype), {"group": self.group}
        if scheme == "nvfp4":
            values = values * (torch.rand(*values.shape[:-2], 1, 1) + 0.5)
        parts = quantized(values, scheme, self.device, **options)
        parts = dict(zip(("", "_scale", "_global_scale"), parts, strict=False))
        if self.zero_points:
            parts["_zero"] = torch.randint(5, 11, parts["_scale"].shape).to(self.device, torch.uint8)
        values = dequantize(parts[""], parts["_scale"], scheme, self.group, parts.get("_zero"))
        return parts, values * parts["_global_scale"].cpu()[..., None, None] if scheme == "nvfp4" else values

    def inputs(self, count, topk=2, experts=None):
        """Tokens, routing weights and ids."""
        gains, ids = torch.rand(count, experts or self.count).topk(topk)
        x = tokens(self.device, count, self.hidden, dtype=self.dtype)
        return x, gains.to(self.device), ids.to(self.device, torch.int32)

    def reference(self, x, gains, ids, activations, activation="silu", limit=None, early=False, betas=(4, 25)):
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
            elif activation == "situv2":
                bounded = up if betas[1] == float("inf") else betas[1] * torch.tanh(up / betas[1])
                h = betas[0] * torch.tanh(gate / betas[0]) * torch.sigmoid(gate) * bounded
            elif activation == "gelu_tanh":
                h = F.gelu(gate, approximate="tanh") * up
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
        activations = activations or USUAL_ACTIVATIONS.get(self.weights, "bf16")
        assert got.dtype == x.dtype
        assert_rows_close(got, self.reference(x, gains, ids, activations, **options), MOE_LIMITS[activations])
