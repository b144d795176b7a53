"""What a server does by default, and what one request may ask for in its place."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..methods import catalogue
from ..methods.anchored import Anchored
from ..methods.attnreal import AttnReal
from ..methods.loop_guard import LoopGuard
from ..methods.method import Method, UnsupportedError
from ..ops import checks

PREFIX = "attnreal"
ALPHA, THRESHOLD, OFF = REQUEST_SETTINGS = tuple(
    f"{PREFIX}_{name}" for name in ("alpha", "threshold", "off")
)


class Choice(NamedTuple):
    """What one request gets. It travels between processes as a list."""

    alpha: float = 1.0
    threshold: float = 1.0
    in_all_layers: bool = False  # and not only in the server's
    is_guarded: bool = False

    @property
    def reallocates(self) -> bool:
        return self.alpha != 1


class Service(NamedTuple):
    default: Choice
    layers: tuple[int, ...] | None  # in which a request's own alpha acts
    guard: LoopGuard | None
    is_stand_in: bool  # the default is the one-row form of a method with two

    @staticmethod
    def of(methods: Sequence[Method]) -> Service:
        for method in methods:
            if not isinstance(method, Method):
                raise TypeError(f"{method!r} is not a method; pass one such as AttnReal(alpha=0.9)")
            if type(method) not in (AttnReal, Anchored, LoopGuard):
                raise UnsupportedError(
                    f"{type(method).__name__} cannot run in vLLM, which gives a request one row "
                    "and no search; serve AttnReal and LoopGuard, or use `apply`"
                )
        guards = [method for method in methods if isinstance(method, LoopGuard)]
        rules = [method for method in methods if not isinstance(method, LoopGuard)]
        if len(guards) > 1 or len(rules) > 1:
            raise UnsupportedError("vLLM takes one AttnReal or Anchored, and one LoopGuard")
        given: Any = rules[0] if rules else AttnReal(1.0)
        rule = given.one_row()
        if not (isinstance(rule.alpha, float) and isinstance(rule.threshold, float)):
            raise UnsupportedError(
                f"a server has one default alpha and threshold; give each request its {ALPHA}"
            )
        default = Choice(rule.alpha, rule.threshold, rule.layers != given.layers, bool(guards))
        return Service(default, given.layers, next(iter(guards), None), rule is not given)

    def choice(self, extra_args: Mapping[str, Any] | None) -> Choice:
        """Raises ValueError with the name of a bad setting. Other plug-ins' are left alone."""
        given = {
            name: value
            for name, value in (extra_args or {}).items()
            if str(name).casefold().startswith(PREFIX)
        }
        if unknown := given.keys() - REQUEST_SETTINGS:
            raise ValueError(
                f"unknown setting {min(unknown)[:80]!r}; a request takes "
                f"{', '.join(REQUEST_SETTINGS)}"
            )
        is_off = given.pop(OFF, False)
        if is_off not in (False, True):  # the server turns JSON's booleans into 0 and 1
            raise ValueError(f"{OFF} must be true or false, not {is_off!r:.80}")
        if is_off and given:
            raise ValueError(f"{OFF} cannot go with {min(given)}")
        if is_off:
            return Choice()
        threshold = _number(THRESHOLD, given.get(THRESHOLD, self.default.threshold))
        if ALPHA in given:
            return Choice(_number(ALPHA, given[ALPHA]), threshold)
        if THRESHOLD in given and not self.default.reallocates:
            raise ValueError(f"{THRESHOLD} needs {ALPHA}, since this server's default alpha is 1")
        return self.default._replace(threshold=threshold)

    def announcement(self) -> str:
        alpha, threshold, in_all_layers, _ = self.default
        layers = "all layers" if self.layers is None else f"layers {list(self.layers)}"
        guard = json.dumps(catalogue.describe([self.guard])[0]) if self.guard else "no guard"
        text = (
            f"AttnReal is on. The default is alpha {alpha:g} and threshold {threshold:g} in "
            f"{'all layers' if in_all_layers else layers}, with {guard}. A request's {ALPHA} acts "
            f"in {layers}."
        )
        if self.is_stand_in:
            text += " vLLM gives a request one row, so the default is Anchored's one-row form."
        if not self.default.reallocates:
            text += " At alpha 1 attention is unchanged, and hallucination is not lowered."
        return text


def _number(name: str, value: Any) -> float:
    try:
        return min(checks.setting(name.removeprefix(f"{PREFIX}_"), value), checks.LARGEST)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name}: {error}") from error
