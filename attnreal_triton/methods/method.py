"""What a method is, and the plain data that passes between it and an engine."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from torch import Tensor
from torch.nn.functional import pad

from ..reference import MASK_FLOOR
from .settings import Settings

if TYPE_CHECKING:
    from .request import Request
    from .search import Explorer, Hypothesis

Ending = Literal["itself", "limit", "guard"]
GOES_ON = -1  # a guard's verdict on an answer that it lets be
BEYOND = -1  # stands in for the token after an answer's last


class UnsupportedError(ValueError):
    """The method cannot act on this model, or in this decoding mode."""


class Rule(NamedTuple):
    """What attention does in one layer. A tensor holds one value per prompt."""

    alpha: float | Tensor = 1.0
    threshold: float | Tensor = 1.0
    visual_boost: float = 0.0

    @property
    def reallocates(self) -> bool:
        return isinstance(self.alpha, Tensor) or self.alpha != 1

    @property
    def acts(self) -> bool:
        return self.reallocates or self.visual_boost != 0


class Branch(NamedTuple):
    """A second row for each sequence, fed the same tokens. Its prompt differs in one way at most.

    Args:
        inputs: Other inputs for the model, such as `request.with_pictures(...)` gives.
        without_image: The prompt with its visual tokens taken out.
        hidden: Visual tokens that nothing after the image sees: bool, shaped like the prompt.
        blanked: Visual tokens whose embeddings become the image placeholder's, likewise.
        methods: Methods whose rules hold in this branch alone, on top of the main one's.
    """

    inputs: dict[str, Any] | None = None
    without_image: bool = False
    hidden: Tensor | None = None
    blanked: Tensor | None = None
    methods: Sequence[Method] = ()

    @property
    def differences(self) -> int:
        """In how many ways its prompt differs from the main one."""
        given = (self.inputs, self.hidden, self.blanked)
        return self.without_image + sum(one is not None for one in given)


class Answers(NamedTuple):
    """The text so far. Each tensor is `[sequences, tokens]`."""

    tokens: Tensor
    log_probs: Tensor  # of each token, in the main branch
    may_end: Tensor  # whether the end token was allowed in each token's place
    is_stock: bool  # the main branch is the stock model

    def closed(self, row: int, length: int) -> Answers:
        """One answer that is over, in the form that lets a guard judge its last sentence."""
        return self._replace(
            tokens=pad(self.tokens[row, None, :length], (0, 1), value=BEYOND),
            log_probs=pad(self.log_probs[row, None, :length], (0, 1)),
            may_end=pad(self.may_end[row, None, :length], (0, 1)),
        )


class NextToken(NamedTuple):
    """What is known when a token is to be chosen. Each tensor has a row for each sequence."""

    answers: Answers
    allowed: Tensor  # the main branch's scores after bans, penalties and the user's processors
    scores: Tensor  # those, moved as `combine` moved the logits
    main: Tensor  # the main branch's own logits
    second: Any  # as for `combine`; None where there are none


class Guard(Protocol):
    def kept(self, answers: Answers) -> Tensor:
        """For each answer that must end now, how many of its tokens stay; else `GOES_ON`."""

    def settled(self, tokens: Tensor, known: int) -> int:
        """How many of one answer's tokens stay whatever follows, given that `known` do."""


class Method(Settings):
    """A method declares its settings as annotated attributes, and overrides the parts it needs.

    Of the methods in one call, only one may *lead*, by overriding `second_branch`, `early_layers`,
    `combine` or `search`.
    """

    def rules(self, rules: list[Rule]) -> list[Rule]:
        """Change the rule of each decoder layer."""
        return rules

    def second_branch(self, request: Request) -> Branch | None:
        """Called once for each `generate`. None asks for the `one_row` form in this call."""
        return None

    def early_layers(self, count: int) -> Sequence[int]:
        """In place of a second branch: decoder layers whose inputs go through the model's head."""
        return ()

    def combine(self, main: Tensor, second: Tensor, step: int) -> Tensor:
        """The model's logits, given each branch's in float32. Steps count from 0.

        `second` is `[sequences, vocabulary]`, or `[sequences, early layers, vocabulary]`.
        """
        return main

    def choose(self, request: Request, token: NextToken) -> Tensor:
        """The scores to decode from. Temperature, top-k and top-p come after this."""
        return token.scores

    def guard(self, request: Request) -> Guard | None:
        """What may end the answers of this call."""
        return None

    def search(self, explorer: Explorer) -> list[Hypothesis]:
        """A beam search of the method's own, for one prompt. Give it a setting named `beams`."""
        raise NotImplementedError

    def one_row(self) -> Method:
        """What stands in where the method cannot lead; the method itself if nothing can."""
        return self


def overrides(method: Method, *parts: str) -> bool:
    return any(getattr(type(method), part) is not getattr(Method, part) for part in parts)


def leads(method: Method) -> bool:
    return overrides(method, "second_branch", "early_layers", "combine", "search")


def is_banned(scores: Tensor) -> Tensor:
    """Users ban a token with minus infinity, or with any number that softmax makes 0 of."""
    return scores <= scores.amax(-1, keepdim=True) + MASK_FLOOR


def chosen_layers(layers: Iterable[int] | None, count: int) -> set[int]:
    """Layer numbers from 0, given ones that may count from the end; None means all."""
    if layers is None:
        return set(range(count))
    for layer in layers:
        if not -count <= layer < count:
            raise ValueError(f"layers holds {layer}, but the decoder's are 0 to {count - 1}")
    return {layer % count for layer in layers}
