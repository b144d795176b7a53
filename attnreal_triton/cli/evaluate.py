"""Caption or question a folder of photos, and score the result. A stopped run resumes."""

from __future__ import annotations

import argparse
import random
from pathlib import Path
from typing import Any

from .. import extras
from ..evaluation import pope, records
from . import score, shared


def add_run_options(parser: argparse.ArgumentParser, batch_size: int, max_new_tokens: int) -> None:
    parser.add_argument("photos", metavar="FOLDER")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FOLDER", help="where the run is kept"
    )
    shared.add_model_options(parser, max_new_tokens)
    parser.add_argument("--batch-size", type=shared.positive, default=batch_size, metavar="N")
    parser.add_argument(
        "--limit", type=shared.positive, metavar="N", help="a random N, drawn by --seed"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")


def limited(items: list[Any], options: argparse.Namespace) -> list[Any]:
    count = min(options.limit or len(items), len(items))
    return [
        items[at] for at in sorted(random.Random(options.seed).sample(range(len(items)), count))
    ]


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, batch_size=8, max_new_tokens=512)
    shared.add_method_options(parser)
    parser.add_argument(
        "--questions", metavar="FILE", help="ask these; yes or no labels give POPE scores"
    )
    score.add_chair_options(parser, required=False)
    parser.add_argument("--beams", type=shared.positive, default=1, metavar="N")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample from this nucleus")


def run(options: argparse.Namespace) -> None:
    with extras.needed("eval"):
        from ..evaluation import runs

    methods, items = shared.one_recipe(options), runs.photos_in(options.photos, options.prompt)
    items = limited(runs.questions_in(options.questions) if options.questions else items, options)
    scorer: Any = None
    if options.truth:
        scorer = score.chair_scorer(options)
        scorer.check_known([item.image for item in items])
    elif all(item.label is not None for item in items):
        scorer = pope
    generation = {"max_new_tokens": options.max_new_tokens, "num_beams": options.beams}
    if options.top_p is not None:
        generation.update(do_sample=True, top_p=options.top_p, top_k=0)
    settings = runs.Settings(methods, (), generation, options.batch_size, options.seed)
    vlm = shared.load_vlm(options, runs.process_share()[2])
    if runs.run(vlm, options.photos, items, options.out, settings):
        if scorer:
            shared.print_summary(scorer.score(records.read(options.out)).summary(), options.json)
        else:
            print(options.out / "answers.jsonl")
