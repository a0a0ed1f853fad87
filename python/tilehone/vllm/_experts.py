"""The method that runs a layer of experts."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_roundup_layer_hidden_size
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend

from .._layouts import Checkpoint, gate_first, whole_blocks
from .._moe import Activations, moe
from .._routed_moe import routed_moe
from .._tensors import MX_GROUP, blocks
from . import _deepep
from ._internals import ReceivesQuantised, copy_behind, loaded_biases
from ._platform import uses_ue8m0
from ._routers import Unrouted
from ._sources import Source
from ._storage import ExpertStorage


class TilehoneExperts(ReceivesQuantised):
    """Goes in front of one of vLLM's methods, which still creates the parameters, so that they load as usual."""

    # These come from vLLM's class. `uses_meta_device` means that it quantises the weights while loading them.
    moe: Any
    moe_block_shape: list[int]
    moe_kernel: Any
    uses_meta_device: bool

    source: Source
    activations: Activations
    options: dict[str, Any]
    """The arguments that `moe` and `masked_moe` share."""
    storage: ExpertStorage

    # vLLM's runner routes each rank's own tokens, and leaves it to `apply` to move them between ranks.
    is_monolithic = False
    supports_internal_mk = True
    accepts_quantized_input = False
    skip_forward_padding = False
    has_unpadded_output = False
    supports_pre_processed_weights = False

    @property
    def _stock(self) -> Any:
        """vLLM's own definitions of what this class overrides."""
        return super()

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self._stock.topk_indices_dtype or torch.int32
        return dtype

    @property
    def routes_in_place(self) -> bool:
        """Whether tokens meet their experts on the rank that routes them."""
        parallel = self.moe.moe_parallel_config
        return not (parallel.dp_size > 1 or parallel.use_all2all_kernels)

    def maybe_roundup_sizes(self, hidden: int, inter: int, *arguments: Any) -> tuple[int, int]:
        """A rank's share of MXFP4 experts is whole groups, as gpt-oss's loader cuts it, with no padding for kernels."""
        if self.source.weights == "mxfp4":
            return maybe_roundup_layer_hidden_size(hidden, *arguments), blocks(inter, MX_GROUP) * MX_GROUP
        sizes: tuple[int, int] = self._stock.maybe_roundup_sizes(hidden, inter, *arguments)
        return sizes

    def create_weights(self, layer: Any, **options: Any) -> None:
        self._stock.create_weights(layer, **options)
        if not self._parameters_are_placeholders(layer):
            # Packing one expert of zeros tells how much room the packed layer needs.
            sample = self._arranged(self._checkpoint(layer, slice(1)).blank_expert()).pack(self.source.weights)
            parameters = self._replaced(layer)
            self.storage.reserve(parameters, len(parameters[0]) * sample.nbytes)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.uses_meta_device:
            # vLLM quantises the weights, unless it already has, and that leads to `receive_quantised`.
            self._stock.process_weights_after_loading(layer)
        elif not self.storage.is_packed(self._replaced(layer)):
            self._pack(layer)

    def receive_quantised(self, layer: Any, w1: Tensor, w2: Tensor, w1_scale: Tensor, w2_scale: Tensor) -> None:
        for name, tensor in zip(self._names(), (w1, w2, w1_scale, w2_scale), strict=True):
            setattr(layer, name, torch.nn.Parameter(tensor, requires_grad=False))
        self._pack(layer)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor | Unrouted,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """vLLM's runner runs the shared experts itself, except with DeepEP."""
        if self.storage.packed is None:
            raise RuntimeError(f"{layer.layer_name}: the experts were not packed after loading")
        options = self.options | {"expert_map": layer.expert_map, "doweight_stage1": layer.apply_router_weight_on_input}
        if isinstance(topk_ids, Unrouted):
            logits, (routing, padding) = topk_weights, topk_ids
            return routed_moe(x, self.storage.packed, logits, routing, padding=padding, **options)
        if self.moe_kernel is not None:
            return _deepep.run(self.moe_kernel, layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input)
        if self.routes_in_place:
            return moe(x, self.storage.packed, topk_weights, topk_ids, **options)
        # Tokens travel after they are routed, since a router may read what stays behind, such as the tokens' ids.
        group, is_sequence_parallel = get_ep_group(), self.moe.moe_parallel_config.is_sequence_parallel
        x, *routes = group.dispatch(x, topk_weights, topk_ids, is_sequence_parallel)
        out: Tensor = group.combine(moe(x, self.storage.packed, *routes, **options), is_sequence_parallel)
        return out

    def _names(self) -> list[str]:
        return [f"{matrix}_{ending}" for ending in self.source.endings for matrix in ("w13", "w2")]

    def _replaced(self, layer: Any) -> list[Tensor]:
        return [getattr(layer, name) for name in self._names()]

    def _parameters_are_placeholders(self, layer: Any) -> bool:
        return self.uses_meta_device or self._replaced(layer)[0].is_meta

    def _checkpoint(self, layer: Any, experts: slice = slice(None)) -> Checkpoint:
        def part(name: str) -> Tensor:
            tensor: Tensor = getattr(layer, name).data[experts]
            return tensor

        endings = (*self.source.endings, *self.source.kept)
        w1, w2 = (self.source.read(*(part(f"{matrix}_{ending}") for ending in endings)) for matrix in ("w13", "w2"))
        # A GPTQ checkpoint may have biases that the model does not declare.
        has_bias = self.moe.has_bias or loaded_biases(layer)
        return Checkpoint.of(w1, w2, *((part("w13_bias"), part("w2_bias")) if has_bias else ()))

    def _arranged(self, checkpoint: Checkpoint) -> Checkpoint:
        """From the layout that vLLM loads to the one that `pack_experts` takes."""
        if self.moe.activation.value == "swigluoai":
            return gate_first(checkpoint)
        if getattr(self, "weight_scale_refine", None):
            return whole_blocks(checkpoint, self.moe_block_shape[0], self.moe.tp_rank)
        return checkpoint

    def _pack(self, layer: Any) -> None:
        packed = self._arranged(self._checkpoint(layer)).pack(self.source.weights)
        self.storage.store(packed, self._replaced(layer), layer.layer_name)
        parallel = self.moe.moe_parallel_config
        if self.moe_kernel is None and parallel.use_all2all_kernels and parallel.all2all_backend in _deepep.BACKENDS:
            self.moe_kernel = _deepep.kernel_for(self, layer)


def adopt(stock: Any, source: Source, activations: Activations, activation: dict[str, Any]) -> TilehoneExperts:
    """Our method, with the state of the one that vLLM has just built."""
    method = copy_behind(TilehoneExperts, stock)
    method.source, method.activations, method.storage = source, activations, ExpertStorage()
    is_deep_gemms = (source.weights, activation["activation"], stock.moe.in_dtype) == ("fp8", "silu", torch.bfloat16)
    method.options = activation | {"activations": activations, "ue8m0": is_deep_gemms and uses_ue8m0()}
    # vLLM names this class in its list of each layer's kernels.
    method.experts_cls = TilehoneExperts
    if hasattr(method, "mxfp4_backend"):
        # While this says NONE, vLLM does not quantise a 16-bit checkpoint.
        method.mxfp4_backend = Mxfp4MoeBackend.EMULATION
    adopted: TilehoneExperts = method
    return adopted
