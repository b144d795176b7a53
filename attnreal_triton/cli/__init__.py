"""The `attnreal` command: parsing and printing, no logic."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Sequence

from .. import __version__
from ..terminal import one_line, tell
from . import calibrate, compare, describe, evaluate, harm, inspect, score, serve


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "attnreal", description="Make vision-language models hallucinate less."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {
        "describe": describe,
        "inspect": inspect,
        "eval": evaluate,
        "score": score,
        "compare": compare,
        "harm": harm,
        "calibrate": calibrate,
        "serve": serve,
    }.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=module is not serve
        )
        module.configure(command)
        command.set_defaults(run=module.run)
    options, others = parser.parse_known_args(argv)
    if options.run is serve.run:
        options.others = others
    elif options.run is compare.run and not any(one.startswith("-") for one in others):
        options.answers += others  # argparse takes positional arguments only in one run
    elif others:
        parser.error(one_line(f"unrecognized arguments: {' '.join(others)}"))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"attnreal: {message}")
            options.run(options)
    except (OSError, ValueError, TypeError, ImportError) as error:
        tell(f"attnreal: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
