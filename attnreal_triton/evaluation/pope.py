"""POPE (Li et al., 2023): yes-or-no questions on whether an object is there."""

from __future__ import annotations

from typing import Any

from . import yes_no
from .benchmark import Answer, Reading, Verdict
from .joining import SPLIT_NAMES
from .questions import Questioned
from .records import Record
from .statistics import Counts, Scores, ratio


def says_yes(answer: str) -> bool:
    """The official rule: no if the first sentence has the word "No", "no" or "not"."""
    if (number := yes_no.as_number(answer)) is not None:
        return number
    return not {"No", "no", "not"} & set(answer.split(".")[0].replace(",", "").split())


class Pope(Questioned):
    name = "pope"
    columns, beside = ("accuracy", "f1"), ("precision", "recall", "yes", "unclear", "empty")
    axes = ("recall", "false_yes")
    group_names = SPLIT_NAMES

    def meaning(self, label: Any) -> bool:
        return yes_no.meaning(label)

    def verdict(self, answer: Answer) -> Verdict:
        says = says_yes(answer.text)
        counts = yes_no.counts(says, self.meaning(answer.question.label))
        counts["unclear"] = yes_no.said(answer.text.split(". ")[0]) != says
        return yes_no.whole(answer.text, counts)

    def formula(self, total: Counts) -> dict[str, Any]:
        false_yes = ratio(total["said"] - total["hits"], total["asked"] - total["present"])
        return {**yes_no.formula(total), "false_yes": false_yes}


def score(answers: list[Record], questions: list[Record] | None = None, **reading: Any) -> Scores:
    """Labels come from `questions`, or else from the answers. `reading` is as for `Reading`."""
    return Pope({"questions": questions} if questions else None).score(answers, Reading(**reading))
