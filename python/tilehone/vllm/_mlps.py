"""Dense MLPs, whose activation moves into the launch that quantises the input of their down projection."""

from typing import Any

from torch.nn import Identity, Module
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.linear import RowParallelLinear

from ._linear import TilehoneKernel, kernel_of

# Classes go by their exact names: each of these gives what its `act_fn` returns to its `down_proj` and to nothing else.
_MLPS = ("DeepseekV2MLP", "Glm4MoeMLP", "LlamaMLP", "Qwen2MLP", "Qwen2MoeMLP", "Qwen3MLP", "Qwen3MoeMLP")


def fold_activations(model: Module) -> None:
    engine = get_current_vllm_config_or_none()
    # A LoRA adapter would be given the gate and the up projection in place of their product.
    if engine is None or engine.lora_config is not None:
        return
    for mlp in [module for module in model.modules() if type(module).__name__ in _MLPS]:
        down: Any = mlp.down_proj
        is_split = isinstance(down, RowParallelLinear) and down.input_is_parallel
        is_ours = is_split and isinstance(kernel_of(down), TilehoneKernel)
        # The models that vLLM takes from Transformers have their activation inside a wrapper.
        holder, name = (mlp.act_fn, "act") if type(mlp.act_fn).__name__ == "ActAndMulQuant" else (mlp, "act_fn")
        if is_ours and type(getattr(holder, name)).__name__ == "SiluAndMul":
            setattr(holder, name, Identity())
            down.tilehone_gates = True
