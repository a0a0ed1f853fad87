"""A vLLM engine in this process, on random weights that behave somewhat as trained ones do."""

import math
import os
import random
import zlib
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from vllm import LLM, SamplingParams


@register_model_loader("lifelike")
class Lifelike(DummyModelLoader):
    """Weights that differ between layers and give the logits a spread, which vLLM's `dummy` ones do not.

    Each tensor is seeded by its name, so engines on different kernels get the same weights.
    """

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        config = model_config.hf_config
        for name, w in model.named_parameters():
            torch.manual_seed(zlib.crc32(name.encode()))
            if config.model_type == "gpt_oss" and "experts" in name:
                _fill(name, _unpadded(name, w.data.zero_(), config.hidden_size, config.intermediate_size))
            else:
                _fill(name, w.data)


def _fill(name: str, w: Tensor) -> None:
    gain = 0.3 if "o_proj" in name else 2 if "lm_head" in name else 1
    if w.dtype == torch.float8_e4m3fn:
        for part in w.view(-1, w.shape[-1]).split(1 << 15):
            part.copy_(torch.randn(part.shape, device=w.device).mul_(64))
    elif w.dtype == torch.uint8 and "scale" in name:
        w.fill_(127 - round(math.log2(3 * math.sqrt(32 * w.shape[-1]))))
    elif w.dtype == torch.uint8:
        w.copy_(torch.randint(256, w.shape, dtype=w.dtype, device=w.device))
    elif name.endswith("scale_inv"):
        # These are powers of two, because vLLM would requantise other weights for DeepGEMM.
        exponent = round(math.log2(gain / 64 / math.sqrt(128 * w.shape[-1])))
        w.copy_(torch.randint(exponent - 1, exponent + 1, w.shape, device=w.device).float().exp2())
    elif "bias" in name or "sinks" in name:
        w.copy_(torch.randn(w.shape, device=w.device) * (0.002 if "correction" in name else 0.02))
    elif w.is_floating_point() and w.dim() < 2:
        w.fill_(1)
    elif w.is_floating_point():
        w.normal_(0, 1 if "embed" in name else gain / math.sqrt(w.shape[-1]))


def _unpadded(name: str, w: Tensor, hidden: int, inter: int) -> Tensor:
    """vLLM pads gpt-oss's experts, differently for each kernel."""
    rows, columns = (2 * inter, hidden) if "w13" in name else (hidden, inter)
    return w[:, :rows] if "bias" in name else w[:, :rows, : columns // (32 if "scale" in name else 2)]


def start(model: str, **arguments: Any) -> LLM:
    """An engine that takes only the memory that it is given, so that several can share a card."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    defaults = {
        "load_format": "lifelike",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        # With the cache's size given, only a check at start-up reads this.
        "gpu_memory_utilization": 0.02,
        "kv_cache_memory_bytes": 1 << 28,
    }
    return LLM(model, **defaults | arguments)


def prompts(llm: LLM, count: int, length: int) -> list[dict[str, list[int]]]:
    """Random prompts, the same on every call."""
    draw, vocabulary = random.Random(count * length), llm.llm_engine.model_config.get_vocab_size()
    return [{"prompt_token_ids": [draw.randrange(1, vocabulary) for _ in range(length)]} for _ in range(count)]


def greedy(tokens: int, **options: Any) -> SamplingParams:
    """Asks for exactly this many of the likeliest tokens."""
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)
