"""The steps of an engine, on pages laid out as vLLM's are, against the reference."""

import itertools
from typing import NamedTuple

import pytest
import torch

import attnreal_triton as ar
from attnreal_triton.serving.choices import Choice
from attnreal_triton.serving.step import LONGEST_ANSWER, Batch, LayerFacts, Step
from attnreal_triton.serving.table import Prompt, Table

from ..oracle import DEVICE, assert_right, call_of

HEADS, KV_HEADS, DIM, PAGE, ROWS, KEYS = 4, 2, 16, 16, 6, 160
FACTS, UNTOUCHED = LayerFacts(DIM**-0.5, 0.0, is_chosen=True), 7.0
ONE = Prompt(40, [(3, 30)], Choice(0.5))
TILED = Prompt(70, [(0, 20), (20, 31), (50, 70)], Choice(0.2, 1.5))
EVERYWHERE = Prompt(20, [(5, 15)], Choice(0.6, in_all_layers=True))


class Row(NamedTuple):
    prompt: Prompt | None
    queries: int
    keys: int


class Engine:
    """Its buffers keep their addresses, as vLLM's do."""

    def __init__(self, device=DEVICE):
        self.table = Table(ROWS, KEYS, torch.device(device))
        count = ROWS * KEYS // PAGE
        self.pages = torch.randn(count, PAGE, KV_HEADS, 2 * DIM).transpose(1, 2).to(device)
        self.block_table = torch.randperm(count).view(ROWS, -1).to(device, torch.int32)
        self.starts, self.lengths = (self.block_table.new_zeros(ROWS + one) for one in (1, 0))
        self.query = torch.randn(KEYS, HEADS, DIM, device=device)
        self.output = torch.full_like(self.query, UNTOUCHED)

    def batch(self, rows):
        prompts, queries, keys = zip(*rows, strict=True)
        spare = [0] * (ROWS - len(rows))
        self.starts.copy_(torch.tensor([0, *itertools.accumulate([*queries, *spare])]))
        self.lengths.copy_(torch.tensor([*keys, *spare]))
        return Batch(prompts, queries, keys, self.starts, self.lengths, self.block_table)

    def run(self, step, facts=FACTS):
        step.attend(facts, self.query, self.pages, self.output.fill_(UNTOUCHED))

    def check(self, rows, done, facts=FACTS):
        """`done` says how many of each row's last queries our kernel must have taken."""
        ends = itertools.accumulate(row.queries for row in rows)
        query = self.query.new_zeros(len(rows), max(done), HEADS, DIM)
        found, mask = query.clone(), torch.zeros(len(rows), 1, max(done), KEYS, dtype=torch.bool)
        prompts, alphas = [row.prompt or Prompt(KEYS, [], Choice()) for row in rows], []
        for at, (row, count, end) in enumerate(zip(rows, done, ends, strict=True)):
            assert (self.output[end - row.queries : end - count] == UNTOUCHED).all()
            taken = slice(end - count, end)
            query[at, :count], found[at, :count] = self.query[taken], self.output[taken]
            mask[at, 0, :count] = torch.ones(count, KEYS).tril(row.keys - count)
            alpha, _, in_all_layers, _ = prompts[at].choice
            alphas.append(alpha if facts.is_chosen or in_all_layers else 1.0)
        layouts = [ar.TokenLayout.from_spans(one.visual, one.length) for one in prompts]
        dense = self.pages[self.block_table[: len(rows)].long()].transpose(1, 2).flatten(2, 3)
        call = call_of(
            query.transpose(1, 2), *dense.chunk(2, -1), mask.to(DEVICE), softcap=facts.softcap,
            layout=ar.TokenLayout(torch.cat([one.key_roles(KEYS) for one in layouts])),
            alpha=torch.tensor(alphas),
            threshold=torch.tensor([one.choice.threshold for one in prompts]),
        )  # fmt: skip
        assert_right(found.transpose(1, 2), call)


