"""FP8 block-scale and MXFP4 experts."""

import os
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization.fp8 import Fp8Config, Fp8MoEMethod
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod, Mxfp4Config, Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from .._moe import Activation, Activations, PackedExperts, Weights, moe, pack_into
from .._tensors import BLOCK, MX_GROUP, blocks
from ._shared import logger, obstacle

_MAX_EXPERTS, _MAX_TOPK = 1024, 32
_SWIGLU_ALPHA, _SWIGLU_BETA = 1.702, 1.0


class TilehoneMoEMethod(FusedMoEMethodBase):
    """Has vLLM's own method create the parameters, so that they load as usual, and then packs and frees them."""

    def __init__(self, stock: Any, activation: Activation) -> None:
        super().__init__(stock.moe)
        self._stock = stock
        self._activation = activation
        self._weights: Weights = "fp8" if isinstance(stock, Fp8MoEMethod) else "mxfp4"
        self._activations: Activations = "fp8" if self._weights == "fp8" else _mxfp4_activations()
        self._packed: PackedExperts | None = None
        # gpt-oss's loader asks.
        self.weight_dtype = getattr(stock, "weight_dtype", None)

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: torch.dtype, moe_parallel_config: Any
    ) -> tuple[int, int]:
        """A rank's share of MXFP4 experts is whole groups, as gpt-oss's loader cuts it."""
        group = MX_GROUP if self._weights == "mxfp4" else 1
        return hidden_size, blocks(intermediate_size_per_partition, group) * group

    def create_weights(self, layer: Any, *arguments: Any, **options: Any) -> None:
        self._stock.create_weights(layer, *arguments, **options)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._packed is not None and not layer.w13_weight.numel():
            return
        scale = "weight_scale_inv" if self._weights == "fp8" else "weight_scale"
        names = ("w13_weight", "w2_weight", f"w13_{scale}", f"w2_{scale}", "w13_bias", "w2_bias")
        w1, w2, w1_scale, w2_scale = (getattr(layer, name).data for name in names[:4])
        bias1, bias2 = (getattr(layer, name).data if self.moe.has_bias else None for name in names[4:])
        if self.moe.activation.value == "swigluoai":
            w1, w1_scale, bias1 = _gate_first(w1), _gate_first(w1_scale), None if bias1 is None else _gate_first(bias1)
        self._packed = packed = pack_into(self._packed, w1, w2, w1_scale, w2_scale, self._weights, bias1, bias2)
        # As a buffer, it is among what vLLM counts, saves and restores.
        layer.register_buffer("tilehone_packed", packed.data, persistent=False)
        for name in names[:4]:
            parameter = getattr(layer, name)
            parameter.data = parameter.data.new_empty(packed.experts, 0, 0)
        logger.info_once(
            "tilehone runs the %s experts with model_dim=%d, inter_dim=%d, expert=%d, on %s activations",
            self._weights.upper(),
            packed.model_dim,
            packed.inter_dim,
            packed.experts,
            self._activations,
        )

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """vLLM's runner runs the shared experts itself, and moves tokens between ranks."""
        if self._packed is None:
            raise RuntimeError(f"{layer.layer_name}: the experts were not packed after loading")
        return moe(
            x,
            self._packed,
            topk_weights,
            topk_ids,
            self._activations,
            self._activation,
            self.moe.swiglu_limit,
            expert_map=layer.expert_map,
            doweight_stage1=layer.apply_router_weight_on_input,
        )


class TilehoneRoutedExperts(RoutedExperts):
    """vLLM's layer, with our method wherever that can serve."""

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        method = _choose(self, prefix, quant_config, moe_config)
        if not isinstance(method, str):
            return method
        sizes = (moe_config.hidden_dim, moe_config.intermediate_size_per_partition)
        logger.warning_once(
            "tilehone leaves a layer of experts (model_dim=%d, inter_dim=%d) to vLLM: %s", *sizes, method
        )
        return super()._get_quant_method(prefix, quant_config, moe_config)


def _choose(layer: Any, prefix: str, quant_config: Any, config: Any) -> TilehoneMoEMethod | str:
    """Our method, or the reason for leaving the layer alone."""
    if not isinstance(quant_config, Fp8Config | Mxfp4Config) or quant_config.online_quantization_config is not None:
        return "the checkpoint's quant_method is not fp8 or mxfp4, or vLLM quantises it while loading"
    if reason := obstacle(config.in_dtype) or _unsupported_feature(config):
        return reason
    activation = _activation_of(config)
    if activation is None:
        return f"tilehone lacks the activation {config.activation.value} with these constants"
    # Otherwise the method would choose, log and perhaps pad for a kernel that is never run.
    with skip_checkpoint_backend_selection():
        stock = quant_config.get_quant_method(layer, prefix)
    if isinstance(stock, Fp8MoEMethod):
        if list(stock.moe_block_shape or ()) != [BLOCK, BLOCK] or config.activation.value == "swigluoai":
            return f"this rank's share of the weights is not in whole {BLOCK}x{BLOCK} blocks of gate and of up"
    elif not isinstance(stock, Mxfp4MoEMethod | GptOssMxfp4MoEMethod):
        return "its weights are neither FP8 blocks nor MXFP4"
    return TilehoneMoEMethod(stock, activation)


def _unsupported_feature(config: Any) -> str | None:
    parallel = config.moe_parallel_config
    if config.moe_backend != "auto":
        return f"--moe-backend {config.moe_backend} was asked for"
    if config.is_lora_enabled or parallel.enable_eplb:
        return "LoRA and expert load balancing need weights that are not packed"
    if parallel.use_all2all_kernels and parallel.all2all_backend != "allgather_reducescatter":
        return f"the all-to-all back end {parallel.all2all_backend} needs vLLM's own kernels"
    if config.qat_activation_key is not None:
        return "the model was trained for activations in a format of its own"
    if config.num_local_experts > _MAX_EXPERTS or config.experts_per_token > _MAX_TOPK:
        return f"it has over {_MAX_EXPERTS} local experts, or over {_MAX_TOPK} for a token"
    return None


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


def _mxfp4_activations() -> Activations:
    choices: dict[str, Activations] = {"mxfp8": "mxfp8", "mxfp4": "mxfp4", "bf16": "bf16"}
    name = os.environ.get("TILEHONE_VLLM_ACTIVATIONS") or "mxfp8"
    if name.lower() not in choices:
        raise ValueError(f"TILEHONE_VLLM_ACTIVATIONS is `{name}`, but must be one of {', '.join(choices)}")
    return choices[name.lower()]


def _gate_first(rows: Tensor) -> Tensor:
    """gpt-oss alternates gate and up rows."""
    return torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=1)


def register() -> None:
    if op_registry_oot.get(RoutedExperts.__name__) is not TilehoneRoutedExperts:
        RoutedExperts.register_oot(TilehoneRoutedExperts)
