"""Score answers with CHAIR, POPE or AMBER."""

from __future__ import annotations

import argparse
import functools
from typing import Any

from ..evaluation import amber, chair, pope, records
from . import shared


def add_chair_options(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--truth",
        action="append",
        required=required,
        metavar="FILE",
        help="COCO's instances and captions files (repeat it), or a JSON map of id to classes",
    )
    parser.add_argument("--synonyms", metavar="FILE", help="CHAIR's table; fetched if not given")


def chair_scorer(options: argparse.Namespace) -> Any:
    return chair.Chair(options.truth, options.synonyms)


def configure(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", required=True)
    parsers = {name: benchmarks.add_parser(name) for name in ("chair", "pope", "amber")}
    add_chair_options(parsers["chair"], required=True)
    parsers["pope"].add_argument(
        "--questions", metavar="FILE", help="if the answers carry no labels"
    )
    parsers["amber"].add_argument(
        "--data", metavar="FOLDER", help="AMBER's data folder; fetched if not given"
    )
    for one in parsers.values():
        one.add_argument(
            "answers", metavar="ANSWERS", help="JSON, JSON Lines, CSV, or a run's folder"
        )
        one.add_argument(
            "--against", metavar="ANSWERS", help="another run, for a paired comparison"
        )
        one.add_argument(
            "--max-words", type=shared.positive, metavar="N", help="cut ANSWERS to this length"
        )
        one.add_argument("--json", action="store_true")


def run(options: argparse.Namespace) -> None:
    answers = records.read(options.answers)
    if options.max_words:
        answers = records.shortened(answers, options.max_words)
    if options.benchmark == "chair":
        score = chair_scorer(options).score
    elif options.benchmark == "amber":
        score = amber.Amber(options.data).score
    else:
        questions = records.read(options.questions) if options.questions else None
        score = functools.partial(pope.score, questions=questions)
    against = score(records.read(options.against)) if options.against else None
    shared.print_summary(score(answers).summary(against), options.json)
