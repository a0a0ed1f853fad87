"""`tilehone.tune`, and the workers that it and the command start."""

import sys

import pytest

import tilehone
from plain_torch import Linear, tokens

COMMAND = "import sys; sys.path.remove(''); from tilehone.__main__ import main; main()"


@pytest.fixture
def shapes(tmp_path):
    path = tmp_path / "shapes.csv"
    path.write_text("M,N,K\n2,256,384\n")
    return path


def test_a_tuned_shape_is_served_by_its_row_and_is_not_tuned_twice(tmp_path, shapes, settings, device):
    summary = tilehone.tune(shapes, f"{tmp_path}/tables/", device=device)
    table = tmp_path / "tables/a8w8_blockscale_tuned_gemm.csv"
    assert summary == tilehone.TuneSummary(saved=1, unchanged=0, present=0, failures=[], tables=[table])
    settings(TILEHONE_TABLES=table)
    tilehone.linear(tokens(device, 2, 384), Linear(device).packed)
    assert tilehone.stats()["exact"] == 1
    assert tilehone.tune([str(shapes)], table, device=device).present == 1


@pytest.mark.parametrize(
    ("options", "message"), [({"device": "tpu"}, "`tpu` is not a device"), ({"libtypes": ["ck"]}, "not a libtype")]
)
def test_a_wrong_option_is_named(tmp_path, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        tilehone.tune(shapes, tmp_path / "table.csv", **options)


def test_workers_run_no_file_of_the_current_folder(python, tmp_path, shapes):
    for name in ("tilehone", "signal", "threading", "ray"):
        (tmp_path / f"{name}.py").write_text("open('ran', 'w')")
    tune = ["-c", COMMAND, "tune", "-i", shapes, "-o", "table.csv", "--device", "cpu"]
    done = python(*tune, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    # The broker imports its modules and then gives up, since this Python sees no installed packages.
    (tmp_path / "bare").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    (tmp_path / "bare").chmod(0o755)
    done = python(*tune, "--all", "--ray", "local", cwd=tmp_path, TILEHONE_PYTHON=tmp_path / "bare")
    assert "pip install ray" in done.stderr
    assert not (tmp_path / "ran").exists()
