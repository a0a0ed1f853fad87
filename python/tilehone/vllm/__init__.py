"""The vLLM plug-in. vLLM calls `register` in each of its processes, which does nothing unless `TILEHONE_VLLM` is set.

`TILEHONE_VLLM=1` puts FP8 block-scale linear layers, and FP8 block-scale, MXFP4 and MXFP8 experts, on tilehone.
`linear` or `moe` chooses one kind.
"""

import logging
import os
from importlib.metadata import version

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
    # A mistyped variable stops the server now, and is not mistaken below for a change in vLLM.
    strict = _serving.switch("TILEHONE_STRICT")
    _serving.switch("TILEHONE_ANY_GPU")
    _serving.activations("TILEHONE_VLLM_ACTIVATIONS")

    # vLLM prints only the loggers under its own name.
    logger, found = logging.getLogger("vllm.tilehone"), version("vllm")
    supported = f"tilehone {__version__} supports vLLM {' and '.join(_SUPPORTED)}"
    try:
        _plug_in(kinds)
    except Exception as error:
        problem = f"{supported}, and cannot plug into vLLM {found} ({type(error).__name__}: {error})"
        if strict:
            raise RuntimeError(f"TILEHONE_STRICT is set, but {problem}") from error
        logger.warning("%s. The server runs on vLLM's own kernels.", problem)
    else:
        if found.partition("+")[0] not in _SUPPORTED:
            logger.warning("%s. It has plugged into vLLM %s, with which it was not tested.", supported, found)
    _registered = True


def _plug_in(kinds: tuple[_serving.Kind, ...]) -> None:
    """Importing these modules finds every name that we need, so a failure comes before vLLM is changed."""
    from vllm import envs

    from . import _choose, _internals, _linear, _summary

    # vLLM keys its compiled graphs on the variables that it knows, so a graph of other kernels is not reused.
    envs.environment_variables.update(
        {
            _VARIABLE: lambda: f"{','.join(kinds)} {__version__}",
            "TILEHONE_ANY_GPU": lambda: _serving.switch("TILEHONE_ANY_GPU"),
            "TILEHONE_VLLM_ACTIVATIONS": lambda: os.environ.get("TILEHONE_VLLM_ACTIVATIONS", ""),
        }
    )
    if "linear" in kinds:
        _internals.prefer_linear_kernel(_linear.TilehoneLinearKernel)
    if "moe" in kinds:
        _internals.choose_expert_methods(_choose.expert_method)
    _internals.after_loading(_summary.report)
