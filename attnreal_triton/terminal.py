"""Printing text that came from users' files or from a model."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

# Control codes but for the tab and the newline, marks that reorder a line, and undecodable bytes.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: Any) -> str:
    """With whatever a terminal would act on spelled out."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def one_line(text: Any) -> str:
    return printable(" ".join(str(text).split()))


def show(text: Any = "", end: str = "\n") -> None:
    try:
        print(printable(text), end=end, flush=True)
    except BrokenPipeError:  # as after `| head`; the command may still have files to write
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def tell(text: Any) -> None:
    """A message, which stays out of what a pipe gets."""
    print(one_line(text), file=sys.stderr, flush=True)
