"""Joining answers to questions. All that a row says of its question must agree with the join."""

from __future__ import annotations

import collections
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import records
from .benchmark import Question, Reading
from .fields import IMAGE_NAMES, LABEL_NAMES, QUESTION_NAMES, Fields, stem
from .records import Record

SPLIT_NAMES = ("split", "category", "subset")


class Claim(NamedTuple):
    """What a row of answers says of its question."""

    number: int
    key: str | None
    images: frozenset[str]
    texts: tuple[str, ...]
    label: Any
    split: str | None


def claims(rows: list[Record], fields: Fields, answer_field: str) -> list[Claim]:
    key = fields.find("id", rows, ("question_id",), ("id",)) or ""
    label = fields.find("label", rows, LABEL_NAMES) or ""
    images = fields.present("image", rows, (*IMAGE_NAMES, "image_id"))
    texts = set(fields.present("question", rows, (*QUESTION_NAMES, "text"))) - {answer_field}

    def given(row: Record, names: Any) -> list[Any]:
        return [row[name] for name in names if not records.is_blank(row.get(name))]

    return [
        Claim(
            number,
            next(map(records.plain_id, given(row, [key])), None),
            frozenset(map(stem, given(row, images))),
            tuple(map(_normal, given(row, sorted(texts)))),
            next(iter(given(row, [label])), None),
            next(map(_normal, given(row, SPLIT_NAMES)), None),
        )
        for number, row in enumerate(rows, 1)
    ]


@dataclass
class Join:
    reading: Reading
    meaning: Callable[[Any], Any]  # of a label
    has_editions: bool

    def within(self, claims: Sequence[Claim], questions: Sequence[Question]) -> list[Question]:
        """The question of each claim."""
        if all(claim.key is not None for claim in claims):
            found = self._by_id(claims, questions)
        elif all(claim.images and claim.texts for claim in claims):
            found = list(_by_content(claims, questions))
        else:
            found = self._by_order(claims, questions)
        seen: dict[str, int] = {}
        for claim, question in zip(claims, found, strict=True):
            if reason := self._disagreement(claim, question):
                raise ValueError(
                    f"record {claim.number} does not fit question {question.key}: {reason}. "
                    "Give the edition of the questions that was asked"
                )
            if seen.setdefault(question.key, claim.number) != claim.number:
                raise ValueError(
                    f"records {seen[question.key]} and {claim.number} both answer question "
                    f"{question.key}; for several splits, give each one's file with --questions"
                )
        return found

    def among(
        self, claims: Sequence[Claim], splits: Mapping[str, list[Question]]
    ) -> list[tuple[str, Question]]:
        """The split and the question of each claim."""
        found, left = {}, dict(splits)
        for block in self._blocks(claims, splits):
            named = [name for name in left if block[0].split and block[0].split in _normal(name)]
            fits, errors = {}, []
            for name in named or left:
                try:
                    fits[name] = self.within(block, left[name])
                except ValueError as error:
                    errors.append(f"{name}: {error}")
            if not fits:
                reason = errors[0] if errors else "each has its answers already"
                raise ValueError(f"the records from {block[0].number} on fit no split. {reason}")
            if len(fits) > 1 and not self.reading.is_in_order:
                raise ValueError(
                    f"the records from {block[0].number} on fit {' and '.join(fits)} alike; add a "
                    "field named split, or pass --in-order if they follow the order of --questions"
                )
            name = next(iter(fits))
            found.update({c.number: (name, q) for c, q in zip(block, fits[name], strict=True)})
            del left[name]
        return [found[claim.number] for claim in claims]

    def _blocks(
        self, claims: Sequence[Claim], splits: Mapping[str, list[Question]]
    ) -> Iterator[Sequence[Claim]]:
        """The claims of each split."""
        if all(claim.split for claim in claims) and len({claim.split for claim in claims}) > 1:
            by_split = collections.defaultdict(list)
            for claim in claims:
                by_split[claim.split].append(claim)
            yield from by_split.values()
            return
        while claims:
            # Ids that run on through the splits say nothing, but the texts still do.
            size = next((len(own) for own in splits.values() if self._opens(claims, own)), None)
            if size is not None:
                yield [claim._replace(key=None) for claim in claims[:size]]
            else:
                size = _until_an_id_repeats(claims)
                yield claims[:size]
            claims = claims[size:]

    def _opens(self, claims: Sequence[Claim], questions: Sequence[Question]) -> bool:
        """Whether `claims` begin with all of `questions`, in order."""
        return len(claims) >= len(questions) and all(
            (claim.texts or (claim.key is None and self.reading.is_in_order))
            and not self._disagreement(claim._replace(key=None), question)
            for claim, question in zip(claims, questions, strict=False)
        )

    def _by_id(self, claims: Sequence[Claim], questions: Sequence[Question]) -> list[Question]:
        known = {question.key: question for question in questions}
        if unknown := [claim for claim in claims if claim.key not in known]:
            raise ValueError(
                f"record {unknown[0].number} has the id {unknown[0].key}, which no question has "
                f"({len(unknown):,} of {len(claims):,} are unknown); "
                "give the questions that were asked"
            )
        if self.has_editions and len({claim.key for claim in claims}) == len(claims):
            self._check_count(claims, questions)
        return [known[claim.key or ""] for claim in claims]

    def _by_order(self, claims: Sequence[Claim], questions: Sequence[Question]) -> list[Question]:
        if not (self.reading.is_in_order or all(claim.texts for claim in claims)):
            lacking = next(claim.number for claim in claims if claim.key is None)
            raise ValueError(
                f"record {lacking} has no question_id, and the rows lack the questions' text; name "
                f"a field with {self.reading.fields.option} id=NAME, or pass --in-order if they "
                "follow the questions' order"
            )
        if len(claims) > len(questions):
            raise ValueError(f"there are {len(claims):,} answers to {len(questions):,} questions")
        self._check_count(claims, questions)
        return list(questions[: len(claims)])

    def _check_count(self, claims: Sequence[Claim], questions: Sequence[Question]) -> None:
        has_photos = all(one.image for one in questions)
        is_checked = all(claim.texts or (claim.images and has_photos) for claim in claims)
        if len(claims) != len(questions) and not (is_checked or self.reading.is_partial):
            raise ValueError(
                f"there are {len(claims):,} answers to {len(questions):,} questions, with no text "
                "or image to show that they are the same edition; if they are, pass --partial"
            )

    def _disagreement(self, claim: Claim, question: Question) -> str | None:
        if claim.key not in (None, question.key):
            return f"its id is {claim.key}"
        if claim.texts and question.text and not _asks(claim, question):
            return f"it answers {claim.texts[0][-80:]!r}, not {question.text[-80:]!r}"
        if claim.images and (own := _images(question)) and not claim.images & own:
            return f"its image is {min(claim.images)}, not {min(own)}"
        with suppress(ValueError):
            if claim.label is not None and self.meaning(claim.label) != self.meaning(
                question.label
            ):
                return f"its label is {claim.label}, not {question.label}"
        return None


