"""Draws the router's batches: how much comes from where, and which rivals each tool meets."""

import random
from dataclasses import replace

from .chat import Turn
from .contrasts import Contrasts
from .corpus import Catalog
from .decisions import Decision, decisions
from .dialogues import Dialogues
from .disguise import disguised
from .extras import Extras
from .ranking import Ranker
from .variations import Variations, as_sentence, listed_words, unlisted

# Shares of a batch: folders of the corpus, and then what is made from those.
FOLDERS = {
    "general": 23,
    "schemas": 14,
    "conversations": 11,
    "caution": 9,
    "inventories": 7,
    "terse": 7,
    "intents": 8,
    "directories": 1,
    "drills": 3,
}
SHARES = FOLDERS | {"remarks": 3, "variations": 8, "dialogues": 5, "unlisted": 2, "contrasts": 3}
MADE_FROM = {
    "remarks": ["general", "intents", "terse"],
    "variations": ["general", "general", "caution"],
    "dialogues": ["general", "schemas", "schemas"],
    "unlisted": ["general", "general", "caution"],
}
# To spare blocks, a round keeps to a few catalogs, each under one disguise.
ROUND_STEPS = 200
CATALOGS_PER_ROUND = {
    "general": 16,
    "caution": 10,
    "terse": 8,
    "intents": 8,
    "schemas": 7,
    "conversations": 6,
    "inventories": 4,
}
TAG_WEIGHTS = {"several": 1.7, "not-english": 0.8}
# The share of calls whose tool the model also learns to describe.
DESCRIBED = 0.08
SYSTEM_PROMPTS = [
    "You are a helpful assistant.",
    "You are a voice assistant. Keep answers short.",
    "Use the tools when they help. Never guess a value.",
]
MAX_TRIES = 500


class Mix:
    def __init__(
        self,
        catalogs: list[Catalog],
        ranker: Ranker,
        seed: int,
        per_folder: int = 0,
        spares_blocks: bool = True,
    ) -> None:
        """`per_folder`, if given, is how many catalogs of each folder a round takes.

        On a CPU a new block costs more than the rest of a decision. Unless the mix `spares_blocks`, every
        decision has a disguise of its own, any catalog, and more rivals.
        """
        self.catalogs, self.ranker, self.seed, self.per_folder = catalogs, ranker, seed, per_folder
        self.spares_blocks = spares_blocks
        self.remarks = [case for each in catalogs if each.group == "remarks" for case in each.cases]
        self.variations = {c: Variations(c) for c in catalogs if c.group in MADE_FROM["variations"]}
        self.dialogues = {c: Dialogues(c) for c in catalogs if c.group in MADE_FROM["dialogues"]}
        self.contrasts = Contrasts(catalogs)
        self.extras = Extras(catalogs)
        self.listed_words = listed_words(catalogs)
        self.round = -1
        self.drawn_from: dict[str, list[Catalog]] = {}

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
        raise ValueError(f"the corpus has too few cases in the folders {', '.join(FOLDERS)}")

    def _begin_round(self, number: int) -> None:
        """Takes the next catalogs of each folder in turn."""
        self.round = number
        for group in {each.group for each in self.catalogs if each.tools}:
            members = [each for each in self.catalogs if each.group == group and each.tools and each.cases]
            random.Random(f"{self.seed} {group}").shuffle(members)
            count = self.per_folder or CATALOGS_PER_ROUND.get(group, 1)
            count = min(count, len(members)) if self.spares_blocks else len(members)
            self.drawn_from[group] = [members[(number * count + at) % len(members)] for at in range(count)]

    def _draw(self, source: str, rng: random.Random) -> Decision | None:
        if source == "contrasts":
            twin = self.contrasts.draw(rng)
            return twin[1].among([], disguised(twin[0], rng, twin[1].names([]))) if twin else None
        catalogs = self.drawn_from.get(rng.choice(MADE_FROM.get(source, [source])))
        cases = self.remarks if source == "remarks" else None
        if not catalogs or cases == []:
            return None
        [catalog] = rng.choices(catalogs, [len(each.cases) ** 0.5 for each in catalogs])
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
        rivals = (
            self._rivals(catalog, decision, rng) if self.spares_blocks else self._many(catalog, decision, rng)
        )
        rivals = [] if source == "unlisted" else rivals
        masks = random.Random(f"{self.seed} {self.round} {catalog.name}") if self.spares_blocks else rng
        disguise = disguised(catalog, masks, decision.names(rivals))
        if source == "unlisted":
            return unlisted(decision.among([], disguise), self.listed_words, rng)
        if decision.call and rng.random() < DESCRIBED:
            decision = replace(
                decision, needed=catalog.tools[decision.call.name]["description"].split(". ")[0]
            )
        decision = _roughened(replace(decision, kind=source) if source == "remarks" else decision, rng)
        # A tool keeps its extra parameter for a round, as it does its disguise.
        name = decision.call.name if decision.call else ""
        tools_rng = random.Random(f"{self.seed} {self.round} {catalog.name} {name}")
        return self.extras.added(
            decision.among(rivals, disguise), tools_rng if self.spares_blocks else rng, rng
        )

    def _many(self, catalog: Catalog, decision: Decision, rng: random.Random) -> list[str]:
        """The suspects, the nearest wrong tool, and one of the next few."""
        right = decision.call.name if decision.call else None
        nearest = [name for name in self.ranker.scores(catalog, decision.query) if name != right]
        suspects = [name for name in decision.suspects if name != right]
        further = rng.choices(nearest[1:5], [8, 4, 2, 1][: len(nearest[1:5])]) if nearest[1:] else []
        return list(dict.fromkeys(rng.sample(suspects, min(2, len(suspects))) + nearest[:1] + further))[:3]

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
    if len(decision.turns) > 1 or (decision.call and decision.call.arguments):
        return decision
    text = decision.turns[0].text
    if rng.random() < 0.3:
        text = as_sentence(text) if text.islower() else text.lower().rstrip(".?!") or text
    return replace(decision, turns=(Turn("user", text),))
