"""Describe photos, with or without mitigation."""

from __future__ import annotations

import argparse
import json
from typing import Any

from .. import files
from ..methods import catalogue
from ..methods.attnreal import AttnReal
from ..methods.method import overrides
from . import shared


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", nargs="+", metavar="PHOTO")
    shared.add_model_options(parser, max_new_tokens=256)
    shared.add_method_options(parser, several=True)
    parser.add_argument(
        "--compare", action="store_true", help="also show the text with no mitigation"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object for each text")


def run(options: argparse.Namespace) -> None:
    recipes = shared.recipes(options)
    if options.compare and all(methods for _, methods in recipes):
        recipes.insert(0, ("none", ()))
    for path in options.photos:  # before the slow part
        files.open_picture(path)
    vlm = shared.load_vlm(options)
    from ..hf.answering import answer

    # Recipes that differ only in AttnReal's settings run as one batch on one prompt.
    is_sweep = len(recipes) > 1 and all(
        len(methods) < 2 and all(isinstance(method, AttnReal) for method in methods)
        for _, methods in recipes
    )
    for path in options.photos:
        question = [[files.open_picture(path)]], [options.prompt]
        for group in [recipes] if is_sweep else [[recipe] for recipe in recipes]:
            asked = [methods or [AttnReal(1.0)] * is_sweep for _, methods in group]
            generation: dict[str, Any] = {"max_new_tokens": options.max_new_tokens}
            streams = not any(overrides(method, "search") for method in asked[0])
            if not options.json:
                _heading(path, group[0][0], options, len(recipes))
            if streams and not options.json:
                generation["streamer"] = vlm.streamer(lambda text: print(text, end="", flush=True))
            answers = [found for [found] in answer(vlm, *question, asked, **generation)]
            for index, ((label, methods), found) in enumerate(zip(group, answers, strict=True)):
                if options.json:
                    record = {"photo": path, "model": options.model, "method": label}
                    record.update(settings=catalogue.describe(methods), text=found.text)
                    record.update(ended=found.ended, cut_off=found.ended == "limit")
                    print(json.dumps(record), flush=True)
                    continue
                if index:
                    _heading(path, label, options, len(recipes))
                print(
                    found.text if index or not streams else "",
                    end="\n\n" if len(recipes) * len(options.photos) > 1 else "\n",
                )


def _heading(path: str, label: str, options: argparse.Namespace, recipes: int) -> None:
    parts = [path] * (len(options.photos) > 1) + ["no mitigation" if label == "none" else label] * (
        recipes > 1
    )
    if parts:
        print(f"== {': '.join(parts)} ==", flush=True)
