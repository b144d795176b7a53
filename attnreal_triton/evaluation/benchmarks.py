"""The benchmarks by name."""

from __future__ import annotations

from . import questions, yes_no
from .amber import Amber
from .benchmark import Benchmark, Sources
from .chair import Chair
from .hallusionbench import HallusionBench
from .judged import JudgedCaptions
from .mmhal import MmHal
from .phd import Phd
from .pope import Pope
from .vlmbias import VlmBias
from .whoops import Whoops

_KINDS: tuple[type[Benchmark], ...] = (
    Chair, Pope, Amber, HallusionBench, VlmBias, Phd, Whoops, MmHal, JudgedCaptions,
)  # fmt: skip
BENCHMARKS = {kind.name: kind for kind in _KINDS}
_OPTIONS = ("questions", "truth", "synonyms", "data", "judge")


def build(name: str, sources: Sources) -> Benchmark:
    _check_unused(name, BENCHMARKS[name].takes, sources)
    return BENCHMARKS[name].of(sources)


def implied(sources: Sources) -> Benchmark | None:
    """For `eval` with no benchmark named: CHAIR with a truth, and POPE with yes-or-no labels."""
    if sources.truth:
        return build("chair", sources)
    labels = [question.label for question in questions.unlabelled(sources)]
    if 2 * sum(map(yes_no.is_label, labels)) > len(labels):
        return build("pope", sources)
    _check_unused("a run with no --benchmark", ("questions",), sources)
    return None


def _check_unused(name: str, takes: tuple[str, ...], sources: Sources) -> None:
    for option in _OPTIONS:
        if getattr(sources, option) and option not in takes:
            raise ValueError(f"{name} takes no --{option}")
