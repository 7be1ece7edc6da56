"""Runs the shortlist binary, which reads the owner's files, ranks tools and answers cases for the trainer."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..chat import Json, dumped
from ..files import replacing

# The product appraises at most this many tools for a later step. As in src/callers/local/choice.rs.
MAX_OFFERED = 6
# Only these of the owner's variables reach the runs that measure: they change speed, and no answer.
SPEED_SETTINGS = ("SHORTLIST_THREADS", "SHORTLIST_DEVICE", "SHORTLIST_PREFIX_DISK")

# The best tools for a conversation with their scores, best first.
Search = Callable[[list[Json]], dict[str, float]]


class Refusal(Exception):
    """Why training cannot go on, in words for the owner."""


def write_text(path: Path, text: str) -> Path:
    with replacing(path) as partial:
        partial.write_text(text, "utf-8")
    return path


def write_lines(path: Path, lines: Sequence[Json]) -> Path:
    return write_text(path, "".join(dumped(line) + "\n" for line in lines))


class Product:
    """The owner's tools as the product has them. After the export it runs with default settings."""

    def __init__(self, flags: Sequence[str], work: Path) -> None:
        self.binary, self.work, self.env = os.environ["SHORTLIST_BIN"], work, dict(os.environ)
        [self.export] = self._lines("training", "export", work / "shipped", *flags)
        # By the name that the model sees, which is unique.
        self.tools: dict[str, Json] = {tool["shown"]["name"]: tool for tool in self.export["tools"]}
        self.bare = self.catalog("tools.json", {})
        # Without the owner's config and corrections, so that no case that is held back is given away.
        self.env = {
            k: v for k, v in self.env.items() if not k.startswith("SHORTLIST_") or k in SPEED_SETTINGS
        }
        self.env |= {"XDG_CONFIG_HOME": str(work), "XDG_STATE_HOME": str(work)}
        self.env["SHORTLIST_MODEL"] = self.export["model"]["name"]

    def catalog(self, file: str, examples: dict[str, list[str]]) -> Path:
        """Writes a file of the tools, with these examples only."""
        tools = [tool["definition"] | {"examples": examples.get(n, [])} for n, tool in self.tools.items()]
        return write_text(self.work / file, dumped(tools))

    def cases(self, file: Path) -> list[Json]:
        """Each case of a suite's file, with the `calls` to learn or with its `fault`."""
        return list(self._lines("training", "cases", "--tools", self.bare, "--", file))

    def judge(self, tools: Path, cases: Path, adapter: Path | None) -> Iterator[Json]:
        """For each case in turn, whether it was answered `right`, and the `unexpected` calls."""
        flags = ["--adapter", str(adapter)] if adapter else []
        return self._lines(
            "training", "judge", cases, "--tools", tools, "--budget", self.export["budget"], *flags
        )

    @contextmanager
    def searching(self, adapter: Path) -> Iterator[Search]:
        """Retrieval with `adapter` and without examples, which would give their own requests away."""
        definitions = {name: tool["definition"] for name, tool in self.tools.items()}
        names = {(tool["name"], tool["server"]): name for name, tool in definitions.items()}
        flags = ["--json", "-k", MAX_OFFERED, "--tools", self.bare, "--adapter", adapter]
        with self._started("search", *flags) as process:

            def search(messages: list[Json]) -> dict[str, float]:
                assert process.stdin and process.stdout
                print(dumped({"messages": messages}), file=process.stdin, flush=True)
                found = json.loads(process.stdout.readline() or "{}")
                if "tools" not in found:
                    raise Refusal(f"`shortlist search` failed: {found.get('error', 'see above')}")
                return {names[tool["name"], tool.get("server")]: tool["score"] for tool in found["tools"]}

            yield search

    @contextmanager
    def _started(self, *arguments: object) -> Iterator["subprocess.Popen[str]"]:
        command, pipe = [self.binary, *map(str, arguments)], subprocess.PIPE
        with subprocess.Popen(command, env=self.env, stdin=pipe, stdout=pipe, encoding="utf-8") as process:
            try:
                yield process
            finally:
                process.terminate()

    def _lines(self, *arguments: object) -> Iterator[Json]:
        with self._started(*arguments) as process:
            yield from map(json.loads, process.stdout or ())
            if process.wait():
                raise Refusal("cannot go on, for the reason above")
