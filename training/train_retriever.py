"""Trains the retriever's adapter to score a request's tools above the rest of their catalog, and of others."""

import argparse
import random
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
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
    "general": 0.31,
    "inventories": 0.03,
    "directories": 0.22,
    "terse": 0.13,
    "schemas": 0.11,
    "conversations": 0.08,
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
# Hard negatives are mined among this many tools of earlier steps, each from a request's nearest few.
REMEMBERED_TOOLS, NEAREST = 6000, 6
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
    homes: list[str]
    requests: list[Request]
    # For each request, its catalog and the places of its tools.
    asked_of: list[str]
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
    for catalog, requests in drawn.items():
        requests = rng.sample(requests, min(REQUESTS_PER_CATALOG, len(requests)))
        requests += [Request(t, "", ()) for t in rng.sample(remarks, min(REMARKS_PER_CATALOG, len(remarks)))]
        tools = disguised(catalog, rng).tools
        places = {name: len(batch.homes) + at for at, name in enumerate(tools)}
        batch.passages.extend(text for tool in tools.values() for text in passages(tool))
        batch.homes.extend([catalog.name] * len(tools))
        batch.requests.extend(requests)
        batch.asked_of.extend([catalog.name] * len(requests))
        batch.wanted.extend([places[name] for name in request.tools] for request in requests)
    return batch


class Miner:
    """Finds tools of other catalogs that requests are drawn to. Their old vectors serve only to find them."""

    def __init__(self) -> None:
        self.tools: deque[tuple[str, list[str], Tensor]] = deque(maxlen=REMEMBERED_TOOLS)

    def passages(self, batch: Batch, queries: Tensor, tools: Tensor) -> list[str]:
        """Those of one tool for about every second tool of the batch, which it then remembers."""
        others = [each for each in self.tools if each[0] not in batch.asked_of]
        self.tools.extend(
            (h, batch.passages[2 * at : 2 * at + 2], tools[at]) for at, h in enumerate(batch.homes)
        )
        asking = [at for at, places in enumerate(batch.wanted) if places]
        if len(others) < NEAREST or not asking:
            return []
        vectors, rng = torch.stack([vector for *_, vector in others]), random.Random(batch.passages[0])
        asking = rng.sample(asking, min(len(asking), len(tools) // 2))
        same_job = tools[[batch.wanted[at][0] for at in asking]] @ vectors.T > SAME_JOB
        nearest = (queries[asking] @ vectors.T).masked_fill(same_job, -1).topk(NEAREST).indices.tolist()
        return [text for at in sorted({rng.choice(row) for row in nearest}) for text in others[at][1]]


def batch_loss(embedder: Embedder, batch: Batch, miner: Miner | None = None) -> Tensor:
    """Each wanted tool competes with "no tool" and with every tool that is not wanted."""
    tools, device = embedder.paired(batch.passages), embedder.device
    queries = embedder.texts([each.text for each in batch.requests])
    if later := [at for at, each in enumerate(batch.requests) if each.context]:
        contexts, rows = embedder.texts([batch.requests[at].context for at in later]), torch.tensor(later)
        queries = queries.index_put(
            (rows,), (queries[rows] + CONTEXT_WEIGHT * contexts) / (1 + CONTEXT_WEIGHT)
        )
    if mined := miner.passages(batch, queries.detach(), tools.detach()) if miner else []:
        tools = torch.cat([tools, embedder.paired(mined)])
    wanted = torch.zeros(len(queries), len(tools) + 1, dtype=torch.bool)
    pairs = [(at, place) for at, places in enumerate(batch.wanted) for place in places or [len(tools)]]
    wanted[tuple(torch.tensor(pairs).T)] = True
    homes = np.array([*batch.homes, *[""] * (len(mined) // 2)])
    foreign = F.pad(torch.from_numpy(np.array(batch.asked_of)[:, None] != homes), (0, 1)).to(device)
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

    batches, miner = loop.made_ahead(draw, loop.workers(args.device)), Miner()

    def objective(step: int, _rng: random.Random) -> tuple[Tensor, dict[str, float]]:
        loss = batch_loss(embedder, batches(step), miner)
        return loss, {"loss": loss.item()}

    loop.train(args, embedder.lora, objective, embedder.save)


if __name__ == "__main__":
    main()
