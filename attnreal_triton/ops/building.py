"""Telling a kernel that cannot be built from a call that is wrong."""

from collections.abc import Iterator
from contextlib import contextmanager


class BuildError(RuntimeError):
    """A kernel cannot be compiled or loaded on this machine."""


@contextmanager
def building() -> Iterator[None]:
    """Compilers fail in many ways: a missing package, tool or permission, or an old processor."""
    try:
        yield
    except Exception as error:
        raise BuildError(f"{type(error).__name__}: {error}") from error
