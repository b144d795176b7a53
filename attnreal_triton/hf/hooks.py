"""Forward hooks under fixed keys.

torch numbers each hook anew, and a compiled graph is only reused if the numbers are the same. So
with torch's own functions every `apply` would compile again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import Module

_FIRST, _LAST = -1, -2  # torch counts from 0


class Hook(NamedTuple):
    key: int
    tables: tuple[dict[int, Any], ...]

    def remove(self) -> None:
        for table in self.tables:
            del table[self.key]


def before(module: Module, hook: Callable[..., Any], is_first: bool = False) -> Hook:
    key = _FIRST if is_first else _LAST
    added = _add(key, hook, module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs)
    module._forward_pre_hooks.move_to_end(key, last=not is_first)  # type: ignore[attr-defined]
    return added


def after(module: Module, hook: Callable[..., Any]) -> Hook:
    """It runs after an exception too."""
    flags = (module._forward_hooks_with_kwargs, module._forward_hooks_always_called)
    return _add(_LAST, hook, module._forward_hooks, *flags)


def _add(key: int, hook: Callable[..., Any], hooks: dict[int, Any], *flags: dict[int, Any]) -> Hook:
    hooks[key] = hook
    for table in flags:
        table[key] = True
    return Hook(key, (hooks, *flags))
