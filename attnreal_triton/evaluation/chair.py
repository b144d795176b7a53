"""CHAIR (Rohrbach et al., 2018), with the rules of the scorer behind published figures."""

from __future__ import annotations

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import extras, files
from . import downloads, equal_recall, records
from .equal_recall import FirstMention
from .records import Record
from .statistics import Counts, Scores, f1, ratio

_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub"
# Two words that count as one. The reference merges these and no others, so a table entry such
# as "stop sign" needs to be here too. Some, such as "home plate", are here to match nothing.
_UNITS = (
    "motor bike,motor cycle,air plane,traffic light,street light,traffic signal,stop light,"
    "fire hydrant,stop sign,parking meter,suit case,sports ball,baseball bat,baseball glove,"
    "tennis racket,wine glass,hot dog,cell phone,mobile phone,teddy bear,hair drier,potted plant,"
    "laptop computer,home plate,train track"
)
_PAIRS = {
    **{unit: unit for unit in _UNITS.split(",")},
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS.split()},
    "passenger jet": "jet",
    "passenger train": "train",
    "bow tie": "tie",
    "toilet seat": "toilet",
}
# The reference takes WordNet's shortest base form, which for these is not the object's name.
_WORDNET = {"men": "men", "vases": "vas", "taxis": "taxis", "sports": "sport"}
# After these, "skiing" is mostly a noun to the reference's tagger, and so is not reduced to "ski".
_DETERMINERS = {"a", "an", "the", "his", "her", "its", "their"}
_WORD = re.compile(r"\w+(?:(?:[-/]|'s-|'(?=t\b))\w+)*|[^\w\s]")


@dataclass
class ChairScores(Scores):
    mentions: dict[str, list[FirstMention]] = field(default_factory=dict)

    def summary(self, against: Scores | None = None) -> dict[str, Any]:
        """With `against`, also the `ratios` of true and false objects to that run's."""
        summary = super().summary(against)
        if isinstance(against, ChairScores):
            sides = ([side.mentions[key] for key in sorted(self.items)] for side in (self, against))
            summary["ratios"] = equal_recall.compare(*sides)
        return summary


class Chair:
    """`truth` is COCO's instances and captions files, or a JSON map of image id to classes."""

    def __init__(
        self,
        truth: files.PathLike | Sequence[files.PathLike],
        synonyms: files.PathLike | None = None,
    ) -> None:
        table = files.read_text(synonyms or downloads.fetch("synonyms.txt", "--synonyms"))
        # Split as the reference does: the few entries with a stray space then never match.
        lines = [line.strip().split(", ") for line in table.splitlines() if line.strip()]
        if not any(len(words) > 1 for words in lines):
            raise ValueError(f"{synonyms} must have a line for each class: 'class, synonym, ...'")
        self.classes = {word: words[0] for words in lines for word in words}
        self._names = {*self.classes, *" ".join(_PAIRS).split()}
        self.truth: dict[str, set[str]] = defaultdict(set)
        for path in truth if isinstance(truth, list | tuple) else [truth]:
            self._add_truth(path)  # type: ignore[arg-type]

    def objects(self, caption: str) -> list[str]:
        """The class of each mention, in order."""
        return [name for name, _ in self._mentions(caption)]

    def _mentions(self, caption: str) -> list[tuple[str, int]]:
        """Each with the count of the caption's words up to its end."""
        text = caption.lower().replace("\u2019", "'")
        matches = list(_WORD.finditer(text))
        tokens = [match[0] for match in matches]
        words = [self._base_form(*pair) for pair in zip(tokens, ["", *tokens], strict=False)]
        units, at = [], 0
        while at < len(words):
            pair = _PAIRS.get(" ".join(words[at : at + 2]))
            unit, at = (pair, at + 2) if pair else (words[at], at + 1)
            units.append((unit, matches[at - 1].start()))
        has_toilet = any(unit == "toilet" for unit, _ in units)
        starts = [match.start() for match in re.finditer(r"\S+", text)]
        return [
            (self.classes[unit], bisect.bisect(starts, place))
            for unit, place in units
            if unit in self.classes and not (has_toilet and unit == "seat")
        ]

    def _base_form(self, word: str, previous: str) -> str:
        if word in _WORDNET:
            return _WORDNET[word]
        if word in self._names or (word.endswith("ing") and previous in _DETERMINERS):
            return word
        return word[:-1] if word.endswith("s") and word[:-1] in self._names else _lemma(word)

    def check_known(self, ids: Sequence[Any]) -> None:
        unknown = [key for key in map(records.image_id, ids) if key not in self.truth]
        if unknown:
            raise ValueError(
                f"the truth has no image {unknown[0]} ({len(unknown)} of {len(ids)} are missing); "
                "give the annotations of the split that the photos come from"
            )

    def score(self, captions: list[Record]) -> Scores:
        indexed = records.by_id(captions)
        self.check_known([key for key, record in indexed.items() if not record.get("error")])
        firsts = {}

        def count(key: str, record: Record) -> Counts:
            mentions, truth = self._mentions(records.field(record, "text")), self.truth[key]
            earliest = dict(reversed(mentions)).items()
            firsts[key] = [FirstMention(words, name in truth) for name, words in earliest]
            return self._count([name for name, _ in mentions], truth)

        return ChairScores(**vars(Scores.of(indexed, count, _formula)), mentions=firsts)

    def _count(self, mentions: list[str], truth: set[str]) -> Counts:
        invented = sum(name not in truth for name in mentions)
        return {
            "mentions": len(mentions),
            "invented": invented,
            "invents": invented > 0,
            "named": len(set(mentions)),
            "hits": len(truth.intersection(mentions)),
            "present": len(truth),
        }

    def _add_truth(self, path: files.PathLike) -> None:
        content = files.read_json(path)
        try:
            if "annotations" not in content:
                found = [(key, self._class_names(names)) for key, names in content.items()]
            else:
                names = {entry["id"]: entry["name"] for entry in content.get("categories", ())}
                found = [(image["id"], []) for image in content.get("images", ())]
                found += [
                    (one["image_id"], self.objects(one["caption"]))
                    if "caption" in one
                    else (one["image_id"], self._class_names([names[one["category_id"]]]))
                    for one in content["annotations"]
                ]
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(
                f"{path} is neither a COCO annotation file nor a map of image id to classes"
            ) from error
        for key, classes in found:
            self.truth[records.image_id(key)].update(classes)

    def _class_names(self, names: list[str]) -> list[str]:
        if not isinstance(names, list):
            raise TypeError(names)
        names = [name.strip().lower() for name in names]
        if unknown := [name for name in names if name not in self.classes]:
            raise ValueError(f"the truth names the class {unknown[0]!r}, which the synonyms lack")
        return [self.classes[name] for name in names]


def _formula(total: Counts) -> dict[str, Any]:
    precision, recall = ratio(total["hits"], total["named"]), ratio(total["hits"], total["present"])
    return {
        "chair_s": ratio(total["invents"], total["items"]),
        "chair_i": ratio(total["invented"], total["mentions"]),
        "precision": precision,
        "recall": recall,
        "f1": f1(precision, recall),
        "true_objects": total["hits"] / total["items"],
        "false_objects": (total["named"] - total["hits"]) / total["items"],
    }


@functools.lru_cache(maxsize=2**16)
def _lemma(word: str) -> str:
    with extras.needed("eval"):
        import simplemma

    return str(simplemma.lemmatize(word, lang="en")).lower()
