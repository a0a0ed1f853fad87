"""Makes transformers load quantised weights as they are stored, on any device.

Its own quantisers expand them to 16 bits where there is no GPU, and reorder MXFP4 for Triton where there is one. This
one keeps the model's own modules. For FP8 blocks and gpt-oss's MXFP4 it declares the tensors that the checkpoint holds
for them, and for other layouts it sets the weights aside.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.hub import cached_file
from transformers.utils.quantization_config import FineGrainedFP8Config

from .._tensors import BLOCK, MX_GROUP
from . import _files, _tools

METHOD = "tilehone"


def adopt(config: Any, model: str | os.PathLike[str], hub: dict[str, Any]) -> None:
    """Hands a quantised checkpoint to the quantiser below, or refuses its format."""
    holder = config if getattr(config, "quantization_config", None) else config.get_text_config(decoder=True)
    stored = getattr(holder, "quantization_config", None) or _modelopt_config(model, hub)
    if not stored:
        return
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    method, blocks = stored.get("quant_method"), stored.get("weight_block_size")
    if method not in (known := ("mxfp4", *_tools.METHODS)):
        raise ValueError(
            f"the checkpoint's quant_method is {method!r}, but tilehone loads {', '.join(known)} and 16-bit ones"
        )
    if method != "mxfp4" and not (method == "fp8" and list(blocks or ()) == [BLOCK, BLOCK]):
        if reason := _tools.config_obstacle(stored):
            raise ValueError(f"tilehone cannot load this {method} checkpoint: {reason}")
        holder.quantization_config = {"quant_method": METHOD, "stored_method": method, "tool": stored}
        return
    if stored.get("activation_scheme", "dynamic") != "dynamic":
        raise ValueError("the checkpoint's activation_scheme is not dynamic, but tilehone computes its own scales")
    holder.quantization_config = {
        "quant_method": METHOD,
        "stored_method": method,
        "modules_to_not_convert": stored.get("modules_to_not_convert") or stored.get("ignored_layers"),
        "expert_dtype": getattr(holder, "expert_dtype", None) or stored.get("expert_dtype", "fp8"),
    }


def _modelopt_config(model: str | os.PathLike[str], hub: dict[str, Any]) -> dict[str, Any] | None:
    """ModelOpt's older checkpoints say that they are quantised only in a file of their own."""
    quiet = {f"_raise_exceptions_for_{cause}": False for cause in ("missing_entries", "connection_errors")}
    path = cached_file(model, "hf_quant_config.json", **hub, **quiet)
    return None if path is None else {**json.loads(Path(path).read_bytes()), "quant_method": "modelopt"}


def check_complete(model: nn.Module, loading: dict[str, Any]) -> None:
    """Refuses a checkpoint that lacks part of a weight: transformers would leave that memory uninitialised."""
    for key in sorted(loading["missing_keys"]):
        unquantised = key.endswith("_scale_inv") and _is_wide(model, key.removesuffix("_scale_inv"))
        if not unquantised:
            raise ValueError(f"the checkpoint has no {key}")
    for name, module in model.named_modules():
        for part, parameter in module.named_parameters(recurse=False):
            scaled = part.endswith(("_scale_inv", "_scales", "_blocks", _files.ROOM)) or hasattr(
                module, f"{part}_scale_inv"
            )
            if parameter.element_size() == 1 and not scaled:
                raise ValueError(f"{name}.{part} is quantised, but the config's modules_to_not_convert says it is not")


def _is_wide(model: nn.Module, name: str) -> bool:
    return model.get_parameter(name).element_size() > 1


def _declare(module: nn.Module, name: str, dtype: torch.dtype, *shape: int) -> None:
    setattr(module, name, nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False))
    module._is_hf_initialized = True  # type: ignore[assignment]


def _blocks(size: int) -> int:
    return -(-size // BLOCK)


def _declare_fp8(module: nn.Module, name: str) -> None:
    *stack, rows, columns = getattr(module, name).shape
    row_blocks = 2 * _blocks(rows // 2) if name == "gate_up_proj" else _blocks(rows)
    _declare(module, name, torch.float8_e4m3fn, *stack, rows, columns)
    _declare(module, f"{name}_scale_inv", torch.float32, *stack, row_blocks, _blocks(columns))


def _declare_fp4(module: nn.Module, name: str) -> None:
    """DeepSeek-V4's layout."""
    experts, rows, columns = getattr(module, name).shape
    _declare(module, name, torch.int8, experts, rows, columns // 2)
    _declare(module, f"{name}_scale_inv", torch.float32, experts, rows, columns // MX_GROUP)


def _declare_mxfp4_blocks(module: nn.Module, name: str) -> None:
    """gpt-oss's layout."""
    weight = getattr(module, name)
    experts, rows, columns = (weight.mT if module.is_transposed else weight).shape
    delattr(module, name)
    _declare(module, f"{name}_blocks", torch.uint8, experts, rows, columns // MX_GROUP, MX_GROUP // 2)
    _declare(module, f"{name}_scales", torch.uint8, experts, rows, columns // MX_GROUP)


@register_quantization_config(METHOD)
class _StoredConfig(FineGrainedFP8Config):
    def __init__(
        self, stored_method: str = "fp8", expert_dtype: str = "fp8", tool: dict[str, Any] | None = None, **fields: Any
    ) -> None:
        super().__init__(**fields)
        self.stored_method, self.expert_dtype, self.tool = stored_method, expert_dtype, tool


@register_quantizer(METHOD)
class _StoredQuantizer(FineGrainedFP8HfQuantizer):
    """Inherits the knowledge of what checkpoints call their scales, and of how experts are stacked on loading."""

    quantization_config: _StoredConfig

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """Any device will do."""

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config = self.quantization_config
        if config.tool is not None:
            _files.set_aside(model, kwargs["checkpoint_files"], config.tool)
            return
        self._normalize_modules_to_not_convert(model)
        wide = self.get_modules_to_not_convert(model, config.modules_to_not_convert, model._keep_in_fp32_modules, True)
        for name, module in model.named_modules():
            is_experts = hasattr(module, "is_concatenated")
            if not (is_experts or isinstance(module, nn.Linear)) or not should_convert_module(name, wide):
                continue
            if config.stored_method == "mxfp4":
                declare = _declare_mxfp4_blocks if is_experts else None
            else:
                declare = _declare_fp4 if is_experts and config.expert_dtype == "fp4" else _declare_fp8
            for weight in ("weight", "gate_up_proj", "up_proj", "down_proj"):
                if declare and hasattr(module, weight):
                    declare(module, weight)

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        inherited: Any = super().update_weight_conversions
        return inherited(weight_conversions, model) if self.quantization_config.tool is None else weight_conversions

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        """Never casts to or from a one-byte type, so that what is loaded shows what the checkpoint holds."""
        if hasattr(param, "get_dtype"):
            one_byte = param.get_dtype().startswith(("F8", "U8", "I8"))
        else:
            one_byte = param.element_size() == 1
        if one_byte:
            return None
        return self.dtype if dtype is not None and dtype.itemsize == 1 else dtype

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        self.dtype = dtype
        return dtype

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        return model

    @property
    def is_trainable(self) -> bool:
        return False
