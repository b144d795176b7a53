"""The options and printing that several commands have in common."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch

from .. import extras
from ..evaluation.benchmark import DESCRIBE
from ..methods import catalogue, plugins
from ..methods.method import Method
from ..methods.recipes import Recipes, named

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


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
    parser: argparse.ArgumentParser,
    max_new_tokens: int,
    has_own_task: bool = False,
    prompt: str | None = DESCRIBE,
) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="hub name or folder (%(default)s)")
    parser.add_argument("--revision", help="of a model on the hub")
    parser.add_argument("--device", type=device, help="by default the GPU, if there is one")
    parser.add_argument(
        "--no-tiles", action="store_true", help="show a photo as one tile: much faster"
    )
    if not has_own_task:
        parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"))
        parser.add_argument("--prompt", default=prompt)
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


def recipes(options: argparse.Namespace) -> Recipes:
    for place in options.imports:
        plugins.load_module(place)
    return named(options.model, options.method, options.settings, options.alpha, options.set)


def one_recipe(options: argparse.Namespace) -> tuple[Method, ...]:
    [methods, *others] = recipes(options).values()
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
