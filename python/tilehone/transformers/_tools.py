"""What each quantising tool's config allows, and what the tensors of one of its matrices mean."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _conversions
from .._conversions import Matrix, int4_obstacle
from .._formats import WEIGHTS
from .._tensors import E8M0, FLOATS, FP8, blocks

METHODS = ("fp8", "mxfp8", "compressed-tensors", "awq", "gptq", "modelopt")
CODES = ("qweight", "weight_packed", "weight")
"""The endings of the names of codes."""
_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scales")
_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
_EXTRAS = ("weight_zero_point", "weight_g_idx", "qzeros", "g_idx")
_UNUSED = ("bias", "weight_shape", "activation_scale", "input_", "output_", "k_scale", "v_scale")
"""transformers loads biases, and tilehone computes the scales of activations itself."""


def config_obstacle(config: dict[str, Any]) -> str | None:
    """Why a checkpoint with this `quantization_config` cannot be read, where its tensors would not show it."""
    method = config["quant_method"]
    if method == "awq" and str(config.get("version", "gemm")).lower() != "gemm":
        return f"its AWQ version is {config['version']}, not gemm"
    if method == "gptq" and _gptq_format(config) not in ("gptq", "gptq_v2"):
        return f"its checkpoint_format is {_gptq_format(config)}, not gptq or gptq_v2"
    if method in ("awq", "gptq"):
        is_reordered = config.get("desc_act") and not config.get("static_groups")
        return int4_obstacle(config.get("bits", 4), config.get("group_size"), "desc_act" if is_reordered else None)
    if config.get("transform_config"):
        return "its transform_config rotates the weights"
    for group in (config.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        reordered_by = "actorder" if weights.get("actorder") in (True, "group", "dynamic") else None
        if weights.get("type") == "int" and (
            reason := int4_obstacle(weights.get("num_bits", 8), weights.get("group_size"), reordered_by)
        ):
            return reason
    return None


def _gptq_format(config: dict[str, Any]) -> str:
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def matrix_of(name: str, tensors: dict[str, Tensor], n: int, k: int, config: dict[str, Any]) -> tuple[str, Matrix]:
    """The format and the contents of the `[n, k]` matrix `name`. `tensors` are keyed by their names' endings."""
    for ending in tensors:
        if ending not in (*CODES, *_SCALES, *_GLOBAL_SCALES, *_EXTRAS) and not ending.startswith(_UNUSED):
            raise ValueError(f"the checkpoint has {name}.{ending}, which tilehone cannot apply")
    codes = next(tensors[ending] for ending in CODES if ending in tensors)
    scales = next((tensors[ending] for ending in _SCALES if ending in tensors), None)
    if scales is None:
        raise ValueError(f"the checkpoint has no scales for {name}")
    try:
        format, matrix = _recognised(codes, scales, tensors, n, k, config)
    except (ValueError, RuntimeError, IndexError) as error:
        raise ValueError(f"{name}: {error}") from error
    if not _fits(format, matrix, n, k):
        found = f"{codes.dtype} {list(codes.shape)} with scales of {scales.dtype} {list(scales.shape)}"
        raise ValueError(f"{name} is {found}, which is no format that tilehone runs for a matrix of [{n}, {k}]")
    return format, matrix


def _recognised(
    codes: Tensor, scales: Tensor, tensors: dict[str, Tensor], n: int, k: int, config: dict[str, Any]
) -> tuple[str, Matrix]:
    if codes.dtype == torch.int32:
        matrix = _int4(codes, scales, tensors, config)
        return "int4", matrix._replace(codes=matrix.codes.contiguous().view(torch.uint8))
    if "weight_zero_point" in tensors and tensors["weight_zero_point"].float().any():
        raise ValueError("it has zero points, but only INT4 weights can")
    if codes.dtype != FP8 and scales.dtype == FP8:
        ending = next((ending for ending in _GLOBAL_SCALES if ending in tensors), None)
        if ending is None:
            raise ValueError(f"it has no {' or '.join(_GLOBAL_SCALES)}")
        factor = tensors[ending].reshape(())
        return "nvfp4", _conversions.from_nvfp4(codes.view(torch.uint8), scales, factor, ending == _GLOBAL_SCALES[1])
    if codes.dtype != FP8:
        return "mxfp4", Matrix(codes.view(torch.uint8), _conversions.as_e8m0(scales))
    # ModelOpt gives block scales two more axes of one element.
    scales = scales[:, 0, :, 0] if scales.dim() == 4 else scales
    if scales.shape == (blocks(n), blocks(k)):
        return "fp8", Matrix(codes, as_floats(scales))
    if scales.numel() == 1 or scales.shape in ((n,), (n, 1)):
        return "fp8_channel", Matrix(codes, as_floats(scales).reshape(-1, 1).expand(n, 1))
    return "mxfp8" if len(scales) == n else "fp8_32x32", Matrix(codes, _conversions.as_e8m0(scales))


def _int4(codes: Tensor, scales: Tensor, tensors: dict[str, Tensor], config: dict[str, Any]) -> Matrix:
    if "qweight" not in tensors:
        extras = (tensors.get("weight_zero_point"), tensors.get("weight_g_idx"))
        return _conversions.from_compressed_tensors(codes, scales, *extras)
    is_awq = config["quant_method"] == "awq"
    has_zeros = config.get("zero_point", True) if is_awq else not config.get("sym", True)
    if has_zeros and "qzeros" not in tensors:
        raise ValueError("it has no qzeros")
    zeros = tensors["qzeros"] if has_zeros else None
    if is_awq:
        return _conversions.from_awq(codes, scales, zeros)
    return _conversions.from_gptq(
        codes, scales, zeros, tensors.get("g_idx"), 1 if _gptq_format(config) == "gptq" else 2
    )


def _fits(format: str, matrix: Matrix, n: int, k: int) -> bool:
    scheme, (codes, scales, zeros, _) = WEIGHTS[format].scheme, matrix
    if scales is None or codes.shape != (n, k // scheme.codes_per_byte):
        return False
    if format == "int4":
        return scales.dtype in FLOATS and scales.shape[:-1] == (n,) and (zeros is None or zeros.shape == scales.shape)
    return scales.shape == scheme.scale_shape(n, k)


def as_floats(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype in E8M0 else scales).float()
