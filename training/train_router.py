"""Trains the router's adapter to say whether a tool is called next, and to write its arguments."""

import argparse
import random
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import loop, router
from .chat import dumped
from .corpus import training_catalogs
from .decisions import Decision
from .embedder import Embedder
from .mix import Mix
from .ranking import Ranker
from .router import Reading, Router

# The weight of choosing a tool or none, against 1 for each token of the arguments.
CHOICE_WEIGHT = 3
# A wrong tool's own odds count for less when the right one is there to beat it.
RIVAL_WEIGHT = 0.6
# A row whose gradient is smaller than that of an appraisal this far off may skip the backward pass.
SMALL_ERROR = 0.12
# The softmax over arguments takes the commonest tokens, every number, a sample of the rest and those in the batch.
COMMON_TOKENS, SAMPLED_TOKENS = 6000, 1500


def choice_loss(decision: Decision, odds: Tensor) -> Tensor:
    """Half for each appraisal on its own, and half for the contest between them and "no call"."""
    odds = odds + decision.lift
    if decision.call:
        alone = F.softplus(-odds[0]) + RIVAL_WEIGHT * F.softplus(odds[1:]).sum()
    else:
        alone = F.softplus(odds).sum()
    contest = -F.pad(odds, (0, 1)).log_softmax(0)[0 if decision.call else -1]
    return (alone + contest) / 2


def arguments_loss(
    routing: Router, batch: Sequence[Decision], readings: Sequence[Reading], rng: random.Random
) -> Tensor:
    dialect, model = routing.dialect, routing.model
    targets = [token for reading in readings for token in reading.written]
    size = len(model.embeddings)
    tokens = {*range(min(COMMON_TOKENS, size)), *rng.choices(range(size), k=SAMPLED_TOKENS), *targets}
    tokens |= {dialect.call, dialect.call_end, dialect.end, *dialect.numbers}
    for decision, reading in zip(batch, readings):
        if reading.written:
            tokens.update(dialect.text(dumped([decision.candidates[0], [t.text for t in decision.turns]])))
    vocabulary = torch.tensor(sorted(tokens), device=model.device)
    logits = model.logits(torch.cat([reading.states for reading in readings]), vocabulary)
    wanted = torch.searchsorted(vocabulary, torch.tensor(targets, dtype=torch.long, device=model.device))
    return F.cross_entropy(logits, wanted, reduction="sum")


def thinned(gradient: Tensor, floor: float, rng: random.Random) -> Tensor:
    """Drops a small gradient, or scales it up to `floor`, so that its expected value is unchanged."""
    chance = float(gradient.square().sum().sqrt()) / floor
    if chance >= 1:
        return gradient
    return gradient / chance if rng.random() < chance else torch.zeros_like(gradient)


def train(
    args: argparse.Namespace, routing: Router, draw: Callable[[int, random.Random], list[Decision]]
) -> None:
    """Trains the adapter of `routing` on the batch that `draw` gives for each step."""
    floor = SMALL_ERROR * CHOICE_WEIGHT * float(routing.calling.square().sum().sqrt()) / args.batch

    def objective(step: int, rng: random.Random) -> tuple[Tensor, dict[str, float]]:
        batch, computed = draw(step, rng), routing.parts.computed_tokens
        gaps = [rng.randrange(2000) if rng.random() < 0.3 else 0 for _ in batch]
        readings = routing.read(batch, gaps, lambda gradient: thinned(gradient, floor, rng))
        choice = torch.stack([choice_loss(each, read.odds) for each, read in zip(batch, readings)]).mean()
        arguments = arguments_loss(routing, batch, readings, rng) / len(batch)
        figures = {"choice": choice.item(), "arguments": arguments.item()}
        figures["tokens of new parts"] = routing.parts.computed_tokens - computed
        return CHOICE_WEIGHT * choice + arguments, figures

    loop.train(args, routing.model.lora, objective, routing.model.save_adapter)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    router.add_options(parser)
    loop.add_options(parser, steps=1500, rate=2.5e-4)
    parser.add_argument("--batch", type=int, default=16, help="decisions in a step")
    args = parser.parse_args(argv)
    loop.prepare(args.seed)
    ranker = Ranker(Embedder(args.embedder, args.retriever, args.device))
    mix = Mix(training_catalogs(args.corpus), ranker, args.seed)
    routing = Router(args.model, args.tokenizer, args.cache, args.device)
    if args.start:
        routing.model.load_adapter(args.start)
    train(args, routing, lambda step, rng: mix.batch(step, args.batch, rng))


if __name__ == "__main__":
    main()
