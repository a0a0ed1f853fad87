"""Races FP8 experts of width 192, which are not whole blocks, against the Triton kernel that vLLM runs them on.

The sizes are those of one rank at TP8. It needs vLLM.
"""

from functools import partial

import torch
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

import tilehone
from timing import race, random_fp8, relative_error

MODELS = {"Qwen3-235B-A22B": (4096, 128), "MiniMax-M2.5": (3072, 256)}
WIDTH, TOPK, SCALE = 192, 8, 1e-4
TOKENS = (1, 8, 64, 256, 1024, 8192)
# Calls rotate through this many layers, so that weights come from memory and not from L2.
LAYERS = 8


def layer(hidden: int, experts: int) -> dict[str, partial[torch.Tensor]]:
    """Each contestant, as a function of the tokens and their routing."""
    w1, w2 = random_fp8(experts, 2 * WIDTH, hidden), random_fp8(experts, hidden, WIDTH)

    def scales(block: int) -> list[torch.Tensor]:
        along, across = hidden // block, -(-WIDTH // block)
        shapes = (experts, 2 * across, along), (experts, along, across)
        return [torch.full(shape, SCALE, device="cuda") for shape in shapes]

    config = fp8_w8a8_moe_quant_config(*scales(64), block_shape=[64, 64])
    return {
        "vllm": partial(fused_experts, w1=w1, w2=w2, quant_config=config),
        "tilehone": partial(tilehone.moe, packed=tilehone.pack_experts(w1, w2, *scales(128), "fp8")),
    }


def main() -> None:
    print("model,card,tokens,vllm_us,tilehone_us,ratio")
    for model, (hidden, experts) in MODELS.items():
        layers = [layer(hidden, experts) for _ in range(LAYERS)]
        for tokens in TOKENS:
            x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda")
            calls: dict[str, list[partial[torch.Tensor]]] = {"vllm": [], "tilehone": []}
            for contestants in layers:
                gains, ids = torch.rand(tokens, experts, device="cuda").topk(TOPK)
                calls["vllm"].append(partial(contestants["vllm"], x, topk_weights=gains, topk_ids=ids.int()))
                calls["tilehone"].append(partial(contestants["tilehone"], x, topk_weight=gains, topk_ids=ids.int()))
            if not (error := relative_error(calls["tilehone"][0](), calls["vllm"][0]().float())) < 0.1:
                raise SystemExit(f"error: {model} at {tokens} tokens differs from vLLM's result by {error:.3f}")
            theirs, ours = race(calls).values()
            print(f"{model},{torch.cuda.get_device_name()},{tokens},{theirs:.1f},{ours:.1f},{theirs / ours:.3f}")


if __name__ == "__main__":
    main()
