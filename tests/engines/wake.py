"""wake.py FOLDER NAME: takes an engine with CUDA graphs through sleep and reloads, and saves FOLDER/NAME.pt.

FOLDER holds two checkpoints of one shape, `old` and `new`. The findings are its log-probabilities at each stage.
"""

import os
import sys
from pathlib import Path

import torch
from lifelike import greedy, prompts, start

import tilehone


def main(folder, engine):
    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    sizes = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 64}
    llm = start(str(folder / "old"), load_format="auto", enable_sleep_mode=True, compilation_config=graphs, **sizes)
    findings = {}

    def score(stage):
        answer = llm.generate(prompts(llm, 1, 9), greedy(6, logprobs=0), use_tqdm=False)[0].outputs[0]
        findings[stage] = [step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]

    def reload(name):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder / name)})

    score("old")
    llm.sleep(level=1)
    llm.wake_up()
    score("old, after sleep")
    reload("new")
    score("new")
    for name in ("old", "new"):
        llm.sleep(level=2)
        llm.wake_up(["weights"])
        reload(name)
        llm.wake_up(["kv_cache"])
        score(f"{name}, after deep sleep")
    torch.save(findings | {"calls": sum(tilehone.stats().values())}, folder / f"{engine}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
    # An engine takes many seconds to shut down.
    os._exit(0)
