"""Methods by name: for commands, for settings files, and the recommended ones for a model."""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import files
from . import plugins, settings
from .agla import AGLA
from .anchored import Anchored
from .attnreal import AttnReal
from .degf import DeGF
from .dola import DoLa
from .enar import EnAR
from .loop_guard import LoopGuard
from .m3id import M3ID
from .method import Method
from .opera import OPERA
from .pai import PAI
from .ritual import RITUAL
from .vcd import VCD

METHODS: dict[str, type[Method]] = {
    "anchored": Anchored, "attnreal": AttnReal, "guard": LoopGuard, "enar": EnAR,
    "vcd": VCD, "m3id": M3ID, "pai": PAI, "ritual": RITUAL,
    "dola": DoLa, "opera": OPERA, "degf": DeGF, "agla": AGLA,
}  # fmt: skip
PRESETS = ("none", "default", "one-row")  # these take no settings
NAMES = (*PRESETS, *METHODS)
# Raised when a method's answers change under the same settings, so that no run mixes the two.
REVISIONS = dict.fromkeys(("enar", "vcd", "m3id", "pai", "ritual"), 2)
_FORMAT, _VERSION = "attnreal-settings", 1

# docs/results.md has the measurements. CAUTIOUS passed the tuning pages on both models.
CAUTIOUS = (Anchored(), LoopGuard())
CALIBRATED = {
    "SmolVLM-256M-Instruct": (Anchored(), LoopGuard()),
    "SmolVLM-500M-Instruct": (Anchored(alpha=0.65, one_row_alpha=0.9), LoopGuard()),
}


def recommended(model_name: str) -> tuple[Method, ...]:
    """By the last part of the model's name, so that a local folder of that name counts too."""
    return CALIBRATED.get(Path(model_name).name, CAUTIOUS)


def kind_of(name: str, may_import: bool = False) -> type[Method]:
    kind = METHODS.get(name) or plugins.find(name, may_import)
    if kind is None:
        known = ", ".join([*NAMES, *plugins.registered()])
        raise ValueError(f"unknown method {name!r}; choose from {known}, or give FILE.py:CLASS")
    return kind


def name_of(kind: type[Method]) -> str:
    return next((name for name, own in METHODS.items() if own is kind), "") or plugins.name_of(kind)


def build(name: str, values: dict[str, Any]) -> Method:
    kind = kind_of(name)
    known = settings.setting_fields(kind)
    if unknown := values.keys() - known:
        raise ValueError(
            f"{name} has no setting {min(unknown)!r}; it has {', '.join(sorted(known))}"
        )
    return settings.built(kind, values)


def parse(
    recipes: Sequence[str], assignments: Sequence[str], model_name: str
) -> list[tuple[Method, ...]]:
    """Recipes such as "attnreal+guard", under assignments such as "alpha=0.8" or "vcd.seed=1".

    The user typed these, so a method that they name by path is imported.
    """
    texts: dict[str, str] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise ValueError(
                f"a setting looks like alpha=0.8 or vcd.strength=0.5, not {assignment!r}"
            )
        if texts.setdefault(key, text) != text:
            raise ValueError(f"{key} is set twice, to {texts[key]} and to {text}")
    unused, parsed = set(texts), []
    for recipe in recipes:
        methods: list[Method] = []
        for name in recipe.split("+"):
            if name in PRESETS:
                default = () if name == "none" else recommended(model_name)
                methods += [one.one_row() if name == "one-row" else one for one in default]
                continue
            kind, own = kind_of(name, may_import=True), {}
            for setting, field in settings.setting_fields(kind).items():
                for key in (setting, f"{name}.{setting}", f"{kind.__name__}.{setting}"):
                    if key in texts:
                        own[setting] = settings.parsed(field, texts[key])
                        unused.discard(key)
            methods.append(settings.built(kind, own))
        parsed.append(tuple(methods))
    if unused:
        raise ValueError(f"no method in {', '.join(recipes)} has the setting {min(unused)!r}")
    return parsed


def describe(methods: Sequence[Method]) -> list[dict[str, Any]]:
    """The methods as JSON values."""
    described = [{"name": name_of(type(one)), **settings.values_of(one)} for one in methods]
    return json.loads(json.dumps(described))


def revisions(methods: Sequence[Method]) -> dict[str, int | str]:
    """What tells a method from an earlier one of its name: a number, or a hash of a user's file."""
    kinds = {name_of(type(method)): type(method) for method in methods}
    return {
        name: REVISIONS.get(name, 1) if name in METHODS else plugins.fingerprint(kind)
        for name, kind in kinds.items()
    }


def save_settings(path: files.PathLike, methods: Sequence[Method], model_name: str = "") -> None:
    """Write a file for `apply(settings=)` and `--settings`. On other models it then warns."""
    content = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": model_name,
        "methods": describe(methods),
    }
    files.write_json(path, content)


def load_settings(path: files.PathLike, model_name: str | None = None) -> tuple[Method, ...]:
    """The methods in a settings file, to be used on `model_name`."""
    content = files.read_versioned(path, _FORMAT, _VERSION)
    entries, tuned_for = content.get("methods"), content.get("model")
    if not entries or not all(
        isinstance(entry, dict) and isinstance(entry.get("name"), str) for entry in entries
    ):
        raise ValueError(f'{path} must list "methods", each with a "name"')
    if model_name is not None and tuned_for and Path(tuned_for).name != Path(model_name).name:
        warnings.warn(
            f"{path} was tuned for {tuned_for}, not for {model_name or 'this model'}; "
            "check it with `attnreal harm`, or calibrate again",
            stacklevel=3,
        )
    return rebuilt(entries)


def rebuilt(described: Sequence[dict[str, Any]]) -> tuple[Method, ...]:
    """The reverse of `describe`. It imports nothing by path."""
    return tuple(
        build(entry["name"], {key: value for key, value in entry.items() if key != "name"})
        for entry in described
    )
