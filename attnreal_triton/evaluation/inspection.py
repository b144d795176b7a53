"""Pictures of what a method does on one photo."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..hf.application import apply
from ..hf.request import Request
from ..hf.trace import Trace
from ..hf.vlm import VLM, Answer
from ..layout import Role
from ..methods.attnreal import AttnReal
from ..methods.enar import EnAR
from ..methods.enar.attend import per_token
from ..methods.method import Method
from . import plots

LINE_WIDTH = 128  # characters of the caption
SMOOTHING = 9  # steps
SINK_AGES = (5, 30)  # steps after a token


def attention(
    vlm: VLM, picture: Any, prompt: str, methods: Sequence[Method], max_new_tokens: int
) -> Any:
    """Visual against output attention with and without `methods`, and the caption's sinks."""
    inputs = vlm.inputs([[picture]], [prompt])

    def traced(methods: Sequence[Method]) -> tuple[Answer, Trace]:
        with apply(vlm.model, *methods, processor=vlm.processor, trace=True) as handle:
            sequences = vlm.model.generate(
                **inputs,
                images=vlm.images([[picture]]),
                do_sample=False,
                max_new_tokens=max_new_tokens,
            )
        assert handle.trace is not None
        return vlm.answers(sequences, inputs, handle.endings)[0], handle.trace

    (_, plain), (answer, trace) = traced([AttnReal(1.0)]), traced(methods)
    lines = _wrapped([vlm.processor.tokenizer.decode([token]) for token in answer.tokens])
    text_height = 0.6 + 0.21 * len(lines)
    drawing = plots.figure(11.5, 3.3 + text_height)
    panels = drawing.subplot_mosaic(
        "pab;ttt", height_ratios=[3, text_height], width_ratios=[0.8, 1, 1]
    )
    panels["p"].imshow(picture)
    panels["b"].sharey(panels["a"])
    for name, title, shares in (
        ("a", "No mitigation", plain.after),
        ("b", "With mitigation", trace.after),
    ):
        for role, colour in ((Role.VISUAL, plots.BLUE), (Role.OUTPUT, plots.ORANGE)):
            share = shares[:, :, 0, role].mean(1)
            smooth = torch.avg_pool1d(
                share[None], SMOOTHING, 1, SMOOTHING // 2, count_include_pad=False
            )[0]
            panels[name].plot(share, color=colour, alpha=0.25, linewidth=0.8)
            panels[name].plot(smooth, color=colour, label=f"{role.name.lower()} tokens")
        panels[name].set(title=title, xlabel="generated token")
    panels["a"].set(ylabel="share of attention", ylim=(0, None))
    panels["a"].legend(loc="center right")
    _draw_caption(panels["t"], lines, trace)
    for name in "pt":
        panels[name].axis("off")
    return drawing


def _wrapped(pieces: list[str]) -> list[list[tuple[int, int, str]]]:
    """Lines of (token index, column, text), broken before words."""
    lines: list[list[tuple[int, int, str]]] = [[]]
    column = 0
    for index, piece in enumerate(pieces):
        piece = piece.replace("\n", " ")
        if column + len(piece) > LINE_WIDTH - (10 if piece.startswith(" ") else 0):
            lines.append([])
            column = 0
        lines[-1].append((index, column, piece))
        column += len(piece)
    return lines


def _draw_caption(axes: Any, lines: list[list[tuple[int, int, str]]], trace: Trace) -> None:
    sinks = trace.sinks[:, :, 0].mean(1)  # [steps, tokens]
    # The newest tokens are nearly always sinks, so each is judged over the same later stretch.
    strength = sinks.tril(-SINK_AGES[0]).triu(-SINK_AGES[1]).sum(0).tolist()
    strongest = max([*strength, 1e-9])
    for row, line in enumerate(lines):
        for index, column, piece in line:
            shade = 0.8 * strength[index] / strongest if index < len(strength) else 0
            axes.fill_between(
                [column, column + len(piece)],
                row - 0.42,
                row + 0.42,
                color=plots.ORANGE,
                alpha=shade,
                linewidth=0,
            )
            axes.text(
                column, row, piece, family="monospace", size=10.4, va="center", parse_math=False
            )
    axes.set(xlim=(0, LINE_WIDTH), ylim=(len(lines) - 0.5, -0.5))
    axes.set_title(
        "The mitigated caption. The darker a token, the more it stayed a sink.",
        loc="left",
        size=10,
    )


def enar(vlm: VLM, picture: Any, prompt: str, method: EnAR) -> Any:
    """The input, impression, uncertainty, attention difference and chosen tokens."""
    request = Request(
        vlm.model, vlm.processor, vlm.inputs([[picture]], [prompt]), vlm.images([[picture]])
    )
    choice = method.attend.choose(request, method.envision)
    has_patch = choice.attention[0].isfinite()
    # Averaging a ramp over each token's patches gives where the token lies.
    width, height = picture.size
    ramps = torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")
    x, y = (per_token(request, [ramp])[0, has_patch] * ramp.max() for ramp in ramps)

    images = [("Input", picture)]
    if choice.impressions:
        images.append(("Impression", choice.impressions[0].picture))
    if choice.uncertainty is not None:
        images.append(("Uncertainty", choice.impressions[0].uncertainty))
    images += [
        ("Attention difference" if choice.impressions else "Attention", picture),
        ("Chosen tokens", picture),
    ]
    drawing = plots.figure(3.2 * len(images), 3.2 * min(height / width, 2) + 0.5)
    panels = drawing.subplots(1, len(images))
    for axes, (title, image) in zip(panels, images, strict=True):
        axes.imshow(image, cmap="magma")
        axes.set_title(title)
        axes.axis("off")
    size = min(20_000 / len(x), 400)
    panels[-2].scatter(
        x,
        y,
        size,
        choice.attention[0, has_patch],
        marker="s",
        cmap="magma",
        alpha=0.8,
        linewidths=0,
    )
    chosen = choice.tokens[0].cpu()[has_patch]
    panels[-1].scatter(
        x[chosen], y[chosen], size, "none", marker="s", edgecolors="red", linewidths=2
    )
    return drawing
