"""Scores as ratios of sums over items, with bootstrap intervals and checks on the text itself."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy

from . import records
from .records import Record

RESAMPLES = 2000
_STOP = re.compile(r"[.!?\u3002][\"'\u201d\u2019)*]*$")
_BETWEEN_SENTENCES = re.compile(r"[.!?][\"'\u201d\u2019)*]*\s|[\n\u3002\uff01\uff1f]")
_WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+")  # an ideograph counts as one
Counts = dict[str, Any]  # a number for one item; an array of sums over resampled items
Formula = Callable[[Counts], dict[str, Any]]


def mean(total: Any, count: Any) -> Any:
    """0 where there is nothing to count."""
    return total / numpy.maximum(count, 1e-12)


def ratio(part: Any, whole: Any) -> Any:
    """In percent."""
    return 100 * mean(part, whole)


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


def text_counts(text: str, row: Record) -> Counts:
    """What stands beside every score, so that degenerate text cannot hide behind it."""
    words = len(text.split())
    is_cut_off = words > 3 and not _STOP.search(text.rstrip()[-16:])
    if not records.is_blank(row.get("cut_off")):  # a run knows
        is_cut_off = str(row["cut_off"]).strip().lower() in ("true", "1", "1.0")
    counts = {"items": 1, "words": words, "empty": not words, "loops": loops(text)}
    counts.update(repeats=repeats_a_sentence(text), cut_off=is_cut_off)
    counts["guarded"] = row.get("ended") == "guard"
    if isinstance(row.get("seconds"), int | float) and math.isfinite(row["seconds"]):
        counts.update(seconds=row["seconds"], timed=1)
    return counts


class Mark(NamedTuple):
    """A span of an answer that was found true or false."""

    start: int
    end: int
    is_true: bool
    name: str = ""
    words: int = 0  # the shortest cut of the answer that holds it


class Scored(NamedTuple):
    question: Any  # a `benchmark.Question`
    text: str
    counts: Counts
    marks: Sequence[Mark]


class Coverage(NamedTuple):
    answers: int
    answered: int  # questions or photos
    expected: int | None  # all that the benchmark has
    unreadable: int  # rows that hold an error, and are left out
    unjudged: int  # answers whose verdict could not be read, likewise

    def __str__(self) -> str:
        parts = [f"{self.answers:,}"]
        if self.answered != self.answers:
            parts.append(f" for {self.answered:,}")
        if self.expected is not None:
            parts.append(f" of {self.expected:,}")
        left_out = {"unreadable": self.unreadable, "unjudged": self.unjudged}
        return "".join(parts + [f"; {count:,} {why}" for why, count in left_out.items() if count])


@dataclass(eq=False)
class Scores:
    """`scores["chair_i"]` is a figure; `summary()` has them all, with intervals."""

    items: dict[str, Counts]  # of each unit that is resampled
    formula: Formula
    coverage: Coverage
    answers: list[Scored]
    judge: str | None = None  # the model whose verdicts these are
    groups: dict[str, Scores] = field(default_factory=dict)

    def __getitem__(self, name: str) -> float:
        return float(self._figures(self._table.sum(0))[name])

    @functools.cached_property
    def asked(self) -> dict[str, str | None]:
        """The text of each question that was answered, by its key."""
        return {one.question.key: one.question.text for one in self.answers}

    def check_paired(self, other: Scores) -> None:
        if lone := self.asked.keys() ^ other.asked.keys():
            raise ValueError(
                f"a paired comparison needs the same items on both sides; {len(lone)} are on "
                f"one only, such as {min(lone)}"
            )
        for key, text in self.asked.items():  # answers may bring their own questions
            shorter, longer = sorted((str(text or ""), str(other.asked[key] or "")), key=len)
            if shorter.strip() not in longer:
                raise ValueError(f"question {key} differs between the sides; give --questions")

    def summary(self, against: Scores | None = None) -> dict[str, Any]:
        """95% intervals. With `against`, also this minus that, resampled on the same items."""
        figures, resampled = self._estimate
        coverage = self.coverage._asdict()
        summary = {**_rounded(figures), "count": coverage.pop("answers"), **coverage}
        summary["intervals"] = _intervals(resampled)
        if self.judge:
            summary["model_labelled_by"] = self.judge
        if against is not None:
            self.check_paired(against)
            theirs, theirs_resampled = against._estimate
            names = [name for name in figures if name in theirs]
            summary["difference"] = {
                **_rounded({name: figures[name] - theirs[name] for name in names}),
                "intervals": _intervals({n: resampled[n] - theirs_resampled[n] for n in names}),
            }
        if self.groups:
            summary["groups"] = {
                name: own.summary(against and against.groups.get(name))
                for name, own in self.groups.items()
            }
        return summary

    @functools.cached_property
    def _estimate(self) -> tuple[dict[str, Any], dict[str, Any]]:
        sums = numpy.stack([weights @ self._table for weights in resamples(len(self.items))], 1)
        return self._figures(self._table.sum(0)), self._figures(sums)

    @functools.cached_property
    def _names(self) -> list[str]:
        return list({name: None for counts in self.items.values() for name in counts})

    @functools.cached_property
    def _table(self) -> Any:
        units = (self.items[key] for key in sorted(self.items))
        return numpy.array([[own.get(name, 0) for name in self._names] for own in units], float)

    def _figures(self, sums: Any) -> dict[str, Any]:
        total = dict(zip(self._names, sums, strict=True))
        figures = {
            **self.formula(total),
            "words": total["words"] / total["items"],
            "empty": ratio(total["empty"], total["items"]),
            "looping": ratio(total["loops"], total["items"]),
            "repeating": ratio(total["repeats"], total["items"]),
            "cut_off": ratio(total["cut_off"], total["items"]),
            "guarded": ratio(total["guarded"], total["items"]),
        }
        if "timed" in total:
            figures["seconds"] = mean(total["seconds"], total["timed"])
        return figures


def _rounded(figures: dict[str, Any]) -> dict[str, Any]:
    return {name: round(float(value), 2) for name, value in figures.items()}


def _intervals(resampled: dict[str, Any]) -> dict[str, list[float]]:
    return {
        name: numpy.percentile(values, [2.5, 97.5]).round(2).tolist()
        for name, values in resampled.items()
    }
