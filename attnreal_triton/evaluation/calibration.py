"""Finding the AttnReal settings that hallucinate least without losing F1 or looping."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import files
from ..hf.vlm import VLM
from ..methods import catalogue
from ..methods.attnreal import AttnReal
from ..methods.loop_guard import LoopGuard
from . import plots, records
from .chair import Chair

MOST_LOOPING = 2.0  # percent of captions
LARGEST_GRID = 256


def grid(
    alphas: Sequence[float], thresholds: Sequence[float], layers: Sequence[Sequence[int] | None]
) -> list[AttnReal]:
    """The baseline, then every combination."""
    if len(alphas) * len(thresholds) * len(layers) > LARGEST_GRID:
        raise ValueError(f"the grid has over {LARGEST_GRID} settings; split it into several runs")
    combinations = itertools.product(layers, thresholds, alphas)
    found = [
        AttnReal(alpha, threshold, span) for span, threshold, alpha in combinations if alpha != 1
    ]
    if not found:
        raise ValueError("give at least one alpha below 1")
    return [AttnReal(1.0), *found]


def conclude(
    vlm: VLM, out: files.PathLike, variants: Sequence[AttnReal], scorer: Chair
) -> dict[str, Any]:
    """Score a finished sweep, and write its table, its plot and the best safe settings.

    The sweep ran without the loop guard. Decoding was greedy and the guard only ends text, so
    cutting each answer gives what the guard would have, and one run yields both curves.
    """
    out, guard, rows = Path(out), LoopGuard(), []
    answers = records.read(out)
    for index, variant in enumerate(variants):
        own = [record for record in answers if record["variant"] == index]
        guarded = [record if "error" in record else _guarded(vlm, guard, record) for record in own]
        rows.append(
            {
                "settings": catalogue.describe([variant])[0],
                "alone": scorer.score(own).summary(),
                "guarded": scorer.score(guarded).summary(),
            }
        )
    baseline = rows[0]["alone"]
    safe = [
        index
        for index, row in enumerate(rows[1:], 1)
        if row["guarded"]["looping"] <= MOST_LOOPING
        and row["guarded"]["f1"] >= baseline["f1"]
        and row["guarded"]["chair_i"] < baseline["chair_i"]
    ]
    best = min(safe, key=lambda index: rows[index]["guarded"]["chair_i"], default=None)
    result = {"format": "attnreal-calibration", "version": 1, "best": best, "rows": rows}
    files.write_json(out / "calibration.json", result)
    plots.trade_off(rows, best, MOST_LOOPING).savefig(out / "calibration.png")
    if best is not None:
        catalogue.save_settings(
            out / "settings.json", [variants[best], guard], vlm.model.name_or_path
        )
    return result


def _guarded(vlm: VLM, guard: LoopGuard, record: records.Record) -> records.Record:
    tokens = guard.cut(record["tokens"], vlm.processor.tokenizer)
    cut_off = record["cut_off"] and tokens == record["tokens"]
    return {**record, "caption": vlm.decode(tokens), "cut_off": cut_off}
