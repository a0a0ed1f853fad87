"""Races an SGLang server with tilehone against one without it, on one card and on loopback, with CUDA graphs."""

import argparse
import csv
import fcntl
import gzip
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

from breakdown import breakdown
from loopback import LOOPBACK, meeting_in
from serve import WEB, complete, free_port, wait_for

PREFILL = 8192
# A step's time is the difference between two requests, which cancels what it costs to start and end one.
FEW_STEPS, MANY_STEPS, TRACED_STEPS = 16, 144, 4
NAMED_KERNELS = 12
# Other work on the card holds this file shared, and whatever is being timed holds it alone.
LOCK = Path(tempfile.gettempdir(), "tilehone-engine-race.lock")


def context(batch: int) -> int:
    """The prompts' length, which falls with the batch so that the cache fits beside the other server's."""
    return 1024 if batch <= 8 else 512 if batch <= 64 else 64


class Server:
    def __init__(self, name: str, flags: argparse.Namespace, extra: list[str]) -> None:
        port, batches = free_port(), flags.batches
        self.name, self.url, self.out = name, f"http://127.0.0.1:{port}", flags.out.resolve()
        config = json.loads((flags.model / "config.json").read_text())
        self.vocabulary: int = config.get("text_config", config)["vocab_size"]
        # With its cache's size given, a server takes only the memory that it needs.
        tokens = max(2 * PREFILL, *(batch * (context(batch) + MANY_STEPS + 2 * FEW_STEPS) for batch in batches))
        arguments = (
            f"--host 127.0.0.1 --port {port} --random-seed 0 --mem-fraction-static 0.99 "
            f"--max-total-tokens {tokens} --max-running-requests {max(batches)} --context-length {PREFILL + 256}"
        ).split()
        command = [sys.executable, Path(__file__).with_name("sglang_server.py"), "--model-path", flags.model]
        variables = LOOPBACK | meeting_in(self.out) | {"TILEHONE_SGLANG": str(int(name == "tilehone"))}
        with (self.out / f"{name}.log").open("w") as log:
            self.process = subprocess.Popen(
                [*command, *arguments, *extra], env=os.environ | variables, stdout=log, stderr=log, process_group=0
            )

    def stop(self) -> None:
        """Stops the server's workers too."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def ask(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/{path}", data, {"Content-Type": "application/json"})
        with WEB.open(request, timeout=300) as reply:
            return reply.read()

    def state(self) -> dict[str, Any]:
        return json.loads(self.ask("server_info"))["internal_states"][0]

    def generate(self, batch: int, length: int, tokens: int, seed: int = 0) -> float:
        """The milliseconds that a batch of random prompts takes."""
        draw = random.Random(f"{batch} {length} {seed}")
        prompts = [[draw.randrange(1, self.vocabulary) for _ in range(length)] for _ in range(batch)]
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        begun = time.perf_counter()
        replies = self.ask("generate", {"input_ids": prompts, "sampling_params": sampling})
        spent = (time.perf_counter() - begun) * 1e3
        if [reply["meta_info"]["completion_tokens"] for reply in json.loads(replies)] != [tokens] * batch:
            raise RuntimeError(f"the {self.name} server did not give {tokens} tokens for each of {batch} prompts")
        return spent

    def decode(self, batch: int, steps: int) -> float:
        """The milliseconds for one step. The first request leaves the prompts in SGLang's prefix cache."""
        _, few, many = (self.generate(batch, context(batch), tokens) for tokens in (1, FEW_STEPS, steps))
        return (many - few) / (steps - FEW_STEPS)

    def time_all(self, batches: list[int], steps: int, turn: int) -> dict[str, list[float]]:
        times = {f"decode {batch}": [self.decode(batch, steps)] for batch in batches}
        return times | {f"prefill {PREFILL}": [self.generate(1, PREFILL, 1, 2 * turn + new) for new in (0, 1)]}

    def trace(self, batch: int) -> list[tuple[str, float, float]]:
        """Each kernel of some decoding steps, as its name, start and microseconds."""
        folder = self.out / "traces" / f"{self.name}-{batch}"
        self.generate(batch, context(batch), 1)
        first = self.state()["steps"] + FEW_STEPS
        window = {"start_step": first, "num_steps": TRACED_STEPS, "activities": ["GPU"], "with_stack": False}
        self.ask("start_profile", window | {"output_dir": str(folder)})
        self.generate(batch, context(batch), 2 * FEW_STEPS)
        events = json.loads(gzip.decompress(max(folder.glob("*.json.gz")).read_bytes()))["traceEvents"]
        return [(event["name"], event["ts"], event["dur"]) for event in events if event.get("cat") == "kernel"]


