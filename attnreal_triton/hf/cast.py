"""The methods that act in one call, and what they ask of the model together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..methods.method import Method, Rule, UnsupportedError, leads, overrides


class Cast(NamedTuple):
    methods: tuple[Method, ...]
    leader: Method | None
    rules: list[Rule]  # for each layer of the main branch
    early_layers: tuple[int, ...] = ()
    idle: tuple[Method, ...] = ()  # whose one-row forms, which change nothing, took their places

    @staticmethod
    def of(methods: Sequence[Method], layers: int, one_row: bool = False) -> Cast:
        for method in methods:
            _check(method)
        given, plain = methods, [Rule()] * layers
        if one_row or sum(map(leads, methods)) > 1:
            methods = [method.one_row() for method in methods]
        leaders = [method for method in methods if leads(method)]
        leader = next(iter(leaders), None)
        if len(leaders) > 1:
            raise UnsupportedError(
                "only one method at a time can have a second branch, early layers or a search"
            )
        early_layers = () if leader is None else tuple(leader.early_layers(layers))
        if not all(0 <= layer < layers for layer in early_layers):
            raise ValueError(f"early layers must be from 0 to {layers - 1}, not {early_layers}")
        idle = tuple(
            old
            for old, new in zip(given, methods, strict=True)
            if new is not old
            and not overrides(new, "choose", "guard")
            and not any(rule.acts for rule in new.rules(plain))
        )
        return Cast(tuple(methods), leader, with_rules(methods, plain), early_layers, idle)

    @property
    def has_stock_row(self) -> bool:
        return not any(rule.acts for rule in self.rules)

    @property
    def searcher(self) -> Method | None:
        return self.leader if self.leader and overrides(self.leader, "search") else None

    @property
    def choosers(self) -> list[Method]:
        """Those that `choose`. A method that would lead does so only where it does lead."""
        acting = (one for one in self.methods if one is self.leader or not leads(one))
        return [method for method in acting if overrides(method, "choose")]

    def unled(self) -> Cast:
        return self._replace(leader=None, early_layers=())


def with_rules(methods: Sequence[Method], rules: list[Rule]) -> list[Rule]:
    for method in methods:
        rules = method.rules(rules)
    return rules


def _check(method: Method) -> None:
    if not isinstance(method, Method):
        raise TypeError(f"{method!r} is not a method; pass one such as AttnReal(alpha=0.9)")
    if sum(overrides(method, part) for part in ("second_branch", "early_layers", "search")) > 1:
        raise TypeError(
            f"{type(method).__name__} may have one of second_branch, early_layers and search"
        )
    acts = overrides(method, "rules", "combine", "choose", "guard", "search")
    if not acts:
        raise TypeError(
            f"{type(method).__name__} would change nothing: override rules, combine, choose, "
            "guard or search"
        )
