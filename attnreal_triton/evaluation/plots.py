"""Figures. Text from users or models is drawn as it is, never as mathtext."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from .. import extras
from ..terminal import one_line

BLUE, ORANGE, GREY, RED = "#0072b2", "#d55e00", "#666666", "#c00000"


def figure(width: float, height: float) -> Any:
    with extras.needed("models"):
        from matplotlib.figure import Figure

    return Figure((width, height), dpi=110, layout="constrained")


def layer_span(layers: Sequence[int] | None) -> str:
    return "all" if layers is None else f"{layers[0]}-{layers[-1]}"


def trade_off(rows: list[dict[str, Any]], best: int | None, fewest_true: float) -> Any:
    """False against true objects, one line for each threshold and layer range."""
    drawing = figure(8, 4.6)
    axes = drawing.subplots()

    def family(row: dict[str, Any]) -> str:
        settings = row["methods"][0]
        return f"threshold {settings['threshold']:g}, layers {layer_span(settings['layers'])}"

    def point(row: dict[str, Any]) -> list[float]:
        ratios = [
            row["scores"]["ratios"][name] for name in ("false_at_equal_recall", "true_objects")
        ]
        return [math.nan if ratio is None else ratio for ratio in ratios]

    for label, group in itertools.groupby(rows[1:], family):
        members = list(group)
        [line] = axes.plot(*zip(*map(point, members), strict=True), "o-", label=label, linewidth=1)
        for row in members:
            axes.annotate(
                f"{row['methods'][0]['alpha']:g}", point(row), (6, 6), textcoords="offset points",
                fontsize=8, color=line.get_color(),
            )  # fmt: skip
    if harmful := [point(row) for row in rows if row["harm"] and not row["harm"]["passes"]]:
        axes.scatter(*zip(*harmful, strict=True), 90, RED, marker="x", label="does harm", zorder=3)
    if best is not None:
        axes.scatter(*point(rows[best]), 260, "none", edgecolors="black", label="chosen")
    axes.scatter(1, 1, 60, "black", marker="s", label="no mitigation")
    axes.axhline(fewest_true, color=GREY, linestyle=":", label="fewest true objects allowed")
    axes.set(xlabel="false objects at equal recall ÷ stock", ylabel="true objects ÷ stock")
    drawing.legend(loc="outside right center", fontsize=9)
    return drawing


def against_recall(
    summaries: Sequence[dict[str, Any]], figures: Sequence[str], titles: Sequence[str]
) -> Any:
    """A point for each summary, with its 95% interval along each of two figures."""
    drawing, points = figure(8, 4.6), []
    axes = drawing.subplots()
    for own, marker in zip(summaries, itertools.cycle("osD^vPX")):
        x, y = (own[name] for name in figures)
        across, along = (own["intervals"][name] for name in figures)
        [point] = axes.plot(x, y, marker)
        axes.plot(across, [y, y], [x, x], along, color=point.get_color(), linewidth=1, alpha=0.6)
        points.append(point)
    axes.set(xlabel=titles[0], ylabel=titles[1])
    names = [textwrap.fill(one_line(own["name"])[:120], 30) for own in summaries]
    for text in drawing.legend(points, names, loc="outside right center").get_texts():
        text.set_parse_math(False)
    return drawing
