"""WHOOPS (Bitton-Guetta et al., 2023): questions on pictures that defy common sense."""

from __future__ import annotations

from typing import Any

from . import vlmbias, yes_no
from .benchmark import Answer, Question, Verdict
from .questions import Questioned
from .statistics import Counts

# The classes of EnAR's supplement. A category is known by its first word, as in its Table 5.
_CLASSES = {
    "all social": (
        "age celebrity cultural folklore social unusual unsuitable untypical inability incorrect"
    ),
    "all natural": (
        "biological nature physics principles refraction object color visual safety temporal"
    ),
    "all symbolic": "art symbolic geographic unnatural nutrition health",
}
_CLASS_OF = {word: name for name, words in _CLASSES.items() for word in words.split()}


class Whoops(Questioned):
    name = "whoops"
    columns, beside = ("accuracy",), ("loose_accuracy", "empty")
    group_names = ("commonsense_category", "category")

    def completed(self, question: Question) -> Question:
        question = super().completed(question)
        if not question.groups:
            raise ValueError("it has no category")
        word = question.groups[0].split()[0].replace("-", "").lower()
        wider = (_CLASS_OF[word],) if word in _CLASS_OF else ()
        return question._replace(groups=(*question.groups, *wider))

    def verdict(self, answer: Answer) -> Verdict:
        label = answer.question.label
        truths = label if isinstance(label, list) else [label]
        return yes_no.whole(answer.text, vlmbias.rightness(answer.text, *truths))

    def formula(self, total: Counts) -> dict[str, Any]:
        return vlmbias.accuracies(total)