DECODE = [Row(ONE, 1, 90), Row(None, 1, 33), Row(TILED, 1, 150), Row(None, 1, 9)]
STEPS = {
    "decode": (DECODE, [1, 1, 1, 1]),
    "drafts": ([Row(TILED, 4, 120), Row(ONE, 2, 80), Row(None, 1, 7)], [4, 2, 1]),
    "beside prefills": ([Row(ONE, 1, 90), Row(None, 5, 30), Row(TILED, 70, 70)], [1, 0, 0]),
    "resumed": ([Row(ONE, 1, 90), Row(None, 20, 20), Row(TILED, 80, 125)], [1, 0, 55]),
    "resumed in a short chunk": ([Row(None, 2, 2), Row(ONE, 9, 99), Row(ONE, 30, 120)], [2, 9, 30]),
}


@pytest.mark.parametrize("name", STEPS)
def test_our_kernel_takes_the_answers_and_leaves_the_prefills(name, backend):
    engine, (rows, done) = Engine(), STEPS[name]
    engine.run(Step.of(engine.table, engine.batch(rows), backend))
    engine.check(rows, done)


def test_a_step_with_no_answer_to_change_is_left_to_vllm():
    engine = Engine()
    assert Step.of(engine.table, engine.batch([Row(None, 1, 50), Row(ONE, 40, 40)]), "cpu") is None


def test_layers_that_were_not_chosen_and_a_soft_cap(backend):
    engine, rows = Engine(), [Row(ONE, 1, 90), Row(EVERYWHERE, 1, 70)]
    step = Step.of(engine.table, engine.batch(rows), backend)
    for facts in (FACTS, FACTS._replace(is_chosen=False), FACTS._replace(softcap=2.0)):
        engine.run(step, facts)
        engine.check(rows, [1, 1], facts)


LATER = [DECODE, DECODE[::-1], [Row(EVERYWHERE, 1, 160)], [Row(ONE, 1, 100), Row(ONE, 1, 40)]]


def captured(engine, backend):
    return Step.for_graph(engine.table, engine.batch([Row(None, 1, 1)] * ROWS), KEYS, backend)


def test_the_plans_of_a_capture_serve_every_later_batch(backend):
    engine = Engine()
    engine.run(graph := captured(engine, backend))
    for rows in LATER:
        Step.for_graph(engine.table, engine.batch(rows), KEYS, backend)
        engine.run(graph)
        engine.check(rows, [1] * len(rows))
        assert not engine.output[len(rows) : ROWS].any()  # the padding


@pytest.mark.gpu
def test_a_real_graph_is_replayed_with_no_wait(launches):
    engine, graph = Engine(), torch.cuda.CUDAGraph()
    engine.run(captured(engine, "triton"))
    step = captured(engine, "triton")
    with torch.cuda.graph(graph):
        engine.run(step)
    assert launches
    for rows in LATER:
        batch = engine.batch(rows)
        torch.cuda.set_sync_debug_mode("error")
        try:
            Step.for_graph(engine.table, batch, KEYS, "triton")
            graph.replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        engine.check(rows, [1] * len(rows))


def test_a_step_reads_no_value_from_the_device():
    engine = Engine("meta")
    for rows, _ in STEPS.values():
        step = Step.of(engine.table, engine.batch(rows), "auto")
        engine.run(step)
        assert step.parts


def test_the_workspace_follows_the_answers_and_not_the_prompts(launches):
    engine, long = Engine(), Prompt(150, [(0, 150)], Choice(0.5))
    rows = [Row(long, 1, 160), Row(EVERYWHERE, 1, 30)]
    engine.run(Step.of(engine.table, engine.batch(rows), "triton"))
    assert launches[0].args.tail_size == 64


def test_an_answer_past_a_graphs_room_is_an_error():
    engine = Engine()
    with pytest.raises(RuntimeError, match="outgrown"):
        Step.for_graph(engine.table, engine.batch([Row(ONE, 1, 2 * LONGEST_ANSWER)]), KEYS, "cpu")
