"""Finds the quantised matrices in a checkpoint's files, and leaves them there until their module is converted.

transformers loads all the rest. The tensors themselves say which modules are quantised, so no tool's list of exceptions
has to be interpreted.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from .._conversions import Matrix
from . import _tools

ROOM = "room_for_stored_weights"
"""A parameter of as many bytes as the matrices, so that a `device_map` counts them and gives them a device."""
_ONE_BYTE = ("F8", "U8", "I8")
_MERGES = (loading.MergeModulelist, loading.Concatenate)


@dataclass(frozen=True)
class Stored:
    """The matrices of one weight: a linear layer's, each expert's down, or each expert's gate and then its up."""

    names: list[str]
    files: dict[str, dict[str, str]]
    """For each matrix's name, the file of each of its tensors, by that tensor's ending."""
    size: tuple[int, int]
    config: dict[str, Any]

    def matrices(self) -> Iterator[tuple[str, Matrix]]:
        """Reads each matrix, and gives it with its format."""
        opened: dict[str, Any] = {}
        for name in self.names:
            opened |= {path: safe_open(path, "pt") for path in set(self.files[name].values()) - set(opened)}
            tensors = {ending: opened[path].get_tensor(f"{name}.{ending}") for ending, path in self.files[name].items()}
            yield _tools.matrix_of(name, tensors, *self.size, self.config)


def stored_in(module: nn.Module) -> dict[str, Stored]:
    """Those of a module's weights that are still in the checkpoint's files, by name."""
    return getattr(module, "stored_weights", {})


def set_aside(model: Any, paths: Sequence[str], config: dict[str, Any]) -> None:
    """Takes the quantised weights out of a model that is about to be loaded, and notes where they are."""
    files, sizes = _quantised_matrices(paths)
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for target, names in _by_target(model, list(files)).items():
        module_name, _, weight = target.rpartition(".")
        module, shape = model.get_submodule(module_name), model.get_parameter(target).shape
        is_plain_experts = getattr(module, "is_concatenated", False) and not module.is_transposed
        if not (isinstance(module, nn.Linear) or is_plain_experts):
            raise ValueError(f"{names[0]} is quantised, but tilehone cannot load it into a {type(module).__name__}")
        halves = 2 if weight == "gate_up_proj" else 1
        if len(names) != (needed := halves * shape[:-2].numel()):
            raise ValueError(f"the checkpoint has {len(names)} quantised matrices for {target}, which needs {needed}")
        modules[module_name][weight] = Stored(names, files, (shape[-2] // halves, shape[-1]), config)
    for module_name, weights in modules.items():
        module = model.get_submodule(module_name)
        for weight in weights:
            # The model's own code for initialising weights still finds a tensor, which is on the meta device.
            setattr(module, weight, module._parameters.pop(weight).data)
        room = sum(sizes[name] for stored in weights.values() for name in stored.names)
        setattr(module, ROOM, nn.Parameter(torch.empty(room, dtype=torch.uint8, device="meta"), requires_grad=False))
        module.stored_weights, module._is_hf_initialized = weights, True
    model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), rf"\.{ROOM}$"}
    ours = [rf"^(?:{'|'.join(map(re.escape, modules))})\."] if modules else []
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}


def _quantised_matrices(paths: Sequence[str]) -> tuple[dict[str, dict[str, str]], dict[str, int]]:
    """The files of each quantised matrix's tensors, and the bytes of its codes."""
    files: dict[str, dict[str, str]] = defaultdict(dict)
    sizes = {}
    for path in paths:
        if not path.endswith(".safetensors"):
            raise ValueError(f"{path} is not a safetensors file, which tilehone needs for this quant_method")
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dictionary)
                name, _, ending = key.rpartition(".")
                files[name][ending] = path
                if ending in _tools.CODES:
                    codes = file.get_slice(key)
                    is_bytes = codes.get_dtype().startswith(_ONE_BYTE)
                    if is_bytes or ending != "weight":
                        sizes[name] = torch.Size(codes.get_shape()).numel() * (1 if is_bytes else 4)
    return {name: files[name] for name in sizes}, sizes


def _by_target(model: Any, names: list[str]) -> dict[str, list[str]]:
    """The matrices that make up each of the model's parameters, in order. The model may have no use for some."""
    transforms, parameters = get_model_conversion_mapping(model), model.state_dict()
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    places = defaultdict(list)
    for name in names:
        key = f"{name}.weight"
        target, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, parameters)
        if target not in parameters:
            target, pattern = key, None
        if target not in parameters:
            continue
        part = 0
        if pattern is not None:
            operations = by_pattern[pattern].operations
            if tuple(map(type, operations)) not in (_MERGES, _MERGES[:1]):
                raise ValueError(f"{name} is quantised, but transformers rearranges it in a way that tilehone cannot")
            part = by_pattern[pattern].source_patterns.index(pattern)
        places[target].append(([int(number) for number in re.findall(r"\.(\d+)(?=\.)", name)], part, name))
    return {target: [name for *_, name in sorted(found)] for target, found in places.items()}
