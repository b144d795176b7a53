"""Tune the default on labelled photos, check it for harm, and save its settings."""

from __future__ import annotations

import argparse
import functools
import json
from typing import Any

from .. import extras
from ..evaluation import tables
from ..evaluation.benchmark import Sources
from ..evaluation.chair import Chair
from ..evaluation.plots import layer_span
from ..methods.settings import as_layers
from ..terminal import show
from . import evaluate, harm, scoring_options, shared


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", metavar="FOLDER")
    parser.add_argument("--json", action="store_true")
    evaluate.add_run_options(parser, max_new_tokens=256)
    scoring_options.add_truth(parser, required=True)
    parser.add_argument(
        "--held-out", metavar="FOLDER", help="photos to report on; by default a quarter of FOLDER"
    )
    parser.add_argument("--alpha", type=shared.numbers, default="0.9,0.8,0.7,0.6", metavar="A,A")
    parser.add_argument("--threshold", type=shared.numbers, default="1", metavar="T,T")
    parser.add_argument("--layers", default="all", metavar="all,0-9")


def run(options: argparse.Namespace) -> None:
    with extras.needed("eval"):
        from ..evaluation import calibration

    stored = options.out / "calibration.json"
    if stored.exists() and (result := calibration.read(stored))["version"] == 1:
        _print(result, options)
        raise ValueError(
            f"{options.out} was tuned with no harm check, and is left as it is; give a new folder"
        )
    result = _calibrate(options)
    if result is None:
        return
    _print(result, options)
    if result["best"] is None:
        raise ValueError(
            "no setting gave fewer false objects with as many true ones, few repeats and no harm, "
            "so none was saved"
        )
    if not options.json:
        show(f"plot: {options.out / 'calibration.png'}")
        show(f"use: --settings {options.out / 'settings.json'}")


def _calibrate(options: argparse.Namespace) -> Any:
    from ..evaluation import calibration, runs, workers

    sources = Sources(truth=options.truth, synonyms=options.synonyms)
    scorer = Chair.of(sources)

    def photos(folder: str) -> Any:
        asking = (options.prompt, None, options.limit, options.seed)
        return calibration.Photos(folder, runs.items_for(scorer, sources, folder, *asking))

    tuning = photos(options.photos)
    if options.held_out:
        held_out = photos(options.held_out)
    else:
        tuning, held_out = calibration.split(tuning, options.seed)
    spans = [as_layers(span) for span in options.layers.split(",")]
    candidates = calibration.grid(options.alpha, options.threshold, spans)
    generation = runs.generation(options.max_new_tokens)
    settings = runs.Settings((), (), generation, options.batch_size, options.seed)
    load_vlm = functools.partial(shared.load_vlm, options, workers.own_gpu())
    return calibration.calibrate(
        load_vlm, tuning, held_out, candidates, scorer, options.out, settings
    )


def _print(result: dict[str, Any], options: argparse.Namespace) -> None:
    if options.json:
        show(json.dumps(result))
        return
    show(f"{'':44}{'':20}{'objects ÷ stock':^26}")
    show(f"{'':44}CHAIRi    F1  words  true false equal-recall  repeating")
    for index, row in enumerate(result["rows"]):
        chosen = "  <- chosen" * (index == result["best"])
        show(f"{_line(row)} {harm.verdict(row['harm']) if row['harm'] else ''}{chosen}")
    for one in result["one_row"]:
        show(f"one row, alpha {one['alpha']:g}: {harm.verdict(one['harm'])}")
    if held_out := result["held_out"]:
        show(
            f"On the held-out photos, with one_row_alpha {held_out['methods'][0]['one_row_alpha']}:"
        )
        show(tables.in_full(held_out["scores"]))


def _line(row: dict[str, Any]) -> str:
    scores, first = row["scores"], row["methods"][0]
    label = "+".join(method["name"] for method in row["methods"])
    label += f" {first['alpha']:g}, threshold {first['threshold']:g}, {layer_span(first['layers'])}"
    true, false, equal = (
        tables.figure(scores.get("ratios", {}).get(name))
        for name in ("true_objects", "false_objects", "false_at_equal_recall")
    )
    line = "{:44}{chair_i:6.1f}{f1:6.1f}{words:7.0f}".format(label, **scores)
    return f"{line}{true:>6}{false:>6}{equal:>13}{tables.figure(scores.get('repeating')):>11}"
