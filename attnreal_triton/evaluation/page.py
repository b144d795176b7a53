"""A comparison as one HTML file, which runs no script and fetches nothing."""

from __future__ import annotations

import base64
import collections
import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from .. import files
from ..terminal import printable
from . import photos, plots, tables
from .benchmark import Question
from .comparison import Comparison
from .statistics import Mark, Scored

MOST_PHOTOS, PHOTO_SIDE = 1000, 320


class Piece(NamedTuple):
    text: str
    mark: Mark | None = None


def write(path: files.PathLike, comparison: Comparison, folder: photos.Folder | None) -> None:
    by_photo: dict[str, Any] = collections.defaultdict(dict)
    for column, row in enumerate(comparison.rows):
        for one in row.scores.answers:
            photo = _photo_of(one.question)
            cells = by_photo[photo].setdefault(one.question.key, [[] for _ in comparison.rows])
            cells[column].append(one)
    environment = jinja2.Environment(autoescape=True, finalize=printable, trim_blocks=True)
    template = environment.from_string(files.read_text(Path(__file__).with_name("page.html")))
    shown = list(by_photo.values())[:MOST_PHOTOS]
    text = template.render(
        caption=tables.caption(comparison), table=tables.cells(comparison), plot=_plot(comparison),
        names=[row.name for row in comparison.rows], total=len(by_photo), pieces=_pieces,
        sections=[_section(list(own.values()), folder) for own in shown],
    )  # fmt: skip
    files.write_whole(path, [text])


def _photo_of(question: Question) -> str:
    """Files of captions may each name a photo in their own way, but all give it one key."""
    return question.image if question.text and question.image else question.key


def _section(questions: list[list[list[Scored]]], folder: photos.Folder | None) -> dict[str, Any]:
    firsts = [next(one for cell in cells for one in cell).question for cells in questions]
    name, url = firsts[0].image or firsts[0].key, None
    if folder and firsts[0].image and (found := folder.find(name)):
        with suppress(OSError):  # the page then says that it has no photo
            url = photos.data_url(folder.path / found, PHOTO_SIDE)
    return {"name": name, "photo": url, "questions": list(zip(firsts, questions, strict=True))}


def _pieces(answer: Scored) -> Iterator[Piece]:
    at = 0
    for mark in answer.marks:
        yield from (
            Piece(answer.text[at : mark.start]),
            Piece(answer.text[mark.start : mark.end], mark),
        )
        at = mark.end
    yield Piece(answer.text[at:])


def _plot(comparison: Comparison) -> str | None:
    axes = comparison.benchmark.axes
    summaries = [one for one in comparison.summaries if axes and all(name in one for name in axes)]
    if not (axes and summaries):
        return None
    stored = io.BytesIO()
    plots.against_recall(summaries, axes, list(map(tables.title, axes))).savefig(
        stored, format="png"
    )
    return f"data:image/png;base64,{base64.b64encode(stored.getvalue()).decode()}"
