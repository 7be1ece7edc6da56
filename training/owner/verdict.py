"""Compares the product's answers to the cases that were held back, before training and after."""

import math
from collections.abc import Sequence

from ..chat import Json

Z_95 = 1.96
SIGNIFICANCE = 0.05


def interval(hits: int, total: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share."""
    centre = (hits + Z_95**2 / 2) / (total + Z_95**2)
    spread = Z_95 * math.sqrt(hits * (total - hits) / total + Z_95**2 / 4) / (total + Z_95**2)
    return max(centre - spread, 0), min(centre + spread, 1)


def sign_test(gained: int, lost: int) -> float:
    """The chance of a split at least this uneven, either way, if training had changed nothing but luck."""
    tail = sum(math.comb(gained + lost, count) for count in range(min(gained, lost) + 1))
    return min(1.0, 2 * tail / (1 << (gained + lost)))


def verdict(before: Sequence[Json], after: Sequence[Json], no_calls: int) -> str:
    """`no_calls` is how many of the cases want no call."""
    total, pairs = len(before), list(zip(before, after, strict=True))
    right = [sum(answer["right"] for answer in answers) for answers in (before, after)]
    harmful = [sum(bool(answer["harmful"]) for answer in answers) for answers in (before, after)]
    gained = sum(new["right"] and not old["right"] for old, new in pairs)
    lost = sum(old["right"] and not new["right"] for old, new in pairs)

    def cell(hits: int) -> str:
        low, high = interval(hits, total)
        return f"{hits} = {hits / total:.0%} ({low:.0%} to {high:.0%})".ljust(28)

    lines = [
        f"On {total} cases that were held back, with 95% intervals:",
        f"{'':16}{'before':28}after",
        f"{'right':16}{cell(right[0])}{cell(right[1])}".rstrip(),
        f"{'harmful':16}{cell(harmful[0])}{cell(harmful[1])}".rstrip(),
        f"Training put {gained} right and {lost} wrong (sign test, p = {sign_test(gained, lost):.2g}).",
    ]
    if gained <= lost:
        lines.append("The result is NO BETTER than the shipped adapters. Keep those, or add cases.")
    elif harmful[1] > harmful[0]:
        lines.append(
            "The result is right more often, but makes MORE HARMFUL CALLS. Add cases that want no call."
        )
    elif sign_test(gained, lost) >= SIGNIFICANCE:
        lines.append(
            "The result is NOT CLEARLY BETTER: a gain this small may be chance. More cases would tell."
        )
    else:
        lines.append("The result is better.")
    if not no_calls:
        lines.append(
            "Every one of these cases wants a call, so they cannot show calls that nobody asked for."
        )
    if failed := sum("error" in answer for answer in (*before, *after)):
        lines.append(f"{failed} answers were errors, and count as wrong.")
    return "\n".join(lines)
