"""Gathers the owner's cases, and holds some back for the verdict."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..chat import Call, Json, Turn, calling, dumped, from_messages
from ..corpus import Case
from .product import Product, Refusal

EXAMPLE = "example"
# A longer conversation would take minutes and gigabytes in one step.
MAX_CASE_CHARS = 12_000
HELD_BACK_SHARE, MAX_HELD_BACK = 0.15, 200
FAULTS_SHOWN = 5


@dataclass(frozen=True, eq=False)
class Lesson:
    """A conversation, and the calls that answer its end."""

    tag: str
    system: str
    turns: tuple[Turn, ...]
    calls: tuple[Call, ...]
    # The case as a suite has it, which the verdict is reached on.
    entry: Json

    @property
    def case(self) -> Case:
        return Case(self.tag, self.system, (*self.turns, calling(self.calls)))

    @property
    def wording(self) -> str:
        """The user's words, without what the product ignores when it matches an example."""
        said = " ".join(turn.text for turn in self.turns if turn.kind == "user").lower()
        said = re.sub(r"\b(please|thanks|kindly|hey|the|(can|could|would) you)\b", "", said)
        return " ".join(re.findall(r"\w+", said))


def lesson(line: Json) -> Lesson:
    """From a line of `shortlist training cases`."""
    if "fault" in line:
        raise ValueError(line["fault"])
    if len(dumped(line["messages"])) > MAX_CASE_CHARS:
        raise ValueError(f"it is over the limit of {MAX_CASE_CHARS} characters")
    system, turns = from_messages(line["messages"])
    if not any(turn.kind == "user" and turn.text.strip() for turn in turns):
        raise ValueError("it has no words from the user")
    if turns[-1].kind not in ("user", "result"):
        raise ValueError("it must end with a request or a result")
    calls = tuple(Call(call["name"], call["arguments"]) for call in line["calls"])
    entry: Json = {
        key: line[key] for key in ("tag", "messages", "expect", "ordered", "verbatim") if key in line
    }
    return Lesson(line["tag"] or "case", system, tuple(turns), calls, entry)


def _lessons(lines: Iterable[Json], source: object) -> Iterator[Lesson]:
    faults = []
    for line in lines:
        try:
            yield lesson(line)
        except ValueError as error:
            faults.append(f"  {line['id']!r}: {error}")
    if faults:
        print(f"{len(faults)} cases of {source} are left out, such as:", *faults[:FAULTS_SHOWN], sep="\n")


def from_examples(product: Product) -> list[Lesson]:
    """The examples of the catalog, the side files and the corrections. They label the tool alone."""
    lines = (
        {"id": name, "tag": EXAMPLE, "messages": [{"role": "user", "content": text}]}
        | dict.fromkeys(("expect", "calls"), ({"name": name, "arguments": None},))
        for name, tool in product.tools.items()
        for text in tool["examples"]
    )
    return list(_lessons(lines, "the examples"))


def from_suite(product: Product, path: Path) -> list[Lesson]:
    if path.is_dir():
        files = [path / f"cases.{kind}" for kind in ("jsonl", "csv", "tsv")]
        if not any(file.exists() for file in files):
            raise Refusal(f"{path} has no cases.jsonl or cases.csv")
        path = next(file for file in files if file.exists())
    return list(_lessons(product.cases(path), path))


def distinct(lessons: Iterable[Lesson]) -> list[Lesson]:
    """One lesson for each conversation. An example wins against another tool, since it may be a correction."""
    kept: dict[object, Lesson] = {}
    for new in lessons:
        key = new.wording, tuple((turn.text, str(turn.calls)) for turn in new.turns if turn.kind != "user")
        old = kept.setdefault(key, new)
        if old.tag == EXAMPLE and [call.name for call in new.calls] == [old.calls[0].name]:
            kept[key] = new
    return list(kept.values())


def split(lessons: Sequence[Lesson], wanted: int | None) -> tuple[list[Lesson], list[Lesson]]:
    """The lessons to learn, and those held back.

    Lessons with the same words stay on one side, and every tool keeps at least half of its lessons. The
    order is that of a hash of the words, so most of those held back stay so when cases are added.
    """
    wanted = wanted or min(max(round(HELD_BACK_SHARE * len(lessons)), 1), MAX_HELD_BACK)
    groups: dict[bytes, list[Lesson]] = {}
    for each in lessons:
        groups.setdefault(hashlib.sha256(each.wording.encode()).digest(), []).append(each)

    def tools(some: Iterable[Lesson]) -> Counter[str | None]:
        return Counter(each.calls[0].name if each.calls else None for each in some)

    whole, held = tools(lessons), list[Lesson]()
    for _, group in sorted(groups.items()):
        if len(held) < wanted and all(2 * n <= whole[tool] for tool, n in tools(held + group).items()):
            held += group
    taken = set(held)
    return [each for each in lessons if each not in taken], held
