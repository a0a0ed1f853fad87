"""Swaps a loaded model's modules for tilehone's."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch
from torch import nn

import tilehone

from .._formats import WEIGHTS
from .._moe import Weights
from . import _gate, _weights
from ._modules import Experts, Linear
from ._readers import reader_of_weight
from ._report import Report
from ._weights import WIDE, Matrices

_ACTIVATIONS = {name: described.activations for name, described in WEIGHTS.items()}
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
    if not experts and (weights not in (None, "fp8") or activations not in (None, "fp8")):
        raise ValueError(
            "MX formats and 16-bit activations apply to experts, but the model has none that tilehone runs"
        )
    for format in {weights or _stored_format(module) for module in experts}:
        check_formats(format, activations)
    del experts  # Each module's weights are freed as it is replaced.

    quantise = weights == "fp8" or not any(_weights.is_quantised(module) for module in model.modules())
    conversion = _Conversion(model, weights, activations, torch.device(device) if device else None, quantise)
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


def _stored_format(experts: nn.Module) -> str:
    return _weights.read(experts, "down_proj").format if _weights.is_quantised(experts) else "fp8"


def _dequantise(module: nn.Module, dtype: torch.dtype) -> None:
    """Gives a module that stays with transformers the weights that its own code expects."""
    for name in ("weight", "gate_up_proj", "up_proj", "down_proj"):
        stored = [part for part in (f"{name}_scale_inv", f"{name}_blocks", f"{name}_scales") if hasattr(module, part)]
        if stored and _weights.is_quantised(module):
            if name == "gate_up_proj" and module.is_concatenated:
                values = _weights.joined(_weights.read_gate_and_up(module).dequantised(dtype))
            else:
                values = _weights.read(module, name).dequantised(dtype)
            values = values.mT.contiguous() if getattr(module, "is_transposed", False) else values
            setattr(module, name, nn.Parameter(values[0] if name == "weight" else values, requires_grad=False))
        for part in stored:
            delattr(module, part)


def _describe(before: str, after: str) -> str:
    return f"{after}, as stored" if before == after else f"{after}, quantised from {before}"


@dataclass(frozen=True)
class _Conversion:
    model: Any
    weights: str | None
    activations: str | None
    device: torch.device | None
    quantise_wide: bool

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
            return "its gating function is not silu, gelu or swiglu"
        if not (_weights.is_quantised(module) or self.quantise_wide or (self.weights and not is_linear)):
            return "the checkpoint keeps it in 16 bits; weights='fp8' quantises it"
        return None

    def linear(self, module: Any) -> tuple[nn.Module, str]:
        stored = _weights.read(module, "weight")
        weight = stored.to("fp8", self.device or stored.codes.device)
        bias = None if module.bias is None else module.bias.detach().to(weight.codes.device)
        sizes = f"N={module.out_features} K={module.in_features}"
        return Linear(weight.codes[0], weight.scales[0], bias), f"{sizes}, {_describe(stored.format, 'fp8')}"

    def experts(self, module: Any) -> tuple[nn.Module, str]:
        stored: tuple[Matrices, Matrices] = (_weights.read_gate_and_up(module), _weights.read(module, "down_proj"))
        before = stored[1].format
        format = self.weights or ("fp8" if before == WIDE else before)
        device = self.device or stored[1].codes.device
        first, second = (matrices.to(format, device) for matrices in stored)
        bias1 = bias2 = None
        if module.has_bias:
            bias1 = _weights.gate_and_up(module.gate_up_proj_bias, not module.is_concatenated)
            bias1 = _weights.joined(bias1).to(device, torch.float32)
            bias2 = module.down_proj_bias.to(device, torch.float32)
        packed = tilehone.pack_experts(
            _weights.joined(first.codes),
            second.codes,
            _weights.joined(first.scales),
            second.scales,
            weights=cast(Weights, format),
            bias1=bias1,
            bias2=bias2,
        )
        activations = self.activations or _ACTIVATIONS[format][0]
        count, model_dim = second.codes.shape[:2]
        sizes = f"model_dim={model_dim} inter_dim={first.codes.shape[1]} expert={count}"
        experts = Experts(packed, activations=activations, **(_gate.identify(module) or {}))
        return experts, f"{sizes}, {_describe(before, format)}, {activations} activations"
