"""Trains the retriever on the owner's requests, with a little of the corpus in every step."""

import argparse
import math
import random
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import loop
from ..corpus import Catalog
from ..embedder import Embedder
from ..train_retriever import (
    GROUP_WEIGHTS,
    INVERSE_TEMPERATURE,
    NO_TOOL_SCORE,
    batch_loss,
    batch_of,
    labelled_requests,
)
from .cases import Lesson

RATE = 5e-4
REQUESTS_PER_STEP, REMARKS_PER_STEP = 48, 2
EPOCHS, MIN_STEPS = 10, 60
# Embedding every tool would be most of a step. So a step embeds a few, with their gradients, and takes the
# others' vectors from earlier steps. In a large catalog it renews more, so that none is older than this.
TOOLS_PER_STEP, MAX_AGE_STEPS = 8, 10
CORPUS_TOOLS, CORPUS_CASES, CORPUS_WEIGHT = 4, 10, 0.3


def labelled(lessons: Sequence[Lesson]) -> list[tuple[str, list[str]]]:
    """Opening requests with their tools. A prohibition is about its tool too, so only small talk has none."""
    openings = (
        each for each in lessons if len(each.turns) == 1 and (each.calls or each.tag == "out-of-scope")
    )
    return [(each.turns[0].text, [call.name for call in each.calls]) for each in openings]


def default_steps(lessons: Sequence[Lesson]) -> int:
    return max(MIN_STEPS, EPOCHS * len(labelled(lessons)) // REQUESTS_PER_STEP)


def _part_of(catalog: Catalog, rng: random.Random) -> Catalog:
    """A few of a catalog's tools, with some of their cases."""
    cases = [replace(case, turns=case.turns[:2]) for case in catalog.cases if case.single]
    names = list(dict.fromkeys(case.single.name for case in cases if case.single))
    tools = {name: catalog.tools[name] for name in rng.sample(names, min(CORPUS_TOOLS, len(names)))}
    cases = [case for case in cases if case.single and case.single.name in tools]
    return replace(catalog, tools=tools, cases=rng.sample(cases, min(CORPUS_CASES, len(cases))))


def train(
    run: argparse.Namespace,
    embedder: Embedder,
    passages: dict[str, list[str]],
    lessons: Sequence[Lesson],
    corpus: Sequence[Catalog],
) -> None:
    """`passages` holds the texts whose mean vector stands for each tool."""
    requests, names = labelled(lessons), list(passages)
    remarks = [case.turns[0].text for each in corpus if each.group == "remarks" for case in each.cases]
    replayed = [c for c in corpus if c.group in GROUP_WEIGHTS and any(case.single for case in c.cases)]
    places = {name: at for at, name in enumerate(names)}
    order = random.Random(run.seed).sample(range(len(names)), len(names))
    renewed = min(max(TOOLS_PER_STEP, math.ceil(len(names) / MAX_AGE_STEPS)), len(names))
    # Made in the first step, which is after a checkpoint's weights have been loaded.
    vectors: Tensor | None = None

    def embedded(tools: Sequence[int]) -> Tensor:
        texts = [passages[names[at]] for at in tools]
        parts = torch.split(embedder.texts([text for each in texts for text in each]), list(map(len, texts)))
        return F.normalize(torch.stack([part.sum(0) for part in parts]))

    def objective(step: int, rng: random.Random) -> tuple[Tensor, dict[str, float]]:
        nonlocal vectors
        turn = [order[(step * renewed + at) % len(order)] for at in range(renewed)]
        learning, resting = turn[:TOOLS_PER_STEP], turn[TOOLS_PER_STEP:]
        with torch.no_grad():
            vectors = embedded(range(len(names))) if vectors is None else vectors.detach()
            if resting:
                vectors[resting] = embedded(resting)
        vectors = vectors.index_copy(0, torch.tensor(learning, device=vectors.device), embedded(learning))
        drawn = rng.sample(requests, min(REQUESTS_PER_STEP, len(requests)))
        drawn += [(text, []) for text in rng.sample(remarks, min(REMARKS_PER_STEP, len(remarks)))]
        scores = F.pad(embedder.texts([text for text, _ in drawn]) @ vectors.T, (0, 1), value=NO_TOOL_SCORE)
        wanted = torch.zeros_like(scores)
        for row, (_, tools) in enumerate(drawn):
            wanted[row, [places[name] for name in tools] or [-1]] = 1
        own = F.cross_entropy(INVERSE_TEMPERATURE * scores, F.normalize(wanted, p=1))
        part = _part_of(rng.choice(replayed), rng)
        other = batch_loss(embedder, batch_of({part: labelled_requests(part)}, [], rng))
        return own + CORPUS_WEIGHT * other, {"loss": own.item(), "on the corpus": other.item()}

    loop.train(run, embedder.lora, objective, embedder.save)
