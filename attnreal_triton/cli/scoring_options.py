"""The options that say what a benchmark is built from, and how files of answers are read."""

from __future__ import annotations

import argparse

from ..evaluation.benchmark import Reading, Sources
from ..evaluation.fields import PARTS, Fields
from ..evaluation.judge import KEY_VARIABLE, Judge
from . import shared


def add_truth(parser: argparse._ActionsContainer, required: bool = False) -> None:
    parser.add_argument(
        "--truth", action="append", default=[], required=required, metavar="FILE",
        help="for chair: COCO's instances and captions (repeat it), or a map of id to classes",
    )  # fmt: skip
    parser.add_argument("--synonyms", metavar="FILE", help="CHAIR's table; fetched if not given")


def add_sources(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the benchmark")
    add_truth(group)
    group.add_argument(
        "--questions", action="append", default=[], metavar="FILE", help="repeat it for each split"
    )
    group.add_argument(
        "--question-field", action="append", default=[], metavar="PART=NAME",
        help="where the questions have their id, image, question or label",
    )  # fmt: skip
    group.add_argument("--data", metavar="FOLDER", help="AMBER's data folder; fetched if not given")
    group.add_argument(
        "--judge-url", metavar="URL", help=f"OpenAI-compatible; a key goes in ${KEY_VARIABLE}"
    )
    group.add_argument("--judge-model", metavar="NAME")
    group.add_argument("--judge-cache", metavar="FOLDER", help="by default in the user's cache")


def sources(options: argparse.Namespace) -> Sources:
    if bool(options.judge_url) != bool(options.judge_model):
        raise ValueError("a judge needs both --judge-url and --judge-model")
    judge = options.judge_url and Judge(options.judge_url, options.judge_model, options.judge_cache)
    return Sources(
        options.questions, options.truth, options.synonyms, options.data, judge or None,
        options.photos, Fields.parse(options.question_field, "--question-field"),
    )  # fmt: skip


def add_reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the answers")
    group.add_argument(
        "--field", action="append", default=[], metavar="PART=NAME",
        help=f"where the answers have their {', '.join(PARTS)}",
    )  # fmt: skip
    group.add_argument("--partial", action="store_true", help="trust ids though the counts differ")
    group.add_argument("--in-order", action="store_true", help="trust the order of the rows")
    group.add_argument("--max-words", type=shared.positive, metavar="N", help="cut the answers")


def reading(options: argparse.Namespace) -> Reading:
    fields = Fields.parse(options.field, "--field")
    return Reading(fields, options.partial, options.in_order, options.max_words)
