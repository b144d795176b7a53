"""AMBER's generative task (Wang et al., 2023)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import extras, files
from . import downloads, records
from .records import Record
from .statistics import Counts, Scores, ratio

SIMILAR = 0.8
PIPELINE = "en_core_web_lg"
_FILES = ("annotations.json", "relation.json", "safe_words.txt")


class Amber:
    """`data` is a folder with AMBER's files; `language` a loaded spaCy pipeline with vectors."""

    def __init__(self, data: files.PathLike | None = None, language: Any = None) -> None:
        annotations, relations, safe = (
            Path(data, name) if data else downloads.fetch(name, "--data") for name in _FILES
        )
        entries = files.read_json(annotations)
        self.images = {str(one["id"]): one for one in entries if one["type"] == "generative"}
        self.related: dict[str, list[str]] = files.read_json(relations)
        self.safe = set(files.read_text(safe).split())
        self.counted = {*self.related, *(word for words in self.related.values() for word in words)}
        self.language = language or _pipeline()
        self._vector = functools.cache(self.language.make_doc)

    def check_known(self, ids: Sequence[Any]) -> None:
        if unknown := [key for key in map(records.image_id, ids) if key not in self.images]:
            raise ValueError(f"AMBER's generative task has no image {unknown[0]}")

    def score(self, responses: list[Record]) -> Scores:
        indexed = records.by_id(responses)
        self.check_known([key for key, record in indexed.items() if not record.get("error")])
        return Scores.of(indexed, self._count, _formula)

    def _count(self, key: str, record: Record) -> Counts:
        truth, lures = self.images[key]["truth"], self.images[key]["hallu"]
        tokens = self.language(records.field(record, "text"))
        # The official scorer keeps case, so a capitalised noun does not count.
        nouns = [one.lemma_ for one in tokens if one.tag_.startswith("NN") and one.text.islower()]
        nouns = [noun for noun in nouns if noun in self.counted]
        covered, lured, rejected = set(), set(), 0
        for noun in nouns:
            if noun in self.safe:
                continue
            hit = self._match(noun, truth, exactly=True)
            if hit is None:
                lured |= {self._match(noun, lures, exactly) for exactly in (True, False)}
                hit = self._match(noun, truth, exactly=False)
            covered.add(hit)
            rejected += hit is None
        return {
            "nouns": len(nouns), "rejected": rejected, "invents": rejected > 0,
            "covered": len(covered - {None}), "present": len(truth),
            "lured": len(lured - {None}), "lures": len(lures),
        }  # fmt: skip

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


def _pipeline() -> Any:
    with extras.needed("amber"):
        import spacy

    try:
        return spacy.load(PIPELINE, disable=["parser", "ner"])
    except OSError as error:
        raise OSError(
            f"AMBER needs word vectors: run `python -m spacy download {PIPELINE}`"
        ) from error


def _formula(total: Counts) -> dict[str, Any]:
    return {
        "chair": ratio(total["rejected"], total["nouns"]),
        "cover": ratio(total["covered"], total["present"]),
        "hal": ratio(total["invents"], total["items"]),
        "cog": ratio(total["lured"], total["lures"]),
    }
