"""What a serving engine's plug-in may take, as far as that does not depend on the engine."""

import os
from typing import Literal

import torch

from ._moe import Activations
from ._tensors import HALVES

Kind = Literal["linear", "moe"]

_OFF = ("", "0", "false", "no", "off")
_ON = ("1", "true", "yes", "on")
_HOPPER, _OLDEST = 9, 8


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
