"""Random quantised matrices, and the tensors in which each tool stores them. No code here is tilehone's."""

from dataclasses import dataclass

import torch

from plain_torch import E2M1, FP8, Experts


def words(values, order=range(8)):
    """Packs each eight values of the last axis into an int32, whose nibble `i` takes value `order[i]`."""
    eights = values.long().unflatten(-1, (-1, 8))
    return sum(eights[..., column] << 4 * nibble for nibble, column in enumerate(order)).int()


def _sizes(*shape):
    """Factors that differ enough for a mixed-up scale to show."""
    return torch.rand(shape) + 0.5


def int4(n, k, tool, group, is_symmetric):
    """Returns the tensors by their names' endings, and the f32 values that they stand for. So do the others."""
    group = k if group == -1 else group
    codes, scales = torch.randint(16, (n, k)), (_sizes(n, k // group) / 5 / k**0.5).bfloat16()
    zeros = torch.full(scales.shape, 8) if is_symmetric else torch.randint(5, 11, scales.shape)
    values = (codes - zeros.repeat_interleave(group, 1)) * scales.float().repeat_interleave(group, 1)
    if tool == "compressed-tensors":
        tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
        tensors |= {} if is_symmetric else {"weight_zero_point": words(zeros.T).T}
    elif tool == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        tensors = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T.half()}
    else:
        tensors = {"qweight": words(codes).T, "qzeros": words(zeros.T - 1), "scales": scales.T.half()}
        tensors["g_idx"] = (torch.arange(k) // group).int()
    return tensors, values


def nvfp4(n, k, tool):
    codes, scales = torch.randint(16, (n, k)), (_sizes(n, k // 16) * 100).to(FP8)
    factor = _sizes() / 300 / k**0.5
    values = E2M1[codes] * scales.float().repeat_interleave(16, 1) * factor
    pairs, one = (codes[:, 0::2] | codes[:, 1::2] << 4).byte(), torch.tensor(1.0)
    if tool == "modelopt":
        return {"weight": pairs, "weight_scale": scales, "weight_scale_2": factor, "input_scale": one}, values
    divisors = {"weight_global_scale": 1 / factor[None], "input_global_scale": one[None]}
    return {"weight_packed": pairs, "weight_scale": scales} | divisors, values


def fp8(n, k, scale_shape, is_static=False):
    """`scale_shape` is "channel" or "tensor"."""
    codes = (torch.randn(n, k) * 64).to(FP8)
    scales = _sizes(*((n, 1) if scale_shape == "channel" else ())) / 64 / k**0.5
    tensors = {"weight": codes, "weight_scale": scales} | ({"input_scale": torch.tensor(0.02)} if is_static else {})
    return tensors, codes.float() * scales


def fp8_with_e8m0(n, k, rows, name):
    """One scale for `rows` rows and 32 columns."""
    codes = (torch.randn(n, k) * 64).to(FP8)
    exponents = torch.randint(-11, -8, (n // rows, k // 32))
    values = codes.float() * exponents.float().exp2().repeat_interleave(rows, 0).repeat_interleave(32, 1)
    scales = (exponents + 127).byte()
    return {"weight": codes, name: scales.view(torch.float8_e8m0fnu) if rows > 1 else scales}, values


def bf16(n, k):
    weight = (torch.randn(n, k) / k**0.5).bfloat16()
    return {"weight": weight}, weight.float()


@dataclass
class StoredExperts(Experts):
    """Experts that are made by `matrix(n, k)`, and are not packed. `stored[index][projection]` holds their tensors."""

    matrix: object = bf16

    def __post_init__(self):
        shapes = {"gate": (self.inter, self.hidden), "up": (self.inter, self.hidden), "down": (self.hidden, self.inter)}
        made = [{name: self.matrix(*shape) for name, shape in shapes.items()} for _ in range(self.count)]
        self.stored = [{name: tensors for name, (tensors, _) in expert.items()} for expert in made]
        self.gate_up = torch.stack([torch.cat([expert["gate"][1], expert["up"][1]]) for expert in made])
        self.down = torch.stack([expert["down"][1] for expert in made])

    @property
    def nbytes(self):
        return sum(part.nbytes for expert in self.stored for tensors in expert.values() for part in tensors.values())
