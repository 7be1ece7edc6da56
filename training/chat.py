"""Tools, calls and conversations, and their form on the wire."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Json = dict[str, Any]
Tool = Json  # As MCP lists it: name, description and inputSchema.


@dataclass(frozen=True)
class Call:
    name: str
    # None when only the tool is labelled. A value of None is one that must be asked for.
    arguments: Json | None

    @property
    def complete(self) -> bool:
        """Whether the call could be sent as it is."""
        return self.arguments is not None and None not in self.arguments.values()


@dataclass(frozen=True)
class Turn:
    """The user's words, the assistant's reply, its calls, or one call's result."""

    kind: Literal["user", "reply", "calls", "result"]
    text: str = ""
    calls: tuple[Call, ...] = ()


def calling(calls: Iterable[Call]) -> Turn:
    return Turn("calls", calls=tuple(calls))


def dumped(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def from_messages(messages: Sequence[Json]) -> tuple[str, list[Turn]]:
    """The system prompt and the turns of OpenAI chat messages."""
    system, turns = [], []
    for message in messages:
        role, text = message["role"], message.get("content") or ""
        if isinstance(text, list):
            text = "\n".join(part["text"] for part in text if "text" in part)
        if role in ("system", "developer"):
            system.append(text)
        elif role not in ("user", "assistant", "tool"):
            raise ValueError(f"unknown role {role!r}")
        elif text:
            turns.append(Turn("user" if role == "user" else "result" if role == "tool" else "reply", text))
        if message.get("tool_calls"):
            turns.append(calling(_call_of(call.get("function", call)) for call in message["tool_calls"]))
    return "\n".join(system), turns


def _call_of(function: Json) -> Call:
    arguments = function.get("arguments") or {}
    return Call(function["name"], json.loads(arguments) if isinstance(arguments, str) else arguments)


def to_messages(system: str, turns: Sequence[Turn]) -> list[Json]:
    """OpenAI chat messages, with each result matched to the oldest call that has none."""
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    waiting: list[str] = []
    for at, turn in enumerate(turns):
        if turn.kind == "result":
            answered = waiting.pop(0) if waiting else f"call_{at}"
            messages.append({"role": "tool", "tool_call_id": answered, "content": turn.text})
        elif turn.kind != "calls":
            messages.append({"role": "user" if turn.kind == "user" else "assistant", "content": turn.text})
        elif turn.calls:
            waiting = [f"call_{at}_{index}" for index in range(len(turn.calls))]
            functions = [{"name": call.name, "arguments": dumped(call.arguments)} for call in turn.calls]
            calls = [{"id": key, "type": "function", "function": f} for key, f in zip(waiting, functions)]
            messages.append({"role": "assistant", "content": None, "tool_calls": calls})
    return messages
