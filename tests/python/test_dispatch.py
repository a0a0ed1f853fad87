import pytest

import tilehone
from plain_torch import Experts, Linear, tokens

NO_CALLS = {"exact": 0, "padded": 0, "nearest": 0, "borrowed": 0, "default": 0}
CALLER = """
import sys, tilehone
from plain_torch import Experts, Linear, tokens
layer, experts = Linear(sys.argv[1]), Experts(sys.argv[1])
for m in (3, 3, 0, 5):
    tilehone.linear(tokens(sys.argv[1], m, 384), layer.packed)
x, gains, ids = experts.inputs(2)
tilehone.moe(x, experts.packed, gains, ids)
"""


def test_recorded_problems_can_be_tuned_and_then_run_in_strict_mode(device, settings, python, tmp_path):
    layer = Linear(device)

    def call(m):
        x = tokens(device, m, 384)
        layer.check(tilehone.linear(x, layer.packed), x)

    settings(TILEHONE_STRICT=1, TILEHONE_RECORD=tmp_path / "shapes")
    with pytest.raises(tilehone.UntunedError, match="M=8 N=256 K=384 is not tuned"):
        call(8)
    assert tilehone.stats() == NO_CALLS
    tuned = python("-m", "tilehone", "tune", "--device", device, "-i", "shapes", "-o", "tables/", cwd=tmp_path)
    assert tuned.returncode == 0, tuned.stderr

    settings(TILEHONE_TABLES=tmp_path / "tables")
    for m in (8, 8, 3, 0):
        call(m)
    assert tilehone.stats() == {**NO_CALLS, "exact": 2, "padded": 1}
    settings(TILEHONE_STRICT=0)
    call(9)
    assert tilehone.stats() == {**NO_CALLS, "nearest": 1}


def test_each_call_is_counted_until_a_reset(device):
    experts = Experts(device)
    x, gains, ids = experts.inputs(2)
    tilehone.reset_stats()
    for _ in range(3):
        tilehone.moe(x, experts.packed, gains, ids)
    assert tilehone.stats() == {**NO_CALLS, "default": 3}


def test_each_untuned_problem_is_logged_once_in_a_line_that_shapes_reads(device, python, tmp_path):
    log = python("-c", CALLER, device, TILEHONE_RECORD=tmp_path / "recorded").stderr
    assert log.count("[tilehone] untuned step=default ") == 3, log
    (tmp_path / "log").write_text(log)
    read = python("-m", "tilehone", "shapes", "--from-log", "log", "-o", "read", cwd=tmp_path)
    assert read.returncode == 0, read.stderr

    def lines(folder):
        return {line for path in (tmp_path / folder).glob("*.csv") for line in path.read_text().splitlines()}

    assert {"3,256,384", "5,256,384"} < lines("recorded")
    assert {line.partition(",")[2] for line in lines("read")} == {line.partition(",")[2] for line in lines("recorded")}


def test_a_missing_tables_folder_is_an_error(device, settings, tmp_path):
    Linear(device)
    with pytest.raises(ValueError, match="absent"):
        settings(TILEHONE_TABLES=tmp_path / "absent")


def test_the_command_runs_without_importing_torch(python):
    done = python("-X", "importtime", "-m", "tilehone", "--version")
    assert done.stdout == f"tilehone {tilehone.__version__}\n"
    assert "torch" not in done.stderr
    assert python("-m", "tilehone", "no-such-command").returncode == 2


def test_operators_load_on_first_use_if_torch_was_not_imported_first(python):
    done = python("-c", "import tilehone; from tilehone import *; print(linear.__name__, moe is tilehone.moe)")
    assert done.stdout == "linear True\n", done.stderr
