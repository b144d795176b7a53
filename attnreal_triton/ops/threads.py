"""How many threads the CPU kernel may use."""

import os

import torch

_was_forked = False


def _note_fork() -> None:
    global _was_forked
    _was_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def available() -> int:
    """A forked child has its parent's OpenMP pool without the threads, and would wait for ever."""
    return 1 if _was_forked else torch.get_num_threads()
