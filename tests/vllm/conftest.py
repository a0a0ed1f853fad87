"""vLLM on CPU tensors, with no network, no usage statistics, and the plug-in loaded through its entry point."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import hopper  # noqa: F401
import pytest

os.environ["TILEHONE_VLLM"] = "1"


@pytest.fixture
def log():
    """The lines that the plug-in logs through vLLM's logger."""
    from vllm import logger

    for once in (logger._print_info_once, logger._print_warning_once):
        once.cache_clear()
    lines, ours = [], logging.getLogger("vllm.tilehone")

    # A handler would be lost when vLLM configures its logging.
    def keep(record):
        lines.append(record.getMessage())
        return True

    ours.addFilter(keep)
    yield lines
    ours.removeFilter(keep)


@pytest.fixture
def in_vllm():
    """Runs a program in a new process, which has not yet loaded any plug-in."""

    def run(program, **variables):
        env = os.environ | {name: str(value) for name, value in variables.items()}
        command = [sys.executable, "-c", program]
        return subprocess.run(command, env=env, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=600)

    return run
