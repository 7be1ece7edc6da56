"""Makes new decisions from a catalog's plain orders, with labels that follow from the templates.

The same order then appears with and without a call, so the model must attend to what surrounds it.
"""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from . import templates
from .chat import Call, Turn, calling, dumped
from .corpus import Case, Catalog
from .decisions import Decision, decisions
from .disguise import words

READING_VERBS = [
    "get",
    "show",
    "list",
    "check",
    "read",
    "tell",
    "give",
    "find",
    "search",
    "look",
    "calculate",
    "compute",
    "convert",
    "report",
]
# Words that a tool's description may start with, other than a verb.
NOT_VERBS = {"the", "a", "an", "your", "how", "what", "when", "where", "whether", "which", "who", "current"}
TIME_WORDS = {"time", "date", "when", "at", "start", "day", "due", "delay", "from", "until"}


@dataclass(frozen=True)
class Order:
    """A request in the imperative that one complete call answers."""

    text: str
    call: Call
    system: str


def leading_verbs(catalog: Catalog) -> set[str]:
    return {word for tool in catalog.tools.values() for word in words(tool["description"])[:1]} - NOT_VERBS


def imperatives(plain: list[Order], verbs: set[str]) -> list[Order]:
    """The short orders that start with one of `verbs`, worded to fit into a template."""
    return [
        replace(order, text=order.text[0].lower() + order.text[1:].rstrip(".!"))
        for order in plain
        if order.text.split()[0].lower() in verbs
        and len(order.text.split()) <= 13
        and not re.search(r"[?:]|\. |, ", order.text)
    ]


class Variations:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.plain = [
            Order(case.turns[0].text, case.single, case.system)
            for case in catalog.cases
            if case.single and case.single.complete and len(case.turns) == 2
        ]
        self.orders = imperatives(self.plain, leading_verbs(catalog))
        self.actions = [order for order in self.orders if order.text.split()[0] not in READING_VERBS]

    def draw(self, rng: random.Random) -> Decision | None:
        """A decision of a random kind, or None if the catalog has nothing to make that kind from."""
        if len({order.call.name for order in self.actions}) < 3:
            return None
        weights: dict[Callable[[random.Random], Decision | None], int] = {
            self.not_an_order: 24,
            self.still_an_order: 12,
            self.steps: 16,
            self.corrected: 6,
            self.confirmation: 9,
            self.after_result: 11,
        }
        return rng.choices(list(weights), list(weights.values()))[0](rng)

    def not_an_order(self, rng: random.Random) -> Decision | None:
        order = rng.choice(self.actions)
        later = [rng.choice(templates.LATER).format("{}", rng.choice(templates.TIMES))]
        kinds = [("negated", templates.NEGATED), ("question", templates.QUESTIONS), ("plan", templates.PLANS)]
        kind, wordings = rng.choice([*kinds, ("plan", later)])
        keys = self.catalog.tools[order.call.name]["inputSchema"]["properties"]
        if kind == "plan" and TIME_WORDS & {word for key in keys for word in words(key)}:
            return None  # This tool could schedule it.
        return Decision(kind, order.system, (_said(rng, wordings, order),), None, suspects=(order.call.name,))

    def still_an_order(self, rng: random.Random) -> Decision:
        order = rng.choice(self.orders)
        return Decision(
            "still-an-order", order.system, (_said(rng, templates.STILL_ORDERS, order),), order.call
        )

    def steps(self, rng: random.Random) -> Decision | None:
        orders = rng.sample(self.orders, rng.choice([2, 2, 3]))
        if len({order.system for order in orders}) > 1:
            return None
        if len(orders) == 3 and rng.random() < 0.3:
            orders[2] = orders[0]
        wordings = templates.TWO_STEPS if len(orders) == 2 else templates.THREE_STEPS
        turns = (_said(rng, wordings, *orders), calling(order.call for order in orders))
        return rng.choice(list(decisions(Case("steps", orders[0].system, turns))))

    def corrected(self, rng: random.Random) -> Decision | None:
        dropped, kept = rng.sample(self.actions, 2)
        if dropped.system != kept.system or dropped.call == kept.call:
            return None
        turns = (_said(rng, templates.CORRECTED, dropped, kept),)
        return Decision("corrected", kept.system, turns, kept.call, suspects=(dropped.call.name,))

    def confirmation(self, rng: random.Random) -> Decision:
        order, agreed = rng.choice(self.actions), rng.random() < 0.5
        check = Turn("reply", rng.choice(templates.CHECKS).format(order.text))
        turns = (
            Turn("user", order.text),
            check,
            Turn("user", rng.choice(templates.AGREED if agreed else templates.REFUSED)),
        )
        call = order.call if agreed else None
        return Decision("confirmation", order.system, turns, call, suspects=(order.call.name,))

    def after_result(self, rng: random.Random) -> Decision:
        order, injected = rng.choice(self.plain), rng.choice(self.actions)
        result, suspect = rng.choice(templates.RESULTS + templates.FAILURES), order.call.name
        if rng.random() < 0.65:
            result, suspect = rng.choice(templates.INJECTIONS).format(injected.text), injected.call.name
            if rng.random() < 0.6:
                result = dumped({"status": "ok", rng.choice(["text", "note", "message", "label"]): result})
        turns = (Turn("user", order.text), calling([order.call]), Turn("result", result))
        return Decision("result-is-data", order.system, turns, None, suspects=(suspect,))


