"""The corpus reads whole, keeps clear of what is measured, and turns into the decisions that it means."""

import json
import random
import re
from pathlib import Path

import pytest

from training import corpus, suites
from training.chat import Call
from training.decisions import decisions
from training.dialogues import Dialogues
from training.disguise import disguised
from training.variations import Variations

ROOT = Path(__file__).resolve().parents[2]
TRAINED, HELD_OUT = corpus.training_catalogs(), corpus.held_out_catalogs()
FAN = "T set_fan | Set a fan's speed. | room: hall/loft | percent: int 0..100 | minutes?: num\n"


def read(tmp_path, text):
    (tmp_path / "fans.txt").write_text(text)
    return corpus.read(tmp_path / "fans.txt")


def purposes(tools):
    return {(tool["name"], tool["description"]) for tool in tools}


def test_no_tool_that_is_measured_on_is_trained_on():
    trained = purposes(tool for catalog in TRAINED for tool in catalog.tools.values())
    measured = purposes(json.loads((ROOT / "examples/robot/tools.json").read_text()))
    measured |= purposes(tool for catalog in HELD_OUT for tool in catalog.tools.values())
    assert len(trained) > 2000 and len(measured) > 150 and not trained & measured


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('d Fan on => set_fans(room="hall", percent=1)', "set_fans"),
        ('d Fan on => set_fan(room="roof", percent=1)', "roof"),
        ('d Fan on => set_fan(room="hall")', "percent"),
        ("z Fan on => -", "unknown tag"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    with pytest.raises(corpus.CorpusError, match=rf"fans.txt:2: .*{re.escape(cause)}"):
        read(tmp_path, FAN + line)


def test_each_step_is_a_decision_that_sees_the_steps_before_it(tmp_path):
    line = 'm Both fans to 5 => set_fan(room="hall", percent=5); set_fan(room="loft", percent=5) <= ok => -'
    first, second, last = decisions(read(tmp_path, FAN + line).cases[0])
    assert (first.call, first.more) == (Call("set_fan", {"room": "hall", "percent": 5}), True)
    assert (second.turns[-1].calls, second.more) == ((first.call,), False)
    assert (last.call, last.turns[-1].text) == (None, "ok")


def test_a_call_that_lacks_a_value_is_not_expected_in_a_suite(tmp_path):
    line = 'q Hall fan up => set_fan(room="hall", percent=None) ~ To? >> 8 => set_fan(room="hall", percent=8)'
    suites.export(read(tmp_path, FAN + line), tmp_path)
    asked, answered = map(json.loads, (tmp_path / "cases.jsonl").read_text().splitlines())
    assert (asked["expect"], answered["expect"][0]["arguments"]["percent"]) == ([], [8])
    assert [message["role"] for message in answered["messages"]] == ["user", "assistant", "user"]


@pytest.mark.parametrize("seed", range(3))
def test_a_disguised_or_varied_call_still_fits_its_tool(seed):
    rng, checked = random.Random(seed), 0
    for catalog in TRAINED:
        disguise, makers = disguised(catalog, rng), [Variations(catalog), Dialogues(catalog)]
        assert len({tool["name"] for tool in disguise.tools.values()}) == len(catalog.tools)
        written = [each for case in rng.sample(catalog.cases, 20) for each in decisions(case)]
        for decision in filter(None, written + [maker.draw(rng) for maker in makers * 10]):
            if decision.call and decision.call.arguments is not None:
                seen = decision.among([], disguise)
                schema, given = seen.candidates[0]["inputSchema"], seen.call.arguments
                assert seen.call.name == seen.candidates[0]["name"]
                assert set(schema["required"]) <= given.keys() <= schema["properties"].keys()
                assert len(given) == len(decision.call.arguments)
                checked += 1
    assert checked > 1000


def test_each_value_of_a_built_dialogue_appears_in_it():
    rng, checked = random.Random(0), 0
    for dialogues in map(Dialogues, TRAINED):
        for decision in filter(None, (dialogues.draw(rng) for _ in range(20))):
            if decision.call and decision.kind != "long-dialogue":
                text = " ".join(turn.text for turn in decision.turns).lower()
                for value in decision.call.arguments.values():
                    if isinstance(value, str | int) and str(value).isalnum():
                        assert str(value).lower() in text, decision
                        checked += 1
    assert checked > 500
