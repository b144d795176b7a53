"""The one way from a checked call to a plan that runs it."""

from __future__ import annotations

from . import choice, library, plain, recent
from .backends import BACKENDS, check_name
from .call import BOTTOM_RIGHT, NOT_CAUSAL, Call, Plan


def plan(call: Call, backend: str, *, matches_sdpa: bool = True) -> Plan:
    """Work out, once, all that the layers of a step have in common.

    With `matches_sdpa`, "auto" gives a call that is plain attention to SDPA even where the CPU
    kernel is faster, so that the result is torch's to the last bit.
    """
    check_name(backend)
    if call.causal == BOTTOM_RIGHT and call.most_queries == 1:  # the last query sees every key
        call = call._replace(causal=NOT_CAUSAL)
    if backend == "auto":
        queries = call.query.shape[2]
        is_plain = plain.suits_sdpa(call) and plain.leading_rows(call) == queries > 0
        if is_plain and (matches_sdpa or not choice.beats_sdpa(call)):
            return choice.by_sdpa(call, queries)
    elif obstacle := BACKENDS[backend].obstacle(call):
        raise ValueError(f"backend={backend!r} cannot run with {obstacle}; use 'auto' or 'torch'")
    if backend == "reference" or call.trains:
        return BACKENDS["torch" if backend == "auto" else backend].plan(call)
    # torch's dispatcher costs more than a launch, so go through it only when something watches.
    if recent.is_watched() or call.query.is_meta:
        return library.plan(call, backend)
    return choice.for_inference(call, backend)
