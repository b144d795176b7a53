"""False objects against a baseline's, in a way that short text alone cannot win."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from .statistics import resamples


class FirstMention(NamedTuple):
    words: int  # the shortest cut of the caption that names this class
    is_true: bool
    weight: float = 1.0  # less where a photo has several captions


class _Side:
    def __init__(self, captions: Sequence[Sequence[FirstMention]]) -> None:
        table = [(index, *mention) for index, own in enumerate(captions) for mention in own]
        caption, words, is_true, weight = numpy.array(table, float).reshape(-1, 4).T
        self.kinds = [
            (caption[own].astype(int), words[own].astype(int), weight[own])
            for own in (is_true == 1, is_true == 0)
        ]
        self.lengths = int(words.max(initial=0)) + 1

    def named(self, weights: Any) -> tuple[Any, Any]:
        """The true and the false objects in all captions, cut to each length from 0."""
        true, false = (
            numpy.bincount(words, weights[caption] * weight, self.lengths).cumsum().round(6)
            for caption, words, weight in self.kinds
        )
        return true, false


def compare(
    captions: Sequence[Sequence[FirstMention]], baseline: Sequence[Sequence[FirstMention]]
) -> dict[str, Any]:
    """Ratios to the baseline, with 95% intervals. One with nothing to divide by is None."""
    sides = _Side(captions), _Side(baseline)

    def ratios(weights: Any) -> dict[str, float]:
        (true, false), (base_true, base_false) = (side.named(weights) for side in sides)
        at_equal = false[-1], base_false[-1]
        if true[-1] > base_true[-1]:
            at_equal = false[true.searchsorted(base_true[-1])], base_false[-1]
        elif true[-1] < base_true[-1]:
            at_equal = false[-1], base_false[base_true.searchsorted(true[-1])]
        return {
            "false_at_equal_recall": _divided(*at_equal),
            "false_objects": _divided(false[-1], base_false[-1]),
            "true_objects": _divided(true[-1], base_true[-1]),
        }

    figures = ratios(numpy.ones(len(captions)))
    drawn = [ratios(weights) for weights in resamples(len(captions))]
    intervals = {
        name: numpy.percentile([one[name] for one in drawn], [2.5, 97.5], method="nearest")
        for name in figures
    }
    return {
        **{name: _plain(value) for name, value in figures.items()},
        "intervals": {name: list(map(_plain, ends)) for name, ends in intervals.items()},
    }


def _divided(part: float, whole: float) -> float:
    return part / whole if whole else math.inf


def _plain(value: float) -> float | None:
    return round(float(value), 3) if math.isfinite(value) else None
