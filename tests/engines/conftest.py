"""Real vLLM engines on the GPU, each in a process of its own and on loopback."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from loopback import environment

HERE = Path(__file__).resolve().parent
SECONDS = 600


@pytest.fixture(scope="session")
def engines():
    """Runs a script of this folder once for each setting of the plug-in, side by side. Returns its findings."""

    def run(script, folder, *settings):
        running = {}
        try:
            for plug_in in settings:
                env, log = environment(plug_in), folder / f"{'tilehone' if plug_in else 'stock'}.log"
                paths = [str(HERE.parent.parent / "benchmarks/engines"), env.get("PYTHONPATH")]
                env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
                with log.open("w") as file:
                    command = [sys.executable, HERE / script, folder]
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
        return json.loads((folder / "findings.json").read_text())

    return run
