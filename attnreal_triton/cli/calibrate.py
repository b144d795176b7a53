"""Sweep AttnReal's settings on labelled photos, and save the best safe ones."""

from __future__ import annotations

import argparse
import json

from ..evaluation.plots import layer_span
from ..extras import load
from ..methods import catalogue
from . import evaluate, score, shared


def configure(parser: argparse.ArgumentParser) -> None:
    evaluate.add_run_options(parser, batch_size=4, max_new_tokens=256)
    score.add_chair_options(parser, required=True)
    parser.add_argument("--alpha", type=shared.numbers, default="0.9,0.8,0.7,0.6", metavar="A,A")
    parser.add_argument("--threshold", type=shared.numbers, default="1", metavar="T,T")
    parser.add_argument("--layers", metavar="all,0-9", help="by default all, and the first third")


def run(options: argparse.Namespace) -> None:
    runs = load("attnreal_triton.evaluation.runs", "eval")
    calibration = load("attnreal_triton.evaluation.calibration", "eval")
    items = evaluate.limited(runs.photos_in(options.photos, options.prompt), options)
    scorer = score.chair_scorer(options)
    scorer.check_known([item.image for item in items])
    vlm = shared.load_vlm(options, runs.process_share()[2])
    depth = vlm.model.config.get_text_config().num_hidden_layers
    spans = (options.layers or f"all,0-{max(depth // 3 - 1, 0)}").split(",")
    variants = calibration.grid(
        options.alpha, options.threshold, list(map(catalogue.parse_layers, spans))
    )
    generation = {"max_new_tokens": options.max_new_tokens, "num_beams": 1}
    settings = runs.Settings((), variants, generation, options.batch_size, options.seed)
    if not runs.run(vlm, options.photos, items, options.out, settings):
        return
    result = calibration.conclude(vlm, options.out, variants, scorer)
    if options.json:
        print(json.dumps(result))
    else:
        print(f"{'':24}{'AttnReal alone':30}with the loop guard")
        print("alpha threshold layers " + " CHAIRi    F1 words looping   " * 2)
        for index, (variant, row) in enumerate(zip(variants, result["rows"], strict=True)):
            line = f"{variant.alpha:5g} {variant.threshold:9g} {layer_span(variant.layers):6} "
            for kind in ("alone", "guarded"):
                line += "{chair_i:7.1f}{f1:6.1f}{words:6.0f}{looping:8.1f}   ".format(**row[kind])
            print(line + "<- chosen" * (index == result["best"]))
        print(f"plot: {options.out / 'calibration.png'}")
    if result["best"] is None:
        raise ValueError(
            "no setting lowered CHAIRi without losing F1 or looping, so none was saved"
        )
    if not options.json:
        print(f"use: --settings {options.out / 'settings.json'}")
