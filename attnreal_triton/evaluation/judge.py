"""A model that rates answers, at an OpenAI-compatible endpoint that the user names."""

from __future__ import annotations

import concurrent.futures
import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .. import extras, files

KEY_VARIABLE = "ATTNREAL_JUDGE_KEY"  # not OpenAI's own, which is not for any other address
AT_ONCE = 8


class Judge:
    def __init__(self, url: str, model: str, cache: files.PathLike | None = None) -> None:
        with extras.needed("judge"):
            import openai
            import pooch

        if not url.startswith(("http://", "https://")):
            raise ValueError("--judge-url must start with http:// or https://")
        self.url, self.model, self._errors = url, model, openai.OpenAIError
        self.cache = Path(cache or pooch.os_cache("attnreal") / "verdicts")
        self._key = os.environ.get(KEY_VARIABLE, "")
        # The client would fill these in from the variables of the user's OpenAI account.
        private: Any = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.Omit())
        self._client = openai.OpenAI(
            base_url=url, api_key=self._key or "none", timeout=120, default_headers=private
        )

    def check(self) -> None:
        """Before any model runs: the endpoint answers, and verdicts can be kept."""
        self.cache.mkdir(parents=True, exist_ok=True)
        self._reply("Reply with the word ready.")

    def ask(self, content: Any) -> str:
        """The reply to one message. Only the reply is stored, under a hash of the request."""
        request = json.dumps([self.url, self.model, content]).encode()
        path = self.cache / f"{hashlib.sha256(request).hexdigest()}.json"
        if not path.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            files.write_json(path, self._reply(content))
        return str(files.read_json(path))

    def each[Given, Found](
        self, rate: Callable[[Given], Found], answers: Sequence[Given]
    ) -> list[Found]:
        with concurrent.futures.ThreadPoolExecutor(AT_ONCE) as pool:
            return list(pool.map(rate, answers))

    def _reply(self, content: Any) -> str:
        try:
            reply = self._client.chat.completions.create(
                model=self.model, temperature=0, messages=[{"role": "user", "content": content}]
            )
            return self._without_key(reply.choices[0].message.content or "")
        except (self._errors, AttributeError, IndexError, TypeError) as error:
            raise OSError(
                f"the judge {self.model} failed: {self._without_key(str(error))[:300]}. Its "
                f"verdicts so far are kept; a key goes in {KEY_VARIABLE}"
            ) from None

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) > 7 else text


def needed(judge: Judge | None, benchmark: str) -> Judge:
    if judge is None:
        raise ValueError(f"{benchmark} needs a judge: give --judge-url and --judge-model")
    return judge


def stated(reply: str, name: str, allowed: Sequence[str]) -> str | None:
    """What follows "name:" in a reply. None unless that is one allowed value, every time."""
    pattern = rf"{name}\W{{0,3}}:\W{{0,4}}?(-?\w+(?:[.,-]\d+)?)"
    found = {one.lower() for one in re.findall(pattern, reply, re.IGNORECASE)}
    return found.pop() if len(found) == 1 and found <= set(allowed) else None


def rating(reply: str, name: str, highest: int) -> int | None:
    found = stated(reply, name, [str(one) for one in range(highest + 1)])
    return None if found is None else int(found)
