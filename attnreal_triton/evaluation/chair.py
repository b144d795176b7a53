"""CHAIR (Rohrbach et al., 2018), with the rules of the scorer behind published figures."""

from __future__ import annotations

import bisect
import collections
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import extras, files
from . import downloads, equal_recall, photos, questions, records
from .benchmark import Answer, Benchmark, Question, Reading, Sources, Verdict
from .equal_recall import FirstMention
from .fields import stem
from .records import Record
from .statistics import Counts, Mark, Scores, f1, ratio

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
_OPENERS = {pair.split()[0] for pair in _PAIRS}
# The reference takes WordNet's shortest base form, which for these is not the object's name.
WORDNET = {"men": "men", "vases": "vas", "taxis": "taxis", "sports": "sport", "leaves": "leaf"}
# After these, "skiing" is mostly a noun to the reference's tagger, and so is not reduced to "ski".
_DETERMINERS = {"a", "an", "the", "his", "her", "its", "their"}
_WORD = re.compile(r"\w+(?:(?:[-/]|'s-|'(?=t\b))\w+)*|[^\w\s]", re.IGNORECASE)


class Mention(NamedTuple):
    name: str  # of its class
    start: int
    end: int


class ChairScores(Scores):
    def summary(self, against: Scores | None = None) -> dict[str, Any]:
        """With `against`, also the `ratios` of true and false objects to that run's."""
        summary = super().summary(against)
        if isinstance(against, ChairScores):
            summary["ratios"] = equal_recall.compare(self._firsts, against._firsts)
        return summary

    @functools.cached_property
    def _firsts(self) -> list[list[FirstMention]]:
        """For each photo, where each of its captions first names each class."""
        found: dict[str, list[FirstMention]] = {key: [] for key in sorted(self.items)}
        for one in self.answers:
            weight = 1 / self.items[one.question.key]["items"]
            firsts = {mark.name: mark for mark in reversed(one.marks)}.values()
            found[one.question.key] += [FirstMention(m.words, m.is_true, weight) for m in firsts]
        return list(found.values())


