"""Score any model's answers on a benchmark."""

from __future__ import annotations

import argparse
import json
from typing import Any

from ..evaluation import benchmarks, comparison, tables
from ..terminal import show
from . import scoring_options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", choices=benchmarks.BENCHMARKS)
    parser.add_argument(
        "answers", metavar="ANSWERS", help="JSON, JSON Lines, CSV, or a run's folder"
    )
    parser.add_argument(
        "--against", action="append", default=[], metavar="ANSWERS",
        help="others, for a paired comparison; repeat it for several",
    )  # fmt: skip
    parser.add_argument("--photos", metavar="FOLDER", help="for a judge that sees them")
    parser.add_argument("--json", action="store_true", help="a line for each comparison")
    scoring_options.add_sources(parser)
    scoring_options.add_reading(parser)


def run(options: argparse.Namespace) -> None:
    benchmark = benchmarks.build(options.benchmark, scoring_options.sources(options))
    answers, *others = map(comparison.Source.parse, (options.answers, *options.against))
    found = comparison.summaries(benchmark, answers, others, scoring_options.reading(options))
    print_summaries(found, options.json)


def print_summaries(summaries: list[dict[str, Any]], as_json: bool) -> None:
    show(
        "\n".join(map(json.dumps, summaries))
        if as_json
        else "\n\n".join(map(tables.in_full, summaries))
    )
