"""Count the right answers that a method spoils, on pages of numbers, tables, code and text."""

from __future__ import annotations

import argparse
import json
from typing import Any

from .. import extras
from ..methods import catalogue
from ..terminal import show
from . import shared


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_model_options(parser, max_new_tokens=96, has_own_task=True)
    shared.add_method_options(parser, several=True)
    parser.add_argument("--seed", type=int, default=1, help="draws the pages; calibrate uses 0")
    parser.add_argument("--requests", type=shared.positive, default=208, metavar="N")
    parser.add_argument("--batch-size", type=shared.positive, default=16, metavar="N")
    parser.add_argument("--json", action="store_true", help="with each spoiled or mended answer")


def run(options: argparse.Namespace) -> None:
    labels, recipes = zip(*shared.recipes(options).items(), strict=True)
    if not all(recipes):
        raise ValueError("there is nothing to check with --method none")
    with extras.needed("eval"):
        from ..evaluation import harm

    reports = harm.check(
        shared.load_vlm(options, dtype="float32"), recipes, options.seed, options.requests,
        options.batch_size, options.max_new_tokens,
    )  # fmt: skip
    for label, methods, report in zip(labels, recipes, reports, strict=True):
        if options.json:
            show(json.dumps({"method": label, "settings": catalogue.describe(methods), **report}))
            continue
        show(f"{label}: {verdict(report)}")
        for kind, counts in report["kinds"].items():
            show(
                "  {:14}{right:4} right{spoiled:4} spoiled{mended:4} mended".format(kind, **counts)
            )


def verdict(report: dict[str, Any]) -> str:
    figures = "{spoiled} of {right} right answers spoiled ({spoiled_share:.1f}%), {mended} mended"
    return f"{'passes' if report['passes'] else 'fails'}, {figures.format(**report)}"
