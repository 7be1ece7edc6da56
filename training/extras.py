"""Adds a parameter to a tool, and often its value to the request, with a label that is computed.

A switch is to be set only when it is asked for, a moment written in the stated format, and text copied whole.
"""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from .chat import Call, Json, Turn
from .corpus import Catalog
from .decisions import Decision
from .disguise import words
from .variations import TIME_WORDS

THINGS = [
    "attachments",
    "archived entries",
    "comments",
    "details",
    "diagnostics",
    "drafts",
    "duplicates",
    "footnotes",
    "hidden entries",
    "links",
    "owners",
    "previews",
    "related records",
    "statistics",
    "timestamps",
    "totals",
    "warnings",
]
# A name's first word, the parameter's description, and ways to ask for it.
VERBS = [
    ("include", "Whether to include {}.", ["include the {}", "with the {}", "I want the {} as well"]),
    ("with", "If true, the response also has {}.", ["add the {}", "with {} please", "{} too"]),
    ("show", "Show {} in the result.", ["and show the {}", "let me see the {}", "I need to see the {}"]),
    ("skip", "Flag to leave out {}.", ["skip the {}", "leave out the {}", "without the {}"]),
    ("export", "Set to true to export {} as a file.", ["and export the {}", "export the {} too"]),
    ("verify", "Indicates whether {} are checked first.", ["verify the {} first", "and check the {}"]),
]
MOMENTS = ["deadline", "expiry", "logged time", "cutoff", "review time", "effective time"]
FORMATS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S",
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y/%m/%d %H:%M:%S",
    "%Y-%m-%d %H:%M",
    "%d/%m/%Y %H:%M",
    "%Y-%m-%d",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%Y%m%d",
    "%m-%d",
    "%H:%M:%S",
]
LETTERS = {"%Y": "YYYY", "%m": "MM", "%d": "DD", "%H": "HH", "%M": "mm", "%S": "ss"}
# A parameter's name, and what it holds.
TEXTS = [
    ("label", "phrase"),
    ("memo", "phrase"),
    ("caption", "phrase"),
    ("reference", "code"),
    ("cc", "address"),
    ("reply to", "address"),
    ("requester", "name"),
    ("venue", "name"),
]
WORDINGS = ["the {} is {}", "with {1} as the {0}", "use {1} for the {0}", "{}: {}", "and make the {} {}"]


@dataclass(frozen=True)
class Extra:
    key: str
    field: Json
    # The share of requests that give it, and a maker of their words, the value, and any system prompt that it needs.
    given: float
    say: Callable[[random.Random], tuple[str, object, str]]


class Extras:
    def __init__(self, catalogs: list[Catalog]) -> None:
        calls = (case.single for catalog in catalogs for case in catalog.cases)
        values = (value for call in calls if call for value in (call.arguments or {}).values())
        texts = (value for value in values if isinstance(value, str) and value.replace(" ", "").isalpha())
        self.phrases = sorted({text for text in texts if 1 <= text.count(" ") <= 4 and text.islower()})

    def added(self, decision: Decision, tools_rng: random.Random, rng: random.Random) -> Decision:
        """Perhaps adds a parameter to the tool that is called. Equal `tools_rng` give a tool the same one."""
        call = decision.call
        [make] = tools_rng.choices([None, _switch, _moment, self._text], [55, 20, 12, 13])
        if not make or not call or not call.arguments or any(turn.calls for turn in decision.turns):
            return decision
        extra, (tool, *rivals) = make(tools_rng), decision.candidates
        fields = list(tool["inputSchema"]["properties"].items())
        taken = {word for key, _ in fields for word in words(key)}
        taken.update(word for turn in decision.turns for word in words(turn.text))
        if taken & {*words(extra.key)[-1:], *(TIME_WORDS - {"at", "from"} if make is _moment else ())}:
            return decision
        fields.insert(
            tools_rng.choice([len(fields), tools_rng.randint(1, len(fields))]), (extra.key, extra.field)
        )
        tool = tool | {"inputSchema": tool["inputSchema"] | {"properties": dict(fields)}}
        decision = replace(decision, candidates=(tool, *rivals))
        said, value, system = extra.say(rng)
        if decision.more or rng.random() > extra.given or (system and decision.system):
            return decision
        turns = list(decision.turns)
        at = rng.choice([at for at, turn in enumerate(turns) if turn.kind == "user"])
        turns[at] = Turn("user", f"{turns[at].text.rstrip('.?!')}, {said}{rng.choice(['', '.'])}")
        given = call.arguments | {extra.key: value}
        call = Call(call.name, {key: given[key] for key, _ in fields if key in given})
        return replace(decision, system=system or decision.system, turns=tuple(turns), call=call)

    def _text(self, tools_rng: random.Random) -> Extra:
        name, kind = tools_rng.choice(TEXTS)

        def say(rng: random.Random) -> tuple[str, object, str]:
            value = {
                "phrase": rng.choice(self.phrases or [f"{_coined(rng)} {_coined(rng)}"]),
                "code": "".join(
                    rng.choices(string.ascii_lowercase + 3 * string.digits, k=rng.randint(5, 12))
                ),
                "address": f"{_coined(rng)}@{_coined(rng)}.{rng.choice(['com', 'org', 'io', 'de'])}",
                "name": rng.choice([str.title, str.lower])(f"{_coined(rng)} {_coined(rng)}"),
            }[kind]
            return rng.choice(WORDINGS).format(name, value), value, ""

        return Extra(name.replace(" ", "_"), {"type": "string"}, 0.7, say)


