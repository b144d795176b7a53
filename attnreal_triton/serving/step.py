"""One step of the engine: which rows our kernels take, and running them in each layer.

vLLM puts the rows with few queries first. Ours takes those. vLLM's own kernel takes the prefills
after them, and where one of those brings back an answer after a preemption, ours then does that
answer's queries again.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..ops import dispatch
from ..ops.call import BOTTOM_RIGHT, FEW_QUERIES, Call, Plan
from .table import Prompt, Table

# A graph's workspace is sized before any answer exists: 4 bytes for each of these, in each row.
LONGEST_ANSWER = 16_384


class Batch(NamedTuple):
    """The lists are on the host, and have an entry for each real row."""

    prompts: Sequence[Prompt | None]
    queries: Sequence[int]
    most_keys: Sequence[int]  # drafts that may yet be rejected are counted
    query_starts: Tensor
    key_lengths: Tensor
    block_table: Tensor

    def answer_length(self, row: int) -> int:
        """How many OUTPUT keys a row has at most, if they matter."""
        prompt = self.prompts[row]
        return 0 if prompt is None else max(self.most_keys[row] - prompt.length, 0)


class Part(NamedTuple):
    """One call of a kernel."""

    rows: slice
    tokens: slice
    queries: int
    keys: int
    first_output: int
    longest_answer: int

    @property
    def is_even(self) -> bool:
        rows, tokens = self.rows, self.tokens
        return bool(tokens.stop - tokens.start == (rows.stop - rows.start) * self.queries)

    def of(self, packed: Tensor) -> Tensor:
        """Its tokens as `[batch, heads, queries, dim]`; in one row, unless all have as many."""
        (_, heads, dim), (token, head, column) = packed.shape, packed.stride()
        start, count = self.tokens.start, self.tokens.stop - self.tokens.start
        length = self.queries if self.is_even else count
        shape, strides = (
            (count // length, heads, length, dim),
            (length * token, head, token, column),
        )
        return packed.as_strided(shape, strides, packed.storage_offset() + start * token)


class LayerFacts(NamedTuple):
    scale: float
    softcap: float
    is_chosen: bool  # one of the server's layers


class Step:
    def __init__(
        self, table: Table, batch: Batch, parts: list[Part], rows_taken: int, backend: str
    ) -> None:
        """The rows from `rows_taken` on are for vLLM's kernel, which must run first."""
        self.table, self.batch, self.parts, self.backend = table, batch, parts, backend
        self.rows_taken, self.tokens_taken = rows_taken, sum(batch.queries[:rows_taken])
        self._plans: dict[object, list[Plan]] = {}

    @staticmethod
    def of(table: Table, batch: Batch, backend: str) -> Step | None:
        """None if all of it is plain attention."""
        queries = batch.queries
        answers = {row: n for row in range(len(queries)) if (n := batch.answer_length(row))}
        if not answers:
            return None
        table.update(batch.prompts)
        few = _leading(queries, FEW_QUERIES)
        taken = _leading(queries, max((queries[row] for row in answers if row < few), default=0))
        taken = max([taken, *(row + 1 for row in answers if row < few)])
        ends = list(itertools.accumulate(queries))

        def part(rows: range, tokens: int, most_queries: int) -> Part:
            own, end = [row for row in rows if row in answers], ends[rows[-1]]
            return Part(
                slice(rows.start, rows.stop), slice(end - tokens, end), most_queries,
                keys=max(batch.most_keys[row] for row in rows),
                first_output=min(batch.most_keys[row] - answers[row] for row in own),
                longest_answer=max(answers[row] for row in own),
            )  # fmt: skip

        parts = [part(range(taken), ends[taken - 1], max(queries[:taken]))] if taken else []
        for row in answers.keys() - range(taken):
            count = min(queries[row], answers[row])
            parts.append(part(range(row, row + 1), count, count))
        return Step(table, batch, parts, taken, backend)

    @staticmethod
    def for_graph(table: Table, batch: Batch, keys: int, backend: str) -> Step:
        """Every row, under bounds that hold for whatever the buffers get later.

        It is also made before each replay, to fill them.
        """
        rows, queries = len(batch.queries), max(batch.queries)
        room = LONGEST_ANSWER + 4 * queries  # the scheduler runs ahead, with drafts
        if max(map(batch.answer_length, range(rows))) > room:
            raise RuntimeError(f"an answer has outgrown the limit of {LONGEST_ANSWER:,} tokens")
        table.update(batch.prompts)
        part = Part(slice(0, rows), slice(0, sum(batch.queries)), queries, keys, 0, room)
        return Step(table, batch, [part], rows, backend)

    def attend(self, facts: LayerFacts, query: Tensor, pages: Tensor, output: Tensor) -> None:
        """`query` and `output` are `[tokens, heads, dim]`; `pages` is the layer's cache."""
        key, value = pages.chunk(2, -1)
        kind = (facts, query.shape, query.stride(), pages.stride())
        if (plans := self._plans.get(kind)) is None:
            calls = (self._call(part, facts, part.of(query), key, value) for part in self.parts)
            plans = self._plans[kind] = [dispatch.plan(call, self.backend) for call in calls]
        for part, plan in zip(self.parts, plans, strict=True):
            part.of(output).copy_(plan((part.of(query), key, value, None, None)))

    def _call(
        self, part: Part, facts: LayerFacts, query: Tensor, key: Tensor, value: Tensor
    ) -> Call:
        table, batch, rows = self.table, self.batch, part.rows
        alpha = table.alpha if facts.is_chosen else table.alpha_in_other_layers
        return Call(
            query, key, value, table.layout(rows, part.first_output), facts.scale,
            alpha[rows], table.threshold[rows], BOTTOM_RIGHT, softcap=facts.softcap,
            key_lengths=batch.key_lengths[rows], block_table=batch.block_table[rows],
            query_starts=None if part.is_even else batch.query_starts[: rows.stop + 1],
            longest_query=part.queries, longest_key=part.keys, longest_tail=part.longest_answer,
        )  # fmt: skip


def _leading(queries: Sequence[int], most: int) -> int:
    """How many of the first rows have at most `most` queries."""
    return next((row for row, count in enumerate(queries) if count > most), len(queries))
