"""The methods that act in one call, and what they ask of the model together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .method import Method, Rule, TwoBranchMethod, UnsupportedError


class Cast(NamedTuple):
    methods: tuple[Method, ...]
    two_branch: TwoBranchMethod | None
    rules: list[Rule]  # for each layer of the main branch
    second_rules: list[Rule]
    has_idle_stand_in: bool  # a one-row form that changes nothing took a method's place

    @staticmethod
    def of(methods: Sequence[Method], layers: int, one_row: bool = False) -> Cast:
        for method in methods:
            if not isinstance(method, Method):
                raise TypeError(f"{method!r} is not a method; pass one such as AttnReal(alpha=0.9)")
        given, plain = methods, [Rule()] * layers
        if one_row or len(_branching(methods)) > 1:
            methods = in_one_row(methods)
        if len(_branching(methods)) > 1:
            raise UnsupportedError("only one method at a time can have a second branch")
        two_branch, rules = next(iter(_branching(methods)), None), plain
        for method in methods:
            rules = method.rules(rules)
        second_rules = rules if two_branch is None else two_branch.second_rules(rules)
        stand_ins = [new for old, new in zip(given, methods, strict=True) if new is not old]
        is_idle = any(not any(rule.acts for rule in one.rules(plain)) for one in stand_ins)
        return Cast(tuple(methods), two_branch, rules, second_rules, is_idle)

    @property
    def has_stock_row(self) -> bool:
        return not any(rule.acts for rule in self.rules)


def in_one_row(methods: Sequence[Method]) -> list[Method]:
    """Each method that has a form with no second branch, in that form."""
    return [
        method.one_row() if isinstance(method, TwoBranchMethod) else method for method in methods
    ]


def _branching(methods: Sequence[Method]) -> list[TwoBranchMethod]:
    return [method for method in methods if isinstance(method, TwoBranchMethod)]
