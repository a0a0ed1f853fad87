"""The open devices, and their counts."""

import sys
import threading

from . import _native

_open: dict[int, _native.Device] = {}
_lock = threading.Lock()


def find_pip_libraries() -> None:
    _native.search_beside([folder for folder in sys.path if isinstance(folder, str) and folder])


def device(ordinal: int) -> _native.Device:
    """The GPU with this ordinal, or the CPU for -1. The first call reads the tables and the environment."""
    try:
        return _open[ordinal]
    except KeyError:
        pass
    with _lock:
        if ordinal not in _open:
            find_pip_libraries()
            _open[ordinal] = _native.Device(ordinal)
        return _open[ordinal]


def stats() -> dict[str, int]:
    """Calls per lookup step, over all devices.

    `exact` and `padded` calls ran a tuned kernel; `nearest`, `borrowed` and `default` ones did not.
    A call that a CUDA graph replays counts once, at its capture.
    """
    totals = dict.fromkeys(_native.STEPS, 0)
    with _lock:
        for opened in _open.values():
            for step, calls in opened.stats():
                totals[step] += calls
    return totals


def reset_stats() -> None:
    """Sets the counts of `stats` back to zero."""
    with _lock:
        for opened in _open.values():
            opened.reset_stats()


def reload() -> None:
    """Reads the tables, `TILEHONE_STRICT` and `TILEHONE_RECORD` again, and sets the counts of `stats` back to zero.

    Packed weights stay valid. A CUDA graph keeps the kernels that it captured.
    """
    with _lock:
        _open.update({ordinal: opened.reloaded() for ordinal, opened in _open.items()})
