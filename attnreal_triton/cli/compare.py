"""Compare methods, finished runs and other people's files in one table and one page."""

from __future__ import annotations

import argparse
from pathlib import Path

from .. import extras, files
from ..evaluation import benchmarks, comparison, photos, tables
from ..methods import recipes
from ..terminal import show, tell
from . import evaluate, scoring_options, shared


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", choices=benchmarks.BENCHMARKS)
    parser.add_argument(
        "answers", nargs="*", metavar="[NAME=]ANSWERS", help="files of answers, or runs' folders"
    )
    parser.add_argument("--photos", metavar="FOLDER", help="to run the methods on, and to show")
    parser.add_argument("--format", choices=tables.FORMATS, default="text")
    parser.add_argument(
        "--page",
        type=Path,
        metavar="FILE",
        help="by default compare.html, in --out if there is one",
    )
    evaluate.add_run_options(parser, max_new_tokens=512, needs_out=False)
    evaluate.add_decoding_options(parser)
    shared.add_method_options(parser, several=True)
    scoring_options.add_sources(parser)
    scoring_options.add_reading(parser)


def run(options: argparse.Namespace) -> None:
    with extras.needed("eval"):
        from ..evaluation import page

    has_methods = any((options.out, options.method, options.settings, options.alpha, options.set))
    if (has_methods or not options.answers) and not (options.photos and options.out):
        raise ValueError("give files of answers, or --photos and --out to run methods")
    sources, reading = scoring_options.sources(options), scoring_options.reading(options)
    benchmark = benchmarks.build(options.benchmark, sources)
    given = list(map(comparison.Source.parse, options.answers))
    folder = photos.Folder(options.photos) if options.photos else comparison.photos_of(given)
    path = options.page or Path(options.out or "", "compare.html")
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--page must name an .html file, not {path}")
    if path.parent != options.out:
        inputs = [*(one.path for one in given), *options.truth, *options.questions]
        files.check_output(path, [*inputs, options.synonyms, options.settings])

    rows = comparison.rows_of(benchmark, given, reading)  # before the slow part
    if has_methods:
        named = recipes.with_stock(shared.recipes(options))
        named = recipes.on_one_prompt(named) or named
        which = {"variants": list(named.values()), "names": list(named)}
        if not evaluate.answer(options, benchmark, sources, comparison.common_keys(rows), **which):
            return
        rows = comparison.rows_of(benchmark, [comparison.Source(options.out, "")], reading) + rows
    compared = comparison.Comparison(benchmark, rows)
    show(tables.FORMATS[options.format](compared))
    page.write(path, compared, folder)
    tell(f"page: {path}")
