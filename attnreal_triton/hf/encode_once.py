"""Encoding a batch of pictures once, however many times it is asked about."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from .vision import is_tapped, towers_of


@contextmanager
def encode_once(model: Any) -> Iterator[Callable[[], float]]:
    """While this lasts, the vision tower gives its first output again for the same input.

    Yields a function that gives the seconds spent on those first outputs.
    """
    with ExitStack() as undo:
        for tower in towers_of(model):
            if not isinstance(tower.forward, _Remembering):
                if "forward" in vars(tower):  # accelerate's, where the tower is offloaded
                    undo.callback(setattr, tower, "forward", tower.forward)
                else:
                    undo.callback(delattr, tower, "forward")
                tower.forward = _Remembering(tower)
        yield lambda: sum(tower.forward.seconds for tower in towers_of(model))


class _Remembering:
    def __init__(self, tower: Any) -> None:
        self.tower, self.__wrapped__ = tower, tower.forward
        self.given: Any = None
        self.output: Any = None
        self.seconds = 0.0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs, *kwargs.values()]
        if self.given is not None and not is_tapped(self.tower) and _are_equal(given, self.given):
            return copy.copy(self.output)  # models write their projection into it
        began = time.perf_counter()
        output = self.__wrapped__(*args, **kwargs)
        if self.given is None:
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            self.seconds = time.perf_counter() - began
            self.given, self.output = given, copy.copy(output)
        return output


def _are_equal(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(
        type(one) is type(other)
        and (torch.equal(one, other) if isinstance(one, Tensor) else one == other)
        for one, other in zip(first, second, strict=True)
    )
