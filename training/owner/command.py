"""`scripts/train`: gathers cases, trains on most of them, and judges the result on the rest."""

import argparse
import contextlib
import fcntl
import hashlib
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from ..chat import Json, dumped
from ..corpus import CorpusError
from . import cases, teacher
from .cases import Lesson
from .options import parse
from .product import Product, Refusal, write_lines, write_text
from .result import RETRIEVER, ROUTER, publish
from .verdict import verdict

NEEDED = """\
training needs example requests, and two or more for some tool, so that one can be held back. Give any of:
  --examples FILE   a few requests for each tool; those in the catalog and stored corrections count too
  --suite PATH      labelled cases, such as those that `shortlist log --suite DIR` makes from real traffic
  --teacher URL     an OpenAI-compatible server, whose model writes cases"""
PROGRESS_CASES = 20


def gather(product: Product, options: argparse.Namespace) -> list[Lesson]:
    taught = options.out / "teacher.jsonl"
    # The owner's own files come first, so that a fault in one shows before the teacher has run for an hour.
    lessons = cases.from_examples(product)
    lessons += [lesson for path in options.suite for lesson in cases.from_suite(product, path)]
    if options.teacher:
        teacher.teach(product, options, taught)
    if taught.exists() and taught.read_bytes().strip():
        lessons += cases.from_suite(product, taught)
    return cases.distinct(lessons)


def run_folder(work: Path, inputs: object) -> Path:
    """The folder of the checkpoints for these inputs. Those of other inputs are removed."""
    folder = work / f"run-{hashlib.sha256(dumped(inputs).encode()).hexdigest()[:16]}"
    for other in work.glob("run-*"):
        if other != folder:
            print("the tools, cases or options have changed since the last run, so training starts anew")
            shutil.rmtree(other)
    return folder


def answers(product: Product, learnt: Sequence[Lesson], held: Path, adapter: Path | None) -> list[Json]:
    """The product's answers. It has the examples that were learnt, as it will when it serves."""
    examples: dict[str, list[str]] = {}
    known = {each.wording for each in learnt}
    for each in cases.from_examples(product):
        if each.wording in known:
            examples.setdefault(each.calls[0].name, []).append(each.turns[0].text)
    print(f"answering the cases that were held back, with the {'new' if adapter else 'shipped'} adapters")
    made = []
    for answer in product.judge(product.catalog("judged-tools.json", examples), held, adapter):
        made.append(answer)
        if len(made) % PROGRESS_CASES == 0:
            print(f"{len(made)} answered")
    return made


def train(options: argparse.Namespace, work: Path) -> str:
    sources = ("tools", "mcp", "examples", "overlay")
    flags = [f"--{flag}={value}" for flag in sources for value in getattr(options, flag)]
    product = Product(flags + ([f"--config={options.config}"] if options.config else []), work)
    learnt, held = cases.split(gather(product, options), options.hold_back)
    if not held:
        raise Refusal(NEEDED)
    untaught = product.tools.keys() - {call.name for each in learnt for call in each.calls}
    print(f"{len(learnt)} cases to learn and {len(held)} held back, for {len(product.tools)} tools")
    if untaught:
        print(f"{len(untaught)} tools have no case, such as {', '.join(sorted(untaught)[:5])}")

    export, entries = product.export, [[each.entry for each in some] for some in (learnt, held)]
    starts = Path(export["model"]["start"]), Path(export["embedder"]["start"])
    shipped = [hashlib.sha256(path.read_bytes()).hexdigest() for path in starts]
    folder = run_folder(work, [export["tools"], shipped, entries, options.seed, str(options.corpus)])
    held_file = write_lines(folder / "held-back.jsonl", entries[1])

    # PyTorch takes seconds to load, and nothing above needs it.
    from . import stages

    stages.train(product, learnt, options, folder)
    trained = folder / ROUTER, folder / RETRIEVER
    if not (folder / "before.jsonl").exists():
        write_lines(folder / "before.jsonl", answers(product, learnt, held_file, None))
    before = [json.loads(line) for line in (folder / "before.jsonl").read_bytes().splitlines()]
    result = publish(folder / "result", export, *trained)
    after = answers(product, learnt, held_file, result)
    write_lines(folder / "after.jsonl", after)
    text = verdict(before, after, sum(not each.calls for each in held))
    publish(options.out, export, *trained, catalog=export["catalog"])
    write_text(options.out / "verdict.txt", text + "\n")
    return text


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    work = options.out.absolute() / "work"
    # The verdict goes to stdout, and all that the trainers print is progress.
    try:
        work.mkdir(parents=True, exist_ok=True)
        with (work / "lock").open("w") as lock, contextlib.redirect_stdout(sys.stderr):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(f"another run is training into {options.out}") from None
            text = train(options, work)
    except (CorpusError, OSError, Refusal, UnicodeError) as error:
        sys.exit(f"shortlist: {error}")
    except KeyboardInterrupt:
        print("shortlist: stopped; the same command resumes", file=sys.stderr)
        sys.exit(130)
    print(f"`--adapter {options.out}` loads the result. Read its verdict first:", file=sys.stderr, flush=True)
    print(text)