def answer_completions(server: Server, requests: int, concurrency: int) -> None:
    with ThreadPoolExecutor(concurrency) as pool:
        tokens = sum(pool.map(lambda seed: complete(server.url, seed), range(requests)))
    print(f"{server.name}: answered {requests} completions of mixed lengths, {concurrency} at a time: {tokens} tokens")


def race(stock: Server, ours: Server, flags: argparse.Namespace) -> None:
    """Times the servers in turns, and writes the medians in milliseconds and the memory for weights in GB."""
    times: dict[str, dict[Server, list[float]]] = {}
    for turn in range(flags.rounds):
        for server in (stock, ours):
            for work, figures in server.time_all(flags.batches, MANY_STEPS, turn).items():
                times.setdefault(work, {}).setdefault(server, []).extend(figures)
                print(f"{server.name}, {work}:", *(f"{figure:.3f}" for figure in figures), file=sys.stderr)
    times["weights"] = {server: [server.state()["weight_bytes"] / 1e9] for server in (stock, ours)}
    with (flags.out / "race.csv").open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["model", "card", "sglang", "work", "stock", "tilehone", "ratio"])
        for work, figures in times.items():
            theirs, mine = median(figures[stock]), median(figures[ours])
            run = [flags.model.name, ours.state()["card"], version("sglang"), work]
            writer.writerow([*run, f"{theirs:.3f}", f"{mine:.3f}", f"{theirs / mine:.3f}"])
    print((flags.out / "race.csv").read_text(), end="")


def profile(server: Server, batch: int) -> None:
    """Says where the GPU's time goes, and names the kernels that take most of it."""
    kernels = server.trace(batch)
    shares, names = breakdown(kernels), Counter[str]()
    parts = "; ".join(f"{kind} {us / TRACED_STEPS:.0f}" for kind, us in shares.most_common())
    print(f"{server.name}, decode {batch}: the GPU is busy for {shares.total() / TRACED_STEPS:.0f} us: {parts}")
    for name, _, us in kernels:
        names[name[:90]] += us
    for name, us in names.most_common(NAMED_KERNELS):
        print(f"  {us / TRACED_STEPS:6.0f} us  {name}")


def main(flags: argparse.Namespace, extra: list[str]) -> None:
    flags.out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        lock = stack.enter_context(LOCK.open("w"))
        fcntl.flock(lock, fcntl.LOCK_SH)
        servers = [Server(name, flags, extra) for name in ["stock"] * bool(flags.rounds) + ["tilehone"]]
        for server in servers:
            stack.callback(server.stop)
        for server in servers:
            wait_for(server.process, server.url)
        ours = servers[-1]
        if not sum(ours.state()["tilehone"].values()):
            sys.exit(f"error: tilehone ran no layer; {flags.out}/tilehone.log says why")
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda server: server.time_all(flags.batches, FEW_STEPS + 1, -1), servers))
        fcntl.flock(lock, fcntl.LOCK_EX)
        if flags.rounds:
            race(servers[0], ours, flags)
        if flags.requests:
            answer_completions(ours, flags.requests, min(32, max(flags.batches)))
        print("calls:", ours.state()["tilehone"])
        # This comes last, because the profiler slows every later launch.
        for batch in flags.batches if flags.profile else ():
            for server in servers:
                profile(server, batch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to the servers.", allow_abbrev=False
    )
    parser.add_argument("model", type=Path, help="a folder from cut.py")
    parser.add_argument("out", type=Path, help="a folder for race.csv and each server's log")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64], help="the decode batches to time")
    parser.add_argument("--rounds", type=int, default=3, help="each server's turns; with 0, only tilehone's starts")
    parser.add_argument("--requests", type=int, default=0, help="the completions of mixed lengths to ask for as well")
    parser.add_argument("--profile", action="store_true", help="also say where the GPU's time goes")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: the race was stopped"))
    main(*parser.parse_known_args())
