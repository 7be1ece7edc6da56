#!/usr/bin/env python3
"""Fits the judge of a model: a linear probe of its last layer, and the calibration of `confidence`.

Runs the model over the suite in models/judge, offering each request its best few tools one at a time,
and writes models/MODEL.judge.json. Needs NumPy. Name the result as `judge` in the model's manifest.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parent.parent
Array = NDArray[np.float64]
Case = dict[str, Any]

# A probe has about as many weights as there are examples, so it is held back hard.
PROBE_PENALTY = 500.0
CALIBRATION_PENALTY = 0.01
# Cases are held out in runs, because a tool's requests lie together in the suite.
FOLDS, RUN = 5, 12
# The vote, as in src/callers/local/vote.rs and judge.rs.
FIT_WEIGHT, LIKELIHOOD_WEIGHT, CLOSE, MAX_LEAD = 0.1, 0.03, 0.1, 0.3


def logistic(features: Array, labels: Array, penalty: float) -> tuple[Array, float]:
    """Weights and bias by Newton's method, with an L2 penalty on the standardised weights."""
    mean, spread = features.mean(0), features.std(0) + 1e-9
    x = np.column_stack([(features - mean) / spread, np.ones(len(features))])
    ridge = np.append(np.full(features.shape[1], penalty), 0.0)
    w = np.zeros(x.shape[1])
    for _ in range(10):
        p = 1 / (1 + np.exp(-x @ w))
        w -= np.linalg.solve((x.T * (p * (1 - p))) @ x + np.diag(ridge), x.T @ (p - labels) + ridge * w)
    weights = w[:-1] / spread
    return weights, float(w[-1] - weights @ mean)


def probe(cases: list[Case]) -> tuple[Array, float]:
    candidates = [candidate for case in cases for candidate in case["candidates"]]
    states = np.array([candidate["state"] for candidate in candidates])
    return logistic(states, np.array([float(candidate["right"]) for candidate in candidates]), PROBE_PENALTY)


def winner(case: Case, weights: Array, bias: float) -> list[float]:
    """The fit, score and lead of the tool that wins the vote, and whether it is right."""
    ranked = [candidate for candidate in case["candidates"] if candidate["rank"] < 4]
    votes = []
    for candidate in ranked:
        if ranked[0]["score"] - candidate["score"] < CLOSE:
            fit = float(weights @ candidate["state"] + bias)
            vote = candidate["score"] + FIT_WEIGHT * fit + LIKELIHOOD_WEIGHT * candidate["likelihood"]
            votes.append((vote, fit, candidate["score"], float(candidate["right"])))
    votes.sort(reverse=True)
    lead = votes[0][0] - votes[1][0] if len(votes) > 1 else ranked[0]["score"] - ranked[1]["score"]
    _, fit, score, right = votes[0]
    return [fit, score, min(lead, MAX_LEAD), right]


def calibration(cases: list[Case]) -> dict[str, float]:
    """Fitted on probes that did not see the cases they judge."""
    rows = []
    for fold in range(FOLDS):
        weights, bias = probe([case for n, case in enumerate(cases) if n // RUN % FOLDS != fold])
        rows += [winner(case, weights, bias) for n, case in enumerate(cases) if n // RUN % FOLDS == fold]
    table = np.array(rows)
    weights, bias = logistic(table[:, :3], table[:, 3], CALIBRATION_PENALTY)
    return dict(zip(["fit", "score", "lead", "bias"], rounded([*weights, bias]), strict=True))


def rounded(values: list[float]) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name from `shortlist models list`")
    parser.add_argument(
        "--evidence", type=Path, help="keep the model's outputs here, or reuse them if it exists"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        evidence = (args.evidence or Path(folder) / "evidence.jsonl").resolve()
        if not evidence.exists():
            job = {"JUDGE_MODEL": args.model, "JUDGE_SUITE": "models/judge", "JUDGE_EVIDENCE": str(evidence)}
            command = ["cargo", "test", "--release", "--lib", "--", "--ignored", "write_evidence"]
            subprocess.run(command, cwd=ROOT, env=os.environ | job, check=True)
        cases = [json.loads(line) for line in evidence.read_text().splitlines()]
    weights, bias = probe(cases)
    judge = {
        "model": args.model,
        "calibration": calibration(cases),
        "bias": bias,
        "weights": rounded([*weights]),
    }
    (ROOT / "models" / f"{args.model}.judge.json").write_text(json.dumps(judge) + "\n")


if __name__ == "__main__":
    main()
