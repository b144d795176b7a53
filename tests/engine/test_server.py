"""`attnreal serve`, through the real OpenAI client."""

import base64
import concurrent.futures
import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time

import openai
import psutil
import pytest

import attnreal_triton as ar

from .conftest import ONE_TILE, OPTIONS, SMOLVLM
from .models import Real
from .test_exact import DESCRIBE, LOOPING
from .test_tiny import ALPHAS, NO_MARKS, QUESTIONS, TWO_DEVICES, expected_tokens


@contextlib.contextmanager
def server(model, log, *arguments, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "attnreal_triton", "serve", str(model), *arguments]
    for name, value in {**OPTIONS, **options, "port": port}.items():
        text = value if isinstance(value, str) else json.dumps(value)
        command += [f"--{name.replace('_', '-')}", *[text] * (value is not True)]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    try:
        for _ in range(600):
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(openai.APIConnectionError):
                client.models.list()
                break
            time.sleep(1)
        sockets = psutil.Process(process.pid).net_connections()
        assert {one.laddr.ip for one in sockets if one.laddr.port == port} == {"127.0.0.1"}
        yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def ask(client, question, tokens, settings=None, **options):
    content = []
    for picture in question.pictures:
        picture.save(png := io.BytesIO(), "png")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        content.append({"type": "image_url", "image_url": {"url": url}})
    messages = [{"role": "user", "content": [*content, {"type": "text", "text": question.text}]}]
    body = {"vllm_xargs": settings, "return_token_ids": True, **options.pop("extra_body", {})}
    return client.chat.completions.create(
        model=client.models.list().data[0].id, messages=messages, max_tokens=tokens,
        temperature=0, extra_body=body, **options,
    )  # fmt: skip


class TestSmolVLM:
    @pytest.fixture(scope="class")
    @classmethod
    def log(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("server") / "log"

    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, log):
        method = ("--method", "attnreal+guard", "--alpha", "0.4")
        with server(SMOLVLM, log, *method, **ONE_TILE) as client:
            yield client

    def test_settings_mix_in_one_batch(self, client, real, log):
        settings = [None, {"attnreal_alpha": 0.8}, {"attnreal_off": True}]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            found = list(pool.map(lambda one: ask(client, DESCRIBE, 40, one), settings))
        expected = [real.tokens(DESCRIBE, 40, *one) for one in (LOOPING, [ar.AttnReal(0.8)], [])]
        assert [one.choices[0].token_ids for one in found] == expected
        [line] = [line for line in log.read_text().splitlines() if "AttnReal is on" in line]
        assert "alpha 0.4" in line

    @pytest.mark.parametrize("logprobs", [False, True])
    def test_a_stream_never_gets_the_repeat(self, client, real, logprobs):
        expected, usage = real.tokens(DESCRIBE, 120, *LOOPING), {"include_usage": True}
        *chunks, last = ask(
            client, DESCRIBE, 120, stream=True, stream_options=usage, logprobs=logprobs
        )
        choices = [chunk.choices[0] for chunk in chunks]
        assert "".join(one.delta.content or "" for one in choices).strip() == real.vlm.decode(
            expected
        )
        assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", "attnreal_guard")
        assert last.usage.completion_tokens == len(expected) < 2 * len(chunks)
        scored = [token for one in choices if one.logprobs for token in one.logprobs.content]
        assert len(scored) == len(expected) * logprobs

    def test_a_stop_string_still_stops(self, client, real):
        text = real.vlm.decode(real.tokens(DESCRIBE, 120, *LOOPING))
        [found] = ask(client, DESCRIBE, 120, stop=["."]).choices
        assert (found.message.content.strip(), found.stop_reason) == (text.split(".")[0], ".")

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize(
        ("options", "name"),
        [
            ({"settings": {"attnreal_alpha": 1.5}}, "attnreal_alpha"),
            ({"settings": {"attnreal_alpha": "half"}}, "attnreal_alpha"),
            ({"settings": {"attnreal_alhpa": 0.5}}, "attnreal_alhpa"),
        ],
    )
    def test_a_bad_request_gets_400_and_the_engine_goes_on(self, client, options, name, stream):
        with pytest.raises(openai.BadRequestError, match=f"(?i){name}"):
            ask(client, DESCRIBE, 5, stream=stream, **options)
        assert ask(client, DESCRIBE, 2).choices[0].message.content

    def test_beam_search_is_refused(self, client):
        with pytest.raises(openai.BadRequestError, match="beam search"):
            ask(client, DESCRIBE, 5, extra_body={"use_beam_search": True})


@TWO_DEVICES
def test_data_parallelism(tiny, tmp_path):
    expected = expected_tokens(Real(tiny("llava"), tiles=True))
    with server(tiny("llava"), tmp_path / "log", data_parallel_size=2) as client:
        for rank in "01":
            options = {"extra_headers": {"X-data-parallel-rank": rank}, **NO_MARKS}
            found = [
                ask(client, question, 12, {"attnreal_alpha": alpha}, **options)
                for question, alpha in zip(QUESTIONS, ALPHAS, strict=True)
            ]
            assert [one.choices[0].token_ids for one in found] == expected
    assert (tmp_path / "log").read_text().count("AttnReal is on") == 1
