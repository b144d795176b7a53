"""Benchmarks whose questions come in files, or with the answers."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from .. import files
from . import joining, photos, records
from .benchmark import DESCRIBE, Benchmark, Question, Reading, Sources
from .fields import (
    ANSWER_NAMES,
    IMAGE_NAMES,
    LABEL_NAMES,
    QUESTION_NAMES,
    Fields,
    stem,
    text_in,
    value,
)
from .records import Record

Splits = dict[str, list[Question]]


def parsed(rows: list[Record], fields: Fields, answer_field: str | None = None) -> list[Question]:
    """The rows of a question file, or of answers in `answer_field` that carry their questions."""
    rows = [{name: one for name, one in row.items() if name != answer_field} for row in rows]
    key = fields.find("id", rows, ("question_id",), ("id",))
    image = fields.find("image", rows, IMAGE_NAMES, same=stem)
    if answer_field is None:
        text: Any = fields.need("question", rows, QUESTION_NAMES, ("text",))
        label = fields.find("label", rows, LABEL_NAMES, ("answer",))
    else:  # the text is only shown, and beside answers `answer` may be one of them too
        text = next(iter(fields.present("question", rows, ("query", *QUESTION_NAMES, "text"))), "")
        label = fields.find("label", rows, LABEL_NAMES)
    return [
        Question(
            number if key is None else value(row, key, number),
            text_in(row, image),
            row.get(text) if answer_field else str(value(row, text, number)),
            row.get(label or ""),
            facts=row,
        )
        for number, row in enumerate(rows, 1)
    ]


def check_unique(questions: Sequence[Question], mend: str) -> None:
    for key, count in collections.Counter(one.key for one in questions).most_common(1):
        if count > 1:
            raise ValueError(f"the id {key} occurs {count} times; {mend}")


class Questioned(Benchmark):
    takes: ClassVar[tuple[str, ...]] = ("questions",)
    group_names: ClassVar[tuple[str, ...]] = ()  # fields, of which the first that is there counts
    has_editions: ClassVar[bool] = True  # its ids only count rows, and so prove nothing

    def __init__(
        self, given: Mapping[str, list[Record]] | None = None, fields: Fields | None = None
    ) -> None:
        """`given` has the rows of each question file, by name."""
        self.splits: Splits = {}
        for name, rows in (given or {}).items():
            try:
                found = _parted(self._read(rows, fields or Sources().question_fields), name)
                for own in found.values():
                    check_unique(own, "keep one question for each")
            except ValueError as error:
                raise ValueError(f"the questions in {name}: {error}") from error
            self.splits.update(found)

    @classmethod
    def of(cls, sources: Sources) -> Any:
        names = [Path(path).stem for path in sources.questions]
        if len(set(names)) < len(names):
            names = list(map(str, sources.questions))
        rows = map(records.read, sources.questions)
        return cls(dict(zip(names, rows, strict=True)), sources.question_fields)

    def keyed(self, row: Record) -> Record:
        """A row of questions or answers, with its `question_id` if other fields make that up."""
        return row

    def meaning(self, label: Any) -> Any:
        """The label in the form that is compared. Raises ValueError if it is not one of ours."""
        return str(label).strip().casefold()

    def completed(self, question: Question) -> Question:
        """With its groups, and checked."""
        if records.is_blank(question.label):
            raise ValueError("it has no label")
        self.meaning(question.label)
        found = (question.facts.get(name) for name in self.group_names)
        group = next((str(one).strip() for one in found if not records.is_blank(one)), None)
        return question._replace(groups=(group,) if group else ())

    def _read(self, rows: list[Record], fields: Fields, field: str | None = None) -> list[Question]:
        questions = []
        for question in parsed(list(map(self.keyed, rows)), fields, field):
            try:
                questions.append(self.completed(question))
            except ValueError as error:
                raise ValueError(f"question {question.key}: {error}") from error
        return questions

    @functools.cached_property
    def all_questions(self) -> list[Question]:
        return [one for name in self.splits for one in self._named(name, self.splits[name])]

    def _named(self, split: str, questions: list[Question]) -> list[Question]:
        return questions if len(self.splits) < 2 else [_within(split, one) for one in questions]

    def questions(self, folder: files.PathLike, prompt: str | None) -> list[Question]:
        if not self.splits:
            raise ValueError(f"{self.name} needs --questions")
        return asked_of(folder, prompt, self.all_questions)

    def check(self, asked: Sequence[Question]) -> None:
        check_images(asked)

    def totals(self, asked: Sequence[Question]) -> Mapping[str | None, int]:
        everything = self.all_questions
        return collections.Counter(name for one in everything for name in (None, *one.groups))

    def answer_field(self, rows: list[Record], fields: Fields) -> str:
        if name := fields.find("answer", rows, ANSWER_NAMES):
            return name
        # `text` is the question in some files and the answer in others; `answer`, the label.
        asked = {one.text for one in self.all_questions}
        texts = [str(row.get("text")).strip() for row in rows]
        if 2 * sum(text in asked or text.endswith("?") for text in texts) <= len(rows):
            return fields.need("answer", rows, ("answer", "text"))
        name = fields.need("answer", rows, ("answer",))
        is_bare = all(len(str(row.get(name)).split()) < 2 for row in rows)
        if is_bare and not fields.present("label", rows, LABEL_NAMES):
            raise ValueError(
                "text holds the questions, and answer could be the labels or the model's answers; "
                f"if it is the model's, say {fields.option} answer=answer"
            )
        return name

    def matched(self, rows: list[Record], reading: Reading, answer_field: str) -> list[Question]:
        if not self.splits:
            return self._own_questions(rows, reading.fields, answer_field)
        claims = joining.claims(list(map(self.keyed, rows)), reading.fields, answer_field)
        join = joining.Join(reading, self.meaning, self.has_editions)
        known = {one.key for one in self.all_questions}
        if len(self.splits) == 1 or all(claim.key in known for claim in claims):
            return join.within(claims, self.all_questions)
        return [_within(*pair) for pair in join.among(claims, self.splits)]

    def _own_questions(self, rows: list[Record], fields: Fields, field: str) -> list[Question]:
        try:
            questions = self._read(rows, fields, field)
        except ValueError as error:
            raise ValueError(
                f"{error}; give the file with --questions, or name a field with "
                f"{fields.option} label=NAME"
            ) from error
        if len(_parted(questions, "")) > 1:
            questions = [_within(one.groups[0], one) for one in questions]
        check_unique(questions, "for several splits, give each one's file with --questions")
        return questions


def _parted(questions: list[Question], name: str) -> Splits:
    """One split, unless the ids start again in each group."""
    if len({one.key for one in questions}) == len(questions) or not all(
        q.groups for q in questions
    ):
        return {name: questions}
    splits = collections.defaultdict(list)
    for question in questions:
        splits[question.groups[0]].append(question)
    return splits


def _within(split: str, question: Question) -> Question:
    groups = tuple(dict.fromkeys((split, *question.groups)))
    return question._replace(id=f"{split}:{question.key}", groups=groups)


def unlabelled(sources: Sources) -> list[Question]:
    """The questions of files that need have no labels."""
    return [
        question
        for path in sources.questions
        for question in parsed(records.read(path), sources.question_fields)
    ]


def asked_of(
    folder: files.PathLike, prompt: str | None, given: Sequence[Question]
) -> list[Question]:
    """`given`, or with none, one prompt for each photo."""
    if not given:
        return [Question(None, name, prompt or DESCRIBE) for name in photos.Folder(folder).names]
    if prompt is not None:
        raise ValueError("--prompt cannot go with --questions; to add to each, use --suffix")
    return list(given)


def check_images(questions: Sequence[Question]) -> None:
    if blind := [one.key for one in questions if one.image is None]:
        raise ValueError(
            f"question {blind[0]} names no image; name its field with --question-field image=NAME"
        )
