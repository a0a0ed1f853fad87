"""What packs and runs a layer of experts, a fused shared one included."""

from functools import partial
from typing import Any

from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.token_dispatcher import DeepEPLLCombineInput, DeepEPNormalCombineInput, StandardCombineInput
from sglang.srt.layers.moe.topk import BypassedTopKOutput
from sglang.srt.utils import is_cuda
from torch import Tensor

from .._layouts import Checkpoint, gate_first
from .._masked_moe import masked_moe
from .._moe import PackedExperts, moe
from .._route import Routing
from .._routed_moe import routed_moe
from .._tensors import MX_GROUP, blocks
from ._internals import receive_by_method
from ._sources import Source

# On other devices, and after an all-to-all, SGLang's models apply `routed_scaling_factor` themselves.
_EXPERTS_APPLY_THE_FACTOR = is_cuda()


class Experts:
    """Takes over from one of SGLang's methods, which still creates the parameters, so that they load as usual."""

    packed: PackedExperts

    routing: Routing | None = None
    """Set if the layer's top-k passes its logits on."""

    def __init__(self, config: Any, source: Source, activations: str, activation: dict[str, Any]) -> None:
        self.source, self.activations = source, activations
        self.is_interleaved = activation["activation"] == "swiglu" and config.gate_up_interleaved
        self.factor = (_EXPERTS_APPLY_THE_FACTOR and config.routed_scaling_factor) or 1
        self.weighs_first = config.apply_router_weight_on_input
        asked = "fp8_as_sglang" if source.weights == "fp8" else activations
        self.options: dict[str, Any] = activation | {"activations": asked}

    def adopt(self, layer: Any) -> None:
        """The method keeps its class, since SGLang's loaders and models go by that."""
        layer.quant_method.process_weights_after_loading = self._pack
        layer.quant_method.apply = self._apply
        layer.should_fuse_routed_scaling_factor_in_topk = False

    def _pack(self, layer: Any) -> None:
        if hasattr(self, "packed"):
            return
        try:
            self.packed = self._checkpoint(layer).pack(self.source.weights)
        except ValueError as error:
            raise ValueError(f"{layer.layer_name}: tilehone cannot pack the experts: {error}") from error
        if get_moe_a2a_backend().is_deepep():
            # Tokens travel in FP8 if the experts would quantise them to that anyway.
            receive_by_method(layer, "fp8" if self.activations == "fp8" else "bf16")
        for index, parameter in enumerate(layer.parameters(recurse=False)):
            # The first parameter holds the packed bytes, so that whatever saves or counts a model's memory finds them.
            parameter.data = self.packed.data[: 0 if index else None]

    def _checkpoint(self, layer: Any) -> Checkpoint:
        def part(matrix: str, name: str) -> Any:
            parameter = getattr(layer, f"{matrix}_{name}", None)
            return None if parameter is None else parameter.data

        w1, w2 = (self.source.read(partial(part, matrix)) for matrix in ("w13", "w2"))
        biases = [part(matrix, "weight_bias") for matrix in ("w13", "w2")] if layer.with_bias else []
        given = Checkpoint.of(w1, w2, *biases)
        if self.is_interleaved and self.source.weights == "mxfp4":
            given = _unpadded(given, blocks(layer.intermediate_size_per_partition, MX_GROUP))
        return gate_first(given) if self.is_interleaved else given

    def _apply(self, layer: Any, dispatch_output: Any) -> Any:
        """SGLang's dispatchers have made the ids local, with -1 for the experts of other ranks."""
        given, x = dispatch_output, dispatch_output.hidden_states
        if given.format.is_deepep_ll():
            rows = (given.masked_m, given.hidden_states_scale, given.expected_m)
            out = masked_moe(x, self.packed, *rows, dtype=layer.params_dtype, **self.options)
            return DeepEPLLCombineInput(out, given.topk_ids, given.topk_weights)
        if given.format.is_deepep_normal():
            tokens = {"x_scale": given.hidden_states_scale, "dtype": layer.params_dtype}
            out = moe(x, self.packed, given.topk_weights, given.topk_ids, **tokens, **self.options)
            return DeepEPNormalCombineInput(out, given.topk_ids, given.topk_weights)
        return StandardCombineInput(self._run(x, given.topk_output))

    def _run(self, x: Tensor, chosen: Any) -> Tensor:
        if self.routing is not None and isinstance(chosen, BypassedTopKOutput):
            return routed_moe(x, self.packed, chosen.router_logits, self.routing, **self.options)
        weights, factor = chosen.topk_weights, self.factor
        if factor != 1 and not self.weighs_first:
            weights, factor = weights * factor, 1
        out = moe(x, self.packed, weights, chosen.topk_ids, doweight_stage1=self.weighs_first, **self.options)
        return out if factor == 1 else out.mul_(factor)


def _unpadded(given: Checkpoint, groups: int) -> Checkpoint:
    """gpt-oss's loader gives each rank whole groups of the intermediate, which SGLang then pads further."""
    assert given.w1_scale is not None and given.w2_scale is not None
    rows = 2 * groups * MX_GROUP
    return given._replace(
        w1=given.w1[:, :rows],
        w1_scale=given.w1_scale[:, :rows],
        bias1=None if given.bias1 is None else given.bias1[:, :rows],
        w2=given.w2[..., : groups * MX_GROUP // 2],
        w2_scale=given.w2_scale[..., :groups],
    )
