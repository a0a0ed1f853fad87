"""modules.py MODEL NAME: runs each module of a real engine, and saves the outputs in MODEL/NAME.pt.

Engines run side by side. The one named `stock` also saves each module's inputs. The others are fed those, so that
errors cannot build up from layer to layer. The one named `alone` is both: its reference is itself with the 16-bit
layers on vLLM's kernels.
"""

import contextlib
import os
import re
import sys
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch
from lifelike import greedy, prompts, start
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe import MoERunner

MODULES = re.compile(r"layers\.\d+\.(mlp|mlp\.(gate|router)|.*_proj|.*wq_b)$|logits_processor$")
ROUTERS = (".gate", ".router")
PROMPT_LENGTHS, REPLAYS = (3, 40, 200), 20


def activations(arguments, options):
    return [t for t in (*arguments, *options.values()) if torch.is_tensor(t) and t.dtype == torch.bfloat16]


def first(output):
    return output[0] if isinstance(output, tuple) else output


def generate(llm, modules, before, after):
    """Runs the prompts with `before(name, inputs)` and `after(name, output)` around each module."""
    hooks = []
    for name, module in modules.items():
        hooks += [
            module.register_forward_pre_hook(
                lambda _, *given, n=name: before(n, activations(*given)), with_kwargs=True
            ),
            module.register_forward_hook(lambda _, __, output, n=name: after(n, first(output))),
        ]
    for length in PROMPT_LENGTHS:
        llm.generate(prompts(llm, 1, length), greedy(3), use_tqdm=False)
    for hook in hooks:
        hook.remove()


def note_attention(outputs, name, tensors):
    """What attention gives is the input of its last projection. To decode, it multiplies by absorbed matrices."""
    if name.endswith("o_proj"):
        outputs[f"{name}'s input"].append(tensors[0].clone())


def record(llm, modules):
    inputs, outputs = defaultdict(list), defaultdict(list)

    def before(name, tensors):
        note_attention(outputs, name, tensors)
        inputs[name].append([tensor.clone() for tensor in tensors])

    generate(llm, modules, before, lambda name, output: outputs[name].append(output.clone()))
    return {"inputs": dict(inputs), "outputs": dict(outputs)}


def rerun(llm, modules, stock):
    """Each module's outputs on stock's inputs."""
    inputs, outputs = stock["inputs"], defaultdict(list)

    def before(name, tensors):
        note_attention(outputs, name, tensors)
        given = inputs[name].pop(0)
        if name.endswith("down_proj"):
            # Ours may have been given the gate and the up projection, which stock has already activated.
            return tuple(given), {}
        for ours, theirs in zip(tensors, given, strict=True):
            ours.copy_(theirs)
        return None

    def after(name, output):
        outputs[name].append(output.clone())
        if name.endswith(ROUTERS):
            # The last bit of a logit can choose another expert.
            output.copy_(stock["outputs"][name][len(outputs[name]) - 1])

    generate(llm, modules, before, after)
    assert not any(inputs.values()), "stock vLLM called some module more often"
    return dict(outputs)


@contextlib.contextmanager
def without_16_bit_layers(modules):
    parts = [part for m in modules for part in (m, getattr(m, "quant_method", None), *m.parameters(recurse=False))]
    with contextlib.ExitStack() as stack:
        for part in parts:
            if hasattr(part, "most_tokens"):
                stack.enter_context(mock.patch.object(part, "most_tokens", 0))
        yield


@torch.inference_mode()
def replay(llm, block, tokens):
    """How many replays of a block of experts differ from eager calls, and how many streams its graph uses."""
    config, streams = llm.llm_engine.vllm_config, set()

    def call(x):
        with set_forward_context(None, config, num_tokens=tokens):
            # vLLM would otherwise take this for the model's first layer of experts.
            get_forward_context().all_moe_layers = None
            return first(block(x.clone()))

    x = torch.randn(tokens, config.model_config.get_hidden_size(), dtype=torch.bfloat16, device="cuda")
    call(x)
    hooks = [m.register_forward_pre_hook(lambda *_: streams.add(torch.cuda.current_stream())) for m in block.modules()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call(x)
    for hook in hooks:
        hook.remove()
    different = 0
    for _ in range(REPLAYS):
        x.normal_()
        graph.replay()
        different += not torch.equal(out, call(x))
    return {"different": different, "streams": len(streams)}


def save(findings, path):
    torch.save(findings, path.with_suffix(".part"))
    path.with_suffix(".part").rename(path)


def main(folder, name):
    llm = start(str(folder), enforce_eager=True, max_model_len=512, max_num_seqs=8, max_num_batched_tokens=512)
    named = llm.apply_model(lambda model: list(model.named_modules()))[0]
    modules, stock = {path: module for path, module in named if MODULES.search(path)}, folder / "stock.pt"
    if name == "stock":
        save(record(llm, modules), stock)
        return
    if name == "alone":
        with without_16_bit_layers(module for _, module in named):
            save(record(llm, modules), stock)

    import tilehone

    while not stock.exists():
        time.sleep(0.2)
    before = sum(tilehone.stats().values())
    outputs = rerun(llm, modules, torch.load(stock))
    findings = {"outputs": outputs, "calls": sum(tilehone.stats().values()) - before}
    if name in ("tilehone", "alone"):
        blocks = [block for block in modules.values() if any(isinstance(part, MoERunner) for part in block.modules())]
        findings["replays"] = [replay(llm, blocks[-1], tokens) for tokens in (1, 8, 64, 200)]
    save(findings, folder / f"{name}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
    # An engine takes many seconds to shut down.
    os._exit(0)
