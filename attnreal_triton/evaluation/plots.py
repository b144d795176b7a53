"""Figures. Text from users or models is drawn as it is, never as mathtext."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ..extras import load

BLUE, ORANGE, GREY, RED = "#0072b2", "#d55e00", "#666666", "#c00000"


def figure(width: float, height: float) -> Any:
    return load("matplotlib.figure", "models").Figure(
        (width, height), dpi=110, layout="constrained"
    )


def layer_span(layers: Sequence[int] | None) -> str:
    return "all" if layers is None else f"{layers[0]}-{layers[-1]}"


def trade_off(rows: list[dict[str, Any]], best: int | None, most_looping: float) -> Any:
    """Hallucination against F1, one line for each threshold and layer range."""
    drawing = figure(11, 4.6)
    panels = drawing.subplots(1, 2, sharex=True, sharey=True)

    def family(row: dict[str, Any]) -> str:
        settings = row["settings"]
        return f"threshold {settings['threshold']:g}, layers {layer_span(settings['layers'])}"

    for axes, kind, title in zip(
        panels, ("alone", "guarded"), ("AttnReal", "With the loop guard"), strict=True
    ):
        origin = (rows[0]["alone"]["chair_i"], rows[0]["alone"]["f1"])
        for label, group in itertools.groupby(rows[1:], family):
            members = list(group)
            points = [(row[kind]["chair_i"], row[kind]["f1"]) for row in members]
            [line] = axes.plot(
                *zip(origin, *points, strict=True), "o-", label=label, markersize=4, linewidth=1
            )
            for row, point in zip(members, points, strict=True):
                axes.annotate(
                    f"{row['settings']['alpha']:g}", point, (4, 4), textcoords="offset points",
                    fontsize=8, color=line.get_color(),
                )  # fmt: skip
        looping = [row[kind] for row in rows if row[kind]["looping"] > most_looping]
        axes.scatter(
            [one["chair_i"] for one in looping],
            [one["f1"] for one in looping],
            70,
            RED,
            marker="x",
            label=f"over {most_looping:g}% of captions loop",
            zorder=3,
        )
        axes.scatter(*origin, 60, "black", marker="s", label="no mitigation", zorder=3)
        axes.set(title=title, xlabel="CHAIRi, % (lower is better)")
    if best is not None:
        chosen = rows[best]["guarded"]
        panels[1].scatter(
            chosen["chair_i"],
            chosen["f1"],
            260,
            "none",
            marker="o",
            edgecolors="black",
            label="chosen",
        )
    panels[0].set_ylabel("F1, % (higher is better)")
    drawing.legend(*panels[1].get_legend_handles_labels(), loc="outside right center", fontsize=9)
    return drawing
