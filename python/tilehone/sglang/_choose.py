"""Which layers of experts we take, and how they run."""

import math
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend

from .. import _serving
from .._formats import WEIGHTS
from .._serving import SWIGLU_ALPHA, SWIGLU_BETA
from ._experts import Experts
from ._internals import no_runner_chosen, setting
from ._platform import obstacle
from ._sources import source_of

_LAYERS = ("FusedMoE", "DeepEPMoE")
# SGLang chooses these runners itself for some models, or cannot run a format without one. Any other was asked for.
_USUAL_RUNNERS = ("auto", "triton", "triton_kernel", "deep_gemm", "marlin", "flashinfer_mxfp4")
# With any of these, other code of SGLang's reads or moves the experts' weights.
_NEED_THE_CHECKPOINTS_LAYOUT = (
    "enable_lora",
    "lora_paths",
    "enable_eplb",
    "elastic_ep_backend",
    "enable_paged_experts",
    "kt_weight_path",
)
# The other loaders process a layer before they fill it, or share its tensors with other processes.
_LOADERS = (
    "auto",
    "dummy",
    "pt",
    "safetensors",
    "fastsafetensors",
    "instanttensor",
    "npcache",
    "mistral",
    "runai_streamer",
)


def build(stock: Callable[..., None], layer: Any, *arguments: Any, **options: Any) -> None:
    """Builds a layer of experts. It gets our `Experts` as `tilehone`, or else the reason why not."""
    before, choice = dict(vars(layer)), _unsupported_setting()
    if choice is None:
        try:
            with no_runner_chosen():
                stock(layer, *arguments, **options)
            layer.tilehone = _choose(layer)
        except Exception as error:
            # SGLang builds the layer again below, so an error that is not ours is raised there.
            choice = f"tilehone could not inspect it ({type(error).__name__}: {error})"
        else:
            if isinstance(layer.tilehone, Experts):
                layer.tilehone.adopt(layer)
                return
            if get_moe_runner_backend().is_auto():
                return
            choice = layer.tilehone
        vars(layer).clear()
        vars(layer).update(before)
    stock(layer, *arguments, **options)
    layer.tilehone = choice


def _unsupported_setting() -> str | None:
    runner, exchange = get_moe_runner_backend().value, get_moe_a2a_backend().value
    if "moe" not in (kinds := _serving.kinds("TILEHONE_SGLANG")):
        return f"TILEHONE_SGLANG is `{','.join(kinds)}`"
    if runner not in _USUAL_RUNNERS:
        return f"the runner is --moe-runner-backend {runner}"
    if exchange not in ("none", "deepep"):
        return f"the all-to-all back end {exchange} needs SGLang's own kernels"
    if exchange == "deepep" and setting("enable_single_batch_overlap"):
        return "--enable-single-batch-overlap needs signals from SGLang's own kernels"
    if needy := [name for name in _NEED_THE_CHECKPOINTS_LAYOUT if setting(name)]:
        return f"--{needy[0].replace('_', '-')} needs weights that are not packed"
    if (setting("dwdp_size") or 1) > 1 or (setting("weight_cache_mode") or "off") != "off":
        return "weights that processes share must be in SGLang's own layout"
    if setting("startup_weight_load_mode") == "overlap":
        return "--startup-weight-load-mode overlap fills the weights after they would have been packed"
    if setting("load_format") not in _LOADERS:
        return f"--load-format {setting('load_format')} needs weights that are not packed"
    return None


def _choose(layer: Any) -> Experts | str:
    config = layer.moe_runner_config
    if type(layer).__name__ not in _LAYERS:
        return f"the model runs its experts in a class of its own, {type(layer).__name__}"
    if reason := obstacle("moe", next(layer.parameters()), config.params_dtype):
        return reason
    if isinstance(source := source_of(layer), str):
        return source
    if (activation := _activation_of(config)) is None:
        return f"tilehone lacks the activation {config.activation} with these constants"
    if config.no_combine:
        return "the model sums its experts' results itself"
    if config.apply_router_weight_on_input and get_moe_a2a_backend().is_deepep():
        return "its routing weights apply before the experts, and DeepEP applies them after"
    experts = Experts(config, source, _activations_of(layer, source.weights), activation)
    if experts.is_interleaved and (reason := _serving.interleaving_obstacle(source.weights)):
        return reason
    sizes = (config.hidden_size, config.intermediate_size_per_partition)
    return _serving.experts_obstacle(config.num_local_experts, config.top_k or 1, *sizes) or experts


def _activation_of(config: Any) -> dict[str, Any] | None:
    """The arguments of `moe` that give this layer's activation."""
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if not config.is_gated:
        return None
    if config.activation == "silu" and alpha is None and limit is None:
        return {"activation": "silu", "swiglu_limit": config.swiglu_limit}
    if config.activation == "gelu" and alpha is None and limit is None and config.swiglu_limit is None:
        return {"activation": "gelu"}
    if config.activation == "situ" and alpha and config.swiglu_limit is None:
        # SGLang passes Kimi K3's two bounds in these fields, and leaves up as it is if the second is missing.
        return {"activation": "situv2", "beta": alpha, "linear_beta": limit or math.inf}
    is_swiglu = alpha == SWIGLU_ALPHA and limit and getattr(config, "gemm1_beta", None) in (None, SWIGLU_BETA)
    return {"activation": "swiglu", "swiglu_limit": limit} if config.activation == "silu" and is_swiglu else None


def _activations_of(layer: Any, weights: str) -> str:
    """MXFP4 experts keep 16-bit tokens for a weight-only checkpoint such as gpt-oss's, and otherwise take MXFP8."""
    if weights != "mxfp4":
        return WEIGHTS[weights].activations[0]
    is_weight_only = type(layer.quant_method).__name__ == "Mxfp4MoEMethod"
    return _serving.activations("TILEHONE_SGLANG_ACTIVATIONS") or ("bf16" if is_weight_only else "mxfp8")