class Chair(Benchmark):
    """`truth` is COCO's instances and captions files, or a JSON map of image id to classes."""

    name = "chair"
    takes = ("truth", "synonyms", "questions")
    columns, beside = ("chair_s", "chair_i", "f1"), ("recall",)
    axes = ("recall", "chair_i")
    kind_of_scores = ChairScores
    asked: Sequence[Question] = ()  # in place of one prompt for every photo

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
        self.truth: dict[str, set[str]] = collections.defaultdict(set)
        self._file_names: dict[str, str] = {}  # by id, where the truth has them
        for path in truth if isinstance(truth, list | tuple) else [truth]:
            self._add_truth(path)  # type: ignore[arg-type]

    @classmethod
    def of(cls, sources: Sources) -> Chair:
        if not sources.truth:
            raise ValueError("chair needs --truth")
        benchmark = cls(sources.truth, sources.synonyms)
        benchmark.asked = questions.unlabelled(sources)
        return benchmark

    def objects(self, caption: str) -> list[str]:
        """The class of each mention, in order."""
        return [mention.name for mention in self._mentions(caption)]

    def _mentions(self, caption: str) -> list[Mention]:
        matches = list(_WORD.finditer(caption.replace("\u2019", "'")))
        tokens = [match[0].lower() for match in matches]
        words = list(map(self._base_form, tokens, ["", *tokens]))
        found, at = [], 0
        while at < len(words):
            pair = words[at] in _OPENERS and _PAIRS.get(" ".join(words[at : at + 2]))
            unit, last = (pair, at + 1) if pair else (words[at], at)
            if unit in self.classes:
                found.append(Mention(unit, matches[at].start(), matches[last].end()))
            at = last + 1
        has_toilet = any(one.name == "toilet" for one in found)
        return [
            one._replace(name=self.classes[one.name])
            for one in found
            if not (has_toilet and one.name == "seat")
        ]

    def _base_form(self, word: str, previous: str) -> str:
        if word in WORDNET:
            return WORDNET[word]
        if word in self._names or (word.endswith("ing") and previous in _DETERMINERS):
            return word
        return word[:-1] if word.endswith("s") and word[:-1] in self._names else _lemma(word)

    def questions(self, folder: files.PathLike, prompt: str | None) -> list[Question]:
        return questions.asked_of(folder, prompt, self.asked)

    def check(self, asked: Sequence[Question]) -> None:
        questions.check_images(asked)
        seen: dict[str, str | None] = {}
        for question, key in zip(asked, self.keys([one.image for one in asked]), strict=True):
            if seen.setdefault(key, question.image) != question.image:
                raise ValueError(
                    f"{seen[key]} and {question.image} are both image {key} of the truth"
                )

    def keys(self, names: Sequence[str | None]) -> list[str]:
        """The truth's id for each file."""
        return self._keys([photos.Named(name, None) for name in names], "--field")

    def matched(self, rows: list[Record], reading: Reading, answer_field: str) -> list[Question]:
        given = photos.named(rows, reading.fields)
        return [
            Question(key, one.name or self._file_names.get(key, key), None)
            for one, key in zip(given, self._keys(given, reading.fields.option), strict=True)
        ]

    def _keys(self, given: Sequence[photos.Named], option: str) -> list[str]:
        keys = [self._key_of_file(name) if name else key for name, key in given]
        unknown = [one for one, key in zip(given, keys, strict=True) if key not in self.truth]
        if unknown:
            raise ValueError(
                f"the truth has no image {unknown[0].name or unknown[0].id} ({len(unknown)} of "
                f"{len(given)} are missing); give the annotations of the split that the photos "
                "come from"
            )
        for (name, own), key in zip(given, keys, strict=True):
            if name and own not in (None, key, records.image_id(name)) and own in self.truth:
                raise ValueError(
                    f"a row has the image_id {own}, but its file {name} is image {key}; say which "
                    f"counts with {option} id=image_id or {option} image=NAME"
                )
        return list(map(str, keys))

    def _key_of_file(self, name: str) -> str | None:
        """The truth's own file names decide. A name's digits count only where it has none."""
        for form, keys in zip(
            (name, records.base_name(name), stem(name)), self._by_file, strict=True
        ):
            if found := keys.get(form):
                return found[0] if len(found) == 1 else None
        key = records.image_id(name)
        return None if key in self._file_names else key

    @functools.cached_property
    def _by_file(self) -> list[dict[str, list[str]]]:
        """The ids by whole name, by base name and by stem."""
        tables: list[Any] = [collections.defaultdict(list) for _ in range(3)]
        for key in self.truth:
            name = self._file_names.get(key, key)
            for table, form in zip(
                tables, (name, records.base_name(name), stem(name)), strict=True
            ):
                table[form].append(key)
        return tables

    def totals(self, asked: Sequence[Question]) -> Mapping[str | None, int]:
        return {None: len(self.truth)}

    def verdict(self, answer: Answer) -> Verdict:
        truth = self.truth[answer.question.id]
        starts = [match.start() for match in re.finditer(r"\S+", answer.text)]
        marks = [
            Mark(start, end, name in truth, name, bisect.bisect(starts, end - 1))
            for name, start, end in self._mentions(answer.text)
        ]
        named, invented = {mark.name for mark in marks}, sum(not mark.is_true for mark in marks)
        counts = {
            "mentions": len(marks), "invented": invented, "invents": invented > 0,
            "named": len(named), "hits": len(truth & named), "present": len(truth),
        }  # fmt: skip
        return Verdict(counts, marks)

    def formula(self, total: Counts) -> dict[str, Any]:
        precision = ratio(total["hits"], total["named"])
        recall = ratio(total["hits"], total["present"])
        return {
            "chair_s": ratio(total["invents"], total["items"]),
            "chair_i": ratio(total["invented"], total["mentions"]),
            "precision": precision,
            "recall": recall,
            "f1": f1(precision, recall),
            "true_objects": total["hits"] / total["items"],
            "false_objects": (total["named"] - total["hits"]) / total["items"],
        }

    def _add_truth(self, path: files.PathLike) -> None:
        content = files.read_json(path)
        try:
            if "annotations" not in content:
                found = [(key, self._class_names(names)) for key, names in content.items()]
                files.unique([(records.image_id(key), None) for key, _ in found])
            else:
                names = {entry["id"]: entry["name"] for entry in content.get("categories", ())}
                found = [(image["id"], []) for image in content.get("images", ())]
                for image in content.get("images", ()):
                    if image.get("file_name"):
                        self._file_names[records.image_id(image["id"])] = str(image["file_name"])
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


@functools.lru_cache(maxsize=2**16)
def _lemma(word: str) -> str:
    with extras.needed("eval"):
        import simplemma

    return str(simplemma.lemmatize(word, lang="en")).lower()
