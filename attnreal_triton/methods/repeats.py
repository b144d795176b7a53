"""How much of a growing answer's end also came earlier, for a few microseconds a token.

The guard only ever takes back such an end. So all before it can be streamed, and the guard itself,
which costs far more, need only look where a repeat may just have been completed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from .vocabulary import Vocabulary


class _Break(NamedTuple):
    """A place where a sentence may begin, counted in two ways."""

    tokens: int
    words: int


class Repeats:
    """Tokens are kept as the characters of a string, so that `str.find` does the searching."""

    def __init__(self, vocabulary: Vocabulary | None, shortest_cycle: int, known: int = 0) -> None:
        """The first `known` tokens are taken as settled."""
        self._outline = None if vocabulary is None else vocabulary.outline
        self._shortest_cycle, self._known = shortest_cycle, known
        self._tokens = self._words = ""
        self._cycle_start = known
        self._breaks: deque[_Break] = deque()  # after which all the words came earlier

    @property
    def settled(self) -> int:
        """How many tokens stay whatever follows, if the guard lets the answer be as it stands."""
        return min(self._cycle_start, self._breaks[0].tokens if self._breaks else len(self._tokens))

    @property
    def may_repeat_a_sentence(self) -> bool:
        """Whether the last token may end a sentence that came earlier. Only the next one tells."""
        return len(self._breaks) > 1 and self._breaks[-1].tokens == len(self._tokens)

    def add(self, token: int) -> bool:
        """Whether the guard may cut the answer now that it has this token."""
        ends_a_repeat = self.may_repeat_a_sentence
        self.extend([token])
        return ends_a_repeat or len(self._tokens) - self._cycle_start >= self._shortest_cycle

    def extend(self, tokens: Iterable[int]) -> None:
        breaks = self._breaks
        for token in tokens:
            self._tokens += chr(token)
            if self._outline is not None:
                word, may_end_sentence = self._outline[min(token, len(self._outline) - 1)]
                self._words += word
                if may_end_sentence and len(self._tokens) >= self._known:
                    breaks.append(_Break(len(self._tokens), len(self._words)))
        while not _came_earlier(self._tokens, self._cycle_start):
            self._cycle_start += 1
        while breaks and not _came_earlier(self._words, breaks[0].words):
            breaks.popleft()


def _came_earlier(text: str, start: int) -> bool:
    return start >= len(text) or text.find(text[start:]) < start
