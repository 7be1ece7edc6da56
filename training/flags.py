"""Gives tools optional switches that sound useful, so that the model sets one only when it is asked to."""

import random
from dataclasses import replace

from .chat import Call, Json, Turn
from .decisions import Decision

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
# The share of tools that get a switch, and of their opening requests that then ask for it.
FLAGGED, ASKED = 0.3, 0.15


def flagged(decision: Decision, tools_rng: random.Random, rng: random.Random) -> Decision:
    """Perhaps adds a switch to the tool that is called. Equal `tools_rng` give a tool the same one."""
    call = decision.call
    if not call or not call.arguments or tools_rng.random() > FLAGGED:
        return decision
    thing, (verb, about, wordings) = tools_rng.choice(THINGS), tools_rng.choice(VERBS)
    tool, *rivals = decision.candidates
    key, fields = f"{verb}_{thing.split()[0]}", list(tool["inputSchema"]["properties"].items())
    field: Json = {"type": "boolean", "description": about.format(thing)}
    field |= tools_rng.choice([{}, {"default": False}, {"default": False}])
    if key in dict(fields) or any(thing.split()[0][:-1] in turn.text.lower() for turn in decision.turns):
        return decision
    fields.insert(tools_rng.choice([len(fields), tools_rng.randint(1, len(fields))]), (key, field))
    tool = tool | {"inputSchema": tool["inputSchema"] | {"properties": dict(fields)}}
    decision = replace(decision, candidates=(tool, *rivals))
    if len(decision.turns) > 1 or decision.more or rng.random() > ASKED:
        return decision
    text = f"{decision.turns[0].text.rstrip('.?!')}, {rng.choice(wordings).format(thing)}"
    given = call.arguments | {key: True}
    arguments = {name: given[name] for name, _ in fields if name in given}
    return replace(decision, turns=(Turn("user", text),), call=Call(call.name, arguments))
