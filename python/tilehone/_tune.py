"""Tuning from Python."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import _devices, _native

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class TuneSummary:
    """What `tune` did."""

    saved: int
    """How many shapes had rows saved."""
    unchanged: int
    """How many shapes were tuned, and kept the rows that they had."""
    present: int
    """How many shapes were passed over, since they had rows."""
    failures: list[str]
    """For each shape that got no row, its place in the list and the reason."""
    tables: list[Path]
    """The tables that were written."""


def tune(
    shapes: PathName | Sequence[PathName],
    table: PathName,
    *,
    device: object = None,
    retune: bool = False,
    fallback: bool = False,
    preshuffle: bool = False,
    libtypes: Sequence[str] | None = None,
) -> TuneSummary:
    """Finds the fastest correct kernel for each listed shape and saves it, as `tilehone tune -i SHAPES -o TABLE` does.

    Each path may be a file or a folder. Candidates run in worker processes, and rows are saved as they are found. To
    run on the new rows, list the table in `TILEHONE_TABLES` and call `reload`.

    Args:
        device: "cpu", "cuda", "cuda:N" or a torch device. The default is every GPU, or else the CPU.
        retune: Tunes shapes that have a row too. A row is replaced only if the gain is beyond noise.
        fallback: Gives GEMM shapes a fallback row, as MoE shapes always get.
        preshuffle: Takes the GEMM shapes to be of pre-shuffled weights.
        libtypes: The kernel libraries to choose among. The default is all of them.
    """
    lists = [shapes] if isinstance(shapes, str | os.PathLike) else list(shapes)
    _devices.find_pip_libraries()
    place = None if device is None else str(device)
    return TuneSummary(*_native.tune(launcher(), lists, table, place, retune, fallback, preshuffle, libtypes))


def launcher() -> list[str]:
    """The command line that starts the `tilehone` command. With `-m`, a user's file of that name would run instead."""
    home = str(Path(__file__).resolve().parent.parent)
    program = f"import sys; sys.path[:] = [*filter(None, sys.path), {home!r}]; import tilehone.__main__ as m; m.main()"
    return [sys.executable, "-c", program]
