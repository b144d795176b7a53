"""vLLM with the method on, against a stock engine: `python -m bench.serving`, with the vllm extra.

Both engines live in this process and take turns at each step. On a CPU, vLLM's own small kernels
run in Triton's interpreter; their time is taken out, since it would hide ours.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import attnreal_triton as ar
from attnreal_triton.pictures import open_picture
from tests.engine import cpu_platform

from .session import RESULTS, Session

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONCURRENCY, ROUNDS, TOKENS = (1, 8, 32), 3, 64
MODES = {"alpha": {"attnreal_alpha": 0.9}, "alpha and guard": {}}


class Clock:
    def __init__(self) -> None:
        from triton.runtime.interpreter import GridExecutor

        self.interpreted, stock = 0.0, GridExecutor.__call__

        def timed(*args: Any, **kwargs: Any) -> None:
            began = time.perf_counter()
            stock(*args, **kwargs)
            self.interpreted += time.perf_counter() - began

        GridExecutor.__call__ = timed

    def now(self) -> float:
        return time.perf_counter() - self.interpreted


def answers(engine: Any, requests: int, settings: dict[str, float], clock: Clock) -> Any:
    """Streams the answers, and yields the seconds of each step with its outputs."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    photo = open_picture(cpu_platform.ROOT / "examples/coffee.jpg")
    params = SamplingParams(
        temperature=0, min_tokens=TOKENS, max_tokens=TOKENS, extra_args=settings,
        output_kind=RequestOutputKind.DELTA,
    )  # fmt: skip
    for at in range(requests):
        text = (
            "<|im_start|>User:<image>Describe this image in detail.<end_of_utterance>\nAssistant:"
        )
        # The encoder's result is cached, which leaves more of the time to attention; keys are not.
        salt = f"{at} {time.time()}"
        prompt = {"prompt": text, "multi_modal_data": {"image": photo}, "cache_salt": salt}
        engine.add_request(str(at), prompt, params)
    while engine.has_unfinished_requests():
        began = clock.now()
        outputs = engine.step()
        yield clock.now() - began, outputs


def measured(contenders: dict[str, Any], requests: int, clock: Clock) -> dict[str, Any]:
    """Of each engine and its settings: the times, and the first answer."""
    runs = [answers(engine, requests, own, clock) for engine, own in contenders.values()]
    steps = zip(*itertools.zip_longest(*runs, fillvalue=(0.0, [])), strict=True)
    found = {}
    for name, own in zip(contenders, steps, strict=True):
        seconds, text = 0.0, ""
        firsts: dict[str, float] = {}
        for taken, outputs in own:
            seconds += taken
            for output in outputs:
                firsts.setdefault(output.request_id, seconds)
                text += output.outputs[0].text * (output.request_id == "0")
        first = statistics.mean(firsts.values())
        found[name] = {
            "tokens_per_s": requests * TOKENS / seconds,
            "first_token_s": first,
            "text": text,
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.serving", description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS)
    session = Session(parser.parse_args().out, tiny=False)
    os.environ.update(cpu_platform.LOOPBACK, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    options: dict[str, Any] = {"gpu_memory_utilization": 0.3}
    if not torch.cuda.is_available():
        folder = tempfile.TemporaryDirectory()
        os.environ.update(cpu_platform.environment(folder.name))
        sys.path.insert(0, folder.name)
        options = dict(cpu_platform.CPU_OPTIONS)
    import vllm

    options.update(
        dtype="bfloat16", max_model_len=2048, max_num_seqs=max(CONCURRENCY), block_size=16,
        mm_processor_kwargs={"do_image_splitting": False},
    )  # fmt: skip
    stock = vllm.LLM(MODEL, **options).llm_engine
    ours = vllm.LLM(
        **ar.vllm_options(MODEL, ar.AttnReal(0.9), ar.LoopGuard(), **options)
    ).llm_engine
    clock = Clock()
    session.begin("serving", math.inf)
    for requests, (mode, settings) in itertools.product(CONCURRENCY, MODES.items()):
        contenders = {"stock": (stock, {}), "ours": (ours, settings)}
        warm_up = measured(contenders, 1, clock)
        if warm_up["stock"]["text"] == warm_up["ours"]["text"]:
            raise RuntimeError("the method did not act")
        rounds = [measured(contenders, requests, clock) for _ in range(ROUNDS)]
        times = {
            name: {
                measure: round(statistics.median(one[name][measure] for one in rounds), 4)
                for measure in ("tokens_per_s", "first_token_s")
            }
            for name in contenders
        }
        session.add(
            mode=mode, requests=requests, tokens=TOKENS, dtype=options["dtype"], times=times
        )


if __name__ == "__main__":
    main()
