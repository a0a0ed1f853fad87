"""What a serving engine's plug-in may take, as far as that does not depend on the engine."""

import logging
import os
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Literal

import torch
from torch import Tensor

from ._moe import Activations
from ._native import VERSION
from ._tensors import BLOCK, HALVES, is_dense

Kind = Literal["linear", "moe"]

SWIGLU_ALPHA, SWIGLU_BETA = 1.702, 1.0
"""Our "swiglu" has these fixed: the factor inside its sigmoid, and what it adds to the up projection."""

_OFF = ("", "0", "false", "no", "off")
_ON = ("1", "true", "yes", "on")
_HOPPER, _OLDEST = 9, 8
_MAX_EXPERTS, _MAX_TOPK, _SIZE_MULTIPLE = 1024, 32, 8
_HALF_TOKENS = 64


def _setting(variable: str) -> str:
    return os.environ.get(variable, "").lower().replace(" ", "")


def _mistyped(variable: str, values: str) -> ValueError:
    return ValueError(f"{variable} is `{os.environ[variable]}`, but must be {values}")


def switch(variable: str) -> bool:
    """Whether a variable such as `TILEHONE_STRICT` is on."""
    if _setting(variable) not in _ON + _OFF:
        raise _mistyped(variable, "1 or 0")
    return _setting(variable) in _ON


def kinds(variable: str) -> tuple[Kind, ...]:
    """The kinds of layer that a variable such as `TILEHONE_VLLM` asks for."""
    match _setting(variable):
        case setting if setting in _OFF:
            return ()
        case setting if setting in (*_ON, "linear,moe", "moe,linear"):
            return ("linear", "moe")
        case "linear":
            return ("linear",)
        case "moe":
            return ("moe",)
    raise _mistyped(variable, "1, 0, linear or moe")


def activations(variable: str) -> Activations | None:
    """The activations that the user asks MXFP4 experts to run on, if any."""
    choices: dict[str, Activations | None] = {"": None, "mxfp8": "mxfp8", "mxfp4": "mxfp4", "bf16": "bf16"}
    if _setting(variable) not in choices:
        raise _mistyped(variable, "one of mxfp8, mxfp4, bf16")
    return choices[_setting(variable)]


def half_tokens() -> int:
    """The most tokens for which a 16-bit linear layer is ours. With more, the engine's own kernel is as fast."""
    setting = _setting("TILEHONE_BF16_TOKENS")
    if setting and not (setting.isascii() and setting.isdigit()):
        raise _mistyped("TILEHONE_BF16_TOKENS", "a count of tokens, or 0")
    return int(setting or _HALF_TOKENS)


def gpu_obstacle(major: int, minor: int) -> str | None:
    """Why an NVIDIA GPU of this compute capability should keep its engine's kernels, if it should."""
    if major < _OLDEST:
        return f"this GPU is sm_{major}{minor}, and tilehone needs sm_80 or later"
    if major != _HOPPER and not switch("TILEHONE_ANY_GPU"):
        return (
            f"this GPU is sm_{major}{minor}, and tilehone's fast kernels need Hopper (sm_90); "
            "TILEHONE_ANY_GPU=1 runs its slower ones"
        )
    return None


def dtype_obstacle(dtype: torch.dtype) -> str | None:
    """Why no kernel runs a model of this type, if none does."""
    return None if dtype in HALVES else f"its type is {dtype}, not bf16 or fp16"


def linear_obstacle(k: int) -> str | None:
    """Why a linear layer in FP8 blocks cannot be read where the engine keeps it, if it cannot."""
    return f"K is not a multiple of {BLOCK}" if k % BLOCK else None


def half_linear_obstacle(w: Tensor) -> str | None:
    """Why the loaded weights of an unquantised layer, `[N, K]` or `[G, N, K]`, cannot be read in place, if so."""
    if not half_tokens():
        return "TILEHONE_BF16_TOKENS is 0"
    if reason := dtype_obstacle(w.dtype):
        return reason
    if not w.numel() or w.shape[-1] % _SIZE_MULTIPLE:
        return f"K is not a multiple of {_SIZE_MULTIPLE}"
    return None if is_dense(w, w.get_device()) else "its rows are not aligned, or do not lie one after another"


def half_experts_obstacle() -> str | None:
    """Why unquantised experts keep the engine's kernels, unless the user has asked for ours."""
    return None if switch("TILEHONE_BF16_EXPERTS") else "TILEHONE_BF16_EXPERTS=1 would take unquantised experts"


def experts_obstacle(experts: int, topk: int, hidden: int, inter: int) -> str | None:
    """Why no kernel runs experts of these sizes on one rank, if none does."""
    if experts > _MAX_EXPERTS or topk > _MAX_TOPK:
        return f"it has over {_MAX_EXPERTS} local experts, or over {_MAX_TOPK} for a token"
    if hidden % _SIZE_MULTIPLE or inter % _SIZE_MULTIPLE:
        return f"its sizes are not multiples of {_SIZE_MULTIPLE}"
    return None


def interleaving_obstacle(weights: str) -> str | None:
    """Why experts of this format cannot be read from gate and up rows that alternate, if they cannot."""
    shares_scales = weights in ("fp8", "fp8_channel", "nvfp4")
    return "its gate and up rows alternate, and may share scales" if shares_scales else None


def plug_in(engine: str, supported: Sequence[str], logger: logging.Logger, attach: Callable[[], None]) -> None:
    """Calls `attach`, and says if that fails or if the engine's release is not among the `supported`.

    Raises:
        ValueError: A variable is mistyped, which must not be mistaken for a change in the engine.
        RuntimeError: `attach` failed, and `TILEHONE_STRICT` is set.
    """
    strict = switch("TILEHONE_STRICT")
    switch("TILEHONE_ANY_GPU")
    switch("TILEHONE_BF16_EXPERTS")
    half_tokens()
    found, claim = version(engine.lower()), f"tilehone {VERSION} supports {engine} {' and '.join(supported)}"
    try:
        attach()
    except Exception as error:
        problem = f"{claim}, and cannot plug into {engine} {found} ({type(error).__name__}: {error})"
        if strict:
            raise RuntimeError(f"TILEHONE_STRICT is set, but {problem}") from error
        logger.warning("%s. The server runs on %s's own kernels.", problem, engine)
    else:
        if found.partition("+")[0] not in supported:
            logger.warning("%s. It has plugged into %s %s, with which it was not tested.", claim, engine, found)


def is_basic(weights: str, activation: str | None = None) -> bool:
    """Whether release 0.1 ran such a linear layer, or such experts with this activation.

    Where a model has one, strict mode needs no rows for its other layers, so the tables that covered it then still do.
    """
    if activation is None:
        return weights == "fp8"
    return weights in ("fp8", "mxfp4", "mxfp8") and activation in ("silu", "gelu", "swiglu")
