"""Runs the adapted model on examples, with the right reply forced, for training and for scoring."""

import argparse
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .dialect import Dialect
from .examples import Example
from .granite import Granite, Row
from .parts import Parts


@dataclass(frozen=True)
class Readings:
    # For each example and candidate: whether there is one, its log-odds of being called next, and the log-odds
    # that another tool is needed.
    present: Tensor
    odds: Tensor
    needs: Tensor
    # The hidden state before each written token, candidate by candidate.
    states: Tensor


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=Path, required=True, help="the product's 4-bit Granite file")
    parser.add_argument("--tokenizer", type=Path, required=True, help="Granite's tokenizer.json")
    parser.add_argument("--embedder", type=Path, required=True, help="the folder of all-MiniLM-L6-v2")
    parser.add_argument("--retriever", type=Path, help="the embedder's adapter")
    parser.add_argument("--cache", type=Path, required=True, help="for blocks on a CPU; it grows to many GB")


class Router:
    def __init__(self, model: Path, tokenizer: Path, cache: Path, device: str) -> None:
        self.model, self.dialect = Granite(model, device), Dialect(tokenizer)
        digest = hashlib.sha256(repr(self.dialect.opening).encode())
        with model.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        folder = cache / digest.hexdigest()[:16] if device == "cpu" else None
        self.parts = Parts(self.model, self.dialect.opening, folder)
        table, scale = self.model.embeddings, self.model.logit_scale
        # A hidden state times one of these is the logit of that token less that of ending the turn.
        self.calling = (table[self.dialect.call] - table[self.dialect.end]) / scale
        self.needing = (table[self.dialect.need] - table[self.dialect.end]) / scale

    def load_adapter(self, path: Path) -> None:
        """Prompts then have the format that it was trained on."""
        self.dialect.version = self.model.load_adapter(path)

    def save_adapter(self, path: Path) -> None:
        self.model.save_adapter(path, self.dialect.version)

    def read(
        self, batch: Sequence[Example], on_gradient: Callable[[Tensor], Tensor] | None = None
    ) -> Readings:
        """Appraises every candidate in one pass. `on_gradient` may replace the gradient of each one's row."""
        blocks, width = iter(self.parts.blocks(batch)), max(len(each.blocks) for each in batch)
        rows, appraisals, writing, end = [], [], list[int](), 0
        for each, (context, start) in zip(batch, self.parts.contexts(batch)):
            places = [-1] * width
            for at, (forced, written) in enumerate(zip(each.forced, each.written)):
                tokens = each.live + forced + written[:-1]
                rows.append(Row(tokens, start, [self.parts.opening, *context, next(blocks)]))
                places[at], end = end + len(each.live) - 1, end + len(tokens)
                writing += range(end - len(written), end)
            appraisals.append(places)
        states = self.model.states(rows)
        if on_gradient:
            by_row = [each.clone() for each in torch.split(states, [len(row.tokens) for row in rows])]
            for state in by_row:
                state.register_hook(on_gradient)  # type: ignore[no-untyped-call]
            states = torch.cat(by_row)
        appraised = torch.tensor(appraisals, device=states.device)
        odds, needs = states[appraised] @ self.calling, states[appraised] @ self.needing
        return Readings(appraised >= 0, odds, needs, states[torch.tensor(writing, dtype=torch.long)])
