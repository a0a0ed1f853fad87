"""Every private name of vLLM's that the plug-in relies on, and every name that differs between its releases.

Importing this module fails if one is missing.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.nn import Module
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.quantization.modelopt import ModelOptLinearMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader import utils as loading
from vllm.platforms import PlatformEnum

# 0.36 renamed these classes.
BlockLinearKernel: Any = getattr(kernels, "Fp8BlockLinearKernel", None) or kernels.Fp8BlockScaledMMLinearKernel
ChannelLinearKernel: Any = getattr(kernels, "Fp8LinearKernel", None) or kernels.FP8ScaledMMLinearKernel

_block_kernels = kernels._POSSIBLE_FP8_BLOCK_KERNELS
_kernels_by_base = {
    BlockLinearKernel: _block_kernels,
    ChannelLinearKernel: kernels._POSSIBLE_FP8_KERNELS,
    kernels.Mxfp8LinearKernel: kernels._POSSIBLE_MXFP8_KERNELS,
}
_stock_expert_method = RoutedExperts._get_quant_method
expert_routing_tables = RoutedExperts._expert_routing_tables
# These are wrapped later, when it would be too late to find that one is missing.
_WRAPPED = (
    loading.finalize_model_weights,
    MLAAttention.process_weights_after_loading,
    MoERunner._apply_quant_method,
    ModelOptLinearMethod.process_weights_after_loading,
)


@functools.cache
def in_front_of(ours: type, stock: type) -> type:
    """A subclass of both, which keeps vLLM's name, because vLLM's weight loaders go by that."""
    return type(stock.__name__, (ours, stock), {"__module__": ours.__module__})


def put_in_front(ours: type, instance: Any) -> None:
    instance.__class__ = in_front_of(ours, instance.__class__)


def copy_behind(ours: type, stock: Any) -> Any:
    """An object with the state of one of vLLM's, and with `ours` in front of its class."""
    copy: Any = object.__new__(in_front_of(ours, stock.__class__))
    vars(copy).update(vars(stock))
    return copy


def prefer_linear_kernel(kernel: type) -> None:
    """The public `register_linear_kernel` would put us last in a list whose first usable kernel wins."""
    choices = next(choices for base, choices in _kernels_by_base.items() if issubclass(kernel, base))
    for platform in (PlatformEnum.CUDA, PlatformEnum.CPU):
        choices.setdefault(platform, []).insert(0, kernel)


def before_modelopt_processing(hook: Callable[[Any], None]) -> None:
    """Calls `hook` on the method of each of ModelOpt's linear layers, whose kernel a model may have replaced."""
    process = ModelOptLinearMethod.process_weights_after_loading

    def process_weights_after_loading(method: Any, layer: Module) -> None:
        hook(method)
        process(method, layer)

    ModelOptLinearMethod.process_weights_after_loading = process_weights_after_loading


def after_absorbing(hook: Callable[[Module], None]) -> None:
    """Calls `hook` on each layer of latent attention that has derived its matrices, in a load or a reload."""
    absorb = MLAAttention.process_weights_after_loading

    def process_weights_after_loading(attention: Module) -> None:
        absorb(attention)
        hook(attention)

    MLAAttention.process_weights_after_loading = process_weights_after_loading


def bypass_fused_a_kernel(layer: Any) -> None:
    """Has latent attention's first projection call its method, as it does where vLLM has no kernel for its shape."""
    layer._use_min_latency_gemm = False


def loaded_biases(layer: Any) -> bool:
    return bool(layer._loaded_expert_biases) and getattr(layer, "w13_bias", None) is not None


def stock_linear_kernel(config: Any, ours: type) -> Any:
    """The kernel that vLLM would have chosen without us."""
    others = {platform: [k for k in choices if k is not ours] for platform, choices in _block_kernels.items()}
    chosen = kernels.choose_scaled_mm_linear_kernel(config, others, quantization="fp8_block_w8a8")
    if issubclass(chosen, BlockLinearKernel):
        return chosen(config)
    return chosen(config, layer_param_names=["weight", "weight_scale", "input_scale", "input_scale_ub"])


def choose_expert_methods(choose: Callable[[Any, Callable[[], Any]], Any | None]) -> None:
    """Has `choose(layer, stock)` return each layer's method, or None to leave the choice to vLLM.

    `stock()` builds vLLM's method without choosing, logging or padding for a kernel that may never run. The public
    `register_oot` replaces one class by its name, and so would miss the subclasses that models such as gpt-oss have.
    """

    def get_quant_method(layer: Any, *arguments: Any) -> Any:
        def stock() -> Any:
            with skip_checkpoint_backend_selection():
                return _stock_expert_method(layer, *arguments)

        return choose(layer, stock) or _stock_expert_method(layer, *arguments)

    RoutedExperts._get_quant_method = get_quant_method


def around_routed_experts(context: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Enters `context(runner)` for each step in which a runner routes its tokens and gives them to its experts."""
    run = MoERunner._apply_quant_method

    def apply_quant_method(runner: Any, *arguments: Any, **options: Any) -> Any:
        with context(runner):
            return run(runner, *arguments, **options)

    MoERunner._apply_quant_method = apply_quant_method


def looks_experts_up(router: Any) -> bool:
    """Whether a router with a bias goes by the tokens' ids, as in DeepSeek-V4's first layers."""
    return getattr(router, "_hash_indices_table", None) is not None or router.bias_vl is not None


def is_watched(router: Any) -> bool:
    """Whether something of vLLM's wants to see which experts a router chooses."""
    return router.capture_fn is not None or router._routing_replay_out is not None


class RoutesByOurKernel(FusedMoERouter):
    """A router gets its weights and ids from `_compute_routing`, which this redirects."""

    @abstractmethod
    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _compute_routing(
        self, hidden_states: Tensor, router_logits: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return self.choose(router_logits)


def after_loading(hook: Callable[[Module], None]) -> None:
    """Calls `hook` on each model whose weights have been processed. vLLM's own hook needs a module in the model."""

    finalize = loading.finalize_model_weights

    def finalize_model_weights(model: Module, *arguments: Any, **options: Any) -> None:
        finalize(model, *arguments, **options)
        hook(model)

    loading.finalize_model_weights = finalize_model_weights


class ChosenExperts:
    """Answers the questions by which vLLM chooses a kernel for experts, which it never asks of ours."""

    _supports_current_device = _supports_quant_scheme = staticmethod(lambda *_: True)
    _supports_activation = _supports_parallel_config = staticmethod(lambda *_: True)
    _supports_no_act_and_mul = staticmethod(lambda: False)


class ReceivesQuantised:
    """A method that quantises experts while loading gives them to `_setup_kernel`, which this redirects."""

    def receive_quantised(self, layer: Any, w1: Tensor, w2: Tensor, w1_scale: Tensor, w2_scale: Tensor) -> None:
        raise NotImplementedError

    def _setup_kernel(self, layer: Any, w1: Tensor, w2: Tensor, s1: Tensor, s2: Tensor, *_: Any, **__: Any) -> None:
        self.receive_quantised(layer, w1, w2, s1, s2)
