"""Runs the adapted model on decisions, with the right reply forced, for training and for scoring."""

import argparse
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .decisions import Decision
from .dialect import Dialect
from .granite import Granite, Row
from .parts import Parts


@dataclass(frozen=True)
class Reading:
    # Each candidate's log-odds of being called next.
    odds: Tensor
    # The tokens of the arguments and the two after them, and the hidden state before each.
    written: list[int]
    states: Tensor


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=Path, required=True, help="the product's 4-bit Granite file")
    parser.add_argument("--tokenizer", type=Path, required=True, help="Granite's tokenizer.json")
    parser.add_argument("--embedder", type=Path, required=True, help="the folder of all-MiniLM-L6-v2")
    parser.add_argument("--retriever", type=Path, help="the embedder's adapter")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for blocks; it grows to many GB")


class Router:
    def __init__(self, model: Path, tokenizer: Path, cache: Path, device: str) -> None:
        self.model, self.dialect = Granite(model, device), Dialect(tokenizer)
        digest = hashlib.sha256(repr(self.dialect.opening()).encode())
        with model.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        self.parts = Parts(self.model, self.dialect, cache / digest.hexdigest()[:16])
        table = self.model.embeddings
        # A hidden state times this is the logit of starting a call less that of ending the turn.
        self.calling = (table[self.dialect.call] - table[self.dialect.end]) / self.model.logit_scale

    def read(
        self,
        batch: Sequence[Decision],
        gaps: Sequence[int],
        on_gradient: Callable[[Tensor], Tensor] | None = None,
    ) -> list[Reading]:
        """Appraises every candidate in one pass. `on_gradient` may replace the gradient of each one's row."""
        blocks = iter(self.parts.blocks([tool for decision in batch for tool in decision.candidates]))
        rows, layouts = [], []
        for decision, (context, start) in zip(batch, self.parts.contexts(batch, gaps)):
            live, call = self.dialect.live(decision.turns), decision.call
            labelled = call and call.arguments is not None
            forced, written = self.dialect.reply(call, decision.more) if call and labelled else ([], [])
            for at in range(len(decision.candidates)):
                tokens = live if at else live + forced + written[:-1]
                rows.append(Row(tokens, start, [self.parts.opening, *context, next(blocks)]))
            layouts.append((len(live), written))
        states = self.model.states(rows)
        if on_gradient:
            for state in states:
                state.register_hook(on_gradient)  # type: ignore[no-untyped-call]
        remaining, readings = iter(states), []
        for decision, (length, written) in zip(batch, layouts):
            own = [next(remaining) for _ in decision.candidates]
            odds = torch.stack([state[length - 1] for state in own]) @ self.calling
            readings.append(Reading(odds, written, own[0][len(own[0]) - len(written) :]))
        return readings
