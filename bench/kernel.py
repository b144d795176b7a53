"""One attention call: ours against plain attention and against the rivals."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

import attnreal_triton as ar
from attnreal_triton.ops import recent

from . import rivals, timing
from .rivals import Attention
from .session import Session, dtype_name
from .shapes import ALPHA, MODELS, Shape, drawn

CHECKED_ROWS = 32
LLAVA, QWEN, SMOL = "LLaVA-1.5-7B", "Qwen2-VL-7B", "SmolVLM-256M"


def ours(layout: ar.TokenLayout, **options: Any) -> Any:
    options = {"alpha": ALPHA, "enable_gqa": True, **options}
    return functools.partial(ar.scaled_dot_product_attention, layout=layout, **options)


class Case:
    """One shape's inputs, and the contenders that gave the right answer on them."""

    def __init__(self, session: Session, shape: Shape, dtype: torch.dtype) -> None:
        self.session, self.dtype = session, dtype
        self.shape = shape.shrunk() if session.tiny else shape
        memory = 0 if session.tiny else 400e6 if session.is_gpu else 130e6
        self.query, self.buffers = self.shape.tensors(dtype, session.device, memory)
        self.layout = self.shape.layout(session.device)
        self.steps: dict[str, timing.Step] = {}
        self.kinds: dict[str, str] = {}

    def enter(
        self, kind: str, routes: dict[str, Attention], alpha: float, buffers: Any = None
    ) -> None:
        """Check each route against the reference. Another's route may be missing; ours may not."""
        query, (key, value) = self.query[:1, :, -CHECKED_ROWS:], self.buffers[0]
        causal = causal_lower_right(query.shape[2], key.shape[2])
        expected, opposite = (
            ours(self.layout, alpha=one, backend="reference")(
                query, key[:1], value[:1], causal
            ).float()
            for one in (alpha, 1 + ALPHA - alpha)
        )
        buffers = buffers or self.buffers
        for name, route in routes.items():
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    found = route(self.query, *buffers[0])[:1, :, -CHECKED_ROWS:].float()
            except RuntimeError as error:
                if kind == "ours" or self.session.tiny:
                    raise
                print(f"{name} does not run here: {str(error)[:100]}")
                continue
            # Rivals round their scores, which tips a few keys over the threshold.
            limit = max(0.02 * expected.norm(), 0.2 * (expected - opposite).norm())
            if not (found - expected).norm() <= limit:
                raise AssertionError(f"{name} is wrong on {self.shape}")
            self.kinds[name] = kind
            self.steps[name] = functools.partial(self._call, route, buffers)

    def _call(self, route: Attention, buffers: Any, index: int) -> Tensor:
        return route(self.query, *buffers[index % len(buffers)])

    def finish(self, call: str, graphs: bool = True) -> None:
        session, shape = self.session, self.shape
        peaks = {
            name: timing.peak_bytes(functools.partial(step, 0)) for name, step in self.steps.items()
        }
        for replayed in (False, True)[: 1 + (graphs and session.is_gpu)]:
            seconds = 0.001 if session.tiny else 0.03 if session.is_gpu else 0.2
            if session.is_gpu:
                times = timing.race(self.steps, len(self.buffers), seconds, replayed)
            else:
                times = timing.race_between_work(self.steps, len(self.buffers), seconds)
            took = times["ours"]["us"]
            session.add(
                call=call, model=shape.model, dtype=dtype_name(self.dtype), batch=shape.batch,
                keys=shape.keys, outputs=shape.outputs, graph=replayed,
                kv_mb=round(shape.kv_bytes(self.dtype) / 1e6, 1),
                gb_s=round(shape.kv_bytes(self.dtype) / took / 1e3, 1),
                tflop_s=round(shape.flops() / took / 1e6, 4),
                times={
                    name: {"kind": self.kinds[name], **one, "peak_mb": round(peaks[name] / 1e6, 2)}
                    for name, one in times.items()
                },
            )  # fmt: skip


def _cases(session: Session, shapes: list[Shape]) -> Iterator[Case]:
    for dtype in session.dtypes:
        session.add(
            call="ceilings",
            dtype=dtype_name(dtype),
            **timing.ceilings(session.device, dtype, session.tiny),
        )
        for shape in shapes[:1] if session.tiny else shapes:
            yield Case(session, shape, dtype)


