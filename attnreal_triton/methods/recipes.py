"""From what a user typed to named lists of methods. Every name must say what really runs."""

from __future__ import annotations

from collections.abc import Sequence

from ..files import PathLike
from . import catalogue
from .attnreal import AttnReal
from .method import Method
from .settings import setting_fields

Recipes = dict[str, tuple[Method, ...]]
STOCK = "none"
PLAIN = (AttnReal(1.0),)  # the stock model's attention, on our faster kernels and cache


def named(
    model_name: str,
    method: str | None = None,
    settings: PathLike | None = None,
    alphas: Sequence[float] | None = None,
    assignments: Sequence[str] = (),
) -> Recipes:
    """`method` lists recipes such as "attnreal+guard,vcd". Each runs at each of `alphas`."""
    if settings:
        if method or alphas or assignments:
            raise ValueError(
                "a settings file holds the methods and all their settings; edit the file, or "
                "give a method in its place"
            )
        return {"settings": catalogue.load_settings(settings, model_name)}
    for assignment in assignments if alphas else ():
        if assignment.partition("=")[0].rpartition(".")[2] == "alpha":
            raise ValueError(f"--alpha and --set {assignment} both give alpha; keep one")
    names = (method or ("attnreal" if alphas or assignments else "default")).split(",")
    by_name: dict[str, Recipes] = {name: {} for name in names}  # a method's alphas stay together
    for alpha in (*alphas,) if alphas else (None,):
        own = [*assignments, *[f"alpha={alpha}"] * (alpha is not None)]
        for name, methods in zip(names, catalogue.parse(names, own, model_name), strict=True):
            by_name[name]["+".join(_label(part, alpha) for part in name.split("+"))] = methods
    return {label: methods for own in by_name.values() for label, methods in own.items()}


def _label(name: str, alpha: float | None) -> str:
    if alpha is None or name in catalogue.PRESETS:
        return name
    if "alpha" not in setting_fields(catalogue.kind_of(name, may_import=True)):
        return name
    return f"{'alpha' if name == 'attnreal' else name} {alpha:.12g}"


def with_stock(recipes: Recipes) -> Recipes:
    """With the stock model first, unless it is there already."""
    baseline = next((name for name, own in recipes.items() if own in ((), PLAIN)), STOCK)
    return {baseline: (), **recipes}


def on_one_prompt(recipes: Recipes) -> Recipes | None:
    """If all are plain AttnReal or stock, the same in a form that runs as one batch."""
    if len(recipes) > 1 and all(
        len(own) < 2 and all(isinstance(one, AttnReal) for one in own) for own in recipes.values()
    ):
        return {name: own or PLAIN for name, own in recipes.items()}
    return None
