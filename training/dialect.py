"""The router's prompt format. It is part of the adapter: change one and the other must change.

    opening | one tool's block | context: system prompt, earlier turns | live part | reply

As a command, this reads JSON lines of {"messages": [...], "tool": {...}} and prints the token ids
of the four parts, so that a test can compare the product's ids with them.
"""

import argparse
import itertools
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from .chat import Call, Tool, Turn, dumped, from_messages

# An adapter's file names the version that it was trained on. Version 1 is longer: a block is JSON, a header
# follows the request, and a reply names its tool.
VERSION, VERSION_KEY = 2, "shortlist.dialect"
# Every block ends just before this position, where the context starts.
TOOLS_END = 2048
# Where the live part sees the opening end. A block or a context is computed right after the opening.
OPENING_END = TOOLS_END - 256
# The text of Granite's template, with the instructions moved in front of the tool.
INSTRUCTIONS = (
    "You are a helpful assistant with access to the following tools. "
    "You may call one or more tools to assist with the user query.\n\n"
    "For each tool call, return a json object with function name and arguments within "
    "<tool_call></tool_call> XML tags:\n"
    '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>. '
    "If a tool does not exist in the provided list of tools, "
    "notify the user that you do not have the ability to fulfill the request. \n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>"
)
# As in the product, a longer run of spaces, or of anything else, is tokenized in pieces.
MAX_RUN_CHARS = 512
# The description of a tool that is needed is cut off after this many.
MAX_NEEDED_TOKENS = 16


class Dialect:
    def __init__(self, tokenizer: Path, version: int = VERSION) -> None:
        self.version = version
        self.tokenizer = Tokenizer.from_file(str(tokenizer))
        self.end = self._control("<|end_of_text|>")
        self.role, self.role_end = self._control("<|start_of_role|>"), self._control("<|end_of_role|>")
        self.call, self.call_end = self._control("<tool_call>"), self._control("</tool_call>")
        self.result, self.result_end = self._control("<tool_response>"), self._control("</tool_response>")
        self.need, self.tools_end = self._control("<tools>"), self._control("</tools>")
        [self.newline] = self._markup("\n")
        self.numbers = [token for text, token in self.tokenizer.get_vocab().items() if text.isdecimal()]
        spellings = (re.escape(token.content) for token in self.tokenizer.get_added_tokens_decoder().values())
        self._spelling = re.compile(f"(?={'|'.join(spellings)})")
        self.opening = self._header("system") + self._markup(INSTRUCTIONS)

    def _control(self, spelling: str) -> int:
        token = self.tokenizer.token_to_id(spelling)
        if token is None:
            raise ValueError(f"the tokenizer has no {spelling} token; give Granite 4.0's tokenizer.json")
        return int(token)

    def _markup(self, text: str) -> list[int]:
        """The format's own text, where the spelling of a control token means that token."""
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def text(self, text: str) -> list[int]:
        """Anyone else's text. A seam after the first character of each control token keeps it plain."""
        seams = {found.start() + 1 for found in self._spelling.finditer(text)}
        for run in re.finditer(r"\s+|\S+", text):
            seams.update(range(run.start() + MAX_RUN_CHARS - 1, run.end(), MAX_RUN_CHARS))
        cuts = [0, *sorted(seams), len(text)]
        return [token for start, end in itertools.pairwise(cuts) for token in self._markup(text[start:end])]

    def _header(self, role: str) -> list[int]:
        return [self.role, *self._markup(role), self.role_end]

    def _message(self, role: str, tokens: list[int]) -> list[int]:
        return [*self._header(role), *tokens, self.end, self.newline]

    def block(self, tool: Tool) -> list[int]:
        """One tool. It sees only the opening."""
        if self.version > 1:
            return [*self.text(signature(tool)), self.tools_end]
        about = {"name": tool["name"], "description": tool.get("description") or ""}
        entry = dumped({"type": "function", "function": about | {"parameters": tool["inputSchema"]}})
        return [*self.text(f"\n{entry}\n"), self.tools_end, self.end, self.newline]

    def system(self, text: str) -> list[int]:
        """The start of the context."""
        return self._message("system", self.text(text)) if text else []

    def history(self, turns: Sequence[Turn]) -> list[int]:
        """The rest of the context: the turns before the last request, as Granite's template has them."""
        earlier = (turn for turn in turns[: _last_request(turns)] if turn.kind != "calls" or turn.calls)
        tokens: list[int] = []
        for kind, group in itertools.groupby(earlier, lambda turn: turn.kind):
            body: list[int] = []
            if kind == "calls":
                for call in (call for turn in group for call in turn.calls):
                    entry = dumped({"name": call.name, "arguments": call.arguments})
                    body += [self.newline, self.call, *self.text(f"\n{entry}\n"), self.call_end]
                tokens += self._message("assistant", body[1:])
            elif kind == "result":
                for turn in group:
                    body += [self.newline, self.result, *self.text(f"\n{turn.text}\n"), self.result_end]
                tokens += self._message("user", body)
            else:
                for turn in group:
                    tokens += self._message("user" if kind == "user" else "assistant", self.text(turn.text))
        return tokens + self._header("user")

    def live(self, turns: Sequence[Turn]) -> list[int]:
        """The last request and what has happened since. Only this part sees a block and the adapter.

        After it, the logit of `call` less that of `end` is the log-odds that the block's tool is next. If it
        is not, that of `need` less that of `end` is the log-odds that some other tool is.
        """
        request, *since = turns[_last_request(turns) :]
        header = [self.role_end] if self.version > 1 else [self.end, self.newline, *self._header("assistant")]
        tokens = [*self.text(request.text), *header]
        for turn in since:
            if turn.kind == "calls":
                for call in turn.calls:
                    closing = [self.role_end] if self.version > 1 else [self.call_end, self.newline]
                    tokens += [self.call, *self.text(call.name + self._arguments(call)), *closing]
            elif turn.kind == "result":
                tokens += [self.result, *self.text(turn.text), self.result_end]
            else:
                tokens += [*self.text(turn.text), self.newline]
        return tokens

    def reply(self, call: Call, more: bool) -> tuple[list[int], list[int]]:
        """The tokens that are forced, and those that the model writes. The last says if a call follows."""
        written, last = self.text(self._arguments(call)), self.newline if more else self.end
        if self.version > 1:
            return [], [*written, last]
        return [self.call, *self.text(call.name)], [*written, self.call_end, last]

    def _arguments(self, call: Call) -> str:
        return _compact(call.arguments or {}) if self.version > 1 else f" {dumped(call.arguments or {})}"

    def needed(self, description: str) -> list[int]:
        """What it writes after the live part and `need`, when the block's tool is not the right one."""
        return [*self.text(description), self.end][:MAX_NEEDED_TOKENS]


