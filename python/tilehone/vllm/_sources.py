"""How each of vLLM's methods keeps a layer's experts while they load, and how to read them from there."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .. import _conversions, _serving
from .._conversions import Matrix
from .._moe import Weights
from .._tensors import BLOCK


class Source(NamedTuple):
    """A parameter's name is `w13_` for the gate and up matrices, or `w2_` for the down ones, and then an ending."""

    weights: Weights
    endings: tuple[str, ...]
    """The parameters that the packed experts replace, codes first."""
    read: Callable[..., Matrix] = Matrix
    """Takes those parameters, and then the `kept` ones."""
    kept: tuple[str, ...] = ()


def source_of(method: Any) -> Source | str:
    """What a method holds, or why we cannot run that."""
    name = type(method).__name__
    return _METHODS[name](method) if name in _METHODS else _unknown(method)


def _unknown(method: Any) -> str:
    return f"tilehone lacks the format of its weights (vLLM's {type(method).__name__})"


def _fp8(method: Any) -> Source | str:
    endings = ("weight", getattr(method, "weight_scale_name", "weight_scale"))
    block = getattr(method, "weight_block_size", None)
    if block is None:
        return Source("fp8_channel", endings, _conversions.from_fp8_channels)
    return Source("fp8", endings) if list(block) == [BLOCK, BLOCK] else f"its FP8 blocks are not {BLOCK}x{BLOCK}"


def _mxfp4(codes: str = "weight") -> Callable[[Any], Source | str]:
    def source(method: Any) -> Source | str:
        # Quark's class serves other formats too.
        is_mxfp4 = getattr(method, "weight_dtype", "mxfp4").endswith("mxfp4")
        return Source("mxfp4", (codes, "weight_scale")) if is_mxfp4 else _unknown(method)

    return source


def _mxfp8(method: Any) -> Source:
    return Source("mxfp8", ("weight", getattr(method, "weight_scale_name", "weight_scale")))


def _compressed_tensors_int4(method: Any) -> Source | str:
    scheme = method.weight_quant
    if scheme.type != "int" or method.input_quant is not None:
        return _unknown(method)
    # The other orders, `weight` and `static`, are those of the calibration, and leave the columns where they were.
    reordered_by = "actorder" if getattr(scheme, "actorder", None) in ("group", "dynamic") else None
    endings = ("weight_packed", "weight_scale", *(() if scheme.symmetric else ("weight_zero_point",)))
    obstacle = _conversions.int4_obstacle(scheme.num_bits, scheme.group_size, reordered_by)
    return obstacle or Source("int4", endings, _conversions.from_compressed_tensors)


def _awq(method: Any) -> Source | str:
    config = method.quant_config

    def read(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Matrix:
        return _conversions.from_awq(qweight, scales, qzeros if config.zero_point else None)

    obstacle = _conversions.int4_obstacle(config.weight_bits, config.group_size)
    return obstacle or Source("int4", ("qweight", "scales", "qzeros"), read)


def _gptq(method: Any) -> Source | str:
    config = method.quant_config

    def read(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Matrix:
        return _conversions.from_gptq(qweight, scales, None if config.is_sym else qzeros)

    reordered_by = "desc_act" if config.desc_act else None
    obstacle = _conversions.int4_obstacle(config.weight_bits, config.group_size, reordered_by)
    return obstacle or Source("int4", ("qweight", "scales", "qzeros"), read)


def _narrow_int4(method: Any) -> Source | str:
    """AWQ or GPTQ at widths that Marlin lacks, whose loader turns them into compressed-tensors' order."""
    config = method.quant_config
    endings = ("qweight", "scales", *(("qzeros",) if config.has_zp else ()))
    obstacle = _conversions.int4_obstacle(config.weight_bits, config.group_size)
    return obstacle or Source("int4", endings, _conversions.from_compressed_tensors)


def _modelopt_nvfp4(method: Any) -> Source | str:
    if reason := _conversions.nvfp4_obstacle(method.quant_config.group_size):
        return reason
    return Source("nvfp4", ("weight", "weight_scale"), _conversions.from_nvfp4, ("weight_scale_2",))


def _compressed_tensors_nvfp4(method: Any) -> Source:
    def read(codes: Tensor, scales: Tensor, divisor: Tensor) -> Matrix:
        return _conversions.from_nvfp4(codes, scales, divisor, divides=True)

    return Source("nvfp4", ("weight_packed", "weight_scale"), read, ("weight_global_scale",))


def _unquantised(method: Any) -> Source | str:
    return _serving.half_experts_obstacle() or Source("bf16", ("weight",))


# Classes go by their exact names: a subclass that we have not read may load or use the weights in a way of its own.
_METHODS: dict[str, Callable[[Any], Source | str]] = {
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8,
    "QuarkW8A8Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": _fp8,
    "Fp8PerBlockOnlineMoEMethod": _fp8,
    "Fp8PerTensorOnlineMoEMethod": _fp8,
    "Fp8PtpcOnlineMoEMethod": _fp8,
    "Mxfp4MoEMethod": _mxfp4(),
    "GptOssMxfp4MoEMethod": _mxfp4(),
    "PackedMxfp4MoEMethod": _mxfp4("weight_packed"),
    "MarlinMxfp4MoEMethod": _mxfp4(),
    "CompressedTensorsW4A4Mxfp4MoEMethod": _mxfp4("weight_packed"),
    "CompressedTensorsW4A8Mxfp4MoEMethod": _mxfp4("weight_packed"),
    "QuarkOCP_MX_MoEMethod": _mxfp4(),
    "Mxfp4OnlineMoEMethod": _mxfp4(),
    "CompressedTensorsW8A8Mxfp8MoEMethod": _mxfp8,
    "QuarkW8A8Mxfp8MoEMethod": _mxfp8,
    "ModelOptMxFp8FusedMoE": _mxfp8,
    "Mxfp8OnlineMoEMethod": _mxfp8,
    "CompressedTensorsWNA16MoEMethod": _compressed_tensors_int4,
    "AutoAWQMoEMethod": _awq,
    "AutoGPTQMoEMethod": _gptq,
    "MoeWNA16Method": _narrow_int4,
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _compressed_tensors_nvfp4,
    "UnquantizedFusedMoEMethod": _unquantised,
}
