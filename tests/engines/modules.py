"""modules.py MODEL NAME: runs each module of a real engine, and saves the outputs in MODEL/NAME.pt.

Engines run side by side. The one named `stock` also saves each module's inputs. The others are fed those, so that
errors cannot build up from layer to layer.
"""

import os
import re
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
from lifelike import greedy, prompts, start
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe import MoERunner

MODULES = re.compile(r"layers\.\d+\.(mlp|.*_proj|.*wq_b)$")
PROMPT_LENGTHS, REPLAYS = (3, 200), 20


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


def record(llm, modules):
    inputs, outputs = defaultdict(list), defaultdict(list)
    generate(
        llm,
        modules,
        lambda name, tensors: inputs[name].append([tensor.clone() for tensor in tensors]),
        lambda name, output: outputs[name].append(output.clone()),
    )
    return dict(inputs), dict(outputs)


def rerun(llm, modules, inputs):
    """Each module's outputs on stock's inputs."""
    outputs = defaultdict(list)

    def before(name, tensors):
        for ours, stock in zip(tensors, inputs[name].pop(0), strict=True):
            ours.copy_(stock)

    generate(llm, modules, before, lambda name, output: outputs[name].append(output.clone()))
    assert not any(inputs.values()), "stock vLLM called some module more often"
    return dict(outputs)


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
        inputs, outputs = record(llm, modules)
        save({"inputs": inputs, "outputs": outputs}, stock)
        return

    import tilehone

    while not stock.exists():
        time.sleep(0.2)
    before = sum(tilehone.stats().values())
    outputs = rerun(llm, modules, torch.load(stock)["inputs"])
    findings = {"outputs": outputs, "calls": sum(tilehone.stats().values()) - before}
    if name == "tilehone":
        blocks = [block for block in modules.values() if any(isinstance(part, MoERunner) for part in block.modules())]
        findings["replays"] = [replay(llm, blocks[-1], tokens) for tokens in (1, 8, 64, 200)]
    save(findings, folder / f"{name}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
    # An engine takes many seconds to shut down.
    os._exit(0)
