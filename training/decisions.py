"""Splits a case into decisions: which tool is called next, if any, and with what."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .chat import Call, Tool, Turn, calling
from .corpus import Case
from .disguise import Disguise


@dataclass(frozen=True)
class Decision:
    kind: str
    system: str
    turns: tuple[Turn, ...]
    # The next call, or None for no call.
    call: Call | None
    # Whether another call follows it.
    more: bool = False
    # Tools that the conversation uses or mentions, and so are tempting whatever retrieval says.
    suspects: tuple[str, ...] = ()
    # The tools to appraise. With a call, its tool is the first.
    candidates: tuple[Tool, ...] = ()
    # What retrieval's score will add to the log-odds in the product, where the model must make up for that.
    lift: float = 0.0
    # If given, what the model is to write of the right tool when it is shown the first wrong one.
    needed: str = ""

    def names(self, rivals: list[str]) -> list[str]:
        """Every tool that the decision shows or has called."""
        called = [call.name for turn in self.turns for call in turn.calls]
        return list(dict.fromkeys([*([self.call.name] if self.call else []), *rivals, *called]))

    def among(self, rivals: list[str], disguise: Disguise) -> "Decision":
        """The decision between its own tool and `rivals`, as the model sees it."""
        names = [self.call.name, *rivals] if self.call else rivals
        return replace(
            self,
            turns=tuple(map(disguise.turn, self.turns)),
            call=disguise.call(self.call) if self.call else None,
            candidates=tuple(disguise.tools[name] for name in names),
        )

    @property
    def query(self) -> str:
        """What retrieval searches for."""
        return " ".join([turn.text for turn in self.turns if turn.kind != "calls"][-3:])[-300:]


def exchanges(case: Case) -> Iterator[tuple[tuple[Turn, ...], tuple[Call, ...]]]:
    """Each labelled point of a case: the turns before it, and the calls to make."""
    before: list[Turn] = []
    for turn in case.turns:
        if turn.kind == "calls":
            yield tuple(before), turn.calls
        # A call that lacks a value is never sent, so it is never in a history.
        if turn.kind != "calls" or (turn.calls and all(call.complete for call in turn.calls)):
            before.append(turn)


def decisions(case: Case) -> Iterator[Decision]:
    for before, calls in exchanges(case):
        previous = [call for turn in before for call in turn.calls][-1:]
        suspects = tuple(dict.fromkeys(call.name for call in (*previous, *calls)))
        if not calls:
            yield Decision(case.tag, case.system, before, None, suspects=suspects)
        for at, call in enumerate(calls):
            turns = (*before, calling(calls[:at])) if at else before
            yield Decision(case.tag, case.system, turns, call, at + 1 < len(calls), suspects)
