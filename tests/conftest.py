import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilehone

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    """The CPU, or what TILEHONE_TEST_DEVICE names."""
    return torch.device(os.environ.get("TILEHONE_TEST_DEVICE", "cpu"))


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data."""
    folder = Path(os.environ.get("TILEHONE_SHARED", ROOT.parent / "shared"))
    if not (folder / "aiter").is_dir():
        pytest.skip(f"no outside data at {folder}; set TILEHONE_SHARED")
    return folder


@pytest.fixture
def settings(monkeypatch):
    """Sets environment variables for this test, and has tilehone read them."""

    def apply(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        tilehone.reload()

    yield apply
    monkeypatch.undo()
    tilehone.reload()


@pytest.fixture
def python():
    """Runs Python, with the package under test, in a new process."""

    def run(*arguments, cwd=None, **variables):
        path = os.pathsep.join([str(Path(tilehone.__file__).parent.parent), str(ROOT / "tests")])
        env = {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in variables.items()}}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=600)

    return run
