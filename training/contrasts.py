"""Makes a twin of a case that differs in one value, so that the model copies what was said and no more."""

import random
import re
from collections.abc import Iterator
from dataclasses import replace

from .chat import Call, Turn
from .corpus import Catalog
from .decisions import Decision, decisions

# What may introduce a value, and goes with it when it is taken out of a request.
LEAD = r"\s+(?:in|at|to|for|from|on|of|about|near|called|named|with)(?:\s+the)?\s+"


class Contrasts:
    def __init__(self, catalogs: list[Catalog]) -> None:
        self.unformatted: list[tuple[Catalog, Decision]] = []
        self.withheld: list[tuple[Catalog, Decision]] = []
        for catalog in catalogs:
            for decision in (each for case in catalog.cases for each in decisions(case)):
                if decision.call and decision.call.arguments and decision.call.complete:
                    self.unformatted += _unformatted(catalog, decision, decision.call)
                    self.withheld += _withheld(catalog, decision, decision.call)

    def draw(self, rng: random.Random) -> tuple[Catalog, Decision] | None:
        twins = self.unformatted if rng.random() < 0.4 else self.withheld
        return rng.choice(twins) if twins else None


def _unformatted(catalog: Catalog, decision: Decision, call: Call) -> Iterator[tuple[Catalog, Decision]]:
    """Where a description has a name extended, as in "City, Country", it is left as said without that."""
    given, tool = call.arguments or {}, catalog.tools[call.name]
    heard = " ".join(turn.text for turn in decision.turns)
    parts = {key: value.split(", ") for key, value in given.items() if isinstance(value, str)}
    as_said = {
        key: head
        for key, (head, *tail) in parts.items()
        if tail and head in heard and f"{head}, " not in heard and not any(part in heard for part in tail)
    }
    if not as_said or any(turn.calls for turn in decision.turns):
        return
    fields = {
        key: {"type": "string"} if key in as_said else field
        for key, field in tool["inputSchema"]["properties"].items()
    }
    tool = tool | {"inputSchema": tool["inputSchema"] | {"properties": fields}}
    twin = replace(decision, kind="unformatted", call=Call(call.name, given | as_said))
    yield replace(catalog, tools={call.name: tool}, cases=[]), twin


def _withheld(catalog: Catalog, decision: Decision, call: Call) -> Iterator[tuple[Catalog, Decision]]:
    """A request without the words that gave a value. It is then `null` if required, and left out if not."""
    if len(decision.turns) > 1 or decision.more:
        return
    given, schema = call.arguments or {}, catalog.tools[call.name]["inputSchema"]
    for key, value in given.items():
        if not isinstance(value, str) or "enum" in schema["properties"][key] or not value:
            continue
        phrase = re.compile(rf"{LEAD}{re.escape(value)}(?=[.?!]?$|,|{LEAD})", re.IGNORECASE)
        text, count = phrase.subn("", decision.turns[0].text)
        if count == 1 and value.lower() not in (text + decision.system).lower() and " " in text:
            rest = {k: v for k, v in given.items() if k != key}
            arguments = given | {key: None} if key in schema["required"] else rest
            turns = (Turn("user", text),)
            yield catalog, replace(decision, kind="withheld", turns=turns, call=Call(call.name, arguments))
