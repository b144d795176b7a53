"""Finding the settings that hallucinate least, name as much as stock, and do no harm."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import files
from ..hf.vlm import VLM
from ..methods import catalogue
from ..methods.anchored import Anchored
from ..methods.attnreal import AttnReal
from ..methods.loop_guard import LoopGuard
from ..methods.recipes import PLAIN
from ..methods.settings import built
from . import harm, plots, records, runs
from .chair import Chair

FORMAT, VERSION = "attnreal-calibration", 2
MOST_REPEATING = 2.0  # percent of captions
FEWEST_TRUE = 0.95  # of stock's true objects
# Lower ones can pass on the harm check's short pages, and still spoil long ones.
ONE_ROW_ALPHAS = (1.0, 0.999, 0.995, 0.98, 0.95, 0.9)
HELD_OUT = 0.25
LARGEST_GRID = 256


class Photos(NamedTuple):
    folder: files.PathLike
    items: list[runs.Item]


def grid(
    alphas: Sequence[float], thresholds: Sequence[float], layers: Sequence[Sequence[int] | None]
) -> list[Anchored]:
    if len(alphas) * len(thresholds) * len(layers) > LARGEST_GRID:
        raise ValueError(f"the grid has over {LARGEST_GRID} settings; split it into several runs")
    combinations = itertools.product(layers, thresholds, alphas)
    found = [
        Anchored(alpha, threshold, span) for span, threshold, alpha in combinations if alpha != 1
    ]
    if not found:
        raise ValueError("give at least one alpha below 1")
    return found


def split(photos: Photos, seed: int) -> tuple[Photos, Photos]:
    """Those to tune on, and those held out."""
    if len(photos.items) < 2:
        raise ValueError("calibration holds photos out, so it needs at least two")
    held = set(random.Random(seed).sample(photos.items, max(int(HELD_OUT * len(photos.items)), 1)))
    tuning, held_out = (
        photos._replace(items=[item for item in photos.items if (item in held) == is_held])
        for is_held in (False, True)
    )
    return tuning, held_out


def calibrate(
    load: Callable[[str | None], VLM],
    tuning: Photos,
    held_out: Photos,
    candidates: Sequence[Anchored],
    scorer: Chair,
    out: Path,
    settings: runs.Settings,
) -> dict[str, Any] | None:
    """Write the table, the plot and the chosen settings. None in a process that does not report.

    `load` gives the model in the dtype named, or in the user's.
    """
    ids = [set(scorer.keys([item.image for item in part.items])) for part in (tuning, held_out)]
    if both := ids[0] & ids[1]:
        raise ValueError(f"image {min(both)} is among both the tuning and the held-out photos")
    recipes = [PLAIN, *((candidate, LoopGuard()) for candidate in candidates)]
    load_own = functools.partial(load, None)
    if not runs.run(load_own, *tuning, out, dataclasses.replace(settings, variants=recipes)):
        return None
    rows: list[dict[str, Any]] = [
        {"methods": catalogue.describe(recipe), "scores": scores, "harm": None}
        for recipe, scores in zip(recipes, _scores(out, len(recipes), scorer), strict=True)
    ]
    result: dict[str, Any] = {"format": FORMAT, "version": VERSION, "best": None, "rows": rows}
    result.update(one_row=[], held_out=None)
    helpful = [index for index, row in enumerate(rows) if index and _helps(row["scores"])]
    if helpful:
        one_rows = [(AttnReal(alpha), LoopGuard()) for alpha in ONE_ROW_ALPHAS]
        checked = [*(recipes[index] for index in helpful), *one_rows]
        reports = iter(
            harm.check(load("float32"), checked, settings.seed, batch_size=settings.batch_size)
        )
        for index in helpful:
            rows[index]["harm"] = next(reports)
        result["one_row"] = [{"alpha": alpha, "harm": next(reports)} for alpha in ONE_ROW_ALPHAS]
    best, one_row_alpha = choose(result)
    if best is not None and one_row_alpha is not None:
        chosen = (
            built(Anchored, {"one_row_alpha": one_row_alpha}, candidates[best - 1]),
            LoopGuard(),
        )
        vlm, folder = load(None), out / f"held-out-{best}"
        both_rows = dataclasses.replace(settings, variants=[PLAIN, chosen])
        runs.run(lambda: vlm, *held_out, folder, both_rows, is_alone=True)
        stock, scores = _scores(folder, 2, scorer)
        result["best"] = best
        result["held_out"] = {
            "methods": catalogue.describe(chosen),
            "scores": scores,
            "stock": stock,
        }
        catalogue.save_settings(out / "settings.json", chosen, vlm.model.name_or_path)
    files.write_json(out / "calibration.json", result)
    plots.trade_off(rows, result["best"], FEWEST_TRUE).savefig(out / "calibration.png")
    return result


def choose(result: dict[str, Any]) -> tuple[int | None, float | None]:
    """The best row that does no harm, and the lowest one-row alpha that does none."""
    rows = result["rows"]
    safe = [index for index, row in enumerate(rows) if row["harm"] and row["harm"]["passes"]]
    passing = [one for one in result["one_row"] if one["harm"]["passes"]]
    return (
        min(
            safe, key=lambda at: rows[at]["scores"]["ratios"]["false_at_equal_recall"], default=None
        ),
        min((one["alpha"] for one in passing), default=None),
    )


def read(path: files.PathLike) -> dict[str, Any]:
    """A `calibration.json` in today's form. `version` still says which one it was written in."""
    result = files.read_versioned(path, FORMAT, VERSION)
    if result["version"] == 1:  # each row held plain AttnReal's scores, alone and guarded
        guard = {"name": "guard", "tokens": 16}
        rows = [
            {"methods": [row["settings"], *extra], "scores": row[kind], "harm": None}
            for row in result["rows"]
            for kind, extra in (("alone", []), ("guarded", [guard]))
        ]
        best = None if result["best"] is None else 2 * result["best"] + 1
        result.update(rows=rows, best=best, one_row=[], held_out=None)
    return result


def _scores(run: Path, variants: int, scorer: Chair) -> list[dict[str, Any]]:
    """The first variant's summary, then each other's against it."""
    answers = records.read(run)
    stock, *others = (
        scorer.score([record for record in answers if record["variant"] == index])
        for index in range(variants)
    )
    return [stock.summary(), *(scores.summary(against=stock) for scores in others)]


def _helps(scores: dict[str, Any]) -> bool:
    false, true = (scores["ratios"][name] for name in ("false_at_equal_recall", "true_objects"))
    return (
        None not in (false, true)
        and false < 1
        and true >= FEWEST_TRUE
        and scores["repeating"] <= MOST_REPEATING
    )
