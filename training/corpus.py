"""Reads the corpus: one catalog of tools to a file, with its cases. As a command, it checks files."""

import argparse
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from .chat import Call, Tool, Turn
from .notation import parse_tool, parse_turns

CORPUS = Path(__file__).parent / "corpus"
TAGS = {
    "d": "direct",
    "p": "paraphrased",
    "c": "confusable",
    "m": "several",
    "f": "follow-up",
    "r": "after-result",
    "n": "no-call",
    "o": "out-of-scope",
    "q": "missing-value",
    "t": "terse",
    "x": "not-english",
}


class CorpusError(ValueError):
    """Every bad line of a file, each with its place and its fault."""


@dataclass(frozen=True)
class Case:
    tag: str
    system: str
    turns: tuple[Turn, ...]

    @property
    def single(self) -> Call | None:
        """The call, if the case opens with a request that one call answers."""
        calls = self.turns[1].calls
        return calls[0] if len(calls) == 1 else None


@dataclass(frozen=True, eq=False)
class Catalog:
    name: str
    # The file's folder in the corpus, which sets how often its cases are drawn.
    group: str
    tools: dict[str, Tool]
    cases: list[Case]


def read(path: Path) -> Catalog:
    tools: dict[str, Tool] = {}
    cases, faults, system = [], [], ""
    for number, line in enumerate(path.read_text("utf-8").splitlines(), 1):
        tag, _, text = line.strip().partition(" ")
        try:
            if tag == "T":
                tool = parse_tool(text)
                tools[tool["name"]] = tool
            elif tag == "S":
                system = text.replace("\\n", "\n")
            elif tag in TAGS:
                cases.append(Case(TAGS[tag], system, parse_turns(text, tools)))
            elif tag and not tag.startswith("#"):
                raise ValueError(f"unknown tag {tag!r}; use T, S or one of {', '.join(TAGS)}")
        except ValueError as error:
            faults.append(f"{path}:{number}: {error}")
    if faults:
        raise CorpusError("\n".join(faults))
    return Catalog(path.stem, path.parent.name, tools, cases)


def training_catalogs(corpus: Path = CORPUS) -> list[Catalog]:
    """Every catalog but those in the folder `held-out`."""
    paths = [path for path in sorted(corpus.glob("*/*.txt")) if path.parent.name != "held-out"]
    if not paths:
        raise CorpusError(f"{corpus} has no catalogs; they are read from FOLDER/NAME.txt")
    return [read(path) for path in paths]


def held_out_catalogs(corpus: Path = CORPUS) -> list[Catalog]:
    return [read(path) for path in sorted(corpus.glob("held-out/*.txt"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="the whole corpus if none is given")
    failed = False
    for path in parser.parse_args().files or sorted(CORPUS.glob("*/*.txt")):
        try:
            catalog = read(path)
        except (CorpusError, OSError) as error:
            print(error, file=sys.stderr)
            failed = True
            continue
        tags = ", ".join(f"{count} {tag}" for tag, count in Counter(c.tag for c in catalog.cases).items())
        print(f"{catalog.group}/{catalog.name}: {len(catalog.tools)} tools; {tags}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
