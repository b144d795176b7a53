"""Draw what a method does on one photo."""

from __future__ import annotations

import argparse
from pathlib import Path

from .. import extras, files
from ..methods.enar import EnAR
from ..pictures import open_picture
from ..terminal import show
from . import shared


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photo", metavar="PHOTO")
    parser.add_argument(
        "-o", "--out", type=Path, help="PNG, SVG or PDF (PHOTO's name + -inspect.png)"
    )
    shared.add_model_options(parser, max_new_tokens=192)
    shared.add_method_options(parser)


def run(options: argparse.Namespace) -> None:
    methods, picture = shared.one_recipe(options), open_picture(options.photo)
    out = options.out or Path(f"{Path(options.photo).stem}-inspect.png")
    if not methods:
        raise ValueError("there is nothing to inspect with --method none")
    if not out.suffix:  # or matplotlib would add it, after the check
        out = out.with_suffix(".png")
    if out.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp", ".eps"):
        raise ValueError(f"cannot write {out}: name a PNG, SVG or PDF file")
    files.check_output(out, [options.photo, options.settings])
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
    show(out)
