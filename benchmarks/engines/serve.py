"""Starts `vllm serve` with the plug-in on loopback, and asks it for completions of mixed lengths, many at a time."""

import argparse
import json
import random
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from loopback import environment

WEB = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(server: subprocess.Popen[bytes], url: str) -> None:
    while server.poll() is None:
        try:
            WEB.open(f"{url}/health", timeout=5).close()
        except OSError:
            time.sleep(0.5)
        else:
            return
    sys.exit(f"error: the server stopped with status {server.returncode}")


def complete(url: str, seed: int) -> int:
    """The tokens of one completion, whose prompt has up to 4,096. A NaN among its logits is an error."""
    draw = random.Random(seed)
    words, tokens = int(2 ** draw.uniform(0, 12)), draw.randint(1, 128)
    prompt = " ".join(f"w{draw.randrange(1, 1000)}" for _ in range(words))
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    with WEB.open(request, timeout=120) as reply:
        scores = json.load(reply)["choices"][0]["logprobs"]["token_logprobs"]
    # vLLM reports a log-probability that is not finite as -9999.
    if len(scores) != tokens or not all(score is not None and -9999 < score <= 0 for score in scores):
        raise RuntimeError(f"request {seed} asked for {tokens} tokens, and got the log-probabilities {scores}")
    return tokens


def main(flags: argparse.Namespace, extra: list[str]) -> None:
    port = free_port()
    url, address = f"http://127.0.0.1:{port}", ["--host", "127.0.0.1", "--port", str(port)]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", flags.model, "--load-format", "dummy"]
    with subprocess.Popen([*command, *address, *extra], env=environment(plug_in=True)) as server:
        try:
            wait_for(server, url)
            begun = time.perf_counter()
            with ThreadPoolExecutor(flags.concurrency) as pool:
                tokens = sum(pool.map(lambda seed: complete(url, seed), range(flags.requests)))
            seconds = time.perf_counter() - begun
            asked = f"{flags.requests} completions, {flags.concurrency} at a time"
            print(f"answered {asked}: {tokens} tokens in {seconds:.1f} s")
        finally:
            server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to the server.")
    parser.add_argument("model", type=Path, help="a folder from cut.py")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--concurrency", type=int, default=32)
    main(*parser.parse_known_args())
