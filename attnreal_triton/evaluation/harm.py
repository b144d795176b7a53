"""The harm check: how many answers that the stock model gets right does a method spoil?"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from ..hf.answering import Recipe, answer
from ..hf.encode_once import encode_once
from ..hf.vlm import VLM, Answer
from . import pages
from .statistics import loops

REQUESTS, MAX_NEW_TOKENS, MOST_REQUESTS = 208, 96, 100_000
MOST_SPOILED = 3.0  # percent of the answers that stock gets right
FEWEST_RIGHT = 20  # with fewer, passing would say nothing
_PIECE = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_]+")
_COUNTS = {
    word: str(count)
    for language in pages.LANGUAGES.values()
    for count, word in enumerate(language.counts.split(), 1)
}


class Trial(NamedTuple):
    kind: str
    language: str
    request: pages.Request
    stock: Answer
    mitigated: Answer


def check(
    vlm: VLM,
    recipes: Sequence[Recipe],
    seed: int = 0,
    requests: int = REQUESTS,
    batch_size: int = 16,
    max_new_tokens: int = MAX_NEW_TOKENS,
) -> list[dict[str, Any]]:
    """A report for each recipe. Decoding is greedy."""
    if vlm.model.dtype != torch.float32:
        raise ValueError("harm is counted in float32: rounding alone changes a few answers")
    if not 0 < requests <= MOST_REQUESTS:
        raise ValueError(f"requests must be from 1 to {MOST_REQUESTS:,}, not {requests}")
    trials: list[list[Trial]] = [[] for _ in recipes]
    drawn = iter(tqdm(pages.draw(seed, requests), "harm", -(-requests // 2), unit="page"))
    while batch := list(itertools.islice(drawn, batch_size)):
        for index, trial in _trials(vlm, batch, recipes, max_new_tokens):
            trials[index].append(trial)
    return [report(own) for own in trials]


def _trials(
    vlm: VLM, batch: list[pages.Page], recipes: Sequence[Recipe], max_new_tokens: int
) -> Iterator[tuple[int, Trial]]:
    """Each trial, with the index of its recipe."""
    pictures = [[page.picture] for page in batch]
    with encode_once(vlm.model):
        for asked in zip(*(page.requests for page in batch), strict=True):
            questions = [request.question for request in asked]
            stock, *others = answer(
                vlm, pictures, questions, [(), *recipes], max_new_tokens=max_new_tokens
            )
            for index, answers in enumerate(others):
                for page, *rest in zip(batch, asked, stock, answers, strict=True):
                    yield index, Trial(page.kind, page.language, *rest)  # type: ignore[arg-type]


def is_right(kind: str, expected: str, found: Answer) -> bool:
    """It holds the expected words and numbers in order, closes its brackets and does not loop."""
    text = found.text
    pieces = _PIECE.findall(text.casefold())
    if kind == "counting":
        numbers = (_COUNTS.get(piece, piece) for piece in pieces)
        return next((number for number in numbers if number.isdecimal()), None) == expected
    remaining = iter(pieces)
    return (
        all(piece in remaining for piece in _PIECE.findall(expected.casefold()))
        and all(text.count(pair[0]) == text.count(pair[1]) for pair in ("{}", "[]"))
        and not (found.ended == "limit" and loops(text))
    )


def report(trials: Sequence[Trial]) -> dict[str, Any]:
    kinds = {kind: {"right": 0, "spoiled": 0, "mended": 0} for kind in pages.KINDS}
    changes = []
    for kind, language, request, stock, mitigated in trials:
        was, now = (is_right(kind, request.expected, found) for found in (stock, mitigated))
        kinds[kind]["right"] += was
        if was != now:
            change = "spoiled" if was else "mended"
            kinds[kind][change] += 1
            texts = {"stock": stock.text, "mitigated": mitigated.text, "ended": mitigated.ended}
            changes.append(
                {"change": change, "kind": kind, "language": language, **request._asdict(), **texts}
            )
    right, spoiled, mended = (
        sum(counts[name] for counts in kinds.values()) for name in ("right", "spoiled", "mended")
    )
    return {
        "passes": right >= FEWEST_RIGHT and spoiled <= min(mended, right * MOST_SPOILED / 100),
        "requests": len(trials),
        "right": right,
        "spoiled": spoiled,
        "mended": mended,
        "spoiled_share": round(100 * spoiled / max(right, 1), 2),
        "interval": _wilson(spoiled, right),
        "kinds": kinds,
        "changes": changes,
    }


def _wilson(count: int, total: int, z: float = 1.96) -> list[float]:
    """A 95% interval in percent. A bootstrap would have no width where nothing is spoiled."""
    spread = z * math.sqrt(count * (total - count) / max(total, 1) + z * z / 4)
    return [
        round(100 * (count + z * z / 2 + sign * spread) / (total + z * z), 2) for sign in (-1, 1)
    ]
