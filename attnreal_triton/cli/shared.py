"""The options and printing that several commands have in common."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

import torch

from .. import extras
from ..methods import catalogue, plugins
from ..methods.method import Method

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_PROMPT = "Please describe this image in detail."


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def device(text: str) -> str:
    try:
        torch.empty(0, device=text)
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"there is no device {text!r} here") from error
    return text


def add_model_options(
    parser: argparse.ArgumentParser, max_new_tokens: int, has_own_task: bool = False
) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="hub name or folder (%(default)s)")
    parser.add_argument("--revision", help="of a model on the hub")
    parser.add_argument("--device", type=device, help="by default the GPU, if there is one")
    parser.add_argument(
        "--no-tiles", action="store_true", help="show a photo as one tile: much faster"
    )
    if not has_own_task:
        parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"))
        parser.add_argument("--prompt", default=DEFAULT_PROMPT)
    parser.add_argument("--max-new-tokens", type=positive, default=max_new_tokens, metavar="N")


def add_method_options(parser: argparse.ArgumentParser, several: bool = False) -> None:
    choice = parser.add_mutually_exclusive_group()
    more = "; several with commas" if several else ""
    choice.add_argument(
        "--method",
        metavar="NAME",
        help=f"{', '.join(catalogue.NAMES)}, or FILE.py:CLASS; combine with +{more}",
    )
    choice.add_argument("--settings", metavar="FILE", help="from `attnreal calibrate`")
    parser.add_argument(
        "--import", dest="imports", action="append", default=[], metavar="MODULE",
        help="a module or file with a method of yours that --settings names",
    )  # fmt: skip
    parser.add_argument(
        "--alpha", type=numbers, metavar="A", help=f"alone, AttnReal as in the paper{more}"
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="[METHOD.]NAME=VALUE",
        help="a method's setting, such as layers=0-9 or enar.padding=embed",
    )  # fmt: skip


def recipes(options: argparse.Namespace) -> list[tuple[str, tuple[Method, ...]]]:
    """Each (label, methods) that the options ask for."""
    for place in options.imports:
        plugins.load_module(place)
    if options.settings:
        if options.alpha or options.set:
            raise ValueError("--settings holds all settings; edit the file, or use --method")
        return [("settings", catalogue.load_settings(options.settings, options.model))]
    names = (options.method or ("attnreal" if options.alpha or options.set else "default")).split(
        ","
    )
    found = {}
    for alpha in options.alpha or [None]:
        assignments = options.set + ([] if alpha is None else [f"alpha={alpha}"])
        for name, methods in zip(
            names, catalogue.parse(names, assignments, options.model), strict=True
        ):
            if alpha is not None:
                name = name.replace("anchored", f"anchored {alpha:g}")
                name = name.replace("attnreal", f"alpha {alpha:g}")
            found[name] = methods
    return list(found.items())


def one_recipe(options: argparse.Namespace) -> tuple[Method, ...]:
    [(_, methods), *others] = recipes(options)
    if others:
        raise ValueError("this command takes one method and one alpha")
    return methods


def load_vlm(
    options: argparse.Namespace, device: str | None = None, dtype: str | None = None
) -> Any:
    with extras.needed("models"):
        from ..hf import vlm

    vlm.quieten(keeps_bars=sys.stderr.isatty())
    return vlm.VLM.load(
        options.model, revision=options.revision, device=options.device or device,
        dtype=dtype or options.dtype, tiles=not options.no_tiles,
    )  # fmt: skip


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def print_summary(summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary))
        return
    difference = summary.get("difference")
    print(f"{'':14}{'score':>8}  95% interval" + ("     difference, paired" if difference else ""))
    for name, (low, high) in summary["intervals"].items():
        line = f"{name:14}{summary[name]:8.2f}  {f'{low:.1f} to {high:.1f}':17}"
        if difference:
            line += "{:+.2f} ({:+.1f} to {:+.1f})".format(
                difference[name], *difference["intervals"][name]
            )
        print(line.rstrip())
    ratios = summary.get("ratios", {"intervals": {}})
    for name, (low, high) in ratios["intervals"].items():
        print(f"{name} ÷ the other's: {figure(ratios[name])} ({figure(low)} to {figure(high)})")
    unreadable = f"; {summary['unreadable']} unreadable, left out" if summary["unreadable"] else ""
    print(f"{summary['count']} answers{unreadable}")
