"""Loads a checkpoint onto tilehone."""

from __future__ import annotations

import copy
import logging
import os
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from . import _checkpoint
from ._convert import check_formats, convert

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")


def load(
    model: str | os.PathLike[str],
    *,
    weights: str | None = None,
    activations: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Any:
    """Loads a causal language model with its linear layers and experts on tilehone.

    Quantised checkpoints are taken as stored, and a 16-bit one is quantised. The result's `tilehone_report`
    says which modules were taken, which were left, and why.

    Args:
        model: A folder or a Hugging Face name.
        weights: The experts' format, as in `tilehone.pack_experts`. By default the checkpoint's, or "fp8" for a 16-bit
            one. "fp8", "fp8_channel" and "bf16" are the format of the linear layers too.
        activations: What the experts quantise tokens to, as in `tilehone.moe`. By default the format's usual one.
        device: Where the model runs; by default the GPU if there is one. Modules move there one at a time, so a 16-bit
            checkpoint need not fit. Packed weights cannot be moved afterwards.
        dtype: torch.bfloat16, or torch.float16, which is the default where the config names it.
        options: Passed to `from_pretrained`. A `device_map` takes the place of `device`.
    """
    check_formats(weights, activations)
    if "quantization_config" in options:
        raise ValueError("tilehone takes no quantization_config; choose formats with weights and activations")
    if options.get("device_map") is None:
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    elif device is not None:
        raise ValueError("give device or device_map, not both")
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    config = copy.deepcopy(options.pop("config", None)) or AutoConfig.from_pretrained(model, **hub)
    if dtype is None:
        named = config.get_text_config(decoder=True).dtype or config.dtype
        dtype = torch.float16 if named == torch.float16 else torch.bfloat16
    _checkpoint.adopt(config, model, hub)
    # Kimi K2.5 has no class without its vision tower.
    needs_vision = (
        type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    from_pretrained: Any = (AutoModelForImageTextToText if needs_vision else AutoModelForCausalLM).from_pretrained
    loaded, loading = from_pretrained(model, config=config, dtype=dtype, output_loading_info=True, **options)
    _checkpoint.check_complete(loaded, loading)
    report = convert(loaded, weights=weights, activations=activations, device=device)
    logging.getLogger("tilehone").info("%s", report)
    return loaded
