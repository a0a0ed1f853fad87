"""A vLLM engine in this process, on random weights that behave somewhat as trained ones do."""

import os
import random
from typing import Any

import torch
from random_weights import fill
from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from vllm import LLM, SamplingParams


@register_model_loader("lifelike")
class Lifelike(DummyModelLoader):
    """Weights that differ between layers and give the logits a spread, which vLLM's `dummy` ones do not."""

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        config = model_config.hf_config
        for name, w in model.named_parameters():
            if config.model_type == "gpt_oss" and "experts" in name:
                fill(name, _unpadded(name, w.data.zero_(), config.hidden_size, config.intermediate_size))
            else:
                fill(name, w.data)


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
