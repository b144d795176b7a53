"""Telling the decoder's hooks, for this thread, what the next passes are to do."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .anatomy import CACHE, Anatomy
from .cache import PromptCache
from .forward import Forward


class _PerThread(threading.local):
    """Unlike a ContextVar, torch.compile can read this. A copy of it starts afresh."""

    def __init__(self) -> None:
        self.run: Any = None  # the call of `generate` under way
        self.forward: Forward | None = None  # overrides that call's own

    def __reduce__(self) -> tuple[Any, ...]:
        return _PerThread, ()


class Stage:
    def __init__(self, parts: Anatomy) -> None:
        self.parts, self.thread = parts, _PerThread()
        generator = parts.generator
        accepted = inspect.signature(generator.forward).parameters
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._takes_positions = "position_ids" in accepted

    @contextmanager
    def running(self, forward: Forward) -> Iterator[None]:
        self.thread.forward = forward
        try:
            yield
        finally:
            self.thread.forward = None

    def new_cache(self, room: int | None = None) -> PromptCache:
        return PromptCache(self.parts.decoder.config, room, _keep_windows=False)

    def logits(self, forward: Forward, arguments: dict[str, Any], cache: Any, rows: int) -> Tensor:
        """Run the decoder on `arguments`.

        Going through the model with a stand-in token applies its head, whatever that does.
        """
        given = {**arguments, CACHE: cache, "use_cache": True}
        stand_in = torch.zeros((rows, 1), dtype=torch.long, device=self.parts.device)
        positions = {"position_ids": stand_in} if self._takes_positions else {}
        with self.running(forward._replace(edit=lambda *_: ((), given))):
            outputs = self.parts.generator(
                input_ids=stand_in, use_cache=False, **positions, **self._last_only
            )
        logits: Tensor = outputs.logits
        return logits
