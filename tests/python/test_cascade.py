"""`--fallback`: a script or the real default model routes, and a second model takes what it is unsure of."""

import hashlib
import json
import urllib.request
from pathlib import Path

import pytest
from mcp_support import ROOT, ScriptedModel, ask, calls, chunk, daemon, eventually, says, shortlist

pytestmark = pytest.mark.offline

MINUTES = {"properties": {"minutes": {"type": "integer"}}, "required": ["minutes"]}
TOOLS = [
    {"name": "set_timer", "description": "Start a countdown timer.", "inputSchema": MINUTES},
    {"name": "lock_door", "description": "Lock the front door."},
    {"name": "emergency_stop", "description": "Stop all motors at once."},
]
RULES = [
    {"when": "surely", "call": "lock_door", "confidence": 0.9},
    {"when": "perhaps", "call": "lock_door", "confidence": 0.4},
    {"when": "whoa", "call": "emergency_stop", "confidence": 0.35},
    {"when": "hello", "confidence": 0.95, "text": "Small hello"},
]
TIMER = ("set_timer", {"minutes": 5})


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    return ["--tools", tmp_path / "tools.json"]


@pytest.fixture
def cascade(tmp_path, tools):
    (tmp_path / "script.json").write_text(json.dumps(RULES))
    with ScriptedModel() as model:
        yield model, [*tools, "--script", tmp_path / "script.json", "--fallback", model.url]


def outcome(answer):
    record = answer["record"]
    handover = record.get("handover", {}).get("reason")
    return [call["name"] for call in answer["calls"]], record["model"], handover


def test_the_fallback_takes_unsure_requests_and_the_text_but_no_emergency_stop(cascade):
    model, flags = cascade
    model.script = [calls(TIMER), says("Large hello"), calls("lock_door")]
    requests = ["surely", "perhaps 5 minutes", "hello", "whoa", "no rule has this"]
    answers = ask(*flags, requests=requests)
    assert [outcome(answer) for answer in answers] == [
        (["lock_door"], "scripted", None),
        (["set_timer"], "large", "unsure"),
        ([], "large", "text"),
        (["emergency_stop"], "scripted", None),
        (["lock_door"], "large", "unsure"),
    ]
    record = answers[1]["record"]
    assert record["handover"] == {"from": "scripted", "reason": "unsure", "confidence": pytest.approx(0.4)}
    assert record["confidence"] is None and record["prompt_tokens"] > 100
    assert record["upstream"]["server"] == answers[2]["record"]["upstream"]["server"] == model.url
    assert answers[2]["text"] == "Large hello" and [len(model.offered(at)) for at in (0, 1)] == [3, 0]
    [kept] = ask(*flags, "--fallback-below", 0.3, requests=["perhaps"])
    assert outcome(kept) == (["lock_door"], "scripted", None)


def test_thresholds_and_denials_hold_for_the_fallbacks_calls(cascade):
    model, flags = cascade
    model.script = [calls("lock_door"), calls(TIMER)]
    agreed, other = ask(*flags, "--min-confidence", 0.3, requests=["perhaps", "perhaps 5 minutes"])
    assert outcome(agreed) == (["lock_door"], "large", "unsure")
    assert not other["calls"] and other["record"]["withheld"][0]["reason"] == "unsure"
    model.script = [calls(TIMER)]
    [denied] = ask(*flags, "--deny", "set_timer", requests=["perhaps lock the front door"])
    assert "set_timer" not in model.offered() and outcome(denied) == (["lock_door"], "scripted", None)


def test_the_first_model_answers_if_the_fallback_fails_before_it_has_spoken(cascade, tmp_path):
    model, flags = cascade
    down = (503, {}, {"error": {"message": "loading"}})
    model.script = [down, down, [chunk({"content": "Half " * 20})]]
    called, written, broken = ask(*flags, requests=["perhaps", "hello", "hello"])
    assert outcome(called) == (["lock_door"], "scripted", None) and written["text"] == "Small hello"
    assert all("the fallback failed" in answer["record"]["warnings"][0] for answer in (called, written))
    assert "before it was complete" in broken["error"]["message"]
    model.script = [says("Large", " hello")]
    with daemon(tmp_path, *flags) as served:
        eventually(lambda: json.load(urllib.request.urlopen(f"{served.url}/health"))["warm"])
        messages = [{"role": "user", "content": "hello"}]
        parts = list(served.openai.chat.completions.create(model="scripted", messages=messages, stream=True))
    assert "".join(part.choices[0].delta.content or "" for part in parts) == "Large hello"
    assert model.requests[-1]["model"] == "large"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--fallback", "ftp://box"], "--fallback: "),
        (["--fallback-below", "50"], "from 0 to 1"),
        (["--fallback", "Qwen3-4B", "--upstream", "http://127.0.0.1:1"], "takes no --fallback"),
    ],
)
def test_bad_settings_are_refused(tools, flags, cause):
    done = shortlist("ask", *tools, *flags, "Hi")
    assert done.returncode == 2 and cause in done.stderr


@pytest.mark.models
def test_a_second_local_model_answers_and_every_file_has_its_hash(tools, tmp_path):
    weights = Path(shortlist("models", "path").stdout.strip())
    (tmp_path / "second.gguf").symlink_to(weights)
    flags = [*tools, "--fallback", tmp_path / "second.gguf", "--prefix-disk", 0]
    [answer] = ask(*flags, "--fallback-below", 1, "--top-k", 1, requests=["Set a timer for 5 minutes"])
    assert outcome(answer) == (["set_timer"], "second", "unsure")
    files = {
        "model": weights,
        "fallback": weights,
        "adapter": ROOT / "models/granite-4.0-350m.router.gguf",
        "embedder_adapter": ROOT / "models/all-MiniLM-L6-v2.retriever.safetensors",
    }
    for key, file in files.items():
        assert answer["record"]["hashes"][key] == hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    report = json.loads(shortlist("doctor", "--json", *flags).stdout)
    assert report["plan"]["fallback_bytes"] > weights.stat().st_size
    refused = shortlist("ask", *flags, "--memory", "750MB", "Hi")
    assert refused.returncode == 1 and "the cascade with second needs at least" in refused.stderr
