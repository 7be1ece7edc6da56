"""The `ollama` package against the daemon, and what Home Assistant and Open WebUI send through it."""

import json
import re
import urllib.request

import ollama
import pytest
from serving import CITY, TOOLS, daemon, get, tool, user

PARIS = [user("What is the weather in Paris?")]


@pytest.fixture(scope="module")
def url():
    with daemon("--ctx", "2048") as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    return ollama.Client(host=url)


def calls(*parts):
    return [(c.function.name, c.function.arguments) for part in parts for c in part.message.tool_calls or []]


def test_clients_can_discover_the_model(client, url):
    (model,) = client.list().models
    assert model.modified_at.year >= 2025 and model.size > 10**8
    assert [running.model for running in client.ps().models] == [model.model]
    assert "tools" in client.show(model.model).capabilities
    assert re.fullmatch(r"\d+\.\d+\.\d+", get(f"{url}/api/version")["version"])


def test_any_name_is_ready_without_a_download(client):
    assert client.pull("llama3.2:3b").status == "success"
    assert [part.status for part in client.pull("llama3.2:3b", stream=True)] == ["success"]
    assert client.chat("llama3.2:3b").done_reason == "load"


def test_home_assistant_runs_the_loop_without_ids(client):
    settings = {"tools": TOOLS, "stream": True, "keep_alive": "300.0s", "think": False}
    settings["options"] = {"num_ctx": 8192.0, "num_predict": 60.0}
    first = list(client.chat("any", PARIS, **settings))
    assert calls(*first) == [("get_weather", {"city": "Paris"})]
    assert [(part.message.role, part.done) for part in first] == [("assistant", False), ("assistant", True)]

    second = list(
        client.chat("any", [*PARIS, first[0].message, {"role": "tool", "content": "17 C"}], **settings)
    )
    assert not calls(*second) and "17" in "".join(part.message.content for part in second)
    assert len(second) > 3 and second[-1].done_reason == "stop" and second[-1].eval_count > 0


def test_a_result_whose_call_was_trimmed_away_is_harmless(client):
    history = [{"role": "tool", "content": "17 C", "tool_name": "get_weather"}, user("Lock the door.")]
    assert calls(client.chat("any", history, tools=TOOLS, keep_alive=-1, think="low")) == [("lock_door", {})]


def test_a_stripped_schema_still_gives_a_call(client):
    optional = tool("get_weather", "Get the weather.", city={"anyOf": [{"type": "string"}, {"type": "null"}]})
    assert calls(client.chat("any", PARIS, tools=[optional])) == [("get_weather", {"city": "Paris"})]


def test_plain_chat_keeps_its_format_and_limit(client):
    cut = client.chat("any", [user("Count from 1 to 30.")], format="", options={"num_predict": 4})
    assert (cut.done_reason, cut.eval_count) == ("length", 4) and cut.message.content
    placed = client.chat("any", [user("I live in Oslo.")], format=CITY)
    assert json.loads(placed.message.content) == {"city": "Oslo"}
    free = client.chat("any", [user("Give the capital of Peru as JSON.")], format="json")
    assert isinstance(json.loads(free.message.content), dict)


def test_open_webui_history_is_read_and_the_last_line_has_the_record(url):
    call = {"id": "1", "index": 0, "function": {"name": "get_weather", "arguments": {"city": "Paris"}}}
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "17"},
    ]
    body = {"model": "a\u2028b", "messages": PARIS + history, "tools": TOOLS, "options": {"num_predict": 3}}
    with urllib.request.urlopen(f"{url}/api/chat", json.dumps(body).encode()) as response:
        *parts, last = (json.loads(line) for line in response.read().decode().splitlines())
    assert parts and last["done"] and last["shortlist"]["prompt_tokens"] == last["prompt_eval_count"]


def test_errors_are_text(client):
    with pytest.raises(ollama.ResponseError) as refusal:
        list(client.chat("any", [user("word " * 3000)], stream=True))
    assert refusal.value.status_code == 400 and re.search(r"3\d\d\d tokens.*2048", refusal.value.error)


def test_embeddings(client):
    assert [len(vector) for vector in client.embed("any", ["one", "two"]).embeddings] == [384, 384]
