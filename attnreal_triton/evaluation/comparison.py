"""Several systems' answers to one benchmark, each under a name that says what was scored."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from . import photos, records, storage
from .benchmark import Benchmark, Reading, system_field
from .records import Record
from .statistics import Scores


class Row(NamedTuple):
    name: str
    scores: Scores


class Source(NamedTuple):
    path: Path
    name: str | None = None

    @staticmethod
    def parse(text: str) -> Source:
        """PATH, or NAME=PATH."""
        name, _, path = text.partition("=")
        return Source(Path(path), name) if path and not os.path.exists(text) else Source(Path(text))

    @property
    def header(self) -> dict[str, Any]:
        """Empty unless it is a run."""
        path = self.path / "run.json"
        return storage.read_header(path) if path.exists() else {}


def rows_of(benchmark: Benchmark, sources: Sequence[Source], reading: Reading) -> list[Row]:
    """A source with several systems gives a row for each."""
    found = _rows_by_source(benchmark, sources, [reading] * len(sources))
    return [row for rows in found for row in rows]


def _rows_by_source(
    benchmark: Benchmark, sources: Sequence[Source], readings: Sequence[Reading]
) -> Iterator[list[Row]]:
    stems = [one.path.resolve().name if one.path.is_dir() else one.path.stem for one in sources]
    is_clear = len(set(stems)) == len({one.path.resolve() for one in sources})
    for source, stem, reading in zip(sources, stems, readings, strict=True):
        name = (stem if is_clear else str(source.path)) if source.name is None else source.name
        cut = f", cut to {reading.max_words} words" if reading.max_words else ""
        if source.header:  # what was said of other files' fields does not hold for a run
            reading = Reading(max_words=reading.max_words)
        systems = _systems(records.read(source.path), source)
        try:
            yield [
                Row(": ".join(filter(None, (name, system))) + cut, _scored(benchmark, own, reading))
                for system, own in systems.items()
            ]
        except ValueError as error:
            raise ValueError(f"{source.path}: {error}") from error


def _scored(benchmark: Benchmark, answers: list[Record], reading: Reading) -> Scores:
    scores = benchmark.score(answers, reading)
    if scores.coverage.unjudged == scores.coverage.answers:
        raise ValueError("none of the judge's verdicts could be read")
    return scores


def summaries(
    benchmark: Benchmark, answers: Source, others: Sequence[Source], reading: Reading
) -> list[dict[str, Any]]:
    """Each system in `answers` against each in `others`, or alone.

    A cut holds for both sides, unless the other is the same file: that shows what the cut does.
    """
    whole = dataclasses.replace(reading, max_words=None)
    readings = [
        whole if one.path.resolve() == answers.path.resolve() else reading for one in others
    ]
    own, *theirs = _rows_by_source(benchmark, [answers, *others], [reading, *readings])
    if not others:
        return [{"name": row.name, **row.scores.summary()} for row in own]
    return [paired(row, other) for row in own for rows in theirs for other in rows]


def photos_of(sources: Sequence[Source]) -> photos.Folder | None:
    """The folder that one of the runs was made from, if it is still there."""
    places = (one.header.get("photos", "") for one in sources)
    return next((photos.Folder(place) for place in places if os.path.isdir(place)), None)


def _systems(answers: list[Record], source: Source) -> dict[str, list[Record]]:
    field, header = system_field(answers), source.header
    labels = header.get("names") or list(map(_label, header.get("variants", ())))
    if field is None:
        return {labels[0] if labels else "": answers}
    systems = collections.defaultdict(list)
    for row in answers:
        systems[str(row.get(field))].append(row)
    if field == "variant" and len(set(labels)) == len(systems):
        return {labels[int(at)]: own for at, own in systems.items()}
    return {f"{field} {name}": own for name, own in systems.items()}


def _label(methods: list[dict[str, Any]]) -> str:
    parts = (f"{one['name']} {one['alpha']}" if "alpha" in one else one["name"] for one in methods)
    return "+".join(parts) or "none"


def common_keys(rows: Sequence[Row]) -> Collection[str]:
    """Of the questions that `rows` answered. Raises unless they can be paired."""
    for row in rows[1:]:
        paired(row, rows[0])
    return rows[0].scores.asked.keys() if rows else ()


def paired(row: Row, other: Row) -> dict[str, Any]:
    try:
        return {"name": row.name, "against": other.name, **row.scores.summary(other.scores)}
    except ValueError as error:
        raise ValueError(f"{row.name} and {other.name}: {error}") from error


@dataclass
class Comparison:
    """Each row is paired with the first."""

    benchmark: Benchmark
    rows: list[Row]

    @functools.cached_property
    def summaries(self) -> list[dict[str, Any]]:
        first, *others = self.rows
        return [
            {"name": first.name, **first.scores.summary()},
            *(paired(one, first) for one in others),
        ]
