"""Builds long conversations from a catalog's calls, whose values come from earlier turns and results."""

import random
import re
from dataclasses import dataclass, replace

from . import templates
from .chat import Call, Json, Turn, calling, dumped
from .corpus import Catalog
from .decisions import Decision
from .disguise import words
from .variations import NOT_VERBS


@dataclass(frozen=True)
class Errand:
    """A complete call with simple values, the request that it answered, and its tool's purpose."""

    request: str
    purpose: str
    name: str
    values: Json

    @property
    def call(self) -> Call:
        return Call(self.name, self.values)


class Dialogues:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.errands: list[Errand] = []
        for case in catalog.cases:
            call = case.single
            if call and call.arguments and len(case.turns) == 2 and not case.system:
                purpose = _purpose(catalog.tools[call.name]["description"])
                if purpose and all(map(_is_sayable, call.arguments.values())):
                    self.errands.append(Errand(case.turns[0].text, purpose, call.name, call.arguments))

    def draw(self, rng: random.Random) -> Decision | None:
        """The last decision of a conversation, or None if the catalog has too little to build it from."""
        if not self.errands:
            return None
        errand, first, earlier = rng.choices(self.errands, [len(each.values) for each in self.errands], k=3)
        if errand.name in (first.name, earlier.name):
            return None
        roll = rng.random()
        before = _finished(earlier, rng) if roll < 0.2 or rng.random() < 0.25 else []
        if roll < 0.2:
            call = errand.call if roll < 0.13 else None
            turns = (Turn("user", errand.request if call else rng.choice(templates.CLOSINGS)),)
            decision = Decision("long-dialogue", "", turns, call)
        elif roll < 0.62:
            decision = self._values_over_turns(errand, rng)
        else:
            decision = _after_a_first_step(errand, first, rng)
        suspects = decision.suspects + ((earlier.name,) if before else ())
        return replace(decision, turns=(*before, *decision.turns), suspects=suspects)

    def _values_over_turns(self, errand: Errand, rng: random.Random) -> Decision:
        """The assistant asks for the values. The user gives them all, gives only some, or gives up."""
        turns, roll = _gathered(errand, rng), rng.random()
        required = self.catalog.tools[errand.name]["inputSchema"]["required"]
        if roll < 0.08:
            turns[-1] = Turn("user", rng.choice(templates.GIVING_UP))
            return Decision("gives-up", "", tuple(turns), None, suspects=(errand.name,))
        if roll < 0.16 and required and len(errand.values) > 1:
            missing = rng.choice(required)
            turns = _gathered(replace(errand, values=_without(errand.values, [missing])), rng)
            errand = replace(errand, values=errand.values | {missing: None})
        elif roll > 0.8:
            check = rng.choice(templates.CHECKS).format(errand.purpose)
            turns += [Turn("reply", check), Turn("user", rng.choice(templates.AGREED))]
        return Decision("values-over-turns", "", tuple(turns), errand.call)


def _after_a_first_step(errand: Errand, first: Errand, rng: random.Random) -> Decision:
    """The errand needs a value that only another tool's result gives."""
    found = rng.choice(list(errand.values))
    rest = _without(errand.values, [found])
    given = rest if rng.random() < 0.5 else {}
    needed = rng.choice(templates.FIRST_STEPS).format(first.purpose, errand.purpose)
    question, *answers = _asked(first.values, rng)
    turns = [_wish(errand, given, rng), Turn("reply", f"{needed} {question.text}"), *answers]
    if rng.random() < 0.35:
        return Decision("first-step", "", tuple(turns), first.call, suspects=(errand.name,))
    turns += [calling([first.call]), Turn("result", dumped({found: errand.values[found]}))]
    turns += _asked(_without(rest, list(given)), rng)
    return Decision("value-from-result", "", tuple(turns), errand.call, suspects=(first.name,))


def _finished(errand: Errand, rng: random.Random) -> list[Turn]:
    request = [Turn("user", errand.request)] if rng.random() < 0.7 else _gathered(errand, rng)
    result, reply = rng.choice(templates.RESULTS), rng.choice(templates.DONE)
    return [*request, calling([errand.call]), Turn("result", result), Turn("reply", reply)]


def _gathered(errand: Errand, rng: random.Random) -> list[Turn]:
    given = rng.sample(list(errand.values), rng.choice([0, rng.randrange(len(errand.values))]))
    wish = _wish(errand, {key: errand.values[key] for key in given}, rng)
    return [wish, *_asked(_without(errand.values, given), rng)]


def _wish(errand: Errand, values: Json, rng: random.Random) -> Turn:
    wish = rng.choice(templates.WISHES).format(errand.purpose)
    return Turn("user", f"{wish} {_told(values, rng)}" if values else wish)


def _asked(values: Json, rng: random.Random) -> list[Turn]:
    """Questions and answers, each for one or more of the values."""
    keys = rng.sample(list(values), len(values))
    turns: list[Turn] = []
    while keys:
        count = rng.choice([len(keys), rng.randint(1, len(keys))])
        some, keys = {key: values[key] for key in keys[:count]}, keys[count:]
        names, spoken = (" and ".join(each) for each in (map(_name, some), map(_spoken, some.values())))
        is_bare = rng.random() < (0.6 if count == 1 else 0.15)
        answer = rng.choice(templates.ANSWERS).format(spoken) if is_bare else _told(some, rng)
        turns += [Turn("reply", rng.choice(templates.ASKS).format(names)), Turn("user", answer)]
    return turns


def _told(values: Json, rng: random.Random) -> str:
    wording = rng.choice(templates.NAMED_VALUES)
    text = rng.choice([", ", " and "]).join(wording.format(_name(k), _spoken(v)) for k, v in values.items())
    starts_with_a_value = wording.startswith("{1}")
    return (text if starts_with_a_value else text[0].upper() + text[1:]) + rng.choice([".", ".", ""])


def _without(values: Json, keys: list[str]) -> Json:
    return {key: value for key, value in values.items() if key not in keys}


def _name(key: str) -> str:
    return " ".join(words(key))


def _spoken(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _is_sayable(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(type(item) in (str, int, float) for item in items)


def _purpose(description: str) -> str | None:
    """A description's first clause in the imperative, if it starts with a verb."""
    verb, _, rest = re.split(r"[.;:(,]", description)[0].strip().partition(" ")
    verb = re.sub(r"(?<=ch|sh)es$|(?<!s)s$", "", verb.lower())
    return f"{verb} {rest}" if rest and verb not in NOT_VERBS else None
