"""Rewrites a catalog's tools, so that a model must read them and cannot recall them.

Tools get other names, and some get the clutter of real schemas: usage notes, defaults, and optional
parameters that no request mentions.
"""

import copy
import random
import re
from dataclasses import dataclass

from .chat import Call, Json, Tool, Turn
from .corpus import Catalog
from .notation import parse_tool

NOTES = [
    "Returns a JSON object with the result, or an error message if the operation fails.",
    "Use this whenever the user asks for it, directly or indirectly.",
    "Requires an active session. Calls are rate limited.",
    "This function is part of the public API and is safe to retry.",
    "The response includes a status code and a human-readable summary.",
    "IMPORTANT: pass values exactly as they were provided.",
    "Available since version 2.3; replaces the deprecated legacy endpoint.",
    "It may take a few seconds to complete, depending on the load of the system.",
]
LEADS = ["This function lets you do the following: ", "Tool: ", "[v2] ", "API endpoint. ", "Purpose: "]
CLUTTER: Json = parse_tool(
    "clutter | Optional parameters."
    " | verbose?: bool default false = Whether to include extra detail in the response."
    " | dry_run?: bool default false = Validate the request without carrying it out."
    ' | locale?: str default "en-US" = The locale of the response, such as en-US or fr-FR.'
    " | request_timeout?: int default 30 = Seconds to wait before giving up."
    " | request_id?: str = A unique identifier for tracing, e.g. 'req-1234'."
    ' | response_format?: json/xml/text default "json" = The format of the output.'
    " | page_token?: str = Token from a previous response, to get the next page."
    " | api_version?: str default null = Version of the API to use."
    " | callback_url?: str = URL to notify on completion, e.g. 'https://example.com/hook'."
    " | metadata?: {source?: str, labels?: [str]} = Extra information to store with the request."
    " | retry_policy?: {attempts?: int, backoff?: linear/exponential} = How to retry on failure."
    ' | queue?: interactive/batch/any default "any" = The queue that handles the request.'
    " | on_behalf_of?: str = The user to act for. Defaults to the current user."
    " | use_cache?: bool default true = Allow a cached response."
    " | include_fields?: [str] = Fields to return. All of them if omitted."
    ' | audit_note?: str default "" = Free text for the audit log.'
)["inputSchema"]["properties"]


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def spelt(parts: list[str], style: str) -> str:
    if style in ("camel", "pascal"):
        return "".join(
            part.capitalize() if at or style == "pascal" else part for at, part in enumerate(parts)
        )
    return {"kebab": "-", "dotted": "."}.get(style, "_").join(parts)


@dataclass(frozen=True)
class Disguise:
    """A catalog's tools as the model sees them, and their parameters' new names, by original name."""

    tools: dict[str, Tool]
    keys: dict[str, dict[str, str]]

    def call(self, call: Call) -> Call:
        name, given = self.tools[call.name]["name"], call.arguments
        if given is None:
            return Call(name, None)
        return Call(name, {new: given[old] for old, new in self.keys[call.name].items() if old in given})

    def turn(self, turn: Turn) -> Turn:
        return Turn(turn.kind, turn.text, tuple(map(self.call, turn.calls)))


def undisguised(catalog: Catalog) -> Disguise:
    keys = {name: {k: k for k in tool["inputSchema"]["properties"]} for name, tool in catalog.tools.items()}
    return Disguise(catalog.tools, keys)


def disguised(catalog: Catalog, rng: random.Random, names: list[str] | None = None) -> Disguise:
    """The catalog's tools, or only `names`. Equal generators disguise a tool alike, whichever come with it."""
    style = rng.choice(["", "", "", "", "snake", "snake", "camel", "pascal", "kebab", "dotted"])
    prefix = rng.choice([""] * 6 + [words(catalog.name)[0] + mark for mark in (".", "__", "_", "_api.")])
    key_style = rng.choice(["", "", "snake", "camel"])
    bare, cluttered = rng.random() < 0.15, rng.random() < 0.4
    disguise, seed = Disguise({}, {}), rng.random()
    for name in names or catalog.tools:
        rng = random.Random(f"{seed} {name}")
        tool, luck, parts = copy.deepcopy(catalog.tools[name]), rng.random(), words(name)
        if luck < 0.05:
            tool["name"] = f"{rng.choice(['op', 'cmd', 'action', 'script', 'fn'])}_{rng.randrange(999)}"
        elif style:
            tool["name"] = prefix + spelt(parts[1:] + parts[:1] if luck > 0.85 else parts, style)
        elif luck > 0.97:
            tool["description"] = ""
        if any(tool["name"] == other["name"] for other in disguise.tools.values()):
            tool["name"] = f"{name}_2"
        schema = tool["inputSchema"]
        fields = schema["properties"]
        order = rng.sample(list(fields), len(fields)) if rng.random() < 0.3 else list(fields)
        keys = {key: spelt(words(key), key_style) if key_style else key for key in order}
        for field in fields.values():
            # A long description may give a unit or a format that the label depends on.
            if bare and len(field.get("description", "")) < 30:
                field.pop("description", None)
        schema["properties"] = {new: fields[old] for old, new in keys.items()}
        schema["required"] = [keys[key] for key in schema["required"]]
        if cluttered and rng.random() < 0.7:
            _clutter(tool, rng)
        disguise.tools[name], disguise.keys[name] = tool, keys
    return disguise


def _clutter(tool: Tool, rng: random.Random) -> None:
    if tool["description"]:
        lead = rng.choice(LEADS) if rng.random() < 0.2 else ""
        tool["description"] = " ".join([lead + tool["description"], *rng.sample(NOTES, rng.randint(0, 2))])
    schema = tool["inputSchema"]
    for key, field in schema["properties"].items():
        is_optional_text = key not in schema["required"] and field["type"] == "string" and "enum" not in field
        if is_optional_text and "default" not in field.get("description", "").lower():
            field.setdefault("default", rng.choice([None, "", "any"]))
    fields = list(schema["properties"].items())
    for key in rng.sample(sorted(CLUTTER.keys() - schema["properties"].keys()), rng.randint(1, 3)):
        fields.insert(rng.choice([len(fields), rng.randint(0, len(fields))]), (key, CLUTTER[key]))
    schema["properties"] = dict(fields)
