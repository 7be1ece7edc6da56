"""Trains the router's adapter to say whether a tool is called next, and to write its arguments."""

import argparse
import random
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import loop, router
from .corpus import training_catalogs
from .decisions import Decision
from .embedder import Embedder
from .examples import Example, encoded
from .mix import Mix
from .ranking import Ranker
from .router import Readings, Router

# The weight of choosing a tool or none, against 1 for each token of the arguments.
CHOICE_WEIGHT = 3
# A wrong tool's own odds count for less when the right one is there to beat it.
RIVAL_WEIGHT = 0.6
# The weights of saying that another tool is needed, and of each token that describes it.
NEED_WEIGHT, DESCRIPTION_WEIGHT = 0.3, 0.15
# On a CPU, a row whose gradient is smaller than that of an appraisal this far off may skip the backward pass.
SMALL_ERROR = 0.12
# There the softmax takes only the commonest tokens, every number, a sample of the rest and those in the batch.
COMMON_TOKENS, SAMPLED_TOKENS = 6000, 1500


def choice_losses(batch: Sequence[Example], readings: Readings) -> tuple[Tensor, Tensor]:
    """The losses of the appraisals, and of saying beside each wrong tool whether another is needed.

    Half of the first is for each appraisal on its own, and half for the contest between them and "no call".
    """
    present, device = readings.present, readings.odds.device
    calls = torch.tensor([each.decision.call is not None for each in batch], device=device)[:, None]
    lifts = torch.tensor([each.decision.lift for each in batch], device=device)[:, None]
    odds = (readings.odds + lifts).masked_fill(~present, -1e4)
    right = calls & (torch.arange(odds.shape[1], device=device) == 0)
    alone = torch.where(right, F.softplus(-odds), torch.where(calls, RIVAL_WEIGHT, 1.0) * F.softplus(odds))
    contest = F.cross_entropy(F.pad(odds, (0, 1)), torch.cat([right, ~calls], 1).float())
    need = F.softplus(torch.where(calls, -readings.needs, readings.needs)) * (present & ~right)
    return (alone.sum(1).mean() + contest) / 2, need.sum(1).mean()


def writing_losses(
    routing: Router, batch: Sequence[Example], readings: Readings, rng: random.Random
) -> tuple[Tensor, Tensor]:
    """The losses of the arguments, and of the descriptions of tools that are needed."""
    dialect, model = routing.dialect, routing.model
    rows = [(forced, written) for each in batch for forced, written in zip(each.forced, each.written)]
    marked = [
        (t, forced == (dialect.need,), not forced and not at)
        for forced, row in rows
        for at, t in enumerate(row)
    ]
    targets, describes, is_appraisal = torch.tensor(marked, dtype=torch.long).view(-1, 3).to(model.device).T
    vocabulary = torch.arange(len(model.embeddings), device=model.device)
    if model.device == "cpu":
        tokens = {*range(COMMON_TOKENS), *rng.choices(range(len(vocabulary)), k=SAMPLED_TOKENS)}
        tokens |= {dialect.call, dialect.need, dialect.end, *dialect.numbers, *targets.tolist()}
        tokens.update(
            t for each in batch if each.arguments for t in each.blocks[0] + each.history + each.live
        )
        vocabulary = torch.tensor(sorted(tokens))
    # The arguments start where the appraisal is read, and must not pull on its three tokens.
    appraising = torch.isin(vocabulary, vocabulary.new_tensor([dialect.call, dialect.need, dialect.end]))
    logits = model.logits(readings.states, vocabulary).masked_fill(
        is_appraisal.bool()[:, None] & appraising, -1e4
    )
    losses = F.cross_entropy(logits, torch.searchsorted(vocabulary, targets.contiguous()), reduction="none")
    return (losses * (1 - describes)).sum() / len(batch), (losses * describes).sum() / len(batch)


def thinned(gradient: Tensor, floor: float, rng: random.Random) -> Tensor:
    """Drops a small gradient, or scales it up to `floor`, so that its expected value is unchanged."""
    chance = float(gradient.square().sum().sqrt()) / floor
    if chance >= 1:
        return gradient
    return gradient / chance if rng.random() < chance else torch.zeros_like(gradient)


def train(
    args: argparse.Namespace,
    routing: Router,
    draw: Callable[[int, random.Random], list[Decision]],
    workers: int = 0,
) -> None:
    """Trains the adapter of `routing` on the batch that `draw` gives for each step, in `workers` processes."""
    floor = SMALL_ERROR * CHOICE_WEIGHT * float(routing.calling.square().sum().sqrt()) / args.batch

    def examples(step: int) -> list[Example]:
        rng = random.Random(f"{args.seed} batch {step}")
        gaps = iter(lambda: rng.randrange(2000) if rng.random() < 0.3 else 0, None)
        return [encoded(routing.dialect, decision, gap) for decision, gap in zip(draw(step, rng), gaps)]

    batches = loop.made_ahead(examples, workers)

    def objective(step: int, rng: random.Random) -> tuple[Tensor, dict[str, float]]:
        batch, computed = batches(step), routing.parts.computed_tokens
        thin = (lambda gradient: thinned(gradient, floor, rng)) if args.device == "cpu" else None
        readings = routing.read(batch, thin)
        choice, need = choice_losses(batch, readings)
        arguments, description = writing_losses(routing, batch, readings, rng)
        losses = {"choice": choice, "arguments": arguments, "need": need, "description": description}
        figures = {name: loss.item() for name, loss in losses.items()}
        figures["tokens of new parts"] = routing.parts.computed_tokens - computed
        describing = (
            NEED_WEIGHT * need + DESCRIPTION_WEIGHT * description if routing.dialect.version > 1 else 0
        )
        return CHOICE_WEIGHT * choice + arguments + describing, figures

    loop.train(args, routing.model.lora, objective, routing.save_adapter)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    router.add_options(parser)
    loop.add_options(parser, steps=3000, rate=4e-4)
    parser.add_argument("--batch", type=int, help="decisions in a step: 16 on a CPU, 128 on a GPU")
    parser.add_argument(
        "--format", type=int, choices=[1, 2], help="the prompt's version: that of --start, or 2"
    )
    args = parser.parse_args(argv)
    loop.prepare(args.seed)
    on_cpu, catalogs = args.device == "cpu", training_catalogs(args.corpus)
    args.batch = args.batch or (16 if on_cpu else 128)
    ranker = Ranker(Embedder(args.embedder, args.retriever, "cpu"))
    if not on_cpu:
        ranker.embed_ahead(catalogs, Embedder(args.embedder, args.retriever, args.device))
    mix = Mix(catalogs, ranker, args.seed, spares_blocks=on_cpu)
    routing = Router(args.model, args.tokenizer, args.cache, args.device)
    if args.start:
        routing.load_adapter(args.start)
    routing.dialect.version = args.format or routing.dialect.version
    train(args, routing, lambda step, rng: mix.batch(step, args.batch, rng), loop.workers(args.device))


if __name__ == "__main__":
    main()