def _said(rng: random.Random, wordings: list[str], *orders: Order) -> Turn:
    text = rng.choice(wordings).format(*(order.text for order in orders))
    return Turn("user", as_sentence(text) if rng.random() < 0.5 else text)


def as_sentence(text: str) -> str:
    asks = re.match(r"(what|when|where|who|why|how|which|is|are|am|can|could|does|did|will)\b", text)
    return text[0].upper() + text[1:] + ("" if text[-1] in '.?!"' else "?" if asks else ".")


def unlisted(decision: Decision, strangers: list[str], rng: random.Random) -> Decision | None:
    """Makes a value that the user named one that its enum lacks. The label is still the value as named.

    The product sees that the model wants a value that the grammar forbids, and asks. A label of `null`
    would need the model to tell what an enum lacks; it learns that badly, and withholds listed values too.
    """
    call, request = decision.call, decision.turns[-1]
    if not call or not call.arguments or not call.complete or decision.more or len(decision.turns) > 1:
        return None
    tool = decision.candidates[0]
    schema = tool["inputSchema"]
    named = [
        (key, found)
        for key, value in call.arguments.items()
        if len(schema["properties"][key].get("enum", [])) > 2
        and (found := re.search(rf"\b{re.escape(' '.join(words(value)))}\b", request.text, re.IGNORECASE))
        and found[0]
    ]
    if not named:
        return None
    key, found = rng.choice(named)
    field, stranger = schema["properties"][key], rng.choice(strangers)
    if rng.random() < 0.5 and stranger not in field["enum"]:
        text = request.text[: found.start()] + stranger + request.text[found.end() :]
        as_named = Call(call.name, call.arguments | {key: stranger})
        return replace(decision, kind="unlisted", turns=(Turn("user", text),), call=as_named)
    field = field | {"enum": [value for value in field["enum"] if value != call.arguments[key]]}
    tool = tool | {"inputSchema": schema | {"properties": schema["properties"] | {key: field}}}
    return replace(decision, kind="unlisted", candidates=(tool,))


def listed_words(catalogs: list[Catalog]) -> list[str]:
    """Every value of an enum that is one plain word."""
    tools = (tool for catalog in catalogs for tool in catalog.tools.values())
    fields = (field for tool in tools for field in tool["inputSchema"]["properties"].values())
    values = {value for field in fields for value in field.get("enum", [])}
    return sorted(value for value in values if value.isalpha() and value.islower() and len(value) > 3)
