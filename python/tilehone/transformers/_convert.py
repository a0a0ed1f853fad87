"""Swaps a loaded model's modules for tilehone's."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, NoReturn, cast

import torch
from torch import nn

from .. import _serving
from .._formats import EXPERT_WEIGHTS, LINEAR_WEIGHTS
from .._gemm import LinearWeights
from .._layouts import Checkpoint
from . import _files, _gate, _weights
from ._modules import Experts, Linear
from ._readers import reader_of_weight
from ._report import Report
from ._weights import WIDE, Matrices

_ACTIVATIONS = {name: described.activations for name, described in EXPERT_WEIGHTS.items()}
_FOR_LINEAR_LAYERS = ("fp8", "fp8_channel", WIDE)
"""The values of `weights` that apply to linear layers as well as to experts."""
_ROLES = {
    r"(^|\.)(lm_head|score|classifier)$": "the output layer keeps its precision",
    r"(^|\.)(router|gate|shared_expert_gate)(\.|$)": "routers keep their precision",
    r"\.(weights_proj|in_proj_(a|b|ba)|compressor(\.indexer)?\.(kv|gate)_proj)$": "small layers keep their precision",
    r"(^|\.)(vis(ual|ion)\w*|audio\w*|\w*projector)\.": "it is not part of the language model",
}


def check_formats(weights: str | None, activations: str | None) -> None:
    if weights is not None and weights not in _ACTIVATIONS:
        raise ValueError(f"weights is {weights!r}, but must be None or one of {', '.join(_ACTIVATIONS)}")
    known = _ACTIVATIONS[weights] if weights else ("fp8", *_ACTIVATIONS["mxfp4"])
    if activations is not None and activations not in known:
        given = f"with {weights} experts it " if weights else ""
        raise ValueError(f"activations is {activations!r}, but {given}must be None or one of {', '.join(known)}")


def convert(
    model: Any, *, weights: str | None = None, activations: str | None = None, device: torch.device | str | None = None
) -> Report:
    """Puts a loaded model's linear layers and experts on tilehone, in place. The arguments are those of `load`."""
    check_formats(weights, activations)
    if hasattr(model, "tilehone_report"):
        raise ValueError("the model already runs on tilehone; load it again to change its formats")
    dtype = model.get_input_embeddings().weight.dtype
    if dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"the model computes in {dtype}, but tilehone needs torch.bfloat16 or torch.float16")
    if getattr(model, "is_quantized", False) and model.quantization_method != "tilehone":
        raise ValueError("the model was loaded by another quantiser; load it with tilehone.transformers.load")
    if any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        raise ValueError("the model is sharded across processes, which tilehone's modules do not support")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("some of the model's weights are offloaded or not loaded, but packing needs all of them")
    names = [
        name for name, module in model.named_modules() if isinstance(module, nn.Linear) or _is_experts(name, module)
    ]
    experts = [model.get_submodule(name) for name in names if hasattr(model.get_submodule(name), "is_concatenated")]
    if not experts and (weights not in (None, *_FOR_LINEAR_LAYERS) or activations not in (None, "fp8")):
        raise ValueError("these weights and activations apply to experts, but the model has none that tilehone runs")
    for format in {weights or _experts_format(_weights.format_of(module, "down_proj")) for module in experts}:
        check_formats(format, activations)
    del experts  # Each module's weights are freed as it is replaced.

    is_wide = not any(_weights.is_quantised(module) for module in model.modules())
    conversion = _Conversion(model, weights, activations, torch.device(device) if device else None, dtype, is_wide)
    report = Report()
    with torch.no_grad():
        for name in names:
            module = model.get_submodule(name)
            if reason := conversion.reason_to_leave(name, module):
                report.left[name] = reason + ("; dequantised" if _weights.is_quantised(module) else "")
                _dequantise(module, dtype)
            else:
                take = conversion.linear if isinstance(module, nn.Linear) else conversion.experts
                replacement, report.taken[name] = take(module)
                model.set_submodule(name, replacement)
    if device:
        model.to(device)
    model.tilehone_report = report
    model.save_pretrained = _refuse_to_save
    return report


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("packed weights cannot be saved; keep the checkpoint that the model was loaded from")


def _is_experts(name: str, module: nn.Module) -> bool:
    has_weights = next(module.parameters(recurse=False), None) is not None
    return hasattr(module, "is_concatenated") or (name.endswith(".experts") and has_weights)


def _experts_format(stored: str) -> str:
    """The format that experts run in by default. A scale for 32 rows can be repeated for each of them."""
    return {WIDE: "fp8", "fp8_32x32": "mxfp8"}.get(stored, stored)


def _dequantise(module: Any, dtype: torch.dtype) -> None:
    """Gives a module that stays with transformers the weights that its own code expects."""
    for name in ("weight", "gate_up_proj", "up_proj", "down_proj"):
        stored = [part for part in (f"{name}_scale_inv", f"{name}_blocks", f"{name}_scales") if hasattr(module, part)]
        if (stored or name in _files.stored_in(module)) and _weights.is_quantised(module):
            if name == "gate_up_proj" and module.is_concatenated:
                values = _weights.joined(_weights.read_gate_and_up(module).dequantised(dtype))
            else:
                values = _weights.read(module, name).dequantised(dtype)
            values = values.mT.contiguous() if getattr(module, "is_transposed", False) else values
            setattr(module, name, nn.Parameter(values[0] if name == "weight" else values, requires_grad=False))
        for part in stored:
            delattr(module, part)
    if _files.stored_in(module):
        del module.stored_weights
        delattr(module, _files.ROOM)


