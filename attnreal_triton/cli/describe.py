"""Describe photos, with or without mitigation."""

from __future__ import annotations

import argparse
import functools
import itertools
import json

from ..methods import catalogue
from ..methods.recipes import STOCK
from ..pictures import open_picture
from ..terminal import one_line, show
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
    if options.compare and all(recipes.values()):
        recipes = {STOCK: (), **recipes}
    for path in options.photos:  # before the slow part
        open_picture(path)
    vlm = shared.load_vlm(options)
    from ..evaluation.describing import describe

    has_several = len(options.photos) > 1, len(recipes) > 1
    write = (lambda _: None) if options.json else functools.partial(show, end="")
    for path in options.photos:

        def begin(name: str, path: str = path) -> None:
            parts = (path, "no mitigation" if name == STOCK else name)
            if heading := ": ".join(itertools.compress(parts, has_several)):
                write(f"== {one_line(heading)} ==\n")

        asked = (open_picture(path), options.prompt, recipes, options.max_new_tokens)
        for name, found in describe(vlm, *asked, begin, write):
            write("\n\n" if any(has_several) else "\n")
            if options.json:
                record = {"photo": path, "model": options.model, "method": name}
                record.update(settings=catalogue.describe(recipes[name]), text=found.text)
                show(
                    json.dumps({**record, "ended": found.ended, "cut_off": found.ended == "limit"})
                )
