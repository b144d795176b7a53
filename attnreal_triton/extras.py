"""Importing what an optional extra provides."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needed(extra: str) -> Iterator[None]:
    """Around imports: if one fails, say which extra has it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed; it comes with the '{extra}' extra: "
            f"run `pip install '.[{extra}]'` in a clone of attnreal-triton",
            name=error.name,
        ) from error
