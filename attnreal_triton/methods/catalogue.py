"""Methods by name: for commands, for settings files, and the recommended ones for a model."""

from __future__ import annotations

import dataclasses
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import files
from ..hf.cast import in_one_row
from ..hf.method import Method
from .anchored import Anchored
from .attnreal import AttnReal
from .enar import Attend, EnAR, Envision
from .loop_guard import LoopGuard
from .m3id import M3ID
from .pai import PAI
from .ritual import RITUAL
from .vcd import VCD

METHODS: dict[str, Any] = {
    "anchored": Anchored, "attnreal": AttnReal, "guard": LoopGuard, "enar": EnAR,
    "vcd": VCD, "m3id": M3ID, "pai": PAI, "ritual": RITUAL,
}  # fmt: skip
NAMES = ("none", "default", "one-row", *METHODS)
_STAGES: dict[str, Any] = {
    "envision": Envision,
    "attend": Attend,
}  # EnAR's, whose settings are flat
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


def build(name: str, settings: dict[str, Any]) -> Method:
    if name not in METHODS:
        raise ValueError(f"unknown method {name!r}; choose from {', '.join(NAMES)}")
    if unknown := set(settings) - setting_names(name):
        known = ", ".join(sorted(setting_names(name)))
        raise ValueError(f"{name} has no setting {min(unknown)!r}; it has {known}")

    def made(kind: Any, **parts: Any) -> Any:
        return kind(
            **{key: value for key, value in settings.items() if key in _fields(kind)}, **parts
        )

    stages = {key: made(kind) for key, kind in _STAGES.items()} if name == "enar" else {}
    return made(METHODS[name], **stages)


def setting_names(name: str) -> set[str]:
    kinds = [METHODS[name], *(_STAGES.values() if name == "enar" else ())]
    return (
        {field for kind in kinds for field in _fields(kind)}
        - {*_STAGES, "region"}
        - ({"tokens"} if name == "enar" else set())
    )


def parse(
    recipes: Sequence[str], assignments: Sequence[str], model_name: str
) -> list[tuple[Method, ...]]:
    """Recipes such as "attnreal+guard", under assignments such as "alpha=0.8" or "vcd.seed=1"."""
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise ValueError(
                f"a setting looks like alpha=0.8 or vcd.strength=0.5, not {assignment!r}"
            )
        settings[key] = parse_layers(value) if key.endswith("layers") else _parse_value(value)
    unused, parsed = set(settings), []
    for recipe in recipes:
        methods: list[Method] = []
        for name in recipe.split("+"):
            if name in ("none", "default", "one-row"):
                default = () if name == "none" else recommended(model_name)
                methods += in_one_row(default) if name == "one-row" else default
                continue
            own = {}
            for field in setting_names(name) if name in METHODS else ():
                for key in (field, f"{name}.{field}"):
                    if key in settings:
                        own[field] = settings[key]
                        unused.discard(key)
            methods.append(build(name, own))
        parsed.append(tuple(methods))
    if unused:
        raise ValueError(f"no method in {', '.join(recipes)} has the setting {min(unused)!r}")
    return parsed


def parse_layers(text: str) -> list[int] | None:
    """ "all", one layer, or a range such as "0-9" that includes both ends."""
    if text == "all":
        return None
    first, _, last = text.partition("-")
    if not (first.isdecimal() and (last or first).isdecimal()) or int(last or first) > 10_000:
        raise ValueError(f"layers look like all, 5 or 0-9, not {text!r}")
    return list(range(int(first), int(last or first) + 1))


def describe(methods: Sequence[Method]) -> list[dict[str, Any]]:
    """The methods as JSON values."""
    described = []
    for method in methods:
        name = next((name for name, kind in METHODS.items() if type(method) is kind), None)
        if name is None or (
            isinstance(method, EnAR) and (method.tokens is not None or method.region is not None)
        ):
            raise ValueError(
                f"{type(method).__name__} with these settings cannot be written to a file"
            )
        parts = [method, *(getattr(method, key) for key in _STAGES if hasattr(method, key))]
        values = {key: getattr(part, key) for part in parts for key in _fields(part)}
        own = {key: value for key, value in values.items() if key in setting_names(name)}
        described.append(json.loads(json.dumps({"name": name, **own})))
    return described


def save_settings(path: files.PathLike, methods: Sequence[Method], model_name: str) -> None:
    content = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": model_name,
        "methods": describe(methods),
    }
    files.write_json(path, content)


def load_settings(path: files.PathLike, model_name: str | None = None) -> tuple[Method, ...]:
    """The methods in a file that `attnreal calibrate` wrote, to be used on `model_name`."""
    content = files.read_versioned(path, _FORMAT, _VERSION)
    entries, tuned_for = content.get("methods"), content.get("model")
    if not entries or not all(isinstance(entry, dict) and "name" in entry for entry in entries):
        raise ValueError(f'{path} must list "methods", each with a "name"')
    if model_name is not None and tuned_for and Path(tuned_for).name != Path(model_name).name:
        warnings.warn(
            f"{path} was tuned for {tuned_for}, not for {model_name or 'this model'}; "
            "check it with `attnreal harm`, or calibrate again",
            stacklevel=3,
        )
    return rebuilt(entries)


def rebuilt(described: Sequence[dict[str, Any]]) -> tuple[Method, ...]:
    """The reverse of `describe`."""
    return tuple(
        build(entry["name"], {key: value for key, value in entry.items() if key != "name"})
        for entry in described
    )


def _fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        try:
            return float(text)  # JSON has no ".5" or "inf"
        except ValueError:
            return text
