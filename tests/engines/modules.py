"""modules.py MODEL: runs each module of a real engine on the inputs that it has in stock vLLM.

Run it twice, side by side, with TILEHONE_VLLM=0 and 1. The first saves each module's inputs and output. The second is
fed those inputs, so that errors cannot build up from layer to layer, and writes its findings to MODEL/findings.json.
"""

import json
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


def compare(llm, modules, inputs, outputs):
    """Each module's relative error on every row."""
    errors = defaultdict(list)

    def before(name, tensors):
        for ours, stock in zip(tensors, inputs[name].pop(0), strict=True):
            ours.copy_(stock)

    def after(name, output):
        got, want = output.float(), outputs[name].pop(0).float()
        errors[name] += ((got - want).norm(dim=-1) / want.norm(dim=-1)).flatten().tolist()

    generate(llm, modules, before, after)
    assert not any(outputs.values()), "stock vLLM called some module more often"
    return errors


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


def main(folder):
    llm = start(str(folder), enforce_eager=True, max_model_len=512, max_num_seqs=8, max_num_batched_tokens=512)
    named = llm.apply_model(lambda model: list(model.named_modules()))[0]
    modules, saved = {name: module for name, module in named if MODULES.search(name)}, folder / "stock.pt"
    if os.environ["TILEHONE_VLLM"] == "0":
        torch.save(record(llm, modules), saved.with_suffix(".part"))
        saved.with_suffix(".part").rename(saved)
        return

    import tilehone

    while not saved.exists():
        time.sleep(0.2)
    before = sum(tilehone.stats().values())
    errors = compare(llm, modules, *torch.load(saved))
    findings = {"errors": errors, "calls": sum(tilehone.stats().values()) - before}
    blocks = [block for block in modules.values() if any(isinstance(part, MoERunner) for part in block.modules())]
    findings["replays"] = [replay(llm, blocks[-1], tokens) for tokens in (1, 8, 64, 200)]
    (folder / "findings.json").write_text(json.dumps(findings))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    # An engine takes many seconds to shut down.
    os._exit(0)
