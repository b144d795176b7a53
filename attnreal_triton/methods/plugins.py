"""Users' methods, by entry point or by path. Nothing else in the package imports by name."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import files
from .method import Method

GROUP = "attnreal.methods"


def registered() -> dict[str, importlib.metadata.EntryPoint]:
    return {point.name: point for point in importlib.metadata.entry_points(group=GROUP)}


def find(name: str, may_import: bool) -> type[Method] | None:
    """An entry point's name, `module:Class` or `file.py:Class`.

    A name that comes from a file is data, so its module must have been imported already.
    """
    place, _, attribute = name.rpartition(":")
    if not place:
        point = registered().get(name)
        return None if point is None else _checked(name, point.load())
    found: Any = load_module(place) if may_import else sys.modules.get(place)
    if found is None:
        raise ValueError(
            f"a file's mention of {name} imports nothing: import {place} first, or give a command "
            "--import with that module or its file"
        )
    for part in attribute.split("."):  # not getattr, through which a lazy module would import
        found = getattr(found, "__dict__", {}).get(part)
    return _checked(name, found)


def load_module(place: str) -> ModuleType:
    """A module by name, or a file, which becomes the module of its own name."""
    if not place.endswith(".py"):
        return importlib.import_module(place)
    path = Path(place).resolve(strict=True)
    known = sys.modules.get(path.stem)
    rival = getattr(known, "__file__", "") if known else _installed(path.stem)
    if rival is not None and Path(rival).resolve() != path:
        raise ImportError(f"{place} would hide the module {path.stem}; give the file another name")
    if known:
        return known
    spec: Any = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[path.stem]
        raise
    return module


def name_of(kind: type[Method]) -> str:
    path = f"{kind.__module__}:{kind.__qualname__}"
    if "<locals>" in path:
        raise ValueError(
            f"{kind.__name__} cannot be named in a file; define it outside any function"
        )
    return next((name for name, point in registered().items() if point.value == path), path)


def fingerprint(kind: type[Method]) -> str:
    """A hash of the file that defines it, and of those beside or below it that it imports.

    It is empty if there is no file, as in a notebook.
    """
    modules = [sys.modules.get(kind.__module__)]
    paths = [getattr(modules[0], "__file__", None)]
    if not paths[0]:
        return ""
    folder = Path(paths[0]).parent
    for module in modules:  # the list grows
        for value in list(vars(module).values()):
            used = inspect.getmodule(value) if callable(value) or inspect.ismodule(value) else None
            path = getattr(used, "__file__", None)
            if path and path not in paths and _is_users(Path(path), folder):
                modules.append(used)
                paths.append(path)
    return files.fingerprint(path for path in paths if path)


def _is_users(path: Path, folder: Path) -> bool:
    """Libraries may lie in the same folder: in an environment there, or in a clone of ours."""
    if not path.is_relative_to(folder) or path.is_relative_to(Path(files.__file__).parent):
        return False
    return "site-packages" not in (folder.name, *path.relative_to(folder).parts)


def _installed(name: str) -> str | None:
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return None if spec is None else spec.origin


def _checked(name: str, found: Any) -> type[Method]:
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise ValueError(f"{name} is not a subclass of attnreal_triton.Method")
    return found
