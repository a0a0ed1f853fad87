"""What the plug-in does when SGLang loads a model, or is asked to load new weights into one."""

import dataclasses
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead

from .. import _serving
from . import _linear, _routers, _summary
from ._experts import Experts
from ._internals import bypass_fused_a_kernel, setting

# What to set TILEHONE_SGLANG to, for a server whose weights cannot be updated as they are now kept.
_remedy: str | None = None


def load_model(stock: Callable[[Any], None], runner: Any) -> None:
    """Each layer that we have looked at ends up with `tilehone`: what runs it, or the reason why we left it."""
    global _remedy
    stock(runner)
    decoding = _summary.decoding_modules(runner.model)
    for name, module in decoding.items():
        if isinstance(module, LinearBase | ParallelLMHead) and not hasattr(module, "tilehone"):
            module.tilehone = _linear.take(name, module)
    for module in decoding.values():
        for child in module.children():
            choice = getattr(child, "tilehone", None)
            if isinstance(choice, Experts):
                _routers.connect(module, child)
            elif isinstance(choice, _linear.Linear) and choice.weights == "bf16":
                bypass_fused_a_kernel(module)
    choices = [getattr(module, "tilehone", None) for module in decoding.values()]
    linears = [choice for choice in choices if isinstance(choice, _linear.Linear)]
    experts = [choice for choice in choices if isinstance(choice, Experts)]
    _excuse_newer_formats(linears, experts)
    _remedy = "0" if any(linear.keeps_a_copy for linear in linears) else _remedy or ("linear" if experts else None)
    _summary.report(runner.model, runner.is_draft_worker)


def _excuse_newer_formats(linears: list[_linear.Linear], experts: list[Experts]) -> None:
    """See `is_basic`. The same rows then serve here as with vLLM."""
    newer = [each for each in experts if not _serving.is_basic(each.source.weights, each.options["activation"])]
    if len(newer) < len(experts) or any(_serving.is_basic(linear.weights) for linear in linears):
        for linear in linears:
            linear.optional = True
        for each in newer:
            each.packed = dataclasses.replace(each.packed, optional=True)


def update_obstacle(stock: Callable[..., str | None], *arguments: Any) -> str | None:
    """Why weights cannot be updated. SGLang asks before it writes any, so a refusal leaves the model whole."""
    # All ranks must give one answer, and a stage of a pipeline cannot see whether another has experts.
    another_may_have = (setting("pp_size") or 1) > 1 and "moe" in _serving.kinds("TILEHONE_SGLANG")
    if remedy := _remedy or ("linear" if another_may_have else None):
        return (
            f"tilehone has packed the weights, and cannot update them; start the server with TILEHONE_SGLANG={remedy}"
        )
    return stock(*arguments)