def _by_content(claims: Sequence[Claim], questions: Sequence[Question]) -> Iterator[Question]:
    """A question that is asked twice goes to its answers in turn."""
    by_image, taken = collections.defaultdict(list), set()
    for question in questions:
        for image in _images(question):
            by_image[image].append(question)
    for claim in claims:
        own = [
            one for image in sorted(claim.images) for one in by_image[image] if _asks(claim, one)
        ]
        if not own:
            raise ValueError(
                f"record {claim.number} answers {claim.texts[0][-80:]!r}, which no question asks "
                "of its image. Give the edition of the questions that was asked"
            )
        best = max(own, key=lambda one: (len(one.text or ""), one.key not in taken))
        taken.add(best.key)
        yield best


def _asks(claim: Claim, question: Question) -> bool:
    """A prompt may hold more than the question: a template, or a request for one word."""
    lines = [_normal(line) for line in (question.text or "").split("\n")]
    return any(all(line in text for line in lines) for text in claim.texts)


def _images(question: Question) -> set[str]:
    names = (question.image, question.facts.get("image_id"))
    return {stem(name) for name in names if not records.is_blank(name)}


def _until_an_id_repeats(claims: Sequence[Claim]) -> int:
    seen = set()
    for at, claim in enumerate(claims):
        if claim.key is not None and claim.key in seen:
            return at
        seen.add(claim.key)
    return len(claims)


def _normal(text: Any) -> str:
    text = unicodedata.normalize("NFKC", str(text)).replace("\u2019", "'")
    return " ".join(text.casefold().split())
