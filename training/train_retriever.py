"""Trains the retriever's adapter to score a request's tool above the rest of its catalog."""

import argparse
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from . import loop
from .corpus import Catalog, training_catalogs
from .disguise import disguised
from .embedder import Embedder

# How many of a step's catalogs come from each folder of the corpus, on average.
GROUP_WEIGHTS = {"general": 0.62, "intents": 0.2, "terse": 0.12, "schemas": 0.06}
CATALOGS_PER_STEP = 2
REQUESTS_PER_CATALOG = 40
REMARKS_PER_CATALOG = 3
# "No tool" competes as if it had this cosine, so that a low score means that nothing fits.
NO_TOOL_SCORE = 0.25
INVERSE_TEMPERATURE = 20


def labelled_requests(catalog: Catalog) -> list[tuple[str, str | None]]:
    """Opening requests that need one tool, with its name, and those that are out of scope, with None."""
    cases = [case for case in catalog.cases if case.single or case.tag == "out-of-scope"]
    return [(case.turns[0].text, case.single.name if case.single else None) for case in cases]


def catalog_loss(embedder: Embedder, catalog: Catalog, remarks: list[str], rng: random.Random) -> Tensor:
    requests = labelled_requests(catalog)
    requests = rng.sample(requests, min(REQUESTS_PER_CATALOG, len(requests)))
    requests += [(text, None) for text in rng.sample(remarks, min(REMARKS_PER_CATALOG, len(remarks)))]
    tools = disguised(catalog, rng).tools
    scores = embedder.texts([text for text, _ in requests]) @ embedder.tools(list(tools.values())).T
    wanted = torch.tensor([[*tools, None].index(name) for _, name in requests], device=scores.device)
    return F.cross_entropy(INVERSE_TEMPERATURE * F.pad(scores, (0, 1), value=NO_TOOL_SCORE), wanted)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embedder", type=Path, required=True, help="the folder of all-MiniLM-L6-v2")
    loop.add_options(parser, steps=300, rate=5e-4)
    args = parser.parse_args(argv)
    loop.prepare(args.seed)
    embedder, corpus = Embedder(args.embedder, args.start, args.device), training_catalogs(args.corpus)
    remarks = [case.turns[0].text for each in corpus if each.group == "remarks" for case in each.cases]
    catalogs = [each for each in corpus if each.group in GROUP_WEIGHTS and labelled_requests(each)]
    groups = [each.group for each in catalogs]
    weights = [GROUP_WEIGHTS[group] / groups.count(group) for group in groups]

    def objective(_step: int, rng: random.Random) -> tuple[Tensor, dict[str, float]]:
        drawn = rng.choices(catalogs, weights, k=CATALOGS_PER_STEP)
        loss = torch.stack([catalog_loss(embedder, catalog, remarks, rng) for catalog in drawn]).mean()
        return loss, {"loss": loss.item()}

    loop.train(args, embedder.lora, objective, embedder.save)


if __name__ == "__main__":
    main()
