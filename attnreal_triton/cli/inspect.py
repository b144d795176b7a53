"""Draw what a method does on one photo."""

from __future__ import annotations

import argparse
from pathlib import Path

from .. import extras, files
from ..methods.enar import EnAR
from . import shared


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photo", metavar="PHOTO")
    parser.add_argument(
        "-o", "--out", type=Path, help="PNG, SVG or PDF (PHOTO's name + -inspect.png)"
    )
    shared.add_model_options(parser, max_new_tokens=192)
    shared.add_method_options(parser)


def run(options: argparse.Namespace) -> None:
    methods, picture = shared.one_recipe(options), files.open_picture(options.photo)
    out = options.out or Path(f"{Path(options.photo).stem}-inspect.png")
    if not methods:
        raise ValueError("there is nothing to inspect with --method none")
    if not out.parent.is_dir() or out.resolve() == Path(options.photo).resolve():
        raise ValueError(f"cannot write {out}: name a new file in a folder that exists")
    vlm = shared.load_vlm(options)
    with extras.needed("models"):
        from ..evaluation import inspection

    enar = next((method for method in methods if isinstance(method, EnAR)), None)
    if enar:
        drawing = inspection.enar(vlm, picture, options.prompt, enar)
    else:
        drawing = inspection.attention(
            vlm, picture, options.prompt, methods, options.max_new_tokens
        )
    drawing.savefig(out)
    print(out)
