"""Compares adapters on catalogs that training never sees.

Retrieval offers its best three tools, and the one with the best log-odds, less a penalty for trailing
in retrieval, is called if its log-odds are above zero. Arguments are right if every token of the label
is the model's first choice. No grammar helps and no other spelling counts, so the product does better.
"""

import argparse
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from . import loop, router, suites
from .corpus import Catalog, held_out_catalogs
from .decisions import Decision, decisions
from .disguise import undisguised
from .embedder import Embedder
from .examples import Example, encoded
from .ranking import Ranker
from .router import Router

REACH = 3
# A tool that trails the best by more than this cosine is not appraised.
MAX_GAP = 0.25
# Log-odds taken off for each unit of cosine by which a tool trails.
GAP_PENALTY = 10
BATCH = 16


@dataclass(frozen=True)
class Trial:
    decision: Decision
    # How far each candidate trails in retrieval, or None for the right tool if it was not offered.
    gaps: list[float | None]


def trials(catalog: Catalog, ranker: Ranker, limit: int) -> list[Trial]:
    """The last decision of up to `limit` cases, always the same ones."""
    made = []
    for case in random.Random(0).sample(catalog.cases, min(limit, len(catalog.cases))):
        *_, decision = decisions(case)
        scores = ranker.scores(catalog, decision.query)
        best = max(scores.values())
        offered = {
            name: best - scores[name] for name in list(scores)[:REACH] if best - scores[name] <= MAX_GAP
        }
        # A later step is not what the whole request is closest to, so it pays no penalty.
        if decision.turns[-1].kind != "user":
            offered = dict.fromkeys(list(scores)[: REACH + 2], 0.0)
        right = [decision.call.name] if decision.call else []
        rivals = [name for name in offered if name not in right]
        made.append(
            Trial(decision.among(rivals, undisguised(catalog)), [offered.get(n) for n in right + rivals])
        )
    return made


def choice_error(trial: Trial, odds: list[float]) -> str | None:
    votes = {at: odds[at] - GAP_PENALTY * gap for at, gap in enumerate(trial.gaps) if gap is not None}
    winner = max(votes, key=lambda at: votes[at])
    if trial.decision.call is None:
        return "unwanted call" if odds[winner] > 0 else None
    if 0 not in votes:
        return "not retrieved"
    return "declined" if odds[winner] <= 0 else "wrong tool" if winner else None


def arguments_error(routing: Router, example: Example, states: Tensor) -> str | None:
    """Names the first token that the model would have written differently."""
    dialect, logits = routing.dialect, routing.model.logits(states)
    logits[:1, [dialect.call, dialect.need, dialect.end]] = -1e4
    for at, (token, label) in enumerate(zip(logits.argmax(1).tolist(), example.arguments)):
        if token == label:
            continue
        wrote, wanted = (dialect.tokenizer.decode([each]) for each in (token, label))
        if at == len(example.arguments) - 1:
            return "number of calls"
        if "null" in wanted + wrote:
            return "value for null" if "null" in wanted else "null for a value"
        if ("}" in wanted) != ("}" in wrote):
            return "extra argument" if "}" in wanted else "missing argument"
        return "wrong key or value"
    return None


def report(routing: Router, name: str, some: list[Trial]) -> Counter[str]:
    errors: Counter[str] = Counter()
    right_tool = right_call = 0
    for batch in (some[at : at + BATCH] for at in range(0, len(some), BATCH)):
        examples = [encoded(routing.dialect, each.decision) for each in batch]
        readings = routing.read(examples)
        states = torch.split(readings.states, [len(each.arguments) for each in examples])
        for trial, example, odds, own in zip(batch, examples, readings.odds.tolist(), states):
            choice, arguments = choice_error(trial, odds), arguments_error(routing, example, own)
            errors.update(filter(None, [choice, arguments]))
            right_tool += not choice
            right_call += not choice and not arguments
    kinds = ", ".join(f"{kind} {count}" for kind, count in errors.most_common())
    print(f"  {name}: of {len(some)}, right tool {right_tool}, right call {right_call}; {kinds}", flush=True)
    return Counter({"cases": len(some), "right tool": right_tool, "right call": right_call}) + errors


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    router.add_options(parser)
    loop.add_machine_options(parser)
    parser.add_argument("adapters", nargs="*", type=Path, help="router adapters; with none, only retrieval")
    parser.add_argument("--suite", action="append", default=[], type=Path, help="also score this bench suite")
    parser.add_argument(
        "--limit", type=int, default=130, help="the most cases from one catalog, for the router"
    )
    args = parser.parse_args(argv)
    loop.prepare(0)
    ranker = Ranker(Embedder(args.embedder, args.retriever, args.device))
    catalogs = held_out_catalogs(args.corpus) + [suites.load(folder) for folder in args.suite]
    if args.device != "cpu":
        ranker.embed_ahead(catalogs, ranker.embedder)
    print("retrieval, on opening requests that need one tool")
    for catalog in catalogs:
        wanted = [(case.turns[0].text, case.single.name) for case in catalog.cases if case.single]
        places = [list(ranker.scores(catalog, text)).index(name) for text, name in wanted]
        reached = sum(place < REACH for place in places)
        print(f"  {catalog.name}: of {len(places)}, first {places.count(0)}, in the best {REACH} {reached}")
    if not args.adapters:
        return
    routing = Router(args.model, args.tokenizer, args.cache, args.device)
    prepared = {catalog.name: trials(catalog, ranker, args.limit) for catalog in catalogs}
    for adapter in args.adapters:
        print(adapter, flush=True)
        routing.load_adapter(adapter)
        with torch.no_grad():
            total = sum((report(routing, name, some) for name, some in prepared.items()), Counter[str]())
        print("  all: " + ", ".join(f"{kind} {count}" for kind, count in total.most_common()), flush=True)


if __name__ == "__main__":
    main()
