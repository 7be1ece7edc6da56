"""`scripts/train` runs a few steps on the real models, is killed and resumes, and the product loads the result."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from training.owner import cases
from training.owner.verdict import interval, sign_test, verdict

TRAIN = Path(__file__).resolve().parents[2] / "scripts/train"
# Only training can tie this word to a tool.
JARGON = "Do a marmalade"


def shortlist(*arguments):
    command, env = [os.environ["SHORTLIST_BIN"], *map(str, arguments)], {"RUST_LOG": "shortlist=debug"}
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=False)


def case(text, name=None, arguments=None):
    expect = [{"name": name, "arguments": arguments}] if name else []
    return {"id": text, "tag": None, "messages": [{"role": "user", "content": text}], "expect": expect}


@pytest.fixture(scope="module")
def run(owner):
    (owner / "corpus/general").mkdir(parents=True)
    (owner / "corpus/general/lamps.txt").write_text("T dim_lamp | Dim the lamp.\nd Dim it => dim_lamp()\n")
    (owner / "side.json").write_text(json.dumps({"examples": {"lock_door": ["Lock up", "Bolt it"]}}))
    suite = [case("Timer for 5", "set_timer", {"minutes": [5]}), case("Odd", "set_timer", {"minutes": ["x"]})]
    (owner / "cases.jsonl").write_text("\n".join(map(json.dumps, suite)))
    assert shortlist("examples", "add", "ring_bell", JARGON).returncode == 0
    flags = "--tools tools.json --examples side.json --suite . --corpus corpus --cache blocks --out out"
    command, pipe = [TRAIN, *flags.split()], subprocess.PIPE
    with subprocess.Popen([*command, "--steps=2"], cwd=owner, stderr=pipe, text=True) as killed:
        assert any(line.startswith("step 2,") for line in killed.stderr)
        killed.kill()
    assert not (owner / "out/adapter.json").exists()
    done = subprocess.run([*command, "--steps=3"], cwd=owner, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    tools = ["--tools", owner / "tools.json"]
    # From here on, only the adapters know of the correction.
    assert shortlist("examples", "remove", JARGON).returncode == 0
    return SimpleNamespace(out=owner / "out", tools=tools, said=done.stderr, verdict=done.stdout)


def test_it_takes_every_source_of_cases_resumes_and_gives_a_verdict(run):
    assert "3 cases to learn and 1 held back" in run.said
    assert re.search(r"1 cases of .* are left out.*\n.*'Odd'.*set_timer", run.said)
    assert "resuming after step 2" in run.said
    assert re.search(r"right +\d = \d+% \(\d+% to \d+%\) +\d = .*\nharmful +\d = ", run.verdict)
    assert re.search("NO BETTER|NOT CLEARLY BETTER", run.verdict)
    assert (run.out / "verdict.txt").read_text() == run.verdict


def test_the_product_loads_both_adapters_and_they_have_learnt(run, owner):
    (owner / "trained.toml").write_text('version = 1\nadapter = "out"\n')
    scores, odds = [], []
    for flags in ([], ["--config", owner / "trained.toml"]):
        found = json.loads(shortlist("search", "--json", *run.tools, *flags, JARGON).stdout)["tools"]
        scores += [tool["dense"] for tool in found if tool["name"] == "ring_bell"]
        said = shortlist("ask", "--always", "ring_bell", *run.tools, *flags, JARGON).stderr
        odds.append(float(re.search(r"the appraisal of ring_bell is (\S+)", said)[1]))
        assert "trained on" not in said
    assert scores[1] > scores[0] + 0.02 and odds[1] > odds[0] + 0.5


def test_a_changed_catalog_warns_and_its_new_tool_works(run, tmp_path):
    (tmp_path / "new.json").write_text('[{"name": "get_weather", "description": "Get the forecast."}]')
    flags = [*run.tools, "--tools", tmp_path / "new.json", "--adapter", run.out]
    found = shortlist("search", "--json", *flags, "Will it rain?")
    assert json.loads(found.stdout)["tools"][0]["name"] == "get_weather"
    assert "not those that --adapter was trained on" in found.stderr


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ('"version": 1', '"version": 2', "needs a newer shortlist"),
        ('"revision": "', '"revision": "0', "has other weights"),
        ('"sha256": "', '"sha256": "0', "damaged or was replaced"),
        ('"file": "', '"file": "no-', "cannot read the adapter"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(run, tmp_path, pattern, replacement, message):
    folder = shutil.copytree(run.out, tmp_path / "copy", ignore=shutil.ignore_patterns("work"))
    (folder / "adapter.json").write_text((run.out / "adapter.json").read_text().replace(pattern, replacement))
    refused = shortlist("search", *run.tools, "--adapter", folder, "hello")
    assert refused.returncode == 1 and message in refused.stderr


def test_another_base_model_is_refused(run, tmp_path):
    (tmp_path / "other.gguf").write_bytes(b"GGUF")
    refused = shortlist("ask", *run.tools, "--adapter", run.out, "--model", tmp_path / "other.gguf", "hello")
    assert refused.returncode == 1 and "were trained on granite-4.0-350m" in refused.stderr


def test_without_cases_it_says_what_is_needed(owner, tmp_path):
    command = [TRAIN, "--tools", owner / "tools.json", "--out", tmp_path]
    refused = subprocess.run(command, capture_output=True, text=True, check=False)
    assert refused.returncode == 1 and "--examples FILE" in refused.stderr and "--teacher" in refused.stderr


def test_what_is_held_back_shares_no_words_with_what_is_learnt():
    lines = [case(f"{lead}job {n}", f"t{n % 10}") for n in range(50) for lead in ("", "Please, the ")]
    lessons = [cases.lesson(line | {"calls": line["expect"]}) for line in lines]
    learnt, held = cases.split(lessons, 20)
    assert (len(learnt), len(held), len(cases.distinct(lessons))) == (80, 20, 50)
    assert not {each.wording for each in learnt} & {each.wording for each in held}


def test_the_verdict_is_plain():
    right, wrong, harmful = ({"right": n == 0, "harmful": ["call"] * (n == 2)} for n in range(3))
    for before, after, words in [
        ([wrong] * 8, [right] * 8, "The result is better."),
        ([wrong] * 8, [right] * 2 + [wrong] * 6, "NOT CLEARLY BETTER"),
        ([wrong] * 8, [right] * 7 + [harmful], "MORE HARMFUL CALLS"),
        ([right, wrong], [wrong, right], "NO BETTER"),
    ]:
        assert words in verdict(before, after, 1)
    assert interval(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert sign_test(9, 1) == 22 / 1024
