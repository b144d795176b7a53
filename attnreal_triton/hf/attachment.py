"""Who is using a model's patches: the applied handle, and calls that outlast theirs.

Streaming starts a thread inside `with apply(...)`, and reads it outside. That thread gets the
method, whether it is already generating when the block ends or has yet to begin.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import refusals
from .anatomy import Anatomy
from .forward import Forward
from .patches import Patches, Replaced

_NAME = "_attnreal_attachment"
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
_changed = threading.Condition()  # guards every attachment


class _Threads:
    """A copy of a model starts with none."""

    def __init__(self) -> None:
        self.brief_user: threading.Thread | None = None  # it applied the handle for one call
        self.generating: set[threading.Thread] = set()
        self.known: set[threading.Thread] = set()  # older than the handle, or seen generating
        self.late: dict[threading.Thread, Any] = {}  # started under a handle that is now removed

    def __reduce__(self) -> tuple[Any, ...]:
        return _Threads, ()


class Attachment:
    @staticmethod
    def of(parts: Anatomy) -> Attachment:
        with _changed:
            found: Attachment | None = vars(parts.model).get(_NAME)
            return found or Attachment(parts)

    def __init__(self, parts: Anatomy) -> None:
        self.model, self.patches, self.threads = parts.model, Patches(parts, self), _Threads()
        self.generate = Replaced(parts.model, "generate")
        self.can_generate = hasattr(parts.generator, "generate")
        self.handle: Any = None

    @staticmethod
    def apply(parts: Anatomy, handle: Any, is_brief: bool) -> None:
        """A brief handle serves one call of this thread. Such handles take turns."""
        me = threading.current_thread()

        def is_free() -> bool:
            own = Attachment.of(parts)
            return own.handle is None or own.threads.brief_user in (None, me)

        with _changed:
            _changed.wait_for(lambda: not is_brief or is_free())
            own = Attachment.of(parts)
            if own.handle is not None:
                raise refusals.already_applied()
            own.patches.install()
            own.threads.late.pop(me, None)
            own.handle, own.threads.brief_user = handle, me if is_brief else None
            own.threads.known = set() if is_brief else set(threading.enumerate())
            own._settle()

    def remove(self, handle: Any) -> None:
        threads = self.threads
        with _changed:
            if self.handle is handle:
                if threads.known:  # a copy or a brief handle started none
                    started = (one for one in threading.enumerate() if one not in threads.known)
                    threads.late.update({one: handle for one in started if _may_generate(one)})
                self.handle, threads.known = None, set()
                self._settle()

    @staticmethod
    @contextmanager
    def generating(parts: Anatomy, handle: Any) -> Iterator[Any]:
        """Keep the patches on for this thread's call. Gives the handle that the thread is under."""
        me = threading.current_thread()
        with _changed:
            own = Attachment.of(parts)
            threads = own.threads
            own.patches.install()
            threads.generating.add(me)
            threads.known |= {me} if threads.known else set()
            earlier = threads.late.pop(me, None)
            handle = earlier if earlier is not None and handle is own.handle else handle
            own._settle()
        try:
            yield handle
        finally:
            with _changed:
                threads.generating.discard(me)
                own._settle()

    def waited_for_another(self, handle: Any) -> bool:
        """A brief handle is for its own thread. Others wait until it is gone."""
        with _changed:
            if self.handle is not handle or self.threads.brief_user in (
                None,
                threading.current_thread(),
            ):
                return False
            return bool(_changed.wait_for(lambda: self.handle is not handle))

    def is_applied(self) -> bool:
        if self.handle is None and not torch.compiler.is_compiling():
            with _changed:
                me = {threading.current_thread()}
                _changed.wait_for(lambda: self.handle or self.threads.generating <= me)
                self._settle()
        return self.handle is not None

    def plain_forward(self, layout: Any, first_input: Tensor) -> Forward:
        forward: Forward = self.handle.plain_forward(layout, first_input)
        return forward

    def generate_after_removal(self, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `generate` while a thread may still need the removed method."""
        handle = self.threads.late.get(threading.current_thread())
        if handle is None and self.patches.stage.thread.run is None and self.is_applied():
            handle = self.handle
        return (self.generate.stock if handle is None else handle.generate)(*args, **kwargs)

    def _settle(self) -> None:
        """Leave on the model just what is still needed."""
        _changed.notify_all()
        threads, attributes = self.threads, vars(self.model)
        threads.late = {one: own for one, own in threads.late.items() if one.is_alive()}
        if attributes.get(_NAME, self) is not self:
            return
        attributes.pop("attnreal", None)
        attributes[_NAME] = self
        if self.handle is not None:
            attributes["attnreal"] = self.handle
        elif not threads.generating:
            self.patches.remove()
        if self.handle is None and not threads.generating and not threads.late:
            self.generate.remove()
            del attributes[_NAME]
        elif self.can_generate:
            self.generate.set(self.handle.generate if self.handle else self.generate_after_removal)


def _may_generate(thread: threading.Thread) -> bool:
    """A pool's workers go on to other jobs, and daemons such as tqdm's monitor never generate."""
    work = getattr(thread, "_target", None)
    is_pooled = getattr(work, "__module__", None) in _POOLS
    is_service = thread.daemon and type(thread) is not threading.Thread
    return not (is_pooled or is_service or thread is threading.current_thread())
