import csv
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import tilehone

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/retune"
FIRST, SECOND = (f"model_configs/{model}_a8w8_blockscale_tuned_gemm.csv" for model in "ab")
ELSEWHERE = "sm80_a100,108,{},256,256,mma,0,1,3.0,mma_gemm_8x32_t8_split8,0.04,22.0,0.0"
HEADER = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio"


@pytest.fixture
def retune(tmp_path):
    command = tmp_path / "tilehone"
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tilehone "$@"\n')
    command.chmod(0o755)
    env = {**os.environ, "TILEHONE": str(command), "PYTHONPATH": str(Path(tilehone.__file__).parent.parent)}
    return lambda *arguments: subprocess.run(
        [SCRIPT, *arguments], env=env, cwd=tmp_path, capture_output=True, text=True, timeout=600
    )


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def own_rows(path):
    return [row for row in csv.DictReader(path.read_text().splitlines()) if row["gfx"] != "sm80_a100"]


def test_only_this_devices_rows_are_measured_anew_and_each_stays_in_its_table(retune, tmp_path):
    old, new, newer = (tmp_path / name for name in ("old tables", "new", "newer"))
    write(old / SECOND, HEADER, ELSEWHERE.format(1))
    write(old / FIRST.replace("tuned", "untuned"), "M,N,K", "1,256,256", "2,256,256")
    done = retune("new", "old tables")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [[row["M"] for row in own_rows(new / table)] for table in (FIRST, SECOND)] == [["2"], ["1"]]
    assert own_rows(old / SECOND) == []

    (row,) = own_rows(new / SECOND)
    write(new / SECOND, HEADER, ELSEWHERE.format(1), ",".join({**row, "us": "123456.0"}[c] for c in HEADER.split(",")))
    done = retune("newer/", "new/")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [(row["M"], row["us"] == "123456.0") for row in own_rows(newer / SECOND)] == [("1", False)]
    assert ELSEWHERE.format(1) in (newer / SECOND).read_text().splitlines()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], "name the folder"),
        (["good", "good"], "good exists"),
        (["out", "absent"], "absent is not a folder"),
        (["out", "broken"], "broken has errors"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(retune, tmp_path, arguments, reason):
    write(tmp_path / "good" / FIRST, HEADER, ELSEWHERE.format(1))
    write(tmp_path / "broken" / FIRST, HEADER, ELSEWHERE.format("one"))
    done = retune(*arguments)
    assert (done.returncode, reason in done.stderr, (tmp_path / "out").exists()) == (2, True, False), done.stderr
