"""Which layers of experts we take, and how they run."""

from collections.abc import Callable
from typing import Any

from vllm.config import get_current_vllm_config

from .. import _serving
from .._moe import Activation, Activations, Weights
from .._tensors import BLOCK
from ._experts import TilehoneExperts, adopt
from ._platform import obstacle

_SWIGLU_ALPHA, _SWIGLU_BETA = 1.702, 1.0

# Classes go by their exact names: a subclass that we have not read may load or use the weights in a way of its own.
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
_METHODS: dict[str, Weights] = {
    "Fp8MoEMethod": "fp8",
    "CompressedTensorsW8A8Fp8MoEMethod": "fp8",
    "QuarkW8A8Fp8MoEMethod": "fp8",
    "Fp8PerBlockOnlineMoEMethod": "fp8",
    "Mxfp4MoEMethod": "mxfp4",
    "GptOssMxfp4MoEMethod": "mxfp4",
    "PackedMxfp4MoEMethod": "mxfp4",
    "MarlinMxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW4A4Mxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW4A8Mxfp4MoEMethod": "mxfp4",
    "QuarkOCP_MX_MoEMethod": "mxfp4",
    "Mxfp4OnlineMoEMethod": "mxfp4",
    "CompressedTensorsW8A8Mxfp8MoEMethod": "mxfp8",
    "QuarkW8A8Mxfp8MoEMethod": "mxfp8",
    "ModelOptMxFp8FusedMoE": "mxfp8",
    "Mxfp8OnlineMoEMethod": "mxfp8",
}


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
    """Why a loaded, quantised layer of experts does not run on tilehone, or None if it does."""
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
    weights = _weights_of(method)
    if weights is None:
        return f"its weights are not MXFP4, MXFP8 or FP8 in {BLOCK}x{BLOCK} blocks (vLLM's {type(method).__name__})"
    activation = _activation_of(config)
    if activation is None:
        return f"tilehone lacks the activation {config.activation.value} with these constants"
    if weights == "fp8" and config.activation.value == "swigluoai":
        return "each block of its FP8 weights mixes gate and up rows"
    return adopt(method, weights, _activations_of(layer, method, weights), activation)


def _unsupported_setting() -> str | None:
    engine = get_current_vllm_config()
    offload = engine.offload_config
    if engine.kernel_config.moe_backend != "auto":
        return f"--moe-backend {engine.kernel_config.moe_backend} was asked for"
    if engine.kernel_config.monokernel:
        return "--monokernel needs vLLM's own layout of the weights"
    if offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0:
        return "weights are offloaded, and packed ones must stay on the device"
    if engine.load_config.load_format in ("ipc_cache", "model_share") or getattr(engine, "model_share_config", None):
        return "weights that engines share must be in vLLM's own layout"
    return None


def _unsupported_feature(layer: Any) -> str | None:
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if config.is_lora_enabled or parallel.enable_eplb:
        return "LoRA and expert load balancing need weights that are not packed"
    if parallel.use_all2all_kernels and parallel.all2all_backend != "allgather_reducescatter":
        return f"the all-to-all back end {parallel.all2all_backend} needs vLLM's own kernels"
    if parallel.use_all2all_kernels and layer.expert_map_manager.num_fused_shared_experts:
        return "its shared experts are fused with routed ones that lie on other ranks"
    if config.qat_activation_key is not None:
        return "the model was trained for activations in a format of its own"
    sizes = (config.hidden_dim, config.intermediate_size_per_partition)
    return _serving.experts_obstacle(config.num_local_experts, config.experts_per_token, *sizes)


def _weights_of(method: Any) -> Weights | None:
    """The format, once a class that serves several is seen to hold the one that we run."""
    weights = _METHODS.get(type(method).__name__)
    if weights == "fp8" and list(method.weight_block_size or ()) != [BLOCK, BLOCK]:
        return None
    if weights == "mxfp4" and not getattr(method, "weight_dtype", "mxfp4").endswith("mxfp4"):
        return None
    return weights


def _activation_of(config: Any) -> Activation | None:
    name, constants = config.activation.value, (config.swiglu_alpha, config.swiglu_beta)
    plain = constants in ((None, None), (1.0, 0.0))
    if name == "silu" and plain:
        return "silu"
    if name == "gelu" and plain and config.swiglu_limit is None:
        return "gelu"
    if name == "swigluoai" and constants in ((None, None), (_SWIGLU_ALPHA, _SWIGLU_BETA)):
        return "swiglu"
    if name == "swigluoai_uninterleave" and constants == (_SWIGLU_ALPHA, _SWIGLU_BETA) and config.swiglu_limit:
        return "swiglu"
    return None


def _activations_of(layer: Any, method: Any, weights: Weights) -> Activations:
    """MXFP4 experts keep 16-bit tokens where the checkpoint says so, or is gpt-oss, and otherwise take MXFP8."""
    if weights != "mxfp4":
        return weights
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
