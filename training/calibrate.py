"""Fits a router adapter's calibration on the held-out catalogs, and prints it for the manifest.

The product appraises the best four tools for each request. A tool's logit is a weighted sum of its
log-odds, its distance behind retrieval's best score, and that score. "No call" has the logit 0. The
weights are those under which a softmax gives the labels the most probability.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from . import suites
from .chat import Json
from .corpus import CORPUS, held_out_catalogs

ROOT = Path(__file__).resolve().parent.parent
WEIGHTS = ("odds", "gap", "score", "bias")
# As in src/callers/local/choice.rs.
REACH, MAX_GAP = 4, 0.25
BANDS = ((0.0, 0.6), (0.6, 0.9), (0.9, 1.0))


@dataclass(frozen=True)
class Evidence:
    # For each case and candidate, the value that each of the weights multiplies.
    features: Tensor
    # Whether a candidate is within reach.
    offered: Tensor
    # Whether each candidate, and last "no call", is the right answer.
    right: Tensor

    def logits(self, weights: Tensor) -> Tensor:
        return F.pad((self.features @ weights).masked_fill(~self.offered, -1e4), (0, 1))


def evidence_of(cases: list[Json], appraisals: list[Json]) -> Evidence:
    """Leaves out later steps, which retrieval's score has no part in, and calls that lack a value."""
    features, offered, right = [], [], []
    for case, appraisal in zip(cases, appraisals, strict=True):
        if case["messages"][-1]["role"] != "user" or case.get("tag") == "missing-value":
            continue
        tools, wanted = appraisal["candidates"], [call["name"] for call in case["expect"][:1]]
        best, padding = tools[0]["score"], REACH - len(tools)
        features.append([[t["odds"], t["score"] - best, best, 1.0] for t in tools] + [[0.0] * 4] * padding)
        offered.append([best - tool["score"] <= MAX_GAP for tool in tools] + [False] * padding)
        hits = [tool["name"] in wanted and near for tool, near in zip(tools, offered[-1])]
        # Where retrieval has missed the tool, no call is better than a wrong one.
        right.append(hits + [False] * padding + [not any(hits)])
    return Evidence(torch.tensor(features), torch.tensor(offered), torch.tensor(right))


def fit(catalogs: list[Evidence]) -> Tensor:
    """Each catalog counts the same, however many cases it has."""
    weights = torch.tensor([1.0, 10.0, 0.0, 0.0], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        losses = [F.cross_entropy(each.logits(weights), each.right.float()) for each in catalogs]
        total = torch.stack(losses).mean()
        torch.autograd.backward(total)
        return total

    optimizer.step(loss)  # type: ignore[no-untyped-call]
    return weights.detach()


def report(name: str, evidence: Evidence, weights: Tensor) -> str:
    confidence, choice = evidence.logits(weights).softmax(1).max(1)
    right, called = evidence.right.gather(1, choice[:, None])[:, 0], choice < REACH
    bands = [(low, called & (confidence > low) & (confidence <= high)) for low, high in BANDS]
    counts = ", ".join(f"{int(right[band].sum())} of {int(band.sum())} above {low}" for low, band in bands)
    return f"{name}: {int(right.sum())} of {len(right)} choices are right; of the calls, {counts}"


def appraise(suite: Path, model: str, embedder: str, out: Path) -> None:
    job = {"JUDGE_MODEL": model, "JUDGE_EMBEDDER": embedder, "JUDGE_SUITE": suite, "JUDGE_EVIDENCE": out}
    command = ["cargo", "test", "--release", "--lib", "--", "--ignored", "write_evidence"]
    env = os.environ | {"JUDGE_ADAPTER": "1"} | {name: str(value) for name, value in job.items()}
    subprocess.run(command, cwd=ROOT, env=env, check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="granite-4.0-350m", help="a name, or a manifest's full path")
    parser.add_argument("--embedder", default="all-MiniLM-L6-v2", help="a name, or a manifest's full path")
    parser.add_argument("--corpus", type=Path, default=CORPUS)
    parser.add_argument("--evidence", type=Path, help="keep the appraisals in this folder, or reuse them")
    parser.add_argument("--limit", type=int, default=100, help="the most cases from one catalog")
    args = parser.parse_args()
    catalogs: dict[str, Evidence] = {}
    with tempfile.TemporaryDirectory() as temporary:
        for catalog in held_out_catalogs(args.corpus):
            suite = (args.evidence or Path(temporary)).resolve() / catalog.name
            some = random.Random(0).sample(catalog.cases, min(args.limit, len(catalog.cases)))
            suites.export(replace(catalog, cases=some), suite)
            files = suite / "cases.jsonl", suite / "appraisals.jsonl"
            if not files[1].exists():
                appraise(suite, args.model, args.embedder, files[1])
            cases, appraisals = ([json.loads(line) for line in file.open("rb")] for file in files)
            catalogs[catalog.name] = evidence_of(cases, appraisals)
    weights = fit(list(catalogs.values()))
    for name, evidence in catalogs.items():
        print(f"# {report(name, evidence, weights)}")
    fields = ", ".join(f"{key} = {value:.3f}" for key, value in zip(WEIGHTS, weights.tolist()))
    print(f"calibration = {{ {fields} }}")


if __name__ == "__main__":
    main()
