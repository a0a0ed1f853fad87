"""The places at which the plug-in hooks into SGLang, and the private names that it relies on.

Importing this module fails if one is missing. SGLang itself would only log a hook whose target has gone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.moe import MoeRunnerBackend, get_moe_runner_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.weight_updater import _unsupported_derived_weight_cache_error
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_flags, get_server_args

_TARGETS = {
    "build_experts": FusedMoE.__init__,
    "compute_logits": LogitsProcessor._compute_lm_head,
    "load_model": ModelRunner.load_model,
    "update_obstacle": _unsupported_derived_weight_cache_error,
}


def hook(**hooks: Callable[..., Any]) -> None:
    """Each hook is called in place of its target, which it is given as its first argument."""
    for name, around in hooks.items():
        target = _TARGETS[name]
        HookRegistry.register(f"{target.__module__}.{target.__qualname__}", around, HookType.AROUND)


def setting(name: str) -> Any:
    """One of the server's arguments, or None if this release lacks it."""
    return getattr(get_server_args(), name, None)


def receive_by_method(layer: Any, dtype: str) -> None:
    """Has experts behind DeepEP get their tokens in this type, and pass them to their method whatever their format."""
    layer.deprecate_flag = True
    layer.dispatcher.set_quant_config({"dispatcher_output_dtype": dtype})


def refresh_derived_weights(layer: Any) -> None:
    """Has SGLang copy a linear layer's scales anew, since its own kernels still get the inputs that we do not take."""
    layer.quant_method.process_weights_after_loading(layer)
    if hasattr(layer, "_block_fp8_bf16_weight"):
        # This cache is twice the layer's size, and SGLang's kernel does without it.
        layer._block_fp8_bf16_weight = None


def bypass_fused_a_kernel(attention: Any) -> None:
    """Has latent attention call its projections, as it does where SGLang has no kernel for their shapes."""
    for name in ("_use_min_latency_fused_a_gemm", "_use_min_latency_q_b_gemm"):
        if hasattr(attention, name):
            setattr(attention, name, False)


@contextmanager
def no_runner_chosen() -> Iterator[None]:
    """Experts that are built in here load in the checkpoint's own layout, and are given local ids."""
    flags, chosen = get_flags().moe, get_moe_runner_backend()
    flags.runner_backend = MoeRunnerBackend.AUTO
    try:
        yield
    finally:
        flags.runner_backend = chosen
