"""What was known at each step of each answer, found again after beams move or drafts are undone."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..hashing import place_weights


class History:
    """Named values for each sequence at each position. Nothing here waits for the device."""

    def __init__(self, beams: int) -> None:
        self.beams = beams
        self.length = 0  # the positions noted
        self._tables: dict[str, Tensor] = {}

    def note(self, answers: Tensor, **values: Tensor) -> None:
        """`values` hold for the position after `answers`."""
        if self.beams > 1:
            values["print"] = _fingerprints(answers)[:, -1]
        self.add(answers.shape[1], **values)

    def add(self, position: int, **values: Tensor) -> None:
        """More values for the rows that were last noted at `position`."""
        self.length = max(self.length, position + 1)
        for name, value in values.items():
            table = self._tables.get(name, value[:, None][:, :0])
            if position >= table.shape[1]:
                room = value.new_zeros(len(value), position + 64, *value.shape[1:])
                table = self._tables[name] = torch.cat([table, room], 1)
            table[:, position] = value

    def along(self, answers: Tensor, *names: str) -> list[Tensor]:
        """`[rows, tokens, ...]` for each name: what was noted before each token of `answers`."""
        rows, length = answers.shape
        tables = [self._tables[name][:, :length] for name in names]
        if self.beams == 1:
            return tables
        noted = self._tables["print"][:, :length]
        prompts = len(noted) // self.beams
        own = _fingerprints(answers)[:, :-1].view(prompts, rows // prompts, 1, length)
        beam = (own == noted.view(prompts, 1, self.beams, length)).byte().argmax(2)
        first_beam = torch.arange(prompts, device=beam.device)[:, None, None] * self.beams
        holders, positions = (
            (beam + first_beam).flatten(0, 1),
            torch.arange(length, device=beam.device),
        )
        return [table[holders, positions] for table in tables]


def _fingerprints(answers: Tensor) -> Tensor:
    """`[rows, tokens + 1]`: a hash of each beginning, the empty one first."""
    places = torch.arange(answers.shape[1], device=answers.device)
    return pad((answers * place_weights(places)).cumsum(1), (1, 0))
