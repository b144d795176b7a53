"""What a method may ask of a model. Importing this does not import transformers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from .branches import Branch
    from .request import Request

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]


class UnsupportedError(ValueError):
    """The method cannot act on this model, or in this decoding mode."""


class Rule(NamedTuple):
    """What attention does in one layer. A tensor holds one value per sequence."""

    alpha: float | Tensor = 1.0
    threshold: float | Tensor = 1.0
    visual_boost: float = 0.0

    @property
    def reallocates(self) -> bool:
        return isinstance(self.alpha, Tensor) or self.alpha != 1


class Method:
    """A method overrides the parts that it needs."""

    def rules(self, rules: list[Rule]) -> list[Rule]:
        """Change the rule of each decoder layer."""
        return rules

    def logits_processor(self, request: Request) -> LogitsProcessor | None:
        """Runs after generation's own bans and penalties, and before sampling."""
        return None

    def stopping_criterion(self, request: Request) -> Callable[..., Tensor] | None:
        """Tells, from the ids so far, which sequences are finished."""
        return None


class TwoBranchMethod(Method):
    """A method that decodes against a second view of the prompt."""

    plausibility: float

    def second_branch(self, request: Request) -> Branch:
        raise NotImplementedError

    def combine(self, main: Tensor, second: Tensor, step: int) -> Tensor:
        """The logits to decode from, given each branch's in float32. Steps count from 0."""
        raise NotImplementedError


def chosen_layers(layers: Iterable[int] | None, count: int) -> set[int]:
    """Layer numbers from 0, given ones that may count from the end; None means all."""
    if layers is None:
        return set(range(count))
    for layer in layers:
        if not -count <= layer < count:
            raise ValueError(f"layers holds {layer}, but the decoder's are 0 to {count - 1}")
    return {layer % count for layer in layers}
