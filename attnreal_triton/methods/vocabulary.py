"""What each token is as text, in tables, so that reading an answer is tensor work."""

from __future__ import annotations

import functools
import re
import sys
import unicodedata
import weakref
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

# An answer that holds one of these is a table, code, markup or data.
_STRUCTURE = re.compile(r"[|{}\[\]<>=`\\\t]")
_STOP = re.compile(r"[.!?\u3002\uff01\uff1f\u061f\u0964][\"'\u201d\u2019)*]*\s*$")
_PIECE_OF_A_LETTER = "\ufffd"


class Marks(NamedTuple):
    """One value for each token."""

    key: Any  # a hash of its letters and digits, whatever their case; 0 if it has none
    brackets: Any  # how many it opens, less those that it closes
    backticks: Any
    is_prose: Any  # the start of a word, or plain punctuation
    is_structure: Any
    has_letter: Any
    has_newline: Any
    marks_row: Any  # it parts the cells of a table
    starts_word: Any
    ends_in_digit: Any
    ends_in_space: Any
    ends_in_stop: Any


class Outline(NamedTuple):
    """What the host needs to know of one token to follow sentences."""

    word: str  # one character, the same for tokens of one key; empty if it has no letter
    may_end_sentence: bool


class Vocabulary:
    def __init__(self, tables: Marks) -> None:
        self._tables = tables

    def __getitem__(self, tokens: Tensor) -> Marks:
        """An id that the tokenizer lacks counts as a special token."""
        last = len(self._tables.key) - 1
        index = tokens.clamp(max=last)  # -1 is the last entry too
        return Marks(*(table[index] for table in self._tables))

    @functools.cached_property
    def outline(self) -> list[Outline]:
        marks = self._tables
        columns = (
            marks.key % sys.maxunicode,
            marks.has_letter,
            marks.ends_in_stop | marks.has_newline,
        )
        return [
            Outline(chr(key) if has_letter else "", may_end)
            for key, has_letter, may_end in zip(*(one.tolist() for one in columns), strict=True)
        ]


_known: weakref.WeakKeyDictionary[Any, dict[torch.device, Vocabulary]] = weakref.WeakKeyDictionary()


def vocabulary_of(tokenizer: Any, device: torch.device) -> Vocabulary:
    by_device = _known.setdefault(tokenizer, {})
    if device not in by_device:
        columns = zip(*map(_marks, [*_texts(tokenizer), ""]), strict=True)
        tables = Marks(*(torch.tensor(column, device=device) for column in columns))
        by_device[device] = Vocabulary(tables)
    return by_device[device]


def _texts(tokenizer: Any) -> list[str]:
    """Each token as it reads after a word: alone, it may lose its leading space."""
    word = tokenizer.encode("a", add_special_tokens=False)[-1:]
    runs = [word, *([*word, token] for token in range(len(tokenizer)))]
    alone, *texts = tokenizer.batch_decode(
        runs, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    return [text.removeprefix(alone) for text in texts]


def _marks(text: str) -> Marks:
    """A special token has no text."""
    letters = "".join(filter(str.isalnum, text)).casefold()
    is_structure = bool(_STRUCTURE.search(text))
    is_figure = any(unicodedata.category(mark) in ("Nd", "Nl", "No", "Sc") for mark in text)
    # Most tokenizers put a lone space before a number.
    is_unclear = not text.strip(" ") or _PIECE_OF_A_LETTER in text
    is_ideograph = bool(text) and unicodedata.east_asian_width(text[0]) == "W"
    is_within_word = text[:1].isalnum() and not is_ideograph
    return Marks(
        key=zlib.crc32(letters.encode()),
        brackets=sum(map(text.count, "([{")) - sum(map(text.count, ")]}")),
        backticks=text.count("`"),
        is_prose=not (is_structure or is_figure or is_unclear or is_within_word),
        is_structure=is_structure,
        has_letter=any(map(str.isalpha, text)),
        has_newline="\n" in text,
        marks_row="|" in text or "\t" in text,
        starts_word=not text or text[0].isspace() or (is_ideograph and text[0].isalpha()),
        ends_in_digit=text.rstrip(" ")[-1:].isdigit(),
        ends_in_space=text[-1:].isspace(),
        ends_in_stop=bool(_STOP.search(text)),
    )