def signature(tool: Tool) -> str:
    """A line for the tool and one for each parameter, in under half the tokens of its JSON."""
    schema, lines = dict(tool["inputSchema"]), [f"{tool['name']}: {tool.get('description') or ''}"]
    required = schema.pop("required", [])
    for key, field in schema.pop("properties", {}).items():
        rest = dict(field) if isinstance(field, dict) else {}
        kind, about = (rest.pop(k) if isinstance(rest.get(k), str) else "" for k in ("type", "description"))
        facts = [
            kind,
            "" if key in required else "optional",
            *(f"{k} {_compact(v)}" for k, v in rest.items()),
        ]
        lines.append(f"{_compact(key)} ({', '.join(filter(None, facts))}){about and ': ' + about}")
    lines += [
        f"{key} {_compact(value)}" for key, value in schema.items() if key != "type" and value is not False
    ]
    return "\n" + "\n".join(lines) + "\n"


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _last_request(turns: Sequence[Turn]) -> int:
    requests = [at for at, turn in enumerate(turns) if turn.kind == "user"]
    if not requests:
        raise ValueError("the conversation has no message from the user")
    return requests[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="Granite's tokenizer.json")
    parser.add_argument("--format", type=int, choices=[1, VERSION], default=VERSION)
    args = parser.parse_args()
    dialect = Dialect(args.tokenizer, args.format)
    for number, line in enumerate(sys.stdin.buffer, 1):
        if not line.strip():
            continue
        try:
            request = json.loads(line)
            system, turns = from_messages(request["messages"])
            parts = {
                "opening": dialect.opening,
                "block": dialect.block(request["tool"]),
                "context": dialect.system(system) + dialect.history(turns),
                "live": dialect.live(turns),
            }
        except (KeyError, TypeError, ValueError) as error:
            sys.exit(f"line {number}: {error!r}")
        print(json.dumps(parts), flush=True)


if __name__ == "__main__":
    main()
