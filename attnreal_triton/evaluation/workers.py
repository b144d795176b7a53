"""The processes of one launch, which share a run's folder through locks that die with them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock, Timeout

from .. import files

_LAUNCH_VARIABLES = ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")


class Worker(NamedTuple):
    rank: int = 0
    workers: int = 1

    @staticmethod
    def of_environment() -> Worker:
        """Under torchrun or accelerate launch."""
        given = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")
        if not all(map(str.isdecimal, given)) or int(given[0]) >= int(given[1]):
            raise ValueError("RANK={} does not fit WORLD_SIZE={}; unset them".format(*given))
        return Worker(*map(int, given))

    @contextmanager
    def joined(self, out: Path) -> Iterator[None]:
        """Raises if another launch is at work on `out`."""
        own, noted = FileLock(out / f".rank-{self.rank}"), out / ".launch"
        launch = [os.environ.get(name) for name in _LAUNCH_VARIABLES]
        with exclusive(out):
            busy = [path.name for path in out.glob(".rank-*") if _is_held(path)]
            if f".rank-{self.rank}" in busy or (busy and files.read_json(noted) != launch):
                raise FileExistsError(f"another launch is at work on {out}; wait, or stop it")
            files.write_json(noted, launch)
            own.acquire()
        try:
            yield
        finally:
            own.release()

    def judges(self, out: Path) -> bool:
        """Whether it must see that the run is complete: the first does, or any that it left."""
        with exclusive(out):
            return self.rank == 0 or not _is_held(out / ".rank-0")


def own_gpu() -> str | None:
    local = os.environ.get("LOCAL_RANK")
    if local is None or not torch.cuda.is_available():
        return None
    return f"cuda:{int(local) % torch.cuda.device_count()}"


def exclusive(out: Path) -> FileLock:
    return FileLock(out / ".lock")


@contextmanager
def claimed(path: Path, waits: bool) -> Iterator[bool]:
    """Yields whether this process got the lock."""
    lock = FileLock(path)
    try:
        lock.acquire(blocking=waits)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


def _is_held(path: Path) -> bool:
    with claimed(path, waits=False) as is_ours:
        return not is_ours
