"""Computes the parts of a prompt that the adapter never touches: the opening, blocks and contexts."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from .chat import Tool
from .decisions import Decision
from .dialect import OPENING_END, TOOLS_END, Dialect
from .files import replacing
from .granite import Granite, Row

ROWS_PER_PASS = 8


class Parts:
    """Keeps blocks and system prompts on disk, about 29 kB a token, so that each is computed once."""

    def __init__(self, model: Granite, dialect: Dialect, folder: Path) -> None:
        self.model, self.dialect, self.folder = model, dialect, folder
        tokens = dialect.opening()
        [self.opening] = model.parts([Row(tokens, OPENING_END - len(tokens), [])])
        self.before_context = model.moved(self.opening, TOOLS_END - OPENING_END)
        self.computed_tokens = 0

    def blocks(self, tools: Sequence[Tool]) -> list[Tensor]:
        blocks = [self.dialect.block(tool) for tool in tools]
        for tool, block in zip(tools, blocks):
            if len(block) + self.opening.shape[3] > TOOLS_END:
                raise ValueError(f"tool {tool['name']} takes {len(block)} tokens, too many for a block")
        return self._cached([(tuple(block), TOOLS_END - len(block)) for block in blocks])

    def contexts(self, batch: Sequence[Decision], gaps: Sequence[int]) -> list[tuple[list[Tensor], int]]:
        """For each decision, its context's parts and the position after them.

        A gap is a number of positions to skip after a system prompt, as if that were longer.
        """
        rows = []
        for decision, gap in zip(batch, gaps):
            system = tuple(self.dialect.system(decision.system))
            seen = self._cached([(system, TOOLS_END)]) if system else []
            start = TOOLS_END + (len(system) + gap if system else 0)
            rows.append(Row(self.dialect.history(decision.turns), start, [self.before_context, *seen]))
        # Most contexts are the same three tokens.
        keys = [(decision.system, row.start, tuple(row.tokens)) for decision, row in zip(batch, rows)]
        distinct = dict(zip(keys, rows))
        made = dict(zip(distinct, self._computed(list(distinct.values()))))
        return [([*row.parts[1:], made[key]], row.start + len(row.tokens)) for key, row in zip(keys, rows)]

    def _computed(self, rows: list[Row]) -> list[Tensor]:
        self.computed_tokens += sum(len(row.tokens) for row in rows)
        return self.model.parts(rows)

    def _cached(self, parts: list[tuple[tuple[int, ...], int]]) -> list[Tensor]:
        """Keys and values of (tokens, start) parts that see only the opening, right before them."""
        paths = {part: self.folder / hashlib.sha256(repr(part).encode()).hexdigest() for part in parts}
        missing = [part for part, path in paths.items() if not path.exists()]
        for at in range(0, len(missing), ROWS_PER_PASS):
            some = missing[at : at + ROWS_PER_PASS]
            rows = [Row(t, start, [self.model.moved(self.opening, start - OPENING_END)]) for t, start in some]
            for part, computed in zip(some, self._computed(rows)):
                with replacing(paths[part]) as partial:
                    torch.save(computed, partial)
        return [torch.load(paths[part], self.model.device, mmap=True) for part in parts]
