"""Scores as ratios of sums over items, with bootstrap intervals and checks on the text itself."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy

from . import records
from .records import Record

RESAMPLES = 2000
_BETWEEN_SENTENCES = re.compile(r"[.!?][\"'\u201d\u2019)*]*\s|[\n\u3002\uff01\uff1f]")
_WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+")  # an ideograph counts as one
Counts = dict[str, Any]  # a number for one item; an array of sums over resampled items
Formula = Callable[[Counts], dict[str, Any]]


def ratio(part: Any, whole: Any) -> Any:
    """In percent; 0 where there is nothing to count."""
    return 100 * part / numpy.maximum(whole, 1e-12)


def f1(precision: Any, recall: Any) -> Any:
    return 2 * precision * recall / numpy.maximum(precision + recall, 1e-12)


def loops(text: str) -> bool:
    """Under half of the word 4-grams are distinct."""
    words = text.lower().split()
    grams = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    return 2 * len(set(grams)) < len(grams)


def repeats_a_sentence(text: str) -> bool:
    """A sentence or line of four words or more comes twice, whatever its case and punctuation."""
    sentences = [
        "".join(filter(str.isalnum, sentence)).casefold()
        for sentence in _BETWEEN_SENTENCES.split(text)
        if len(_WORD.findall(sentence)) >= 4 and any(map(str.isalpha, sentence))
    ]
    return len(set(sentences)) < len(sentences)


def resamples(items: int) -> Iterator[Any]:
    """How often each item is drawn, for each resample. Equal calls give equal draws."""
    random = numpy.random.default_rng(0)
    for _ in range(RESAMPLES):
        yield numpy.bincount(random.integers(items, size=items), minlength=items)


def is_cut_off(record: Record) -> bool:
    """As the run recorded it; otherwise, a text of several words that ends mid-sentence."""
    if record.get("cut_off") not in (None, ""):
        return str(record["cut_off"]).strip().lower() in ("true", "1")
    text = records.field(record, "text").strip()
    return len(text.split()) > 3 and not re.search(r"[.!?\u3002][\"'\u201d\u2019)*]*$", text)


@dataclass
class Scores:
    """`scores["chair_i"]` is a figure; `summary()` has them all, with intervals."""

    items: dict[str, Counts]
    formula: Formula
    unreadable: int = 0

    @classmethod
    def of(
        cls, answers: dict[str, Record], count: Callable[[str, Record], Counts], formula: Formula
    ) -> Scores:
        items = {}
        for key, record in answers.items():
            if not record.get("error"):
                text = records.field(record, "text")
                own = {"items": 1, "words": len(text.split()), "loops": loops(text)}
                own.update(repeats=repeats_a_sentence(text), cut_off=is_cut_off(record))
                items[key] = {
                    **count(key, record),
                    **own,
                    "guarded": record.get("ended") == "guard",
                }
        if not items:
            raise ValueError("there is no answer to score")
        return cls(items, formula, len(answers) - len(items))

    def __getitem__(self, name: str) -> float:
        return float(self._figures(self._table(sorted(self.items)).sum(0))[name])

    def summary(self, against: Scores | None = None) -> dict[str, Any]:
        """95% intervals. With `against`, also this minus that, resampled on the same items."""
        keys = sorted(self.items)
        figures, resampled = self._estimate(keys)
        summary = {**_rounded(figures), "count": len(keys), "unreadable": self.unreadable}
        summary["intervals"] = _intervals(resampled)
        if against is not None:
            if lone := set(keys) ^ set(against.items):
                raise ValueError(
                    f"a paired comparison needs the same items in both runs; {len(lone)} are in "
                    f"one only, such as {min(lone)}"
                )
            theirs, theirs_resampled = against._estimate(keys)
            summary["difference"] = {
                **_rounded({name: figures[name] - theirs[name] for name in figures}),
                "intervals": _intervals(
                    {name: resampled[name] - theirs_resampled[name] for name in figures}
                ),
            }
        return summary

    def _estimate(self, keys: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        table = self._table(keys)
        sums = numpy.stack([weights @ table for weights in resamples(len(keys))], 1)
        return self._figures(table.sum(0)), self._figures(sums)

    def _table(self, keys: list[str]) -> Any:
        return numpy.array([list(self.items[key].values()) for key in keys], dtype=float)

    def _figures(self, sums: Any) -> dict[str, Any]:
        total = dict(zip(next(iter(self.items.values())), sums, strict=True))
        return {
            **self.formula(total),
            "words": total["words"] / total["items"],
            "looping": ratio(total["loops"], total["items"]),
            "repeating": ratio(total["repeats"], total["items"]),
            "cut_off": ratio(total["cut_off"], total["items"]),
            "guarded": ratio(total["guarded"], total["items"]),
        }


def _rounded(figures: dict[str, Any]) -> dict[str, Any]:
    return {name: round(float(value), 2) for name, value in figures.items()}


def _intervals(resampled: dict[str, Any]) -> dict[str, list[float]]:
    return {
        name: numpy.percentile(values, [2.5, 97.5]).round(2).tolist()
        for name, values in resampled.items()
    }
