"""OPERA in plain Python on lists, with an uncached pass of stock eager attention for each try."""

import functools
import math
from collections import Counter
from typing import NamedTuple

from attnreal_triton.methods import opera

from . import plain
from .families import IMAGE


class Beam(NamedTuple):
    tokens: tuple
    score: float
    anchors: tuple


def commonest(values):
    counts = Counter(values)
    return min(counts, key=lambda value: (-counts[value], value))


def search(model, inputs, method, length, end=None, alpha=1.0):
    """(the finished (score, tokens), best first; the positions rolled back to)"""
    prompt = inputs["input_ids"][0]

    @functools.cache
    def look(tokens):
        """(log-probabilities after `tokens`, the penalty of their last, its anchor)"""
        new = prompt.new_tensor([*tokens, 7])
        log_probs = plain.logits(model, inputs, new, alpha=alpha)[-1].double().log_softmax(0)
        log_probs[:7] = -math.inf
        rows = plain.last_weights()[0].amax(0)
        rows = rows / rows.sum(1, keepdim=True)
        answer = method.scale * rows[len(prompt) :, len(prompt) :]
        columns = [1e-7 * math.prod(answer[at:, at].tolist()) for at in range(len(tokens))] or [0]
        on_image = float(rows[-1, : len(prompt)][prompt == IMAGE].sum())
        penalty = -on_image if len(tokens) <= 10 else max(columns)
        return log_probs, penalty, columns.index(max(columns))

    def tried(beam, banned):
        log_probs = look(beam.tokens)[0].clone()
        log_probs[banned] = -math.inf
        best = log_probs.topk(method.candidates)
        grown = [(*beam.tokens, token) for token in best.indices.tolist()]
        penalties = best.values.new_tensor([look(tokens)[1] for tokens in grown])
        shares = (best.values - method.strength * (penalties - penalties.min())).log_softmax(0)
        anchors = (*beam.anchors, commonest([look(tokens)[2] for tokens in grown]))
        scores = (beam.score + shares + log_probs.logsumexp(0)).tolist()
        return [Beam(tokens, score, anchors) for tokens, score in zip(grown, scores, strict=True)]

    start = [Beam((), -1e9 if at else 0, ()) for at in range(method.beams)]
    path, bans, returns = [(start, [])], {}, []
    while True:
        position, (beams, finished) = len(path) - 1, path[-1]
        by_beam = [tried(beam, bans.get(position, [])) for beam in beams]
        anchor = commonest([own[0].anchors[-1] for own in by_beam])
        has_held = all(own[0].anchors.count(anchor) > method.patience for own in by_beam)
        places = [at for at in (anchor + 1, anchor) if returns.count(at) < method.rollbacks]
        if (
            has_held
            and anchor >= opera.FIRST_ANCHOR
            and (places := [at for at in places if at < position])
        ):
            back = places[0]
            returns.append(back)
            bans = {at: tokens for at, tokens in bans.items() if at <= back}
            bans[back] = bans.get(back, []) + [beam.tokens[-1] for beam in path[back + 1][0]]
            path = path[: back + 1]
            continue
        ranked = sorted((beam for own in by_beam for beam in own), key=lambda beam: -beam.score)
        going = [beam for beam in ranked if beam.tokens[-1] != end and len(beam.tokens) < length]
        ended = [beam for beam in ranked[: method.beams] if beam not in going]
        finished = finished + [(beam.score / len(beam.tokens), beam.tokens) for beam in ended]
        finished = sorted(finished, reverse=True)[: method.beams]
        is_full = len(finished) == method.beams
        if not going or (is_full and going[0].score / (position + 1) <= finished[-1][0]):
            return finished, returns
        path.append((going[: method.beams], finished))
