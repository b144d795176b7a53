"""What attention must know about the rows that the decoder is running."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layout import TokenLayout
from ..methods.method import Rule, UnsupportedError


class Scene(NamedTuple):
    layout: TokenLayout
    rules: list[Rule]
    knows_padding: bool = True  # the layout hides it
    is_second_view: bool = False  # some rows are a second branch
    changes: Tensor | None = None  # attention calls in a step, where the rules no longer tell

    def fixed(self, keys: int, rows: int) -> Scene:
        """With all that is particular to this call in tensors, so that a graph can serve others."""
        device = self.layout.snapshot().roles.device

        def as_tensors(rule: Rule) -> Rule:
            alpha, threshold = (
                torch.as_tensor(one, dtype=torch.float32, device=device).expand(rows).clone()
                for one in (rule.alpha, rule.threshold)
            )
            return rule._replace(alpha=alpha, threshold=threshold)

        has_image = self.layout.bounds.visual_end > 0
        changes = sum(self.is_second_view or (rule.acts and has_image) for rule in self.rules)
        return self._replace(
            layout=self.layout.fixed(keys),
            rules=_by_layer(as_tensors, self.rules),
            changes=torch.tensor(changes, device=device),
        )


def rules_for_rows(rules: list[Rule], index: Tensor, count: int, device: Any) -> list[Rule]:
    """Each row takes value `index[row]` of every per-sequence setting, which must have `count`."""

    def pick(name: str, setting: float | Tensor) -> float | Tensor:
        if not isinstance(setting, Tensor):
            return setting
        if len(setting) != count:
            raise ValueError(
                f"{name} has {len(setting)} values but the batch has {count} prompts; give one for "
                "each, or use sweep() to run one prompt under several settings"
            )
        return setting[index].to(device)

    def picked(rule: Rule) -> Rule:
        return rule._replace(
            alpha=pick("alpha", rule.alpha), threshold=pick("threshold", rule.threshold)
        )

    return _by_layer(picked, rules)


def rules_for_branches(main: list[Rule], second: list[Rule], is_second: Tensor) -> list[Rule]:
    """Each row under the rules of its own branch."""

    def either(own: float | Tensor, other: float | Tensor) -> float | Tensor:
        is_same = own is other or (
            not isinstance(own, Tensor) and not isinstance(other, Tensor) and own == other
        )
        return own if is_same else torch.where(is_second, other, own).float()

    def merged(own: Rule, other: Rule) -> Rule:
        if own.visual_boost != other.visual_boost:
            raise UnsupportedError("the branches of a layer must have one visual_boost")
        return own._replace(
            alpha=either(own.alpha, other.alpha), threshold=either(own.threshold, other.threshold)
        )

    return _by_layer(merged, main, second)


def _by_layer(change: Callable[..., Rule], *lists: list[Rule]) -> list[Rule]:
    """Layers with the same settings get one object, by which they know that they share a plan."""
    made: dict[tuple[Any, ...], Rule] = {}
    rules = []
    for given in zip(*lists, strict=True):
        kind = tuple(id(one) if isinstance(one, Tensor) else one for rule in given for one in rule)
        if kind not in made:
            made[kind] = change(*given)
        rules.append(made[kind])
    return rules
