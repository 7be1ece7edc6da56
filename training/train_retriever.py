"""Trains the retriever's adapter to score a request's tools above the rest of their catalog, and of others."""

import argparse
import random
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from . import loop
from .corpus import Catalog, training_catalogs
from .decisions import exchanges
from .disguise import disguised
from .embedder import Embedder, passages

# How many of a step's catalogs come from each folder of the corpus, on average.
GROUP_WEIGHTS = {
    "general": 0.38,
    "directories": 0.14,
    "terse": 0.13,
    "schemas": 0.13,
    "conversations": 0.1,
    "caution": 0.07,
    "intents": 0.05,
}
REQUESTS_PER_CATALOG = 40
REMARKS_PER_CATALOG = 3
# "No tool" competes as if it had this cosine, so that a low score means that nothing fits.
NO_TOOL_SCORE = 0.25
INVERSE_TEMPERATURE = 20
# A tool of another catalog that is this near to a wanted one may do the same job, and is no rival.
SAME_JOB = 0.7
# The weight and the length of earlier turns beside the request, about as in src/retrieval.
CONTEXT_WEIGHT, CONTEXT_CHARS = 0.7, 400


@dataclass(frozen=True)
class Request:
    text: str
    # The other turns, without results. Empty for a request that opens a conversation.
    context: str
    tools: tuple[str, ...]


@dataclass(frozen=True)
class Batch:
    # Two for each tool, and the catalog that each tool is from.
    passages: list[str]
    homes: list[int]
    requests: list[Request]
    # For each request, its catalog and the places of its tools.
    asked_of: list[int]
    wanted: list[list[int]]


def labelled_requests(catalog: Catalog) -> list[Request]:
    """Every request that needs tools, and those that are out of scope."""
    requests = []
    for case in catalog.cases:
        for turns, calls in exchanges(case):
            if calls or case.tag == "out-of-scope":
                last = [turn for turn in turns if turn.kind == "user"][-1]
                said = [turn.text for turn in turns if turn.kind in ("user", "reply") and turn is not last]
                tools = tuple(dict.fromkeys(call.name for call in calls))
                requests.append(Request(last.text, " ".join(said)[-CONTEXT_CHARS:], tools))
    return requests


def batch_of(drawn: dict[Catalog, list[Request]], remarks: list[str], rng: random.Random) -> Batch:
    batch = Batch([], [], [], [], [])
    for home, (catalog, requests) in enumerate(drawn.items()):
        requests = rng.sample(requests, min(REQUESTS_PER_CATALOG, len(requests)))
        requests += [Request(t, "", ()) for t in rng.sample(remarks, min(REMARKS_PER_CATALOG, len(remarks)))]
        tools = disguised(catalog, rng).tools
        places = {name: len(batch.homes) + at for at, name in enumerate(tools)}
        batch.passages.extend(text for tool in tools.values() for text in passages(tool))
        batch.homes.extend([home] * len(tools))
        batch.requests.extend(requests)
        batch.asked_of.extend([home] * len(requests))
        batch.wanted.extend([places[name] for name in request.tools] for request in requests)
    return batch


def batch_loss(embedder: Embedder, batch: Batch) -> Tensor:
    """Each wanted tool competes with "no tool" and with every tool that is not wanted."""
    tools, device = embedder.paired(batch.passages), embedder.device
    queries = embedder.texts([each.text for each in batch.requests])
    if later := [at for at, each in enumerate(batch.requests) if each.context]:
        contexts, rows = embedder.texts([batch.requests[at].context for at in later]), torch.tensor(later)
        queries = queries.index_put(
            (rows,), (queries[rows] + CONTEXT_WEIGHT * contexts) / (1 + CONTEXT_WEIGHT)
        )
    wanted = torch.zeros(len(queries), len(tools) + 1, dtype=torch.bool)
    pairs = [(at, place) for at, places in enumerate(batch.wanted) for place in places or [len(tools)]]
    wanted[tuple(torch.tensor(pairs).T)] = True
    foreign = F.pad(torch.tensor(batch.asked_of)[:, None] != torch.tensor(batch.homes), (0, 1)).to(device)
    wanted = wanted.to(device)
    # What is out of one catalog's scope may well be in another's.
    alike = F.pad((tools @ tools.T > SAME_JOB).float(), (0, 1, 0, 1), value=1)
    spared = wanted | (foreign & (wanted.float() @ alike > 0))
    logits = INVERSE_TEMPERATURE * F.pad(queries @ tools.T, (0, 1), value=NO_TOOL_SCORE)
    rivals = logits.masked_fill(spared, -1e4).logsumexp(1, keepdim=True)
    return ((F.softplus(rivals - logits) * wanted).sum(1) / wanted.sum(1)).mean()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embedder", type=Path, required=True, help="the folder of all-MiniLM-L6-v2")
    parser.add_argument("--catalogs", type=int, help="catalogs in a step: 3 on a CPU, 32 on a GPU")
    loop.add_options(parser, steps=300, rate=5e-4)
    args = parser.parse_args(argv)
    loop.prepare(args.seed)
    embedder, corpus = Embedder(args.embedder, args.start, args.device), training_catalogs(args.corpus)
    remarks = [case.turns[0].text for each in corpus if each.group == "remarks" for case in each.cases]
    requests = {each: labelled_requests(each) for each in corpus if each.group in GROUP_WEIGHTS}
    catalogs = [each for each in requests if requests[each]]
    groups = [each.group for each in catalogs]
    weights = [GROUP_WEIGHTS[group] / groups.count(group) for group in groups]

    def draw(step: int) -> Batch:
        rng = random.Random(f"{args.seed} batch {step}")
        drawn = rng.choices(catalogs, weights, k=args.catalogs or (3 if args.device == "cpu" else 32))
        return batch_of({catalog: requests[catalog] for catalog in drawn}, remarks, rng)

    batches = loop.made_ahead(draw, loop.workers(args.device))

    def objective(step: int, _rng: random.Random) -> tuple[Tensor, dict[str, float]]:
        loss = batch_loss(embedder, batches(step))
        return loss, {"loss": loss.item()}

    loop.train(args, embedder.lora, objective, embedder.save)


if __name__ == "__main__":
    main()