def _describe(before: Matrices, after: Matrices) -> str:
    old, new = before.parts.scales, after.parts.scales
    if before.format != after.format and (before.format, after.format) != ("fp8_32x32", "mxfp8"):
        source = "16-bit" if before.format == WIDE else before.format
        return f"{after.format}, {'dequantised' if new is None else 'quantised'} from {source}"
    if old is not None and new is not None and old.dtype != new.dtype and not torch.equal(old, new.to(old)):
        return f"{after.format}, with its scales rounded to {new.dtype}"
    return f"{after.format}, as stored"


@dataclass(frozen=True)
class _Conversion:
    model: Any
    weights: str | None
    activations: str | None
    device: torch.device | None
    dtype: torch.dtype
    is_wide: bool
    """Whether the whole checkpoint is in 16 bits."""

    def reason_to_leave(self, name: str, module: Any) -> str | None:
        if module is self.model.get_output_embeddings():
            return "the output layer keeps its precision"
        for pattern, reason in _ROLES.items():
            if re.search(pattern, name):
                return reason
        is_linear = isinstance(module, nn.Linear)
        if is_linear:
            if type(module).forward is not nn.Linear.forward:
                return f"{type(module).__name__} is not a plain linear layer"
            if module.weight.dtype == torch.float32:
                return "the model keeps it in 32 bits"
            if reader := reader_of_weight(self.model, name):
                return f"{reader} reads its weight directly"
        elif not hasattr(module, "is_concatenated"):
            return f"{type(module).__name__} does not follow transformers' experts interface"
        elif not module.has_gate or getattr(module, "has_post_expert_norm", False):
            return "its experts are not plain gated MLPs"
        elif _gate.identify(module) is None:
            return "its gating function is not silu, gelu, gelu_tanh or swiglu"
        if is_linear:
            return self._linear_obstacle(module)
        if not (_weights.is_quantised(module) or self.is_wide or self.weights):
            return (
                "the checkpoint keeps it in 16 bits; weights='fp8' quantises it, and weights='bf16' takes it as it is"
            )
        return None

    def _linear_obstacle(self, module: Any) -> str | None:
        if self.is_wide or self.weights in _FOR_LINEAR_LAYERS:
            return None
        stored = _weights.format_of(module, "weight")
        if stored not in LINEAR_WEIGHTS:
            return f"no kernel runs linear layers in {stored}"
        if stored == WIDE and (
            not is_fast(self.device or module.weight.device) or _serving.half_linear_obstacle(module.weight)
        ):
            return "the checkpoint keeps it in 16 bits; weights='fp8' quantises it"
        return None

    def linear(self, module: Any) -> tuple[nn.Module, str]:
        stored, is_named = _weights.read(module, "weight"), self.weights in _FOR_LINEAR_LAYERS
        format = cast(LinearWeights, self.weights if is_named else "fp8" if self.is_wide else stored.format)
        weight = stored.to(format, self.device or stored.parts.codes.device, self.dtype)
        codes, scales, *_ = _weights.each(weight.parts, lambda part: part[0])
        bias = None if module.bias is None else module.bias.detach().to(codes.device)
        most_tokens = _serving.half_tokens() if format == WIDE and not is_named else None
        layer = Linear(codes, scales, bias, weights=format, most_tokens=most_tokens)
        text = f"N={module.out_features} K={module.in_features}, {_describe(stored, weight)}"
        if layer.packed.runs_as != LINEAR_WEIGHTS[format].linear:
            text += f", run as {layer.packed.runs_as} because its scales cannot be folded"
        return layer, text if most_tokens is None else f"{text}, up to {most_tokens} tokens"

    def experts(self, module: Any) -> tuple[nn.Module, str]:
        stored = (_weights.read_gate_and_up(module), _weights.read(module, "down_proj"))
        format = self.weights or _experts_format(stored[1].format)
        if stored[0].format != stored[1].format and not self.weights:
            mixture = f"{stored[0].format} with {stored[1].format}"
            raise ValueError(f"a layer's experts mix {mixture}, but need one format; `weights` would requantise them")
        device = self.device or stored[1].parts.codes.device
        first, second = (matrices.to(format, device, self.dtype) for matrices in stored)
        bias1 = bias2 = None
        if module.has_bias:
            bias1 = _weights.gate_and_up(module.gate_up_proj_bias, not module.is_concatenated)
            bias1 = _weights.joined(bias1).to(device, torch.float32)
            bias2 = module.down_proj_bias.to(device, torch.float32)
        packed = Checkpoint.of(_weights.each(first.parts, _weights.joined), second.parts, bias1, bias2).pack(format)
        activations, gate = self.activations or _ACTIVATIONS[format][0], _gate.identify(module) or {}
        # Release 0.1 left such experts to transformers, so a deployment that passes strict mode has no rows for them.
        packed = replace(packed, optional=gate.get("activation") == "gelu_tanh")
        sizes = f"model_dim={packed.model_dim} inter_dim={packed.inter_dim} expert={packed.experts}"
        origins = " and ".join(dict.fromkeys(map(_describe, stored, (first, second))))
        text = f"{sizes}, {origins}, {activations} activations"
        return Experts(packed, activations=activations, **gate), text


def is_fast(device: torch.device) -> bool:
    """Whether tilehone's 16-bit kernels are faster there than torch's, for a few tokens."""
    return device.type == "cuda" and not _serving.gpu_obstacle(*torch.cuda.get_device_capability(device))
