"""Run vLLM's OpenAI-compatible server with AttnReal."""

from __future__ import annotations

import argparse

from ..methods.method import Method
from ..serving.options import serve
from . import shared


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "attnreal serve MODEL [options] [vLLM's own options]"
    parser.epilog = "The options set what a request gets by default. See also `vllm serve --help`."
    shared.add_method_options(parser)


def run(options: argparse.Namespace) -> None:
    def methods_for(model: str) -> tuple[Method, ...]:
        options.model = model
        return shared.one_recipe(options)

    serve(options.others, methods_for)
