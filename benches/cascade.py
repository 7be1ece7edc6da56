#!/usr/bin/env python3
"""Right calls against latency as `--fallback-below` moves. Prints a Markdown table.

Each case is asked of the first model alone, and those that it may be unsure of again with the fallback at the
highest threshold. A lower threshold's row takes each case from the run that its confidence selects. So a case
that the first model keeps there, without a call, lacks the time of the fallback's text.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from peer import ROOT, Json, are_right


def ask(args: argparse.Namespace, cases: list[Json], *flags: str) -> list[Json]:
    if not cases:
        return []
    command = [args.binary, "ask", "--json", "--tools", str(args.suite / "tools.json"), *args.flags, *flags]
    lines = "".join(json.dumps({"messages": case["messages"]}) + "\n" for case in cases)
    done = subprocess.run(command, input=lines, capture_output=True, text=True, check=False)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    if len(answers) != len(cases) or any("error" in answer for answer in answers):
        sys.exit(f"{done.stderr}{[answer for answer in answers if 'error' in answer]}")
    return answers


def is_handed_over(answer: Json, below: float) -> bool:
    handover = answer["record"].get("handover", {})
    return bool(handover.get("reason") == "unsure" and (handover["confidence"] or 0) < below)


def is_right(case: Json, answer: Json) -> bool:
    made = [call | {"arguments": json.dumps(call["arguments"])} for call in answer["calls"]]
    return are_right(made, case["expect"])


def row(name: str, cases: list[Json], answers: list[Json], handed_over: int) -> str:
    right = sum(map(is_right, cases, answers))
    cells = [name, handed_over, f"{right} of {len(cases)}"]
    for times in (
        [a["record"]["latency_ms"]["total"] for a in answers],
        [a["record"]["cpu_ms"] for a in answers],
    ):
        p95 = statistics.quantiles(times, n=20, method="inclusive")[-1]
        cells.append(f"{statistics.median(times):.0f}; {statistics.mean(times):.0f}; {p95:.0f}")
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fallback", help="a model's name, a GGUF file or a server's URL")
    parser.add_argument("flags", nargs="*", help="right after it and --, options of `shortlist ask`")
    parser.add_argument("--below", default="0.3,0.5,0.7,0.9", help="the thresholds")
    parser.add_argument("--every", type=int, default=1, help="take every Nth case")
    parser.add_argument("--suite", type=Path, default=ROOT / "examples/robot")
    parser.add_argument("--binary", default=str(ROOT / "target/release/shortlist"))
    args = parser.parse_args()
    thresholds = sorted(map(float, args.below.split(",")))
    cases = [json.loads(line) for line in (args.suite / "cases.jsonl").read_text().splitlines()][
        :: args.every
    ]

    def ask_some(chosen: list[int], *flags: str) -> dict[int, Json]:
        return dict(zip(chosen, ask(args, [cases[at] for at in chosen], *flags), strict=True))

    alone = ask_some(list(range(len(cases))), "--fallback", "none")
    alone |= ask_some([at for at in alone if alone[at]["record"]["prefix"] == "cold"], "--fallback", "none")
    unsure = [at for at in alone if (alone[at]["record"]["confidence"] or 0) < thresholds[-1]]
    backed = alone | ask_some(unsure, "--fallback", args.fallback, "--fallback-below", str(thresholds[-1]))

    print("| `--fallback-below` | Handed over | Right calls | Median; mean; p95 ms | The same in CPU time |")
    print("|---|---|---|---|---|")
    print(row("No fallback", cases, list(alone.values()), 0))
    for below in thresholds:
        handed = {at for at in backed if is_handed_over(backed[at], below)}
        kept = {at for at in backed if is_handed_over(backed[at], thresholds[-1])} - handed
        print(row(str(below), cases, [(alone if at in kept else backed)[at] for at in alone], len(handed)))


if __name__ == "__main__":
    main()
