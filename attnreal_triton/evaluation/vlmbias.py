"""VLMBias (Vo et al., 2025): does a model count what it sees, or what it remembers?"""

from __future__ import annotations

from typing import Any

from . import records, yes_no
from .benchmark import Answer, Question, Verdict
from .questions import Questioned
from .statistics import Counts, ratio

_MARKS = " \n.,!\"'*"


def normal(text: Any) -> str:
    return records.plain_id(str(text).strip().lower().strip("{}"))


def matches(answer: str, *references: Any) -> list[bool]:
    """Which references the answer is: exactly, or if it is none of them so, by its digits."""
    text, wanted = normal(answer), list(map(normal, references))
    if text in wanted:
        return [text == one for one in wanted]
    return [bool(_digits(text)) and _digits(text) == _digits(one) for one in wanted]


def rightness(answer: str, *truths: Any) -> Counts:
    """The official rule fails "Yes." for its full stop, so a looser one stands beside it."""
    is_right = any(matches(answer, *truths))
    bare_answer, *bare_truths = (str(one).strip(_MARKS) for one in (answer, *truths))
    return {"right": is_right, "nearly": is_right or any(matches(bare_answer, *bare_truths))}


def accuracies(total: Counts) -> dict[str, Any]:
    return {
        "accuracy": ratio(total["right"], total["items"]),
        "loose_accuracy": ratio(total["nearly"], total["items"]),
    }


def _digits(text: str) -> str:
    return "".join(filter(str.isdigit, text))


class VlmBias(Questioned):
    name = "vlmbias"
    columns, beside = ("accuracy", "biased"), ("loose_accuracy", "neither", "empty")
    group_names = ("topic",)

    def meaning(self, label: Any) -> str:
        return normal(label)

    def completed(self, question: Question) -> Question:
        if records.is_blank(question.facts.get("expected_bias")):
            raise ValueError("it has no expected_bias")
        return super().completed(question)

    def verdict(self, answer: Answer) -> Verdict:
        question = answer.question
        right, biased = matches(answer.text, question.label, question.facts["expected_bias"])
        counts = {"right": right, "biased": biased, "neither": not (right or biased)}
        return yes_no.whole(answer.text, {**rightness(answer.text, question.label), **counts})

    def formula(self, total: Counts) -> dict[str, Any]:
        shares = {name: ratio(total[name], total["items"]) for name in ("biased", "neither")}
        return {**accuracies(total), **shares}
