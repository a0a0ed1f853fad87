"""The SGLang plug-in. SGLang reaches `register` in each of its processes, through the module `tilehone_sglang`.

`TILEHONE_SGLANG=1` puts linear layers and experts on tilehone. `linear` or `moe` chooses one kind.
"""

import logging

from .. import _serving

_SUPPORTED = ("0.5.17", "0.5.23")


def register() -> None:
    """Hooks into SGLang, if `TILEHONE_SGLANG` is set."""
    if _serving.kinds("TILEHONE_SGLANG"):
        # A mistyped variable stops the server now, and is not mistaken for a change in SGLang.
        _serving.activations("TILEHONE_SGLANG_ACTIVATIONS")
        _serving.plug_in("SGLang", _SUPPORTED, logging.getLogger("sglang.tilehone"), _attach)


def _attach() -> None:
    """Importing these modules finds every name that we need, so a failure comes before SGLang is changed."""
    from . import _choose, _internals, _linear, _loading

    _internals.hook(
        build_experts=_choose.build,
        compute_logits=_linear.compute_logits,
        load_model=_loading.load_model,
        update_obstacle=_loading.update_obstacle,
    )
