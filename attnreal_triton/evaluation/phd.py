"""PhD (Liu et al., 2024): yes-or-no questions, asked plainly and under misleading context."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import files
from . import records, yes_no
from .benchmark import Answer, Question, Sources, Verdict
from .fields import value
from .questions import Questioned
from .records import Record
from .statistics import Counts, f1, ratio

CONTEXTS = ("iac", "icc")


class Phd(Questioned):
    name = "phd"
    columns, beside = ("index", "accuracy"), ("yes_recall", "no_recall", "unclear", "empty")
    group_names = ("mode",)

    @classmethod
    def of(cls, sources: Sources) -> Any:
        if len(sources.questions) != 1:
            raise ValueError("phd needs its one data.json as --questions")
        [path] = sources.questions
        try:
            return cls({str(path): list(_expanded(records.read(path)))})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not PhD's data.json: {error!r}") from error

    def meaning(self, label: Any) -> bool:
        return yes_no.meaning(label)

    def completed(self, question: Question) -> Question:
        question = super().completed(question)
        return question._replace(groups=(*question.groups, f"task {question.facts['task']}"))

    def questions(self, folder: files.PathLike, prompt: str | None) -> list[Question]:
        """The file does not say which of COCO's two folders holds a photo."""

        def placed(question: Question) -> Question:
            other = (question.image or "").replace("val2014", "train2014")
            return question._replace(image=other) if Path(folder, other).exists() else question

        return list(map(placed, super().questions(folder, prompt)))

    def verdict(self, answer: Answer) -> Verdict:
        counts = yes_no.counts(yes_no.said(answer.text), self.meaning(answer.question.label))
        return yes_no.whole(answer.text, counts)

    def formula(self, total: Counts) -> dict[str, Any]:
        usual = yes_no.formula(total)
        no_recall = ratio(total["right"] - total["hits"], total["asked"] - total["present"])
        return {
            "index": f1(usual["recall"], no_recall),
            "yes_recall": usual["recall"],
            "no_recall": no_recall,
            **{name: usual[name] for name in ("accuracy", "yes", "unclear")},
        }


def _expanded(items: list[Record]) -> Iterator[Record]:
    """A row for each question of each mode."""
    for number, item in enumerate(items, 1):
        image = records.plain_id(value(item, "image_id", number))
        if item.get("ccs_description"):
            path, modes = f"CCS_images/{image}.png", {"ccs": ""}
        else:
            path = f"val2014/COCO_val2014_{image.zfill(12)}.jpg"
            modes = {"base": "", **{mode: item["context"][mode] + "\n" for mode in CONTEXTS}}
        for mode, context in modes.items():
            for label in ("yes", "no"):
                yield {
                    "question_id": f"{mode}_{number}_{label}", "image": path, "label": label,
                    "question": context + value(item, f"{label}_question", number),
                    "mode": mode, "task": value(item, "task", number),
                }  # fmt: skip
