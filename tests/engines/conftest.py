"""Real vLLM engines on the GPU, each in a process of its own and on loopback."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from loopback import environment

HERE = Path(__file__).resolve().parent
SECONDS = 600


@pytest.fixture(scope="session")
def engines():
    """Runs a script of this folder once for each engine, side by side. Returns what each has saved.

    The plug-in is on in the one named `tilehone`.
    """

    def run(script, folder, *engines):
        running = {}
        try:
            for name in engines:
                env, log = environment(name == "tilehone"), folder / f"{name}.log"
                paths = [str(HERE.parent.parent / "benchmarks/engines"), env.get("PYTHONPATH")]
                env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
                with log.open("w") as file:
                    command = [sys.executable, HERE / script, folder, name]
                    running[log] = subprocess.Popen(command, env=env, stdout=file, stderr=file)
            deadline = time.monotonic() + SECONDS
            while not all(process.poll() == 0 for process in running.values()):
                for log, process in running.items():
                    assert not process.poll(), f"{log}:\n{log.read_text()[-4000:]}"
                assert time.monotonic() < deadline, f"an engine hangs; its log is in {folder}"
                time.sleep(0.2)
        finally:
            for process in running.values():
                process.kill()
        return {name: torch.load(folder / f"{name}.pt", map_location="cpu") for name in engines}

    return run
