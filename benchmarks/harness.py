"""What the two races share: their flags, parallel compilation, and results that survive a failing row."""

import argparse
import contextlib
import csv
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tilehone

OURS = "tilehone"
_failures: list[str] = []
_start = time.monotonic()


def parser(description: str | None, contestants: Iterable[str]) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("out", type=Path, nargs="?", help="the CSV file to write")
    add_choice(flags, "--contestants", contestants)
    flags.add_argument("--tokens", type=lambda text: [*map(int, text.split(","))], help="such as 1,64 (default: all)")
    flags.add_argument("--others", action="store_true", help="race other models' sizes, which no shipped table has")
    caches = flags.add_mutually_exclusive_group()
    caches.add_argument("--compile-only", action="store_true", help="fill the JIT caches on all cores, and stop")
    caches.add_argument("--warm", action="store_true", help="the JIT caches are full: skip that step")
    return flags


def add_choice(flags: argparse.ArgumentParser, flag: str, choices: Iterable[str]) -> None:
    known = list(choices)

    def parse(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"`{min(unknown)}` is not one of {','.join(known)}")
        return text.split(",")

    flags.add_argument(flag, type=parse, default=known, metavar="A,B", help=f"default: {','.join(known)}")


def parse(flags: argparse.ArgumentParser) -> argparse.Namespace:
    arguments = flags.parse_args()
    if arguments.out is None and not arguments.compile_only:
        flags.error("name the CSV file to write")
    return arguments


def chosen(flags: argparse.ArgumentParser, flag: str, wanted: Sequence[str], offered: Iterable[str]) -> list[str]:
    """Those of `wanted` that this race has. `--others` decides which it has."""
    offered = list(offered)
    names = [name for name in wanted if name in offered]
    if not names:
        flags.error(f"this race has none of those {flag}, but {','.join(offered)}; --others picks the other set")
    return names


def progress(message: str) -> None:
    print(f"[{time.monotonic() - _start:5.1f} s] {message}", flush=True)


def fail(message: str) -> None:
    _failures.append(message)
    progress(f"FAILED {message}")


@contextlib.contextmanager
def surviving(what: str) -> Iterator[None]:
    """Reports an error and carries on, so that one bad row does not cost the whole run."""
    try:
        yield
    except Exception as error:
        if len(_failures) < 3:
            traceback.print_exc()
        fail(f"{what}: {str(error).partition(chr(10))[0]}")


def finish() -> None:
    progress(f"tilehone's calls by lookup step: {tilehone.stats()}")
    sys.exit(f"{len(_failures)} failures, the first: {_failures[0]}" if _failures else 0)


def compile_in_parallel(work: Callable[..., None], jobs: Sequence[tuple[Any, ...]], processes: int) -> None:
    """Calls `work(contestant, ...)` for each job: in processes for the peers, and in threads for tilehone."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(max(1, processes), context) as peers, ThreadPoolExecutor() as ours:
        futures: list[Future[None]] = [(ours if job[0] == OURS else peers).submit(work, *job) for job in jobs]
        for job, future in zip(jobs, futures, strict=True):
            with surviving(f"compiling {job[:3]}"):
                future.result()
    progress("compiled")


class Table:
    """A CSV file whose rows are on disk as soon as they are added."""

    def __init__(self, path: Path, header: Sequence[str]) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        self.add(header)

    def add(self, row: Sequence[object]) -> None:
        with self._path.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow(row)


def step_of(call: Callable[[], object]) -> str:
    """The lookup step that serves a call of tilehone's."""
    before = tilehone.stats()
    call()
    return next((step for step, calls in tilehone.stats().items() if calls > before[step]), "")
