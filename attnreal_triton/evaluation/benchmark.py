"""What a benchmark is. `eval`, `score` and `compare` know each one only through this."""

from __future__ import annotations

import collections
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from .. import files
from . import records
from .fields import ANSWER_NAMES, Fields
from .records import Record
from .statistics import Counts, Coverage, Mark, Scored, Scores, text_counts

if TYPE_CHECKING:
    from .judge import Judge

DESCRIBE = "Please describe this image in detail."
# A file with several values in one of these holds the answers of several systems.
SYSTEM_NAMES = ("variant", "method", "model", "model_id")


class Question(NamedTuple):
    id: Any  # as its file has it; None for a photo that is only to be described
    image: str | None
    text: str | None
    label: Any = None
    groups: tuple[str, ...] = ()  # each is also scored by itself
    facts: Mapping[str, Any] = MappingProxyType({})

    @property
    def key(self) -> str:
        return records.plain_id(self.id)


class Answer(NamedTuple):
    question: Question
    text: str


class Verdict(NamedTuple):
    counts: Counts
    marks: Sequence[Mark] = ()


@dataclass(frozen=True)
class Sources:
    """What a benchmark is built from. Each field is the option of that name."""

    questions: Sequence[files.PathLike] = ()
    truth: Sequence[files.PathLike] = ()
    synonyms: files.PathLike | None = None
    data: files.PathLike | None = None
    judge: Judge | None = None
    photos: files.PathLike | None = None
    question_fields: Fields = field(default_factory=lambda: Fields(option="--question-field"))


@dataclass(frozen=True)
class Reading:
    """How a file of answers is to be read."""

    fields: Fields = field(default_factory=Fields)
    is_partial: bool = False  # ids may be trusted though the counts differ
    is_in_order: bool = False  # so may the order of the rows
    max_words: int | None = None


class Benchmark(ABC):
    name: ClassVar[str]
    takes: ClassVar[tuple[str, ...]]  # fields of `Sources`
    columns: ClassVar[tuple[str, ...]]  # the figures that a table gives with their changes
    beside: ClassVar[tuple[str, ...]] = ()  # and those that it gives alone
    axes: ClassVar[tuple[str, str] | None] = None  # (recall, hallucination), for the plot
    kind_of_scores: ClassVar[type[Scores]] = Scores
    judge: Any = None  # a `Judge`, if a model's verdicts go into the scores

    @classmethod
    @abstractmethod
    def of(cls, sources: Sources) -> Benchmark: ...

    @abstractmethod
    def questions(self, folder: files.PathLike, prompt: str | None) -> list[Question]:
        """What a model is to be asked."""

    @abstractmethod
    def matched(self, rows: list[Record], reading: Reading, answer_field: str) -> list[Question]:
        """The question of each row."""

    @abstractmethod
    def verdict(self, answer: Answer) -> Verdict: ...

    @abstractmethod
    def formula(self, total: Counts) -> dict[str, Any]:
        """The figures, from sums of counts. A count that no answer has is absent."""

    def check(self, asked: Sequence[Question]) -> None:  # noqa: B027
        """Before a model is asked: raise if answers to these could not be scored."""

    def verdicts(self, answers: list[Answer]) -> list[Verdict]:
        return list(map(self.verdict, answers))

    def totals(self, asked: Sequence[Question]) -> Mapping[str | None, int]:
        """How many questions each group has in all, and under None the whole. Empty if unknown."""
        return {}

    def unit(self, question: Question) -> str:
        """The answers of a unit are resampled together."""
        return question.key

    def joint_counts(self, unit: list[Scored]) -> Counts:
        """What only a unit's answers together can show."""
        return {}

    def answer_field(self, rows: list[Record], fields: Fields) -> str:
        return fields.need("answer", rows, ANSWER_NAMES, ("answer", "text"))

    def score(self, rows: list[Record], reading: Reading | None = None) -> Scores:
        """`rows` are one system's answers, as `records.read` gives them."""
        reading = reading or Reading()
        if name := system_field(rows):
            raise ValueError(f"these rows differ in their {name}; score each {name} by itself")
        live = [row for row in rows if not records.has_failed(row)]
        if not live:
            raise ValueError(
                f"there is no answer to score: {rows[0]['error'] if rows else 'no rows'}"
            )
        name = self.answer_field(live, reading.fields)
        questions = self.matched(rows, reading, name)
        answers, seen = [], []
        for number, (question, row) in enumerate(zip(questions, rows, strict=True), 1):
            for text in () if records.has_failed(row) else _texts(row, name, number):
                words, most = text.split(), reading.max_words
                is_cut = most is not None and len(words) > most
                answers.append(Answer(question, " ".join(words[:most]) if is_cut else text))
                facts = {**row, "cut_off": True, "ended": "limit"} if is_cut else row
                seen.append(text_counts(answers[-1].text, facts))
        scored = [
            Scored(*answer, {**counts, **own}, marks)
            for answer, own, (counts, marks) in zip(
                answers, seen, self.verdicts(answers), strict=True
            )
        ]
        failed = [one for one, row in zip(questions, rows, strict=True) if records.has_failed(row)]
        totals = self.totals(questions)
        whole = self._scores(scored, len(failed), totals.get(None))
        groups = collections.defaultdict(list)
        for one in scored:
            for group in one.question.groups:
                groups[group].append(one)
        names = [name for name in dict.fromkeys([*totals, *groups]) if name is not None]
        for group in filter(groups.__contains__, names) if len(names) > 1 else ():
            lost = sum(group in one.groups for one in failed)
            whole.groups[group] = self._scores(groups[group], lost, totals.get(group))
        return whole

    def _scores(self, scored: list[Scored], failed: int, total: int | None) -> Scores:
        units = collections.defaultdict(list)
        for one in scored:
            units[self.unit(one.question)].append(one)
        counts = {}
        for key, own in units.items():
            summed: Any = collections.Counter(self.joint_counts(own))
            for one in own:
                summed.update(one.counts)
            counts[key] = summed
        unjudged = sum(one.counts.get("unjudged", 0) for one in scored)
        answered = len({one.question.key for one in scored})
        coverage = Coverage(len(scored), answered, total, failed, unjudged)
        return self.kind_of_scores(
            counts, self.formula, coverage, scored, self.judge and self.judge.model
        )


def system_field(rows: list[Record]) -> str | None:
    return next((one for one in SYSTEM_NAMES if len({str(row.get(one)) for row in rows}) > 1), None)


def _texts(row: Record, name: str, number: int) -> list[str]:
    given = row.get(name)
    texts = given if isinstance(given, list) and given else [given]
    if not all(isinstance(one, str | int | float) and one == one for one in texts):
        raise ValueError(f"record {number} has no {name}, or it is not a string: {str(row)[:120]}")
    return list(map(str, texts))
