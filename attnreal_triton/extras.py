"""Importing what an optional extra provides."""

import importlib
from typing import Any


def load(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed; it comes with the '{extra}' extra: "
            f"run `pip install '.[{extra}]'` in a clone of attnreal-triton",
            name=error.name,
        ) from error
