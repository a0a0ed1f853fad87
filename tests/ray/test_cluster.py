"""`tilehone tune --ray`, on real Ray clusters that keep to loopback."""

import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from listeners import LOOPBACK_ADDRESSES, listening_addresses

ROOT = Path(__file__).resolve().parents[2]
DEBUG_BUILD = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug" / "tilehone"
BINARY = Path(os.environ.get("TILEHONE_BIN", DEBUG_BUILD)).resolve()


@pytest.fixture
def env():
    """Ray keeps a token in the home folder, and sockets, whose paths must be short, in its temporary one."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        ours = {"HOME": home, "RAY_TMPDIR": home, "TILEHONE_PYTHON": sys.executable, "TILEHONE_THREADS": "1"}
        yield {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | ours


def start(folder, env, address, shapes, *flags):
    (folder / "shapes.csv").write_text("M,N,K\n" + "".join(f"{m},{n},256\n" for m, n in shapes))
    command = [BINARY, "tune", "-i", "shapes.csv", "-o", "table.csv", "--ray", address, *flags]
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(tuner, status=0):
    stdout, stderr = tuner.communicate(timeout=600)
    assert tuner.returncode == status, stdout + stderr
    return stdout + stderr


def rows(folder):
    table = folder / "table.csv"
    return list(csv.DictReader(table.read_text().splitlines())) if table.exists() else []


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def processes(env):
    """The live processes that were started with this test's environment, as folders in /proc."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            text = (process / "environ").read_bytes() + (process / "cmdline").read_bytes()
        except OSError:
            continue
        if env["RAY_TMPDIR"].encode() in text:
            found.append(process)
    return found


def test_a_table_is_complete_although_one_of_two_nodes_is_killed_midway(tmp_path, env):
    shapes = [(m, n) for n in (128, 256, 384, 512) for m in range(1, 11)]
    script = [sys.executable, Path(__file__).with_name("two_nodes.py")]
    with subprocess.Popen(script, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        with start(tmp_path, env, address, shapes, "--device", "cpu") as tuner:
            wait_for(lambda: tuner.poll() is not None or sum(row["cu_num"] == "2" for row in rows(tmp_path)) >= 3)
            print(file=cluster.stdin, flush=True)
            assert cluster.stdout.readline() == "killed\n"
            assert 0 < len(rows(tmp_path)) < 40
            assert "40 shapes saved, 0 tuned already, 0 failed" in finish(tuner)

    assert sorted((int(row["M"]), int(row["N"])) for row in rows(tmp_path)) == sorted(shapes)
    assert {row["cu_num"] for row in rows(tmp_path)} == {"1", "2"}
    for threads in ("1", "2"):
        verify = [BINARY, "verify", "table.csv", "--device", "cpu"]
        subprocess.run(verify, cwd=tmp_path, env=env | {"TILEHONE_THREADS": threads}, check=True)


def test_a_local_cluster_listens_on_loopback_dies_with_the_tuner_and_is_resumed(tmp_path, env):
    shapes = [(m, 256) for m in range(1, 9)]
    with start(tmp_path, env, "local", shapes, "--device", "cpu") as tuner:
        wait_for(lambda: tuner.poll() is not None or rows(tmp_path))
        addresses = listening_addresses(processes(env))
        commands = b"".join((process / "cmdline").read_bytes() for process in processes(env) if process.exists())
        tuner.kill()
    assert addresses and addresses <= LOOPBACK_ADDRESSES
    # The API server is the part of Ray that asks metadata services and reports usage.
    assert b"gcs_server" in commands and b"dashboard/dashboard.py" not in commands
    wait_for(lambda: not processes(env))

    saved = len(rows(tmp_path))
    assert f"{saved} tuned already, 0 failed" in finish(start(tmp_path, env, "local", shapes, "--device", "cpu"))
    assert [int(row["M"]) for row in rows(tmp_path)] == list(range(1, 9))


def test_a_cluster_without_the_device_says_so(tmp_path, env):
    tuner = start(tmp_path, env | {"CUDA_VISIBLE_DEVICES": ""}, "local", [(1, 256)], "--device", "cuda")
    assert "the Ray cluster has no GPU" in finish(tuner, status=2)


def test_a_python_without_ray_says_how_to_get_it(tmp_path, env):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    bare = env | {"TILEHONE_PYTHON": str(tmp_path / "bare" / "bin" / "python"), "PYTHONPATH": ""}
    assert "pip install ray" in finish(start(tmp_path, bare, "local", [(1, 256)]), status=2)


# Stands in for `tilehone node`: each task names the GPUs that it sees, and lasts until both have started.
NODE = """
import json, os, pathlib, sys, time
seen = os.environ.get("CUDA_VISIBLE_DEVICES")
print(json.dumps({"Ready": seen}), flush=True)
if sys.stdin.readline():
    folder = pathlib.Path(__file__).with_name("started")
    (folder / str(os.getpid())).touch()
    while len(list(folder.iterdir())) < 2:
        time.sleep(0.05)
    print(json.dumps({"Done": seen}), flush=True)
"""


def test_each_task_sees_only_its_gpu_though_ray_is_told_not_to_hide_the_others(tmp_path, env):
    (tmp_path / "started").mkdir()
    (tmp_path / "node.py").write_text(NODE)
    env |= {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "3,5"}
    broker = (ROOT / "python/tilehone/_ray.py").read_text()
    command = [sys.executable, "-c", broker, "local", "cuda", "2", sys.executable, tmp_path / "node.py"]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print(json.dumps([{"jobs": [0]}, {"jobs": [1]}]), file=process.stdin, flush=True)
        events = (json.loads(line) for line in process.stdout if line.startswith('{"Done'))
        assert sorted(event["Done"] for event in itertools.islice(events, 2)) == ["3", "5"]
