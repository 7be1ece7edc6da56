"""Computes the parts of a prompt that the adapter never touches: the opening, blocks and contexts."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from .dialect import OPENING_END, TOOLS_END
from .examples import Example, Tokens
from .files import replacing
from .granite import Granite, Row

ROWS_PER_PASS = 8


class Parts:
    """Keeps blocks and system prompts in `folder`, about 29 kB a token, so that each is computed once.

    A GPU computes them faster than a disk reads them, and takes no folder.
    """

    def __init__(self, model: Granite, opening: Sequence[int], folder: Path | None) -> None:
        self.model, self.folder = model, folder
        start = OPENING_END - len(opening)
        rows = [Row(opening, start, []), Row(opening, start, [], TOOLS_END - OPENING_END)]
        self.opening, self.before_context = model.parts(rows)
        self.computed_tokens = 0

    def blocks(self, batch: Sequence[Example]) -> list[Tensor]:
        return self._after_opening([(b, TOOLS_END - len(b)) for each in batch for b in each.blocks])

    def contexts(self, batch: Sequence[Example]) -> list[tuple[list[Tensor], int]]:
        """For each example, its context's parts and the position after them."""
        systems = iter(self._after_opening([(each.system, TOOLS_END) for each in batch if each.system]))
        rows = []
        for each in batch:
            seen = [next(systems)] if each.system else []
            start = TOOLS_END + len(each.system) + each.gap
            rows.append(Row(each.history, start, [self.before_context, *seen]))
        # Most contexts are the same three tokens.
        keys = [(each.system, each.gap, each.history) for each in batch]
        distinct = dict(zip(keys, rows))
        made = dict(zip(distinct, self._computed(list(distinct.values()))))
        return [([*row.parts[1:], made[key]], row.start + len(row.tokens)) for key, row in zip(keys, rows)]

    def _computed(self, rows: list[Row]) -> list[Tensor]:
        self.computed_tokens += sum(len(row.tokens) for row in rows)
        return self.model.parts(rows) if rows else []

    def _after_opening(self, parts: list[tuple[Tokens, int]]) -> list[Tensor]:
        """Keys and values of (tokens, start) parts that see only the opening, right before them."""
        rows = {part: Row(part[0], OPENING_END, [self.opening], part[1] - OPENING_END) for part in parts}
        if not self.folder:
            made = dict(zip(rows, self._computed(list(rows.values()))))
            return [made[part] for part in parts]
        paths = {part: self.folder / hashlib.sha256(repr(part).encode()).hexdigest() for part in rows}
        missing = [part for part, path in paths.items() if not path.exists()]
        for at in range(0, len(missing), ROWS_PER_PASS):
            some = missing[at : at + ROWS_PER_PASS]
            for part, computed in zip(some, self._computed([rows[part] for part in some])):
                with replacing(paths[part]) as partial:
                    torch.save(computed, partial)
        return [torch.load(paths[part], self.model.device, mmap=True) for part in parts]
