"""Scores as tables. A name from a user stays text in every format."""

from __future__ import annotations

import csv
import functools
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from ..terminal import one_line
from .comparison import Comparison
from .statistics import Coverage

Summary = dict[str, Any]
EQUAL_RECALL = "false_at_equal_recall"
TITLES = {
    "chair_s": "CHAIRs", "chair_i": "CHAIRi", "chair": "CHAIR", "f1": "F1", "seconds": "s/answer",
}  # fmt: skip
_SMALL = ("seconds", "rating", "correctness", "detail", "true_objects", "false_objects")
_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # after a row's end these would be options
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}",
}  # fmt: skip


def title(name: str) -> str:
    return TITLES.get(name, name.replace("_", " ").capitalize())


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def coverage(summary: Summary) -> str:
    return str(Coverage(summary["count"], *(summary[name] for name in Coverage._fields[1:])))


def ratio_text(summary: Summary, name: str) -> str:
    ratios = summary["ratios"]
    return "{} ({} to {})".format(*map(figure, (ratios[name], *ratios["intervals"][name])))


def _digits(name: str) -> int:
    return 2 if name in _SMALL else 1


def _change(summary: Summary, name: str) -> str:
    difference = summary.get("difference", {})
    if name not in difference:
        return ""
    figures = (difference[name], *difference["intervals"][name])
    return "{} ({} to {})".format(*(f"{one:+.{_digits(name)}f}" for one in figures))


def _parts(summaries: list[Summary]) -> Iterator[tuple[str, Summary]]:
    """The rows of the whole under "all", and then those of each group."""
    yield from (("all", one) for one in summaries)
    for group in dict.fromkeys(name for one in summaries for name in one.get("groups", ())):
        for one in summaries:
            if group in one.get("groups", ()):
                yield group, {**one["groups"][group], "name": one["name"]}


def in_full(summary: Summary) -> str:
    """Every figure of one system, and of each of its groups."""
    lines: list[str] = []
    for group, own in _parts([{"name": "", **summary}]):
        label = ", ".join(filter(None, (own["name"], group if "groups" in summary else "")))
        lines += [""] * bool(lines) + [one_line(f"{label}: answers {coverage(own)}").lstrip(": ")]
        paired = f"     minus {one_line(summary.get('against', 'stock'))}, paired"
        lines.append(f"{'':16}{'score':>8}  95% interval" + paired * ("difference" in own))
        for name, (low, high) in own["intervals"].items():
            interval = f"{low:.{_digits(name)}f} to {high:.{_digits(name)}f}"
            lines.append(f"{name:16}{own[name]:8.2f}  {interval:17}{_change(own, name)}".rstrip())
        for name in own.get("ratios", {}).get("intervals", ()):
            lines.append(f"{name} ÷ the other's: {ratio_text(own, name)}")
    if judge := summary.get("model_labelled_by"):
        lines.append(one_line(f"Ratings are model-labelled, by {judge}."))
    return "\n".join(lines)


def cells(comparison: Comparison) -> list[list[str]]:
    """The header, and a line for each row and group."""
    benchmark, parts = comparison.benchmark, list(_parts(comparison.summaries))
    columns: dict[str, Callable[[Summary], str]] = {}

    def plain(name: str) -> Callable[[Summary], str]:
        digits = 0 if name == "words" else _digits(name)
        return lambda own: f"{own[name]:.{digits}f}" if name in own else ""

    for name in (*benchmark.columns, *benchmark.beside, "words", "repeating", "seconds"):
        if any(name in own for _, own in parts):
            columns[title(name)] = plain(name)
            if name in benchmark.columns and len(comparison.rows) > 1:
                columns[f"{title(name)} change"] = functools.partial(_change, name=name)
        if name == benchmark.columns[-1] and any("ratios" in own for _, own in parts):
            columns["False at equal recall"] = lambda own: (
                ratio_text(own, EQUAL_RECALL) if "ratios" in own else "1"
            )
    columns["Answers"] = coverage
    has_groups = len(parts) > len(comparison.rows)
    return [
        ["Name", *["Part"] * has_groups, *columns],
        *(
            [
                one_line(own["name"]),
                *[one_line(group)] * has_groups,
                *(cell(own) for cell in columns.values()),
            ]
            for group, own in parts
        ),
    ]


def caption(comparison: Comparison) -> str:
    text = f"Benchmark: {comparison.benchmark.name}."
    if len(comparison.rows) > 1:
        text += f" Changes are paired against {comparison.rows[0].name}, with 95% intervals."
    if comparison.benchmark.judge:
        text += f" Ratings are model-labelled, by {comparison.benchmark.judge.model}."
    return one_line(text)


def as_text(comparison: Comparison) -> str:
    lines = cells(comparison)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = (
        [
            cell.rjust(width) if at else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(line, widths, strict=True))
        ]
        for line in lines
    )
    return "\n".join([*map("  ".join, padded), caption(comparison)])


def as_markdown(comparison: Comparison) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_{}\[\]<>|#!~&$:@])", r"\\\1", text)

    header, *lines = ([escaped(cell) for cell in line] for line in cells(comparison))
    table = (f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))
    return "\n".join([*table, "", escaped(caption(comparison))])


def as_latex(comparison: Comparison) -> str:
    """It needs the package booktabs."""
    escapes = str.maketrans(_LATEX)
    table = cells(comparison)
    header, *lines = (
        " & ".join(cell.translate(escapes) for cell in line) + r" \\" for line in table
    )
    return "\n".join([
        f"% {caption(comparison).translate(escapes)}",
        rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}",
        r"\toprule", header, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}",
    ])  # fmt: skip


def as_csv(comparison: Comparison) -> str:
    """Every figure as a number, with the ends of its interval in columns of their own."""

    def text(name: str) -> str:  # a spreadsheet takes a cell that starts so for a formula
        return re.sub(r"^(?=[=+\-@])", "'", one_line(name))

    rows = []
    for group, own in _parts(comparison.summaries):
        row = {"name": text(own["name"]), "part": text(group)}
        row.update({name: own[name] for name in ("count", *Coverage._fields[1:])})
        for ending, figures in (
            ("", own),
            ("_change", own.get("difference", {})),
            ("_ratio", own.get("ratios", {})),
        ):
            for name, (low, high) in figures.get("intervals", {}).items():
                column = name + ending
                row.update({column: figures[name], f"{column}_low": low, f"{column}_high": high})
        rows.append(row)
    names, stored = list({name: None for row in rows for name in row}), io.StringIO()
    writer = csv.DictWriter(stored, names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return stored.getvalue().rstrip("\n")


def as_json(comparison: Comparison) -> str:
    return json.dumps({"caption": caption(comparison), "rows": comparison.summaries})


FORMATS = {
    "text": as_text, "markdown": as_markdown, "latex": as_latex, "csv": as_csv, "json": as_json,
}  # fmt: skip
