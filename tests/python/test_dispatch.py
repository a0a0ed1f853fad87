from dataclasses import replace

import pytest
import torch

import tilehone
from plain_torch import Experts, Linear, tokens

NO_CALLS = {"exact": 0, "padded": 0, "nearest": 0, "borrowed": 0, "default": 0}
CALLER = """
import sys, tilehone
from plain_torch import Experts, Linear, tokens
layer, experts = Linear(sys.argv[1]), Experts(sys.argv[1])
for m in (3, 3, 0, 4, 37, 38, 33, 64):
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


def test_strict_mode_lets_optional_layers_pass_with_no_row(device, settings):
    layer, experts = Linear(device), Experts(device)
    (x, *routing), counts = experts.inputs(4), torch.ones(4, dtype=torch.int32, device=device)
    settings(TILEHONE_STRICT=1)
    for packed, call in [
        (layer.packed, lambda packed: tilehone.linear(tokens(device, 4, 384), packed)),
        (experts.packed, lambda packed: tilehone.moe(x, packed, *routing)),
        (experts.packed, lambda packed: tilehone.masked_moe(x[:, None], packed, counts)),
    ]:
        call(replace(packed, optional=True))
        with pytest.raises(tilehone.UntunedError):
            call(packed)
    assert tilehone.stats() == {**NO_CALLS, "default": 3}


def test_each_call_is_counted_until_a_reset(device):
    experts = Experts(device)
    x, gains, ids = experts.inputs(2)
    tilehone.reset_stats()
    for _ in range(3):
        tilehone.moe(x, experts.packed, gains, ids)
    assert tilehone.stats() == {**NO_CALLS, "default": 3}


def test_a_miss_is_one_short_line_for_each_range_and_tuning_the_log_ends_the_misses(device, python, tmp_path):
    log = python("-c", CALLER, device, TILEHONE_RECORD=tmp_path / "recorded").stderr
    assert log.count("[tilehone] untuned step=default ") == 3 and ";" not in log, log
    assert " M=37 N=256 K=384 kernel=" in log
    (tmp_path / "log").write_text(log)
    for command in ("shapes --from-log log -o read", f"tune --device {device} -i read -o tables/"):
        done = python("-m", "tilehone", *command.split(), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    strict = python("-c", CALLER, device, TILEHONE_TABLES=tmp_path / "tables", TILEHONE_STRICT=1)
    assert strict.returncode == 0 and "untuned" not in strict.stderr, strict.stderr

    def lines(folder):
        return {line for path in (tmp_path / folder).glob("*.csv") for line in path.read_text().splitlines()}

    assert {"4,256,384", "64,256,384"} < lines("recorded") == lines("read")


def test_the_nearest_key_is_said_at_the_debug_level(device, python):
    log = python("-c", CALLER, device, TILEHONE_LOG="debug").stderr.splitlines()
    assert any("M=38 N=256 K=384" in line and "the nearest key is" in line for line in log), log
    assert not any("untuned" in line and "nearest key" in line for line in log), log


def test_the_released_form_of_a_miss_is_still_read(python, tmp_path):
    fields = "[tilehone] untuned step=default gfx=sm90_h100 cu_num=132 family=a8w8_blockscale_tuned_gemm"
    old, new = "M=3 N=512 K=128 kernel=NAME; the nearest key is M=2", "M=37 N=512 K=128 kernel=NAME tune_at=64"
    (tmp_path / "log").write_text(f"{fields} {old}\n{fields} {new}\n")
    python("-m", "tilehone", "shapes", "--from-log", "log", "-o", "read", cwd=tmp_path)
    assert (tmp_path / "read/a8w8_blockscale_untuned_gemm.csv").read_text() == "M,N,K\n3,512,128\n64,512,128\n"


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
