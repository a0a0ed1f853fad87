"""Rounds a 16-bit model's weights as tilehone does, and decodes them again in PyTorch.

The result shows what the weights' format costs by itself, apart from the kernels and the quantised activations.
"""

from __future__ import annotations

import math

import torch
from transformers import PreTrainedModel

import tilehone

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUPS = {"fp8": (128, 128), "nvfp4": (1, 16)}


def rounded(matrix: torch.Tensor, format: str) -> torch.Tensor:
    rows, columns = matrix.shape
    codes, scales, *global_scale = tilehone.quantize(matrix, "fp8_128x128" if format == "fp8" else format)
    if format in ("mxfp4", "nvfp4", "int4"):
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()
        codes = nibbles - 8 if format == "int4" else E2M1.to(codes.device)[nibbles]
    scales = torch.exp2(scales.float() - 127) if format.startswith("mx") else scales.float()
    height, width = GROUPS.get(format, (1, 32))
    scales = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
    return codes.float()[:, :columns] * scales[:rows, :columns] * math.prod(global_scale)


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
