"""The vLLM plug-in. vLLM calls `register` in each of its processes, which does nothing unless `TILEHONE_VLLM` is set.

`TILEHONE_VLLM=1` puts FP8 block-scale linear layers, and FP8 block-scale and MXFP4 experts, on tilehone.
`linear` or `moe` chooses one kind.
"""

import os

_VARIABLE = "TILEHONE_VLLM"
_KINDS = {
    **dict.fromkeys(("", "0", "false", "no", "off"), ()),
    **dict.fromkeys(("1", "true", "yes", "on", "linear,moe", "moe,linear"), ("linear", "moe")),
    "linear": ("linear",),
    "moe": ("moe",),
}


def register() -> None:
    """The entry point. It may be called more than once."""
    setting = os.environ.get(_VARIABLE, "")
    kinds = _KINDS.get(setting.lower().replace(" ", ""))
    if kinds is None:
        raise ValueError(f"{_VARIABLE} is `{setting}`, but must be 1, 0, linear or moe")
    if not kinds:
        return
    from vllm import envs

    # vLLM keys its compiled graphs on the variables that it knows, so a graph of its own kernels is not reused.
    envs.environment_variables[_VARIABLE] = lambda: ",".join(kinds)
    if "linear" in kinds:
        from . import _linear

        _linear.register()
    if "moe" in kinds:
        from . import _experts

        _experts.register()
