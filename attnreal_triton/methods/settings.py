"""Settings, on attrs: a class declares them once, and they are checked, saved and parsed."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, dataclass_transform

import attrs

from ..layout import as_python
from ..ops import checks

LAST_LAYER = 10_000
_TYPES = {
    "float": (Real, "a number"),
    "int": (Integral, "a whole number"),
    "bool": (bool, "true or false"),
    "str": (str, "text"),
}


def setting(default: Any, low: float = 0, high: float = 1e6, *, above: bool = False) -> Any:
    """A number from `low` to `high`, or with `above` greater than `low`."""
    rule = f"above {low:g} and at most {high:g}" if above else f"between {low:g} and {high:g}"

    def is_within(value: Any) -> bool:
        if not isinstance(value, Real):
            return value is None and default is None
        return low <= float(value) <= high and not (above and value == low)

    return attrs.field(default=default, validator=_demand(is_within, rule))


def one_of(default: str, *others: str) -> Any:
    choices = (default, *others)
    rule = f"one of {', '.join(choices)}"
    return attrs.field(default=default, validator=_demand(choices.__contains__, rule))


def layer_numbers() -> Any:
    """Decoder layers, or None for the method's own choice."""
    return attrs.field(default=None, converter=as_layers)


def per_prompt(name: str, default: float) -> Any:
    """Alpha or threshold: one number, or one for each prompt."""

    def checked(given: Any) -> float | tuple[float, ...]:
        values = as_python(given)
        if isinstance(values, list) and values:
            return tuple(checks.setting(name, value) for value in values)
        return checks.setting(name, values)

    return attrs.field(default=default, converter=checked)


def unsaved() -> Any:
    """Data for one call, such as a tensor. A method that holds any cannot be written to a file."""
    return attrs.field(default=None, eq=id, metadata={"unsaved": True})


def as_layers(layers: Any) -> tuple[int, ...] | None:
    """From numbers, or from text: "all", one layer, or a range such as "0-9" with both ends."""
    if layers is None or (isinstance(layers, str) and layers == "all"):
        return None
    if isinstance(layers, str):
        first, _, last = layers.partition("-")
        if (
            not (first.isdecimal() and (last or first).isdecimal())
            or int(last or first) > LAST_LAYER
        ):
            raise ValueError(f"layers look like all, 5 or 0-9, not {layers!r}")
        layers = range(int(first), int(last or first) + 1)
    numbers = tuple(layers) if isinstance(layers, Iterable) else ()
    if not numbers or not all(isinstance(layer, Integral) for layer in numbers):
        raise ValueError(f"layers must be layer numbers such as range(10), or None; got {layers!r}")
    return tuple(map(int, numbers))


def _demand(is_right: Callable[[Any], bool], rule: str, error: type = ValueError) -> Any:
    def check(_: Any, field: Any, value: Any) -> None:
        if not is_right(value):
            raise error(f"{field.name} must be {rule}, not {value!r}")

    return check


def _completed(keyword_only: bool, _: type, fields: list[Any]) -> list[Any]:
    """Check each field by its annotation, and let keyword-only settings stay so in subclasses."""
    is_keyword_only = keyword_only or any(field.kw_only for field in fields)

    def completed(field: Any) -> Any:
        annotation = _annotation(field)
        validators = [field.validator] if field.validator else []
        if known := _TYPES.get(annotation.removesuffix(" | None")):
            kind = known[0] | None if annotation.endswith("None") else known[0]
            error = ValueError if known[0] is Integral else TypeError  # 8.5 is a number
            validators.insert(0, _demand(lambda one: isinstance(one, kind), known[1], error))
            validators.append(_demand(lambda one: one == one, known[1]))  # NaN
        return field.evolve(
            validator=attrs.validators.and_(*validators),
            converter=field.converter or (None if field.metadata.get("unsaved") else _plain),
            kw_only=is_keyword_only,
        )

    return [field if field.inherited else completed(field) for field in fields]


def _plain(value: Any) -> Any:
    """NumPy's numbers as Python's, and lists as tuples, which can be hashed and saved."""
    value = as_python(value) if getattr(value, "ndim", None) == 0 else value
    return tuple(map(_plain, value)) if isinstance(value, list) else value


@dataclass_transform(frozen_default=True)
class Settings:
    """A subclass's annotated attributes are its settings. It is immutable, and needs no decorator.

    An attribute whose default is itself `Settings` is a stage. In files and on the command line
    its settings stand beside its owner's.
    """

    def __init_subclass__(cls, keyword_only: bool = False) -> None:
        if "__init__" in vars(cls):
            raise TypeError(
                f"{cls.__name__} must not define __init__: declare each setting as an annotated "
                "attribute, such as `radius: float = 4.0`"
            )
        transformer = functools.partial(_completed, keyword_only)
        attrs.frozen(cls, slots=False, auto_attribs=True, field_transformer=transformer)


def setting_fields(kind: type[Settings]) -> dict[str, Any]:
    """What can be given by name, with the stages opened."""
    return {field.name: field for field, _ in _leaves(kind) if not field.metadata.get("unsaved")}


def values_of(settings: Settings) -> dict[str, Any]:
    """The reverse of `built`."""
    values: dict[str, Any] = {}
    for field, value in _leaves(type(settings), settings):
        if field.name in ("name", *values):
            raise ValueError(f"a setting called {field.name!r} clashes with another in a file")
        if not field.metadata.get("unsaved") and _is_json(value):
            values[field.name] = value
        elif value is not None:
            name = type(settings).__name__
            raise ValueError(f"{name} with this {field.name} cannot be written to a file")
    return values


def built[Kind: Settings](kind: type[Kind], values: dict[str, Any], start: Any = None) -> Kind:
    """From values named as in `setting_fields`. The others are `start`'s, or the defaults."""
    given = {}
    for field in attrs.fields(kind):  # type: ignore[arg-type]
        if isinstance(field.default, Settings):
            given[field.name] = built(type(field.default), values, field.default)
        elif field.name in values:
            given[field.name] = values[field.name]
    return kind(**given) if start is None else attrs.evolve(start, **given)


def parsed(field: Any, text: str) -> Any:
    """A setting's value from the command line. Its converter and checks come after."""
    if field.converter is as_layers or _annotation(field).startswith("str"):
        return text
    for read in (json.loads, float):  # JSON has no ".5" or "inf"
        with suppress(ValueError):
            return read(text.lower() if _annotation(field) == "bool" else text)
    return text


def _annotation(field: Any) -> str:
    return str(getattr(field.type, "__name__", field.type))


def _leaves(kind: Any, settings: Any = None) -> Iterator[tuple[Any, Any]]:
    for field in attrs.fields(kind):
        value = getattr(settings, field.name, field.default)
        if isinstance(field.default, Settings) and type(value) is type(field.default):
            yield from _leaves(type(value), value)
        else:
            yield field, value


def _is_json(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float)
