"""The vLLM plug-in. vLLM calls `register` in each of its processes, which does nothing unless `TILEHONE_VLLM` is set.

`TILEHONE_VLLM=1` puts linear layers and experts on tilehone, and `linear` or `moe` chooses one kind.
"""

import logging
import os

from .. import __version__, _serving

_SUPPORTED = ("0.35.0", "0.36.0")
_VARIABLE = "TILEHONE_VLLM"
_registered = False


def register() -> None:
    """The entry point. It may be called more than once."""
    global _registered
    kinds = _serving.kinds(_VARIABLE)
    if not kinds or _registered:
        return
    _serving.activations("TILEHONE_VLLM_ACTIVATIONS")
    # vLLM prints only the loggers under its own name.
    _serving.plug_in("vLLM", _SUPPORTED, logging.getLogger("vllm.tilehone"), lambda: _attach(kinds))
    _registered = True


def _attach(kinds: tuple[_serving.Kind, ...]) -> None:
    """Importing these modules finds every name that we need, so a failure comes before vLLM is changed."""
    from vllm import envs

    from . import _batched, _choose, _internals, _layers, _linear, _mlps, _routers, _summary

    # vLLM keys its compiled graphs on the variables that it knows, so a graph of other kernels is not reused.
    envs.environment_variables.update(
        {
            _VARIABLE: lambda: f"{','.join(kinds)} {__version__}",
            "TILEHONE_ANY_GPU": lambda: _serving.switch("TILEHONE_ANY_GPU"),
            "TILEHONE_BF16_TOKENS": _serving.half_tokens,
            "TILEHONE_BF16_EXPERTS": lambda: _serving.switch("TILEHONE_BF16_EXPERTS"),
            "TILEHONE_VLLM_ACTIVATIONS": lambda: os.environ.get("TILEHONE_VLLM_ACTIVATIONS", ""),
        }
    )
    if "linear" in kinds:
        for kernel in (_linear.TilehoneLinearKernel, _linear.TilehoneChannelKernel, _linear.TilehoneMxfp8Kernel):
            _internals.prefer_linear_kernel(kernel)
        _internals.before_modelopt_processing(_linear.restore_mxfp8_kernel)
        _internals.after_absorbing(_batched.absorb)
        _internals.after_loading(_layers.take_unquantised)
        _internals.after_loading(_mlps.fold_activations)
    if "moe" in kinds:
        _internals.choose_expert_methods(_choose.expert_method)
        _internals.after_loading(_routers.take_all)
        _internals.around_routed_experts(_routers.routing_with_experts)
    _internals.after_loading(_layers.excuse_newer_formats)
    _internals.after_loading(_summary.report)
