"""Rounds a 16-bit model's weights as tilehone does, and decodes them again in PyTorch.

The result shows what the weights' format costs by itself, apart from the kernels and the quantised activations.
"""

from __future__ import annotations

import torch
from transformers import PreTrainedModel

import tilehone

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def rounded(matrix: torch.Tensor, format: str) -> torch.Tensor:
    rows, columns = matrix.shape
    codes, scales = tilehone.quantize(matrix.contiguous(), "fp8_128x128" if format == "fp8" else format)
    if format == "mxfp4":
        codes = E2M1.to(codes.device)[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
    if format == "fp8":
        scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    else:
        scales = torch.exp2(scales.float() - 127).repeat_interleave(32, 1)
    return codes.float()[:, :columns] * scales[:rows, :columns]


@torch.no_grad()
def round_weights(model: PreTrainedModel, experts_format: str) -> None:
    """Rounds the decoder layers' linear weights to FP8 blocks, and their experts to `experts_format`."""
    for module in model.get_decoder().layers.modules():
        if type(module) is torch.nn.Linear:
            module.weight.copy_(rounded(module.weight, "fp8"))
        elif hasattr(module, "is_concatenated"):
            if module.is_transposed or not module.is_concatenated:
                raise SystemExit("error: the -dequantised runs need experts whose gate rows precede their up rows")
            for gate_up, down in zip(module.gate_up_proj, module.down_proj, strict=True):
                for matrix in (*gate_up.chunk(2), down):
                    matrix.copy_(rounded(matrix, experts_format))