def _switch(tools_rng: random.Random) -> Extra:
    thing, (verb, about, wordings) = tools_rng.choice(THINGS), tools_rng.choice(VERBS)
    field: Json = {"type": "boolean", "description": about.format(thing)}
    field |= tools_rng.choice([{}, {"default": False}, {"default": False}])
    return Extra(
        f"{verb}_{thing.split()[0]}", field, 0.15, lambda rng: (rng.choice(wordings).format(thing), True, "")
    )


def _moment(tools_rng: random.Random) -> Extra:
    name, form = tools_rng.choice(MOMENTS), tools_rng.choice(FORMATS[:1] + FORMATS)
    # A day over 12 cannot be taken for the month.
    letters, example = form, _any_moment(tools_rng).replace(day=tools_rng.randint(13, 28)).strftime(form)
    for code, spelt in LETTERS.items():
        letters = letters.replace(code, spelt)
    stated = tools_rng.choice(["Format: {}", "Written as {}.", "Must match '{}'."]).format(
        tools_rng.choice([form, form, letters, letters.upper()])
    )
    about = f"The {name}. {tools_rng.choice([stated, stated, stated, f'For example {example}.'])}"

    def say(rng: random.Random) -> tuple[str, object, str]:
        moment, system = _any_moment(rng), ""
        day, month = moment.day, moment.strftime(rng.choice(["%B", "%B", "%b"]))
        ending = "th" if 10 < day < 14 else {1: "st", 2: "nd", 3: "rd"}.get(day % 10, "th")
        date = rng.choice(
            [f"{month} {day}", f"{month} {day}{ending}", f"{day} {month}", f"the {day}{ending} of {month}"]
        )
        if "%Y" in form and rng.random() < 0.3:
            today = moment.replace(month=1, day=rng.randint(1, day))
            system = today.strftime(rng.choice(["Today is %Y-%m-%d.", "It is %d %B %Y.", "We are in %Y."]))
        else:
            date += rng.choice([", ", " "]) + str(moment.year)
        minutes = f":{moment.minute:02}" if moment.minute or rng.random() < 0.3 else ""
        half = rng.choice([str.upper, str.lower])(moment.strftime(rng.choice(["%p", " %p"])))
        time = rng.choice([f"{(moment.hour - 1) % 12 + 1}{minutes}{half}"] * 3 + [moment.strftime("%H:%M")])
        both = rng.choice([f"{date} at {time}", f"{time} on {date}", f"{date}, {time}"])
        said = time if "%d" not in form else both if "%H" in form else date
        return rng.choice(WORDINGS).format(name, said), moment.strftime(form), system

    return Extra(name.replace(" ", "_"), {"type": "string", "description": about}, 0.8, say)


def _any_moment(rng: random.Random) -> datetime:
    since = timedelta(
        days=rng.randrange(5000), hours=rng.randrange(24), minutes=rng.choice([0, 0, 15, 30, 45, 5])
    )
    return datetime(2018, 1, 1, tzinfo=UTC) + since


def _coined(rng: random.Random) -> str:
    """A word that no vocabulary has, so that it must be copied in pieces."""
    sounds = (rng.choice("bcdfghjklmnprstvz") + rng.choice("aeiou") for _ in range(rng.randint(2, 4)))
    return "".join(sounds)[rng.randint(0, 1) :] + rng.choice(["", "n", "s", "r"])
