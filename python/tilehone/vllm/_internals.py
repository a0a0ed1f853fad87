"""Every private name of vLLM's that the plug-in relies on, and every name that differs between its releases.

Importing this module fails if one is missing.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader import utils as loading
from vllm.platforms import PlatformEnum

# 0.36 renamed the class.
BlockLinearKernel: Any = getattr(kernels, "Fp8BlockLinearKernel", None) or kernels.Fp8BlockScaledMMLinearKernel

_block_kernels = kernels._POSSIBLE_FP8_BLOCK_KERNELS
_stock_expert_method = RoutedExperts._get_quant_method
_finalize_model_weights = loading.finalize_model_weights


def prefer_linear_kernel(kernel: type) -> None:
    """The public `register_linear_kernel` would put us last in a list whose first usable kernel wins."""
    for platform in (PlatformEnum.CUDA, PlatformEnum.CPU):
        _block_kernels.setdefault(platform, []).insert(0, kernel)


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


def after_loading(hook: Callable[[Module], None]) -> None:
    """Calls `hook` on each model whose weights have been processed. vLLM's own hook needs a module in the model."""

    def finalize_model_weights(model: Module, *arguments: Any, **options: Any) -> None:
        _finalize_model_weights(model, *arguments, **options)
        hook(model)

    loading.finalize_model_weights = finalize_model_weights


class ReceivesQuantised:
    """A method that quantises experts while loading gives them to `_setup_kernel`, which this redirects."""

    def receive_quantised(self, layer: Any, w1: Tensor, w2: Tensor, w1_scale: Tensor, w2_scale: Tensor) -> None:
        raise NotImplementedError

    def _setup_kernel(self, layer: Any, w1: Tensor, w2: Tensor, s1: Tensor, s2: Tensor, *_: Any, **__: Any) -> None:
        self.receive_quantised(layer, w1, w2, s1, s2)
