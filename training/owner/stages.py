"""Trains the retriever, and then the router on what that retriever offers. Both start from the shipped adapters."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

from .. import loop, train_router
from ..corpus import CORPUS, training_catalogs
from ..embedder import Embedder
from ..mix import Mix
from ..ranking import Ranker
from ..router import Router
from . import batches, retriever
from .cases import Lesson
from .product import Product, Refusal
from .result import RETRIEVER, ROUTER, publish

# The retriever's share of --minutes.
RETRIEVER_SHARE = 0.3


def train(product: Product, lessons: Sequence[Lesson], options: argparse.Namespace, folder: Path) -> None:
    """Leaves both adapters in `folder`, beside the checkpoints that a later call resumes from."""
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise Refusal("PyTorch finds no GPU; leave out --device to train on the CPU")
    if hasattr(os, "sched_getaffinity"):
        torch.set_num_threads(min(torch.get_num_threads(), len(os.sched_getaffinity(0))))
    loop.prepare(options.seed)
    llm, small = product.export["model"], product.export["embedder"]
    corpus = training_catalogs(options.corpus or CORPUS)
    # Beside the weights that the product converted, unless the owner has cleared those downloads.
    tokenizer = Path(hf_hub_download(llm["repository"], "tokenizer.json", revision=llm["revision"]))

    def run(file: str, steps: int, rate: float, share: float) -> argparse.Namespace:
        minutes = options.minutes and share * options.minutes
        limits = {"steps": options.steps or steps, "minutes": minutes, "rate": rate, "batch": batches.BATCH}
        return argparse.Namespace(out=folder / file, device=device, seed=options.seed, **limits)

    print(f"training the retriever on the {device}")
    embedder = Embedder(Path(small["weights"]).parent, Path(small["start"]), device)
    if retriever.labelled(lessons):
        passages = {name: tool["passages"] for name, tool in product.tools.items()}
        settings = run(RETRIEVER, retriever.default_steps(lessons), retriever.RATE, RETRIEVER_SHARE)
        retriever.train(settings, embedder, passages, lessons, corpus)
    else:
        print("no case opens with a request for a tool, so it stays as it is")
        embedder.save(folder / RETRIEVER)

    print("training the router; each tool that it meets for the first time takes a moment")
    routing = Router(Path(llm["weights"]), tokenizer, options.cache, device)
    routing.load_adapter(Path(llm["start"]))
    settings = run(ROUTER, batches.default_steps(lessons), batches.RATE, 1 - RETRIEVER_SHARE)
    halfway = publish(folder / "halfway", product.export, Path(llm["start"]), folder / RETRIEVER)
    with product.searching(halfway) as search:
        mix = Mix(corpus, Ranker(embedder), options.seed, batches.REPLAYED_CATALOGS)
        drawn = batches.Batches(product.tools, lessons, mix, search, llm["calibration"])
        train_router.train(settings, routing, drawn.draw)
