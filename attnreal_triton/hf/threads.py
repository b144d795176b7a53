"""A handle's state across threads. A deep copy of it starts afresh."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .run import Run


class PerThread(threading.local):
    """Each thread has its own run. Unlike a ContextVar, torch.compile can read this."""

    def __init__(self) -> None:
        self.run: Run | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PerThread, ()


class UnderWay:
    """The threads that are inside `generate`."""

    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._changed = threading.Condition()

    def __reduce__(self) -> tuple[Any, ...]:
        return UnderWay, ()

    def __enter__(self) -> None:
        with self._changed:
            self._threads.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._threads.discard(threading.get_ident())
            self._changed.notify_all()

    @contextmanager
    def over(self) -> Iterator[None]:
        """Wait for the other threads' calls to end, and let no new one begin."""
        with self._changed:
            self._changed.wait_for(lambda: self._threads <= {threading.get_ident()})
            yield
