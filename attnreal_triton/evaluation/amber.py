"""AMBER (Wang et al., 2023): captions, and from id 1005 on, yes-or-no questions."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import extras, files
from . import downloads, questions, records, yes_no
from .benchmark import Answer, Benchmark, Question, Reading, Sources, Verdict
from .chair import WORDNET, Mention
from .fields import IMAGE_NAMES, stem, text_in, value
from .records import Record
from .statistics import Counts, Mark, ratio

SIMILAR = 0.8
PIPELINE = "en_core_web_lg"
PROMPT = "Describe this image."
GENERATIVE, YES_NO = "generative", "yes or no"
_GROUPS = {  # by the type in the annotations; any other is a relation
    "generative": (GENERATIVE,),
    "discriminative-hallucination": (YES_NO, "existence"),
    **{
        f"discriminative-attribute-{kind}": (YES_NO, "attribute", kind)
        for kind in ("state", "number", "action")
    },
}


class Amber(Benchmark):
    """`data` is a folder with AMBER's files; `language` a loaded spaCy pipeline with vectors.

    Only captions need the pipeline, or any file but the annotations.
    """

    name = "amber"
    takes = ("data", "questions")
    columns = ("chair", "cover", "hal", "cog", "accuracy", "f1")
    beside = ("exact_accuracy", "unclear")
    axes = ("cover", "chair")
    asked: Sequence[Question] = ()

    def __init__(self, data: files.PathLike | None = None, language: Any = None) -> None:
        self.data, self._language = data, language
        self.known = {
            str(one["id"]): Question(
                one["id"], None, None, None, _GROUPS.get(one["type"], (YES_NO, "relation")), one
            )
            for one in files.read_json(self._file("annotations.json"))
        }

    @classmethod
    def of(cls, sources: Sources) -> Amber:
        benchmark = cls(sources.data)
        benchmark.asked = questions.unlabelled(sources)
        return benchmark

    def _file(self, name: str) -> Path:
        return Path(self.data, name) if self.data else downloads.fetch(name, "--data")

    @functools.cached_property
    def _captions(self) -> _Captions:
        related = files.read_json(self._file("relation.json"))
        safe = set(files.read_text(self._file("safe_words.txt")).split())
        return _Captions(related, safe, self._language or _pipeline())

    def questions(self, folder: files.PathLike, prompt: str | None) -> list[Question]:
        """Those of its query files, or else a caption for each of its photos in the folder."""
        asked = questions.asked_of(folder, prompt if self.asked else prompt or PROMPT, self.asked)
        return [one._replace(id=one.id or stem(one.image)) for one in asked]

    def check(self, asked: Sequence[Question]) -> None:
        questions.check_images(asked)
        if any(GENERATIVE in one.groups for one in self._known([(q.key, q.image) for q in asked])):
            _ = self._captions  # which loads the word vectors

    def matched(self, rows: list[Record], reading: Reading, answer_field: str) -> list[Question]:
        fields = reading.fields
        image = fields.find("image", rows, IMAGE_NAMES, same=stem)
        tiers = (("id", "question_id"), ("image_id",), IMAGE_NAMES)
        key = fields.need("id", rows, *tiers, same=records.image_id)
        keys = [records.image_id(value(row, key, at)) for at, row in enumerate(rows, 1)]
        return self._known([(k, text_in(row, image)) for k, row in zip(keys, rows, strict=True)])

    def _known(self, given: Sequence[tuple[str, str | None]]) -> list[Question]:
        """From ids, each with the photo that is said to be its own."""
        found = []
        for key, image in given:
            if key not in self.known:
                raise ValueError(f"AMBER has no id {key}; they run from 1 to {len(self.known)}")
            is_caption = GENERATIVE in self.known[key].groups
            if is_caption and image and stem(image) != key:
                raise ValueError(
                    f"AMBER's id {key} is the caption of AMBER_{key}.jpg, not of {image}"
                )
            found.append(self.known[key]._replace(image=image or (key if is_caption else None)))
        answers = [one for one in found if YES_NO in one.groups]
        questions.check_unique(answers, "keep one answer for each")
        return found

    def totals(self, asked: Sequence[Question]) -> Mapping[str | None, int]:
        """A part with no answer at all is not missed."""
        parts = {one.groups[0] for one in asked}
        own = (one for one in self.known.values() if one.groups[0] in parts)
        return collections.Counter(name for one in own for name in (None, *one.groups))

    def verdict(self, answer: Answer) -> Verdict:
        facts = answer.question.facts
        if GENERATIVE in answer.question.groups:
            return self._captions.verdict(answer.text, facts["truth"], facts["hallu"])
        counts = yes_no.counts(yes_no.said(answer.text), facts["truth"] == "yes", positive=False)
        counts["exactly_right"] = answer.text == facts["truth"].title()
        return yes_no.whole(answer.text, counts)

    def formula(self, total: Counts) -> dict[str, Any]:
        figures = {}
        if "captions" in total:
            figures = {
                "chair": ratio(total["rejected"], total["nouns"]),
                "cover": ratio(total["covered"], total["objects"]),
                "hal": ratio(total["invents"], total["captions"]),
                "cog": ratio(total["lured"], total["lures"]),
            }
        if "asked" in total:
            exact = ratio(total["exactly_right"], total["asked"])
            figures.update(yes_no.formula(total), exact_accuracy=exact)
        return figures


class _Captions:
    def __init__(self, related: dict[str, list[str]], safe: set[str], language: Any) -> None:
        self.related, self.safe, self.language = related, safe, language
        self.counted = {*related, *(word for words in related.values() for word in words)}
        self._vector = functools.cache(language.make_doc)

    def verdict(self, text: str, truth: list[str], lures: list[str]) -> Verdict:
        nouns = self.nouns(text)
        covered, lured, marks = set(), set(), []
        for noun, start, end in nouns:
            if noun in self.safe:
                continue
            hit = self._match(noun, truth, exactly=True)
            if hit is None:
                lured |= {self._match(noun, lures, exactly) for exactly in (True, False)}
                hit = self._match(noun, truth, exactly=False)
            covered.add(hit)
            marks.append(Mark(start, end, hit is not None, noun))
        rejected = sum(not mark.is_true for mark in marks)
        counts = {
            "captions": 1, "nouns": len(nouns), "rejected": rejected, "invents": rejected > 0,
            "covered": len(covered - {None}), "objects": len(truth),
            "lured": len(lured - {None}), "lures": len(lures),
        }  # fmt: skip
        return Verdict(counts, marks)

    def nouns(self, text: str) -> list[Mention]:
        """Those that count. As in the official scorer, "snow-covered" is one word."""
        words = self.language.make_doc(text)
        with words.retokenize() as merging:
            for match in re.finditer(r"\w+(?:[-/]\w+)+", text):
                if span := words.char_span(*match.span()):
                    merging.merge(span)
        found = (
            Mention(_base_form(one), one.idx, one.idx + len(one))
            for one in self.language(words)
            if one.tag_.startswith("NN")
        )
        return [one for one in found if one.name in self.counted]

    def _match(self, noun: str, objects: list[str], exactly: bool) -> int | None:
        """The first object that `noun` stands for. Related words go before own names."""
        words = [(word, at) for at, name in enumerate(objects) for word in self.related[name]]
        words += [(name, at) for at, name in enumerate(objects)]
        return next(
            (
                at
                for word, at in words
                if word == noun or (not exactly and self._similar(word, noun))
            ),
            None,
        )

    def _similar(self, one: str, other: str) -> bool:
        first, second = self._vector(one), self._vector(other)
        return bool(first.vector_norm and second.vector_norm and first.similarity(second) > SIMILAR)


def _base_form(token: Any) -> str:
    """The official scorer keeps case, so "TV" counts and "Dog" does not."""
    is_plain = token.text.islower() and token.text.isalpha()
    return str(WORDNET.get(token.text, token.lemma_) if is_plain else token.text)


def _pipeline() -> Any:
    with extras.needed("amber"):
        import spacy

    try:
        return spacy.load(PIPELINE, disable=["parser", "ner"])
    except OSError as error:
        raise OSError(
            f"AMBER needs word vectors: run `python -m spacy download {PIPELINE}`"
        ) from error
