"""Turns a decision into token ids. It needs no model, so other processes can do it while a GPU trains."""

from dataclasses import dataclass

from .decisions import Decision
from .dialect import TOOLS_END, Dialect

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Example:
    decision: Decision
    system: Tokens
    # Positions to skip after a system prompt, as if that were longer.
    gap: int
    history: Tokens
    live: Tokens
    # For each candidate: its block, the tokens that are forced after the live part, and those that the model
    # then writes. The right tool gets its arguments, and a wrong one may get the description of the right one.
    blocks: list[Tokens]
    forced: list[Tokens]
    written: list[Tokens]

    @property
    def arguments(self) -> Tokens:
        """The tokens of the call's arguments, and the one that says whether another call follows."""
        return self.written[0] if self.decision.call else ()


def encoded(dialect: Dialect, decision: Decision, gap: int = 0) -> Example:
    blocks = [tuple(dialect.block(tool)) for tool in decision.candidates]
    for tool, block in zip(decision.candidates, blocks):
        if len(block) + len(dialect.opening) > TOOLS_END:
            raise ValueError(f"tool {tool['name']} takes {len(block)} tokens, too many for a block")
    forced: list[Tokens] = [()] * len(blocks)
    written = forced.copy()
    if decision.call and decision.call.arguments is not None:
        forced[0], written[0] = map(tuple, dialect.reply(decision.call, decision.more))
    if decision.call and decision.needed and len(blocks) > 1 and dialect.version > 1:
        forced[1], written[1] = (dialect.need,), tuple(dialect.needed(decision.needed))
    system, turns = tuple(dialect.system(decision.system)), decision.turns
    history, live = tuple(dialect.history(turns)), tuple(dialect.live(turns))
    return Example(decision, system, gap if system else 0, history, live, blocks, forced, written)
