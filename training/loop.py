"""The training loop that both adapters share: options, schedule, checkpoints and resuming."""

import argparse
import os
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .corpus import CORPUS
from .files import replacing

WARM_UP_STEPS = 12
# The learning rate falls to zero over this last share of a run.
DECAY_SHARE = 0.7
CHECKPOINT_STEPS = {"cpu": 10, "cuda": 100}
MAX_WORKERS = 3

Made = TypeVar("Made")

# Gives the loss of one step, from the step's number and a generator seeded for it, and figures to log.
Objective = Callable[[int, random.Random], tuple[Tensor, dict[str, float]]]


def add_machine_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--corpus", type=Path, default=CORPUS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")


def add_options(parser: argparse.ArgumentParser, steps: int, rate: float) -> None:
    add_machine_options(parser)
    parser.add_argument("--out", type=Path, required=True, help="the adapter; a run resumes from OUT.state")
    parser.add_argument("--start", type=Path, help="an adapter to train on from")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--minutes", type=float, help="end within this time, resumed runs included")
    parser.add_argument("--rate", type=float, default=rate, help="the peak learning rate")
    parser.add_argument("--seed", type=int, default=0)


def prepare(seed: int) -> None:
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    torch.backends.cuda.matmul.allow_tf32 = True


def workers(device: str) -> int:
    """How many processes prepare batches. Training on a CPU leaves no core for that."""
    return 0 if device == "cpu" else min(MAX_WORKERS, (os.cpu_count() or 1) - 1)


def made_ahead(make: Callable[[int], Made], workers: int) -> Callable[[int], Made]:
    """`make` for consecutive steps, run ahead in other processes."""

    class Steps(Dataset[Made]):
        def __getitem__(self, step: int) -> Made:
            return make(step)

    made: Iterator[Made] | None = None

    def take(step: int) -> Made:
        nonlocal made
        if made is None:
            steps = range(step, 1 << 40)
            made = iter(DataLoader(Steps(), None, sampler=steps, num_workers=workers, collate_fn=lambda x: x))
        return next(made)

    return take if workers else make


def train(
    args: argparse.Namespace, lora: dict[str, Tensor], objective: Objective, save: Callable[[Path], None]
) -> None:
    """Trains `lora` in place. A step's batch depends only on the seed and the step's number."""
    weights = [tensor.requires_grad_() for tensor in lora.values()]
    optimizer = torch.optim.AdamW(weights, args.rate, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    checkpoint, step, seconds = args.out.with_name(f"{args.out.name}.state"), 0, 0.0
    if checkpoint.exists():
        saved, moments, step, seconds = torch.load(checkpoint, args.device)
        for name, tensor in lora.items():
            tensor.data.copy_(saved[name])
        optimizer.load_state_dict(moments)
        print(f"resuming after step {step}", flush=True)

    def share_done() -> float:
        return float(max(step / args.steps, seconds / (60 * args.minutes) if args.minutes else 0))

    began, progress, recent = time.monotonic() - seconds, share_done(), []
    while progress < 1:
        step += 1
        loss, figures = objective(step, random.Random(f"{args.seed} step {step}"))
        cast(Any, loss).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, error_if_nonfinite=True)
        optimizer.param_groups[0]["lr"] = args.rate * min(
            step / WARM_UP_STEPS, 1, (1 - progress) / DECAY_SHARE
        )
        optimizer.step()
        optimizer.zero_grad()
        recent.append(figures)
        seconds = time.monotonic() - began
        progress = share_done()
        if step % CHECKPOINT_STEPS[torch.device(args.device).type] == 0 or progress >= 1:
            means = ", ".join(
                f"{key} {sum(each[key] for each in recent) / len(recent):.3g}" for key in figures
            )
            recent = []
            with replacing(checkpoint) as partial:
                torch.save((lora, optimizer.state_dict(), step, seconds), partial)
            save(args.out)
            print(f"step {step}, {min(progress, 1):.0%}, {seconds:.0f} s: {means}", flush=True)
    save(args.out)
