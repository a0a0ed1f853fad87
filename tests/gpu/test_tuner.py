"""The tuner on a GPU.

TILEHONE_BIN and TILEHONE_FAULTS_BIN name the command, and a build of it with `--features faults`. Both default to the
debug build that `scripts/test` makes. Nothing here needs the Python package, so `--noconftest` works too.
"""

import csv
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DEBUG_BUILD = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug" / "tilehone"
MOE_LIST = """\
token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1,doweight_stage1
4,512,256,17,3,ActivationType.Silu,torch.bfloat16,torch.float8_e4m3fn,torch.float8_e4m3fn,QuantType.per_1x128,1,0
"""


def tilehone(folder, line, binary="TILEHONE_BIN", status=0, **variables):
    command = [Path(os.environ.get(binary, DEBUG_BUILD)).resolve(), *line.split()]
    env = os.environ | {name: str(value) for name, value in variables.items()}
    ran = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert ran.returncode == status, ran.stdout + ran.stderr
    return ran


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder whose `tables` were tuned among candidates that fault and that are wrong."""
    folder = tmp_path_factory.mktemp("tuner")
    (folder / "untuned_gemm.csv").write_text("M,N,K\n4,1024,1024\n")
    (folder / "untuned_fmoe.csv").write_text(MOE_LIST)
    line = "tune -i . -o tables/ -o2 journal.csv --device cuda:0 --libtype wgmma,mma"
    tilehone(folder, line, "TILEHONE_FAULTS_BIN", TILEHONE_FAULTS="illegal,zeros")
    return folder


def test_an_illegal_access_does_not_end_the_run(tuned):
    for op in ("gemm", "moe"):
        trials = [row for row in rows(tuned / "journal.csv") if row["op"] == op]
        faulty = {row["kernel"].split("_faulty_")[-1]: row for row in trials if "_faulty_" in row["kernel"]}
        assert {name: row["status"] for name, row in faulty.items()} == {"illegal": "fault", "zeros": "wrong"}
        assert "illegal" in faulty["illegal"]["detail"].lower()
        (winner,) = (row for row in trials if row["status"] == "winner")
        assert "_faulty_" not in winner["kernel"]
        assert winner["card"] and winner["driver"].startswith("CUDA") and winner["compiler"].startswith("NVRTC")


def test_a_warmed_cache_serves_with_nvrtc_hidden(tuned, tmp_path):
    verify = "verify tables --device cuda:0"
    cold = tilehone(tuned, verify, status=1, TILEHONE_CACHE=tmp_path, TILEHONE_NVRTC="none")
    assert "is not in the kernel cache" in cold.stdout

    tilehone(tuned, "warm tables", TILEHONE_CACHE=tmp_path, CUDA_VISIBLE_DEVICES="")
    warm = tilehone(tuned, verify, TILEHONE_CACHE=tmp_path, TILEHONE_NVRTC="none")
    count = sum(len(rows(table)) for table in (tuned / "tables").rglob("*.csv"))
    assert warm.stdout.endswith(f"{count}/{count} OK, 0 mismatches, 0 errors\n")
