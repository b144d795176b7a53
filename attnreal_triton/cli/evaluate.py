"""Caption or question a folder of photos, and score the result. A stopped run resumes."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .. import extras
from ..evaluation import benchmarks, comparison
from ..evaluation.benchmark import Benchmark, Reading, Sources
from ..terminal import show
from . import score, scoring_options, shared


def add_run_options(
    parser: argparse.ArgumentParser, max_new_tokens: int, needs_out: bool = True
) -> None:
    parser.add_argument(
        "--out", type=Path, required=needs_out, metavar="FOLDER", help="where the run is kept"
    )
    shared.add_model_options(parser, max_new_tokens, prompt=None)
    parser.add_argument("--batch-size", type=shared.positive, default=8, metavar="N")
    parser.add_argument(
        "--limit", type=shared.positive, metavar="N", help="a random N, drawn by --seed"
    )
    parser.add_argument("--seed", type=int, default=0)


def add_decoding_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suffix", metavar="TEXT", help="added to each question")
    parser.add_argument("--beams", type=shared.positive, default=1, metavar="N")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample from this nucleus")


def answer(
    options: argparse.Namespace,
    benchmark: Benchmark | None,
    sources: Sources,
    only: Collection[str] = (),
    **which: Any,
) -> bool:
    """`which` has the methods or the variants. True in the process that reports."""
    with extras.needed("eval"):
        from ..evaluation import runs, workers

    generation = runs.generation(options.max_new_tokens, options.beams, options.top_p)
    settings = runs.Settings(
        generation=generation, batch_size=options.batch_size, seed=options.seed, **which
    )
    asking = (options.prompt, options.suffix, options.limit, options.seed)
    items = runs.items_for(benchmark, sources, options.photos, *asking, only)
    load = functools.partial(shared.load_vlm, options, workers.own_gpu())
    return runs.run(load, options.photos, items, options.out, settings)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", metavar="FOLDER")
    parser.add_argument(
        "--benchmark", choices=benchmarks.BENCHMARKS,
        help="by default chair with --truth, and pope for --questions with yes or no labels",
    )  # fmt: skip
    parser.add_argument("--json", action="store_true")
    add_run_options(parser, max_new_tokens=512)
    add_decoding_options(parser)
    shared.add_method_options(parser)
    scoring_options.add_sources(parser)


def run(options: argparse.Namespace) -> None:
    methods, sources = shared.one_recipe(options), scoring_options.sources(options)
    name = options.benchmark
    benchmark = benchmarks.build(name, sources) if name else benchmarks.implied(sources)
    if not answer(options, benchmark, sources, methods=methods):
        return
    if benchmark is None:
        show(options.out / "answers.jsonl")
        return
    found = comparison.summaries(benchmark, comparison.Source(options.out), [], Reading())
    score.print_summaries(found, options.json)
