"""Deciding, once for a whole file, which field plays which part. Two readings are an error."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import records
from .records import Record

PARTS = ("answer", "id", "image", "question", "label")
IMAGE_NAMES = ("image", "file_name", "filename", "image_path", "image_name", "image_file", "img")
QUESTION_NAMES = ("question", "query", "prompt")
LABEL_NAMES = ("label", "gt_answer", "ground_truth", "gt", "truth", "reference")
# Any file means a model's answer by these.
ANSWER_NAMES = (
    "caption", "captions", "response", "responses", "prediction", "pred", "model_answer",
    "model_prediction", "ans", "output", "generated_text",
)  # fmt: skip


@dataclass(frozen=True)
class Fields:
    """The user's own choices, by part, and the option through which they are made."""

    chosen: Mapping[str, str] = field(default_factory=dict)
    option: str = "--field"

    @staticmethod
    def parse(assignments: Sequence[str], option: str) -> Fields:
        chosen: dict[str, str] = {}
        for part, _, name in (one.partition("=") for one in assignments):
            if part not in PARTS or not name or part in chosen:
                raise ValueError(f"{option} takes PART=NAME, once for each of {', '.join(PARTS)}")
            chosen[part] = records.field_name(name)
        return Fields(chosen, option)

    def present(self, part: str, rows: Sequence[Record], names: Sequence[str]) -> list[str]:
        """Those of `names` that the rows have; or else the one that the user chose."""
        there = {name for row in rows for name, value in row.items() if value is not None}
        if part not in self.chosen:
            return [name for name in names if name in there and name not in self.chosen.values()]
        if self.chosen[part] not in there:
            raise ValueError(
                f"{self.option} {part}={self.chosen[part]} names no field; there are "
                f"{', '.join(sorted(there))}"
            )
        return [self.chosen[part]]

    def find(
        self,
        part: str,
        rows: Sequence[Record],
        *tiers: Sequence[str],
        same: Callable[[Any], Any] = str,
    ) -> str | None:
        """The field of the first tier that has any. Several must hold the same in every row."""
        for tier in tiers:
            names = self.present(part, rows, tier)
            if len(names) > 1 and any(len({same(row.get(n)) for n in names}) > 1 for row in rows):
                raise self.ambiguity(part, names)
            if names:
                return names[0]
        return None

    def need(self, part: str, rows: Sequence[Record], *tiers: Sequence[str], **how: Any) -> str:
        name = self.find(part, rows, *tiers, **how)
        if name is None:
            raise ValueError(
                f"no field holds the {part}; name it with {self.option} {part}=NAME. The first "
                f"record has {', '.join(rows[0])}"
            )
        return name

    def ambiguity(self, part: str, names: Sequence[str]) -> ValueError:
        return ValueError(
            f"the {part} could be in {' or '.join(names)}; say which with {self.option} {part}=NAME"
        )


def value(row: Record, name: str, number: int) -> Any:
    if records.is_blank(row.get(name)):
        raise ValueError(f"record {number} has no {name}")
    return row[name]


def text_in(row: Record, name: str | None) -> str | None:
    return None if name is None or records.is_blank(row.get(name)) else str(row[name]).strip()


def stem(image: Any) -> str:
    """What stays of a picture's name when it is moved or converted."""
    name = records.image_id(records.base_name(image)).rsplit(".", 1)[0]
    return unicodedata.normalize("NFC", name).casefold()
