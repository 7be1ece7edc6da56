"""Draws the router's batches: the owner's cases, variations of them, and the corpus.

The rivals of the owner's tools are those that the product's retrieval offers once it is trained.
"""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..chat import Json, Turn, calling, to_messages
from ..corpus import Catalog
from ..decisions import Decision
from ..disguise import words
from ..mix import Mix
from ..variations import NOT_VERBS, Order, Variations, imperatives, leading_verbs
from .cases import Lesson
from .product import Search

RATE = 2e-4
# Decisions of each source in a step.
OWN, VARIED, REPLAYED = 9, 4, 3
BATCH = OWN + VARIED + REPLAYED
# A tool's first appraisal costs several later ones, so the corpus gives few catalogs of each folder at a time.
REPLAYED_CATALOGS = 1
EPOCHS, MIN_STEPS = 3, 40
# How many tools the product tries for a first step, how far behind the best, and which of them even after a
# sure tool. As in src/callers/local/choice.rs.
REACH, MAX_GAP, CLOSE_GAP = 4, 0.25, 0.07
# A remark of the corpus that scores above this may well be a request for one of the owner's tools.
MAX_REMARK_SCORE = 0.45
MAX_TRIES = 50


def decisions(lesson: Lesson) -> Iterator[Decision]:
    """One for each call, or one for none. Calls earlier in the conversation are not labels."""
    earlier = [call.name for turn in lesson.turns for call in turn.calls][-1:]
    suspects = tuple(dict.fromkeys([*earlier, *(call.name for call in lesson.calls)]))
    if not lesson.calls:
        yield Decision(lesson.tag, lesson.system, lesson.turns, None, suspects=suspects)
    for at, call in enumerate(lesson.calls):
        turns = (*lesson.turns, calling(lesson.calls[:at])) if at else lesson.turns
        yield Decision(lesson.tag, lesson.system, turns, call, at + 1 < len(lesson.calls), suspects)
        # A later step reads this call, so it cannot be learnt without the call's values.
        if not call.complete:
            return


def default_steps(lessons: Sequence[Lesson]) -> int:
    return max(MIN_STEPS, EPOCHS * sum(1 for each in lessons for _ in decisions(each)) // OWN)


class OwnVariations(Variations):
    """Also varies examples, which have no arguments. Without this they would only ever teach to call."""

    def __init__(
        self, exported: dict[str, Json], lessons: Sequence[Lesson], corpus: Sequence[Catalog]
    ) -> None:
        tools = {name: tool["shown"] for name, tool in exported.items()}
        readers = {n for n, tool in exported.items() if tool["definition"]["annotations"]["readOnlyHint"]}
        openings = [each for each in lessons if len(each.turns) == 1 and len(each.calls) == 1]
        cases = [each.case for each in openings]
        super().__init__(Catalog("own", "own", tools, cases))
        # A word is taken for a verb if it starts a tool's name here, or descriptions in several catalogs.
        uses = Counter(verb for catalog in corpus for verb in leading_verbs(catalog))
        verbs = {verb for verb, count in uses.items() if count > 1}
        verbs |= {word for name in tools for word in words(name)[:1]} - NOT_VERBS
        said = [Order(each.turns[0].text, each.calls[0], each.system) for each in openings]
        self.orders = imperatives([o for o in said if o.call.complete or o.call.arguments is None], verbs)
        self.actions = [order for order in self.orders if order.call.name not in readers]

    def draw(self, rng: random.Random) -> Decision | None:
        if len(self.actions) < 3:
            return None
        kinds = [self.not_an_order, self.still_an_order, self.corrected, self.steps, self.after_result]
        [kind] = rng.choices(kinds, [55, 15, 8, 12, 10 if self.plain else 0])
        decision = kind(rng)
        # A call without arguments cannot stand in a conversation.
        is_whole = decision and all(call.complete for turn in decision.turns for call in turn.calls)
        return decision if is_whole else None


class Batches:
    def __init__(
        self, tools: dict[str, Json], lessons: Sequence[Lesson], mix: Mix, search: Search, calibration: Json
    ) -> None:
        self.tools, self.mix, self.search, self.calibration = tools, mix, search, calibration
        self.own = [decision for each in lessons for decision in decisions(each)]
        self.variations = OwnVariations(tools, lessons, mix.catalogs)

    def draw(self, step: int, rng: random.Random) -> list[Decision]:
        own = [self._nth((step - 1) * OWN + at) for at in range(OWN)]
        varied = [self._varied(rng) or rng.choice(self.own) for _ in range(VARIED)]
        return [self.offered(each, rng) for each in own + varied] + self.mix.batch(step, REPLAYED, rng)

    def _nth(self, number: int) -> Decision:
        """Every decision has its turn before any has another."""
        epoch, at = divmod(number, len(self.own))
        return random.Random(f"{self.mix.seed} epoch {epoch}").sample(self.own, len(self.own))[at]

    def _varied(self, rng: random.Random) -> Decision | None:
        if self.mix.remarks and rng.random() < 0.1:
            remark = Decision("remark", "", (Turn("user", rng.choice(self.mix.remarks).turns[0].text),), None)
            if max(self._scores(remark).values()) <= MAX_REMARK_SCORE:
                return remark
        return next(filter(None, (self.variations.draw(rng) for _ in range(MAX_TRIES))), None)

    def _scores(self, decision: Decision) -> dict[str, float]:
        """The product ranks once for all the calls of a reply."""
        turns = decision.turns[:-1] if decision.turns[-1].kind == "calls" else decision.turns
        return self.search(to_messages(decision.system, turns))

    def offered(self, decision: Decision, rng: random.Random) -> Decision:
        """The decision with its candidates. Where retrieval misses, the tools that it prefers are the rivals."""
        scores, right = self._scores(decision), decision.call.name if decision.call else None
        best, ranked = max(scores.values()), list(scores)
        wrong = [name for name in ranked if name != right]
        in_reach = [name for name in ranked[:REACH] if name != right and best - scores[name] <= MAX_GAP]
        suspects = [name for name in decision.suspects if name != right and name in self.tools]
        if right is None:
            rivals = list(dict.fromkeys(suspects[:1] + in_reach))[: rng.choice([1, 2])]
            if decision.turns[-1].kind == "user":
                lift = self.calibration["score"] * best + self.calibration["bias"]
                decision = replace(decision, lift=max(lift, 0))
        elif suspects and rng.random() < 0.7:
            rivals = [rng.choice(suspects)]
        elif ranked[0] != right:
            rivals = wrong[: min(2, [*ranked, right].index(right))]
        elif in_reach and best - scores[in_reach[0]] <= CLOSE_GAP:
            rivals = in_reach[:1]
        else:
            # Retrieval has learnt these very requests. On new ones its runners-up come closer.
            rivals = [rng.choice(wrong[:2])] if rng.random() < 0.7 else []
        names = [right, *rivals] if right else rivals
        return replace(decision, candidates=tuple(self.tools[name]["shown"] for name in names))
