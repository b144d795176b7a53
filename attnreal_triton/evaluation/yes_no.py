"""What the benchmarks of yes-or-no questions have in common."""

from __future__ import annotations

import re
from typing import Any

from .benchmark import Verdict
from .statistics import Counts, Mark, f1, ratio

_NUMBERS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_LABELS = {"yes": True, "no": False, **_NUMBERS}


def is_label(label: Any) -> bool:
    return str(label).strip().lower() in _LABELS


def meaning(label: Any) -> bool:
    if not is_label(label):
        raise ValueError(f"its label is {label!r}, not yes or no")
    return _LABELS[str(label).strip().lower()]


def as_number(answer: str) -> bool | None:
    """Scripts often save 1 and 0, or true and false, in place of the model's words."""
    return _NUMBERS.get(answer.strip().lower())


def said(answer: str) -> bool | None:
    """Yes or no if the answer holds one of the two words and not the other, as in VLMEvalKit."""
    words = {"yes", "no"} & set(re.findall(r"\w+", answer.lower()))
    return "yes" in words if len(words) == 1 else as_number(answer)


def whole(answer: str, counts: Counts) -> Verdict:
    """With all of the answer marked as right or wrong."""
    return Verdict(counts, [Mark(0, len(answer), bool(counts["right"]))])


def counts(says: bool | None, truth: bool, positive: bool = True) -> Counts:
    return {
        "asked": 1, "right": says == truth, "unclear": says is None, "yes": says is True,
        "hits": says == truth == positive, "said": says == positive, "present": truth == positive,
    }  # fmt: skip


def formula(total: Counts) -> dict[str, Any]:
    precision, recall = ratio(total["hits"], total["said"]), ratio(total["hits"], total["present"])
    return {
        "accuracy": ratio(total["right"], total["asked"]),
        "precision": precision,
        "recall": recall,
        "f1": f1(precision, recall),
        "yes": ratio(total["yes"], total["asked"]),
        "unclear": ratio(total["unclear"], total["asked"]),
    }