def decode(session: Session) -> None:
    large = 64 if session.is_gpu else 8
    shapes = [Shape(model) for model in MODELS]
    shapes += [Shape(model, large, outputs=512) for model in (LLAVA, QWEN, SMOL)]
    shapes += [Shape(QWEN, visual=64_000), Shape(QWEN, outputs=8192), Shape(LLAVA, outputs=8192)]
    if session.is_gpu:
        shapes += [Shape(LLAVA, 8), Shape("InternVL3.5-8B", 8), Shape(LLAVA, visual=64_000)]
    _decode(session, shapes)


def untuned(session: Session) -> None:
    _decode(session, drawn(seed=2027))


def _decode(session: Session, shapes: list[Shape]) -> None:
    few = (Shape(LLAVA), Shape(QWEN), Shape(LLAVA, 64, outputs=512))  # a GPU's time is short
    for case in _cases(session, shapes):
        compiled = session.tiny or not session.is_gpu or case.shape in few
        if not session.is_gpu:  # other programs share the memory, so its speed varies by the minute
            case.kinds["read"] = "ceiling"
            case.steps["read"] = functools.partial(case._call, _read, case.buffers)
        case.enter("ours", {"ours": ours(case.layout)}, ALPHA)
        case.enter("plain", rivals.plain(session.is_gpu, causal=False), 1.0)
        case.enter("rival", rivals.attnreal(case.shape, case.buffers[0][1], compiled), ALPHA)
        case.finish("decode")


