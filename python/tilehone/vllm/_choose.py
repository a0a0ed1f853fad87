"""Which layers of experts we take, and how they run."""

from collections.abc import Callable
from typing import Any, cast

from vllm.config import get_current_vllm_config

from .. import _serving
from .._formats import WEIGHTS
from .._moe import Activations, Weights
from .._serving import SWIGLU_ALPHA, SWIGLU_BETA
from . import _deepep
from ._experts import TilehoneExperts, adopt
from ._platform import obstacle, offloading_obstacle
from ._sources import source_of

# Classes go by their exact names: a subclass that we have not read may load or use the weights in a way of its own.
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")


def expert_method(layer: Any, stock: Callable[[], Any]) -> TilehoneExperts | None:
    """Our method for a layer that is being built. If there is none, the layer keeps the reason for `reason_left`."""
    try:
        choice = _choose(layer, stock)
    except Exception as error:
        # vLLM now builds its method again, so an error that is not ours is raised there.
        choice = f"tilehone could not inspect it ({type(error).__name__}: {error})"
    if isinstance(choice, str):
        layer.tilehone_reason = choice
        return None
    return choice


def reason_left(layer: Any) -> str | None:
    """Why a loaded layer of experts does not run on tilehone, or None if it does."""
    if isinstance(layer.quant_method, TilehoneExperts):
        return None
    return getattr(layer, "tilehone_reason", "the model chooses the method for its experts itself")


def _choose(layer: Any, stock: Callable[[], Any]) -> TilehoneExperts | str:
    config = layer.moe_config
    if type(layer).__name__ not in _LAYERS:
        return f"the model runs its experts in a class of its own, {type(layer).__name__}"
    if reason := obstacle(config.in_dtype) or _unsupported_setting() or _unsupported_feature(layer):
        return reason
    method = stock()
    source = source_of(method)
    if isinstance(source, str):
        return source
    activation = _activation_of(config)
    if activation is None:
        return f"tilehone lacks the activation {config.activation.value} with these constants"
    if config.activation.value == "swigluoai" and (reason := _serving.interleaving_obstacle(source.weights)):
        return reason
    return adopt(method, source, _activations_of(layer, method, source.weights), activation)


def _unsupported_setting() -> str | None:
    engine = get_current_vllm_config()
    if engine.kernel_config.moe_backend != "auto":
        return f"--moe-backend {engine.kernel_config.moe_backend} was asked for"
    if engine.kernel_config.monokernel:
        return "--monokernel needs vLLM's own layout of the weights"
    if engine.load_config.load_format in ("ipc_cache", "model_share") or getattr(engine, "model_share_config", None):
        return "weights that engines share must be in vLLM's own layout"
    return offloading_obstacle()


def _unsupported_feature(layer: Any) -> str | None:
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if config.is_lora_enabled or parallel.enable_eplb:
        return "LoRA and expert load balancing need weights that are not packed"
    if parallel.use_all2all_kernels and parallel.all2all_backend not in ("allgather_reducescatter", *_deepep.BACKENDS):
        return f"the all-to-all back end {parallel.all2all_backend} needs vLLM's own kernels"
    if parallel.use_all2all_kernels and layer.expert_map_manager.num_fused_shared_experts:
        return "its shared experts are fused with routed ones that lie on other ranks"
    if config.qat_activation_key is not None:
        return "the model was trained for activations in a format of its own"
    sizes = (config.hidden_dim, config.intermediate_size_per_partition)
    return _serving.experts_obstacle(config.num_local_experts, config.experts_per_token, *sizes)


def _activation_of(config: Any) -> dict[str, Any] | None:
    """The arguments of `moe` that give this layer's activation."""
    name, constants, limit = config.activation.value, (config.swiglu_alpha, config.swiglu_beta), config.swiglu_limit
    plain = constants in ((None, None), (1.0, 0.0))
    if name == "silu" and plain:
        return {"activation": "silu", "swiglu_limit": limit}
    if name in ("gelu", "gelu_tanh") and plain and limit is None:
        return {"activation": name}
    if name == "situ" and plain and limit is None and config.activation_situ_beta:
        # To vLLM, a `linear_beta` that is not positive leaves the up projection as it is.
        linear_beta = max(config.activation_situ_linear_beta or 0, 0) or None
        return {"activation": "situv2", "beta": config.activation_situ_beta, "linear_beta": linear_beta}
    if name == "swigluoai" and constants in ((None, None), (SWIGLU_ALPHA, SWIGLU_BETA)):
        return {"activation": "swiglu", "swiglu_limit": limit}
    if name == "swigluoai_uninterleave" and constants == (SWIGLU_ALPHA, SWIGLU_BETA) and limit:
        return {"activation": "swiglu", "swiglu_limit": limit}
    return None


def _activations_of(layer: Any, method: Any, weights: Weights) -> Activations:
    """MXFP4 experts keep 16-bit tokens where the checkpoint says so, or is gpt-oss, and otherwise take MXFP8."""
    if weights != "mxfp4":
        return cast(Activations, WEIGHTS[weights].activations[0])
    if asked := _serving.activations("TILEHONE_VLLM_ACTIVATIONS"):
        return asked
    if type(method).__name__ == "Mxfp4MoEMethod":
        return "mxfp8"
    quantised = getattr(method, "activation_key", None) or getattr(method, "activation_quant_key", None)
    if type(method).__name__ == "CompressedTensorsW4A4Mxfp4MoEMethod":
        # In vLLM 0.35 this class serves weight-only checkpoints too, and does not say which kind it has.
        scheme = layer.quant_config.get_scheme_dict(layer, f"{layer.layer_name}.0.{layer.ckpt_down_proj_name}")
        quantised = scheme["input_activations"]
    return "mxfp8" if quantised and method.moe.activation.value != "swigluoai" else "bf16"
