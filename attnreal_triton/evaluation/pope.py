"""POPE (Li et al., 2023): yes-or-no questions on whether an object is there."""

from __future__ import annotations

from typing import Any

from . import records
from .records import Record
from .statistics import Counts, Scores, f1, ratio

_LABELS = {"yes": True, "1": True, "true": True, "no": False, "0": False, "false": False}


def says_yes(answer: str) -> bool:
    """The official rule: no if the first sentence has the word "No", "no" or "not"."""
    return not {"No", "no", "not"} & set(answer.split(".")[0].replace(",", "").split())


def score(answers: list[Record], questions: list[Record] | None = None) -> Scores:
    """Labels come from `questions`, by question_id or else by order, or from the answers."""
    has_ids = all("question_id" in record for record in answers)
    indexed = records.by_id(answers, "question_id") if has_ids else _numbered(answers)
    labelled = indexed
    if questions is not None:
        if not has_ids and len(questions) != len(answers):
            raise ValueError(
                f"{len(answers)} answers with no question_id cannot be matched to "
                f"{len(questions)} questions"
            )
        labelled = records.by_id(questions, "question_id") if has_ids else _numbered(questions)

    def count(key: str, record: Record) -> Counts:
        label = str(labelled.get(key, {}).get("label")).strip().lower().removesuffix(".0")
        if label not in _LABELS:
            raise ValueError(
                f"question {key} has no yes or no label; give the file with --questions"
            )
        said, truth = says_yes(records.field(record, "text")), _LABELS[label]
        return {"right": said == truth, "hits": said and truth, "said": said, "present": truth}

    return Scores.of(indexed, count, _formula)


def _numbered(rows: list[Record]) -> dict[str, Record]:
    return {str(number): row for number, row in enumerate(rows, 1)}


def _formula(total: Counts) -> dict[str, Any]:
    precision, recall = ratio(total["hits"], total["said"]), ratio(total["hits"], total["present"])
    return {
        "accuracy": ratio(total["right"], total["items"]),
        "precision": precision,
        "recall": recall,
        "f1": f1(precision, recall),
        "yes": ratio(total["said"], total["items"]),
    }
