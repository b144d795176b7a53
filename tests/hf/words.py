"""Tokenizers for the tiny models, and a model that says what a test tells it to."""

import functools
import math
import re
from types import SimpleNamespace

import torch

from .families import VOCABULARY

END, FIRST = 2, 7


class Tokenizer:
    def __init__(self, pieces):
        self.pieces = [""] * FIRST + list(pieces)

    def __len__(self):
        return len(self.pieces)

    def encode(self, text, **_):
        longest_first = sorted(filter(None, self.pieces), key=len, reverse=True)
        found = re.findall("|".join(map(re.escape, longest_first)), text)
        assert "".join(found) == text
        return [self.pieces.index(piece) for piece in found]

    def decode(self, tokens):
        return "".join(self.pieces[token] for token in tokens)

    def batch_decode(self, runs, **_):
        return list(map(self.decode, runs))


def _words(count):
    return [f" {chr(97 + at // 26)}{chr(97 + at % 26)}" for at in range(count)]


# Mostly words, so that a random model's text stays prose for a while.
PROSE = SimpleNamespace(tokenizer=Tokenizer(["a", *"0123", "|", ".", *_words(VOCABULARY - 14)]))
_NAMES = ["a", "dog", "cat", "sits", "on", "the", "mat", "costs", "milk", "and"]
TEXT = SimpleNamespace(
    tokenizer=Tokenizer(
        [
            *(
                space + form
                for word in _NAMES
                for space in ("", " ")
                for form in (word, word.title())
            ),
            *"0123456789.,$()[]|`\n\t -",
            *(" $", " (", " |", " [", "\u72d7", "\u732b", "\u3002"),
        ]
    )
)


def current_run(model):
    return model._attnreal_attachment.patches.stage.thread.run


def script(model, *texts, sure=0.5, chances=None):
    """Make `model` say a text for each prompt, and then end. Returns the hook's handle.

    Each token has the probability `sure`, or that of its place in `chances`. The rest is spread
    over the others. It works on the logits of either branch, and under drafts.
    """
    scripts = [[*TEXT.tokenizer.encode(text), END] for text in texts]
    model.generation_config.update(eos_token_id=END, suppress_tokens=None)
    positions = []

    def note(_, args, kwargs):
        positions[:] = kwargs.get("position_ids", args[-1])[0].tolist()

    @functools.cache
    def logits(prompt, step):
        own = scripts[prompt]
        chance = (chances or {}).get(step, sure)
        row = torch.full((VOCABULARY,), math.log((1 - chance) / (VOCABULARY - 1)))
        row[END] -= 20
        row[own[min(step, len(own) - 1)]] = math.log(chance)
        return row

    def replace(_, args, output):
        rows, count = output.shape[:2]
        run = current_run(model)
        steps = [max(at + 1 - run.endings.start, 0) for at in positions[-count:]]
        sources = run.decoding.rows.prompt
        if len(sources) != rows:  # the prefill
            sources = torch.arange(rows)
        table = [
            torch.stack([logits(prompt, step) for step in steps]) for prompt in sources.tolist()
        ]
        return torch.stack(table).to(output)

    model.get_decoder().rotary_emb.register_forward_pre_hook(note, with_kwargs=True)
    return model.lm_head.register_forward_hook(replace)
