"""The method that runs a layer of experts."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend

from .._layouts import Checkpoint, gate_first, whole_blocks
from .._moe import Activation, Activations, Weights, moe
from .._tensors import MX_GROUP, blocks
from ._internals import ReceivesQuantised
from ._platform import uses_ue8m0
from ._storage import ExpertStorage


class TilehoneExperts(ReceivesQuantised):
    """Goes in front of one of vLLM's methods, which still creates the parameters, so that they load as usual."""

    # These come from vLLM's class. `uses_meta_device` means that it quantises the weights while loading them.
    moe: Any
    moe_block_shape: list[int]
    uses_meta_device: bool

    weights: Weights
    activations: Activations
    activation: Activation
    storage: ExpertStorage
    ue8m0: bool

    # vLLM's runner routes each rank's own tokens, and leaves it to `apply` to move them between ranks.
    is_monolithic = False
    supports_internal_mk = True
    topk_indices_dtype = torch.int32
    accepts_quantized_input = False
    skip_forward_padding = False
    has_unpadded_output = False
    supports_pre_processed_weights = False

    @property
    def _stock(self) -> Any:
        """vLLM's own definitions of what this class overrides."""
        return super()

    def maybe_roundup_sizes(self, hidden: int, inter: int, *arguments: Any) -> tuple[int, int]:
        """A rank's share of MXFP4 experts is whole groups, as gpt-oss's loader cuts it, with no other padding."""
        if self.weights == "mxfp4":
            return hidden, blocks(inter, MX_GROUP) * MX_GROUP
        sizes: tuple[int, int] = self._stock.maybe_roundup_sizes(hidden, inter, *arguments)
        return sizes

    def create_weights(self, layer: Any, **options: Any) -> None:
        self._stock.create_weights(layer, **options)
        if not self._parameters_are_placeholders(layer):
            # Packing one expert of zeros tells how much room the packed layer needs.
            given = self._checkpoint(layer)
            sample = self._arranged(given.blank_expert())
            self.storage.reserve(self._parameters(layer), len(given.w1) * sample.pack(self.weights).nbytes)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.uses_meta_device:
            # vLLM quantises the weights, unless it already has, and that leads to `receive_quantised`.
            self._stock.process_weights_after_loading(layer)
        elif not self.storage.is_packed(self._parameters(layer)):
            self._pack(layer)

    def receive_quantised(self, layer: Any, w1: Tensor, w2: Tensor, w1_scale: Tensor, w2_scale: Tensor) -> None:
        for name, tensor in zip(self._names(layer), (w1, w2, w1_scale, w2_scale), strict=True):
            setattr(layer, name, torch.nn.Parameter(tensor, requires_grad=False))
        self._pack(layer)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """vLLM's runner runs the shared experts itself."""
        if self.storage.packed is None:
            raise RuntimeError(f"{layer.layer_name}: the experts were not packed after loading")
        parallel = self.moe.moe_parallel_config
        # Tokens travel after they are routed, since a router may read what stays behind, such as the tokens' ids.
        travels = parallel.dp_size > 1 or parallel.use_all2all_kernels
        if travels:
            x, topk_weights, topk_ids = get_ep_group().dispatch(
                x, topk_weights, topk_ids, parallel.is_sequence_parallel
            )
        out = moe(
            x,
            self.storage.packed,
            topk_weights,
            topk_ids,
            self.activations,
            self.activation,
            self.moe.swiglu_limit,
            expert_map=layer.expert_map,
            doweight_stage1=layer.apply_router_weight_on_input,
            ue8m0=self.ue8m0,
        )
        if travels:
            out = get_ep_group().combine(out, parallel.is_sequence_parallel)
        return out

    def _names(self, layer: Any) -> list[str]:
        """The names of the codes and the scales, which differ between the tools that make checkpoints."""
        packed = hasattr(layer, "w13_weight_packed") and not self.uses_meta_device
        codes, scales = "weight_packed" if packed else "weight", getattr(self, "weight_scale_name", "weight_scale")
        return [f"{matrix}_{part}" for part in (codes, scales) for matrix in ("w13", "w2")]

    def _parameters(self, layer: Any) -> list[Tensor]:
        return [getattr(layer, name) for name in self._names(layer)]

    def _parameters_are_placeholders(self, layer: Any) -> bool:
        return self.uses_meta_device or self._parameters(layer)[0].is_meta

    def _checkpoint(self, layer: Any) -> Checkpoint:
        w1, w2, w1_scale, w2_scale = (parameter.data for parameter in self._parameters(layer))
        bias1, bias2 = (layer.w13_bias.data, layer.w2_bias.data) if self.moe.has_bias else (None, None)
        return Checkpoint(w1, w2, w1_scale, w2_scale, bias1, bias2)

    def _arranged(self, checkpoint: Checkpoint) -> Checkpoint:
        """From the layout that vLLM loads to the one that `pack_experts` takes."""
        if self.moe.activation.value == "swigluoai":
            return gate_first(checkpoint)
        if getattr(self, "weight_scale_refine", None):
            return whole_blocks(checkpoint, self.moe_block_shape[0], self.moe.tp_rank)
        return checkpoint

    def _pack(self, layer: Any) -> None:
        packed = self._arranged(self._checkpoint(layer)).pack(self.weights)
        self.storage.store(packed, self._parameters(layer), layer.layer_name)


def adopt(stock: Any, weights: Weights, activations: Activations, activation: Activation) -> TilehoneExperts:
    """Our method, with the state of the one that vLLM has just built."""
    method: Any = object.__new__(_in_front_of(stock.__class__))
    vars(method).update(vars(stock))
    method.weights, method.activations, method.activation = weights, activations, activation
    method.storage = ExpertStorage()
    method.ue8m0 = (activations, activation, stock.moe.in_dtype) == ("fp8", "silu", torch.bfloat16) and uses_ue8m0()
    # vLLM names this class in its list of each layer's kernels.
    method.experts_cls = TilehoneExperts
    if hasattr(method, "mxfp4_backend"):
        # While this says NONE, vLLM does not quantise a 16-bit checkpoint.
        method.mxfp4_backend = Mxfp4MoeBackend.EMULATION
    adopted: TilehoneExperts = method
    return adopted


@functools.cache
def _in_front_of(stock: type) -> type:
    """The class keeps vLLM's name, because vLLM's weight loaders go by that."""
    return type(stock.__name__, (TilehoneExperts, stock), {"__module__": __name__})
