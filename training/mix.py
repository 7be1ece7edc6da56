"""Draws the router's batches: how much comes from where, and which rivals each tool meets."""

import random
from dataclasses import replace

from .chat import Call, Turn
from .corpus import Catalog
from .decisions import Decision, decisions
from .dialogues import Dialogues
from .disguise import Disguise, disguised
from .ranking import Ranker
from .variations import Variations, as_sentence, listed_words, unlisted

# Shares of a batch. The first six are folders of the corpus; the rest are made from those.
SHARES = {
    "general": 25,
    "caution": 17,
    "intents": 11,
    "terse": 5,
    "schemas": 9,
    "drills": 2,
    "remarks": 7,
    "variations": 13,
    "dialogues": 6,
    "unlisted": 5,
}
MADE_FROM = {
    "remarks": ["general", "intents", "terse"],
    "variations": ["general", "general", "caution"],
    "dialogues": ["general", "schemas", "schemas"],
    "unlisted": ["general", "general", "caution"],
}
# Each block costs a forward pass, so a round keeps to a few catalogs, each under one disguise.
ROUND_STEPS = 200
CATALOGS_PER_ROUND = {"general": 16, "schemas": 5, "terse": 10, "drills": 1}
TAG_WEIGHTS = {"paraphrased": 0.8, "several": 1.5, "missing-value": 0.6, "not-english": 0.7}
SYSTEM_PROMPTS = [
    "You are a helpful assistant.",
    "You are a voice assistant. Keep answers short.",
    "Use the tools when they help. Never guess a value.",
]
MAX_TRIES = 500


class Mix:
    def __init__(self, catalogs: list[Catalog], ranker: Ranker, seed: int, per_folder: int = 0) -> None:
        """`per_folder`, if given, is how many catalogs of each folder a round takes."""
        self.catalogs, self.ranker, self.seed, self.per_folder = catalogs, ranker, seed, per_folder
        self.remarks = [case for each in catalogs if each.group == "remarks" for case in each.cases]
        self.variations = {c: Variations(c) for c in catalogs if c.group in MADE_FROM["variations"]}
        self.dialogues = {c: Dialogues(c) for c in catalogs if c.group in MADE_FROM["dialogues"]}
        self.listed_words = listed_words(catalogs)
        self.round = -1
        self.disguises: dict[Catalog, Disguise] = {}

    def batch(self, step: int, size: int, rng: random.Random) -> list[Decision]:
        if step // ROUND_STEPS != self.round:
            self._begin_round(step // ROUND_STEPS)
        batch: list[Decision] = []
        for _ in range(MAX_TRIES):
            [source] = rng.choices(list(SHARES), list(SHARES.values()))
            attempts = (self._draw(source, rng) for _ in range(MAX_TRIES))
            if decision := next(filter(None, attempts), None):
                batch.append(decision)
            if len(batch) == size:
                return batch
        raise ValueError(f"the corpus has too few cases in the folders {', '.join(list(SHARES)[:6])}")

    def _begin_round(self, number: int) -> None:
        """Takes the next catalogs of each folder in turn, and disguises them anew."""
        self.round, self.disguises = number, {}
        for group in sorted({each.group for each in self.catalogs if each.tools}):
            members = [each for each in self.catalogs if each.group == group and each.tools and each.cases]
            random.Random(f"{self.seed} {group}").shuffle(members)
            count = min(self.per_folder or CATALOGS_PER_ROUND.get(group, len(members)), len(members))
            for at in range(number * count, (number + 1) * count):
                catalog = members[at % len(members)]
                self.disguises[catalog] = disguised(
                    catalog, random.Random(f"{self.seed} {number} {catalog.name}")
                )

    def _draw(self, source: str, rng: random.Random) -> Decision | None:
        group = rng.choice(MADE_FROM.get(source, [source]))
        catalogs = [each for each in self.disguises if each.group == group]
        cases = self.remarks if source == "remarks" else None
        if not catalogs or cases == []:
            return None
        catalog = rng.choice(catalogs)
        if source == "variations":
            decision = self.variations[catalog].draw(rng)
        elif source == "dialogues":
            decision = self.dialogues[catalog].draw(rng)
        else:
            cases = cases or catalog.cases
            [case] = rng.choices(cases, [TAG_WEIGHTS.get(each.tag, 1.0) for each in cases])
            options = list(decisions(case))
            # A dialogue's first call is usually plain; what it teaches comes later.
            [decision] = rng.choices(options, [1 if len(each.turns) == 1 else 2 for each in options])
        if decision is None:
            return None
        if source == "unlisted":
            return unlisted(decision.among([], self.disguises[catalog]), self.listed_words, rng)
        decision = _roughened(replace(decision, kind=source) if source == "remarks" else decision, rng)
        return decision.among(self._rivals(catalog, decision, rng), self.disguises[catalog])

    def _rivals(self, catalog: Catalog, decision: Decision, rng: random.Random) -> list[str]:
        """Wrong tools that the product would appraise: suspects, then those that retrieval ranks high."""
        right = decision.call.name if decision.call else None
        suspects = [name for name in decision.suspects if name != right]
        if suspects and (not right or rng.random() < 0.7):
            return [rng.choice(suspects)]
        ranked = list(self.ranker.scores(catalog, decision.query))
        nearest = [name for name in ranked if name != right]
        if not right:
            return nearest[: rng.choice([1, 1, 2])]
        if ranked[0] != right:
            return nearest[: rng.choice([1, 1, 2])]
        # Retrieval has this one right, and a long request makes a rival costly.
        if rng.random() < (0.7 if len(decision.turns[-1].text) > 90 else 0.4):
            return []
        return nearest[rng.choice([0, 0, 0, 1]) :][:1]


def _roughened(decision: Decision, rng: random.Random) -> Decision:
    """Varies what must not matter: the system prompt, capitals and punctuation."""
    if not decision.system and rng.random() < 0.15:
        decision = replace(decision, system=rng.choice(SYSTEM_PROMPTS))
    call = decision.call
    # Leaving out some arguments buys more choices for the same time.
    if call and decision.kind == "paraphrased" and rng.random() < 0.4:
        call = Call(call.name, None)
    if len(decision.turns) > 1 or (call and call.arguments):
        return decision
    text = decision.turns[0].text
    if rng.random() < 0.3:
        text = as_sentence(text) if text.islower() else text.lower().rstrip(".?!") or text
    return replace(decision, call=call, turns=(Turn("user", text),))