def _read(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The fastest way that we found to make torch read the bytes."""
    return key.view(torch.int64).sum() + value.view(torch.int64).sum()


def growing(session: Session) -> None:
    """A new length for each pass over the layers, as in generation."""
    for case in _cases(session, [Shape(LLAVA), Shape(QWEN), Shape(SMOL)]):
        case.enter("ours", {"ours": ours(case.layout)}, ALPHA)
        case.enter("plain", rivals.plain(session.is_gpu, causal=False), 1.0)
        routes = {"ours": ours(case.layout), **rivals.plain(session.is_gpu, causal=False)}
        case.steps = {name: _at_growing_lengths(case, routes[name]) for name in case.steps}
        case.finish("growing", graphs=False)


def _at_growing_lengths(case: Case, route: Attention) -> timing.Step:
    calls, layers = itertools.count(), 32

    def step(index: int) -> Tensor:
        keys = case.shape.prompt + 1 + next(calls) // layers % case.shape.outputs
        key, value = case.buffers[index % len(case.buffers)]
        return route(case.query, key[:, :, :keys], value[:, :, :keys])

    return step


def tiled(session: Session) -> None:
    """Teacher forcing: a causal pass over the prompt and the answer."""
    shapes = [Shape(LLAVA, visual=336, queries=0), Shape(LLAVA, outputs=512, queries=0)]
    shapes += [
        Shape(QWEN, outputs=512, queries=0),
        Shape(SMOL, visual=3536, outputs=512, queries=0),
    ]
    if session.is_gpu:
        shapes += [Shape(LLAVA, visual=size, outputs=512, queries=0) for size in (3536, 15_824)]
    for case in _cases(session, shapes):
        case.enter("ours", {"ours": ours(case.layout, is_causal=True)}, ALPHA)
        case.enter("plain", rivals.plain(session.is_gpu, causal=True), 1.0)
        case.enter("rival", rivals.attnreal(case.shape, case.buffers[0][1], False), ALPHA)
        case.finish("tiled", graphs=False)


def masked(session: Session) -> None:
    """A tenth of the image hidden, with no reallocation, against SDPA with that mask."""
    shapes = [Shape(LLAVA, outputs=0, queries=0), Shape(LLAVA), Shape(QWEN)]
    shapes += [Shape(LLAVA if session.is_gpu else SMOL, visual=4048, outputs=0, queries=0)]
    for case in _cases(session, shapes):
        shape = case.shape
        index = torch.arange(shape.keys, device=session.device)
        hidden = (index >= shape.span.start) & (index < shape.span.stop) & (index % 10 == 0)
        case.layout = case.layout.hide(hidden[None, : shape.prompt])
        mask = ~hidden if shape.queries else ~hidden & (index <= index[:, None])
        case.enter("ours", {"ours": ours(case.layout, alpha=1.0, is_causal=not shape.queries)}, 1.0)
        routes = rivals.plain(session.is_gpu, False, mask.view(1, 1, -1, shape.keys))
        if not shape.queries and (session.is_gpu or session.tiny):
            routes["flex"] = rivals.flex(~hidden, compiled=not session.tiny)
        case.enter("plain", routes, 1.0)
        case.finish(
            "masked decode" if shape.queries else "masked prefill", graphs=bool(shape.queries)
        )


def shared(session: Session) -> None:
    """Five beams on one prompt, against plain attention on five copies of it."""
    shapes = [Shape(model, 5, outputs=n) for model in (LLAVA, QWEN, SMOL) for n in (64, 128)]
    shapes += [replace(shape, batch=5, outputs=90) for shape in drawn(seed=2027)[::4]]
    for case in _cases(session, shapes):
        split, parts = case.shape.prompt, []
        for pair in case.buffers:
            for tensor in pair:
                tensor[1:, :, :split] = tensor[:1, :, :split]
            prefix = tuple(tensor[:1, :, :split].clone() for tensor in pair)
            parts.append((prefix, tuple(tensor[:, :, split:].clone() for tensor in pair)))
        case.enter("ours", {"ours": functools.partial(_on_prefix, ours(case.layout))}, ALPHA, parts)
        case.enter("plain", rivals.plain(session.is_gpu, causal=False), 1.0)
        case.finish("5 beams")


def _on_prefix(attend: Any, query: Tensor, prefix: Any, own: Any) -> Tensor:
    return attend(query, *own, prefix=prefix)


def _as_flash(attend: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return attend(query.transpose(1, 2), key, value).transpose(1, 2)


def paged(session: Session) -> None:
    """Shuffled pages, against our own call on a dense cache with heads first or keys first."""
    large = 64 if session.is_gpu else 8
    shapes = [Shape(model, batch, outputs=144) for batch in (1, large) for model in (LLAVA, QWEN)]
    shapes += [Shape(model, 3, outputs=656) for model in ("Gemma-3-4B", "SmolVLM-500M")]
    for case in _cases(session, shapes):
        for size in (16,) if session.tiny else (16, 256):
            _enter_paged(case, size)
            case.finish(f"pages of {size}")


def _enter_paged(case: Case, size: int) -> None:
    batch, keys, device = case.shape.batch, case.shape.keys, case.session.device
    order = torch.randperm(batch * keys // size, device=device)
    dense = [[part.transpose(1, 2).contiguous() for part in pair] for pair in case.buffers]
    pools = [[part.view(-1, size, *part.shape[2:])[order] for part in pair] for pair in dense]
    attend = functools.partial(
        ar.attention_with_kvcache, layout=case.layout, alpha=ALPHA,
        cache_seqlens=torch.full((batch,), keys, dtype=torch.int32, device=device),
    )  # fmt: skip
    on_pages = functools.partial(attend, block_table=order.argsort().int().view(batch, -1))
    case.enter("ours", {"ours": functools.partial(_as_flash, on_pages)}, ALPHA, pools)
    case.enter("plain", {"keys first": functools.partial(_as_flash, attend)}, ALPHA, dense)
    case.enter("plain", {"heads first": ours(case.layout)}, ALPHA)


def _unplanned(attend: Attention) -> Attention:
    def first(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        recent.forget()
        return attend(query, key, value)

    return first


def overhead(session: Session) -> None:
    """A call so small that it is all host time; and memory at ten times the length."""
    case = Case(session, Shape(SMOL, visual=2, outputs=2), session.dtypes[0])
    case.buffers = case.buffers[:1]
    case.enter("ours", {"ours": ours(case.layout)}, ALPHA)
    case.enter("unplanned", {"first of a step": _unplanned(ours(case.layout))}, ALPHA)
    case.enter("plain", {"sdpa": rivals.plain(session.is_gpu, causal=False)["sdpa"]}, 1.0)
    case.finish("host", graphs=False)
    for queries in (1, 0):
        usual, peaks = Shape(SMOL, queries=queries), []
        for shape in (
            usual,
            replace(usual, visual=10 * usual.prompt - 48, outputs=10 * usual.outputs),
        ):
            case = Case(session, shape, session.dtypes[-1])
            attend = ours(case.layout, is_causal=not queries)
            peaks.append(timing.peak_bytes(functools.partial(attend, case.query, *case.buffers[0])))
        session.add(
            call="memory", kind="decode" if queries else "tiled", keys=usual.keys, bytes=peaks
        )
