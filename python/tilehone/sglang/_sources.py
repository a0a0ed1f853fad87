"""The formats of SGLang's methods for experts, and where each keeps a checkpoint's tensors while they load."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _conversions, _serving
from .._conversions import Matrix
from .._moe import Weights
from .._tensors import BLOCK
from ._internals import setting

Parts = Callable[[str], Any]
"""Gives one of a matrix's tensors by the end of its name, such as `weight_scale`, or None if it has none."""


class Source(NamedTuple):
    weights: Weights
    read: Callable[[Parts], Matrix]


def source_of(layer: Any) -> Source | str:
    """How to read a layer that has just been built, or else why we cannot."""
    # Classes go by their exact names: a subclass that we have not read may load the weights in a way of its own.
    method = getattr(layer, "scheme", None) or layer.quant_method
    name = type(method).__name__
    if name not in _METHODS:
        return f"tilehone lacks the format of its weights (SGLang's {name})"
    return _METHODS[name](method, layer)


def e8m0(scales: Tensor) -> Tensor:
    """The bytes of scales that SGLang has widened to f32 while loading them. Dummy ones may be any number."""
    if setting("load_format") == "dummy":
        scales = torch.ones_like(scales)
    if (narrow := _conversions.as_e8m0(scales)) is None:
        raise ValueError("the checkpoint's MX scales are not all powers of two")
    return narrow


def _as_stored(weights: Weights, scales: str) -> Source:
    return Source(weights, lambda parts: Matrix(parts("weight"), parts(scales)))


def _fp8(method: Any, layer: Any) -> Source | str:
    if method.is_fp4_expert:
        return Source("mxfp4", lambda parts: Matrix(parts("weight").view(torch.uint8), e8m0(parts("weight_scale_inv"))))
    if not method.quant_config.is_checkpoint_fp8_serialized:
        return "SGLang quantises its weights while loading"
    if method.use_mxfp8:
        return _as_stored("mxfp8", "weight_scale_inv")
    return _fp8_scaled(method, layer, "weight_scale_inv")


def _fp8_scaled(method: Any, layer: Any, block_scales: str = "weight_scale") -> Source | str:
    if not (block := getattr(method, "weight_block_size", None)):
        return Source(
            "fp8_channel", lambda parts: _conversions.from_fp8_channels(parts("weight"), parts("weight_scale"))
        )
    if list(block) != [BLOCK, BLOCK]:
        return f"its FP8 blocks are not {BLOCK}x{BLOCK}"
    return _as_stored("fp8", block_scales)


def _modelopt_fp8(method: Any, layer: Any) -> Source | str:
    is_stored = method.quant_config.is_checkpoint_fp8_serialized
    return _fp8_scaled(method, layer) if is_stored else "SGLang quantises its weights while loading"


def _int4(layer: Any, obstacle: str | None, group: int, scales: str, read: Callable[[Parts], Matrix]) -> Source | str:
    """The scales lie as `[E, K/g, N]`."""
    if obstacle:
        return obstacle
    if group > 0 and getattr(layer, f"w2_{scales}").shape[1] * group != layer.intermediate_size_per_partition:
        return "SGLang does not cut the scales of its down matrices as it cuts their codes"
    return Source("int4", read)


def _compressed_tensors_int4(method: Any, layer: Any) -> Source | str:
    def read(parts: Parts) -> Matrix:
        # SGLang transposes these tensors as it loads them, which gives GPTQ's layout.
        return _conversions.from_gptq(parts("weight_packed"), parts("weight_scale"))

    reordered_by = "actorder" if method.actorder in ("group", "dynamic") else None
    obstacle = _conversions.int4_obstacle(method.num_bits, method.group_size, reordered_by)
    if not getattr(method, "sym", True):
        obstacle = "SGLang does not load its zero points in the order of its codes"
    return _int4(layer, obstacle, method.group_size, "weight_scale", read)


def _awq(method: Any, layer: Any) -> Source | str:
    config = method.quant_config

    def read(parts: Parts) -> Matrix:
        return _conversions.from_awq(parts("qweight"), parts("scales"), parts("qzeros") if config.zero_point else None)

    obstacle = _conversions.int4_obstacle(config.weight_bits, config.group_size)
    return _int4(layer, obstacle, config.group_size, "scales", read)


def _gptq(method: Any, layer: Any) -> Source | str:
    config = method.quant_config

    def read(parts: Parts) -> Matrix:
        return _conversions.from_gptq(parts("qweight"), parts("scales").to(layer.params_dtype))

    obstacle = _conversions.int4_obstacle(
        config.weight_bits, config.group_size, "desc_act" if config.desc_act else None
    )
    if not config.is_sym:
        obstacle = "SGLang does not keep GPTQ's zero points"
    return _int4(layer, obstacle, config.group_size, "scales", read)


def _modelopt_nvfp4(method: Any, layer: Any) -> Source | str:
    if reason := _conversions.nvfp4_obstacle(method.quant_config.group_size):
        return reason
    endings = ("weight", "weight_scale", "weight_scale_2")
    return Source("nvfp4", lambda parts: _conversions.from_nvfp4(*map(parts, endings)))


_METHODS: dict[str, Callable[[Any, Any], Source | str]] = {
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoE": _fp8_scaled,
    "ModelOptFp8MoEMethod": _modelopt_fp8,
    "Mxfp4MoEMethod": lambda *_: _as_stored("mxfp4", "weight_scale"),
    "CompressedTensorsWNA16MoE": _compressed_tensors_int4,
    "CompressedTensorsWNA16TritonMoE": _compressed_tensors_int4,
    "AWQMoEScheme": _awq,
    "GPTQMarlinMoEScheme": _gptq,
    "ModelOptNvFp4FusedMoEMethod": _modelopt_nvfp4,
    "UnquantizedFusedMoEMethod": lambda *_: _serving.half_experts_obstacle() or _as_stored("bf16", "weight_scale"),
}
