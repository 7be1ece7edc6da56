"""`--upstream` against a real llama-server, and against a scripted server for its faults."""

import json
import re
import shutil
import subprocess
import threading
import urllib.error
import urllib.request
from pathlib import Path

import jsonschema
import ollama
import openai
import pytest
from mcp_support import (
    PATIENCE,
    ROBOT,
    ROOT,
    ScriptedModel,
    ask,
    calls,
    chunk,
    daemon,
    eventually,
    free_port,
    function,
    process,
    says,
    shortlist,
)

pytestmark = pytest.mark.offline

BATTERY = [{"role": "user", "content": "How much battery is left?"}]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream")
    (folder / "key").write_text("far-away-key\n")
    with ScriptedModel() as model:
        flags = ["--upstream", model.url, "--upstream-key-file", folder / "key", "--upstream-timeout", 3]
        with daemon(folder, "--tools", ROBOT, "--budget", 400, *flags) as served:
            yield model, served


def chat(served, **fields):
    return served.openai.chat.completions.create(**{"model": "upstream", "messages": BATTERY} | fields)


def is_healthy(url):
    try:
        return urllib.request.urlopen(f"{url}/health").status == 200
    except (urllib.error.URLError, ConnectionError):
        return False


@pytest.mark.models
def test_a_real_llama_server_answers_from_a_short_menu(tmp_path):
    program = shutil.which("llama-server") or shutil.which("llama-server", path=ROOT / "target/llama.cpp/bin")
    assert program, "there is no llama-server; `scripts/setup --tests` installs it, or says how to"
    weights, port = shortlist("models", "path").stdout.strip(), free_port()
    url, quiet = f"http://127.0.0.1:{port}", {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    options = ["--port", port, "--ctx-size", 2048, "--parallel", 1, "--threads", 1, "--jinja"]
    with (
        process(program, "--model", weights, *options, **quiet),
        daemon(tmp_path, "--tools", ROBOT, "--upstream", url, "--top-k", 2) as served,
    ):
        eventually(lambda: is_healthy(url))
        first = chat(served, max_tokens=40)
        call = first.choices[0].message.tool_calls[0]
        assert call.function.name == "get_battery_status"
        assert len(first.shortlist["menu"]) == 2 and 100 < first.usage.prompt_tokens < 1000
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"percent": 83}'}
        chunks = list(
            chat(served, messages=[*BATTERY, first.choices[0].message, result], stream=True, max_tokens=30)
        )
        pieces = [part.choices[0].delta.content for part in chunks if part.choices[0].delta.content]
        assert len(pieces) > 2 and "83" in "".join(pieces)
        assert chunks[-1].shortlist["cached_tokens"] > 0.9 * first.usage.prompt_tokens
        with pytest.raises(openai.BadRequestError, match="context"):
            chat(served, messages=[{"role": "user", "content": "battery " * 3000}])


def test_the_menu_is_short_and_the_counts_are_the_servers(scripted):
    model, served = scripted
    model.script = [calls("get_battery_status")]
    reply = chat(served, temperature=0.7, seed=5, stop=["x"], max_tokens=9)
    assert reply.choices[0].message.tool_calls[0].function.name == "get_battery_status"
    record, sent = reply.shortlist, model.requests[-1]
    assert sorted(model.offered()) == sorted(record["menu"]) and 0 < record["menu_tokens"] <= 400
    assert (record["prompt_tokens"], record["cached_tokens"], record["completion_tokens"]) == (100, 60, 7)
    assert record["upstream"] == {"server": model.url, "energy_covers": "this device only"}
    assert [sent[key] for key in ["model", "temperature", "seed", "stop", "max_tokens"]] == [
        "large",
        0.7,
        5,
        ["x"],
        9,
    ]
    assert "top_k" not in sent and model.headers[-1]["authorization"] == "Bearer far-away-key"


@pytest.mark.models
def test_no_weights_are_loaded(scripted):
    model, served = scripted
    model.script = [says("Hello")]
    assert chat(served).choices[0].message.content == "Hello"
    # Weights are read and not mapped, so they would show among the bytes that the process has read.
    read = int(re.search(r"rchar: (\d+)", Path(f"/proc/{served.process.pid}/io").read_text())[1])
    weights = Path(shortlist("models", "path").stdout.strip())
    assert 0 < read < weights.stat().st_size


def test_the_servers_models_are_listed_and_chosen(scripted):
    model, served = scripted
    assert [entry.id for entry in served.openai.models.list()] == ["large", "larger"]
    client, model.script = ollama.Client(served.url), [says("Hello", " there")]
    assert [entry.model for entry in client.list().models] == ["large", "larger"]
    assert client.chat("larger", BATTERY).message.content == "Hello there"
    assert model.requests[-1]["model"] == "larger"


def test_a_menu_keeps_its_order_and_the_tools_that_were_called(scripted):
    model, served = scripted
    order = [tool["name"] for tool in json.loads(ROBOT.read_text())]
    past = {"id": "a", "type": "function", "function": {"name": "get_battery_status", "arguments": '{"cut'}}
    history = [
        {"role": "assistant", "tool_calls": [past]},
        {"role": "tool", "tool_call_id": "a", "content": "9"},
    ]
    later = [*BATTERY, *history, {"role": "user", "content": "Take a photo"}]
    model.script = [says("a")] * 3
    for messages in [BATTERY, BATTERY + history, later]:
        chat(served, messages=messages)
        assert model.offered() == sorted(model.offered(), key=order.index)
        assert "get_battery_status" in model.offered()
    assert json.dumps(model.requests[-3]["tools"]) == json.dumps(model.requests[-2]["tools"])
    assert json.loads(model.requests[-1]["messages"][1]["tool_calls"][0]["function"]["arguments"]) == {
        "raw": '{"cut'
    }


def test_names_that_the_server_would_refuse_are_mapped_there_and_back(scripted):
    model, served = scripted
    name = "battery.level." + "x" * 80
    choice = {"tools": [function(name)], "tool_choice": {"type": "function", "function": {"name": name}}}
    model.script = [says("No.")]
    with pytest.raises(openai.APIStatusError, match="a call was required"):
        chat(served, **choice)
    [sent] = model.offered()
    assert re.fullmatch(r"[\w-]{1,64}", sent) and model.requests[-1]["tool_choice"] == "required"
    model.script = [calls(sent, sent)]
    assert [call.function.name for call in chat(served, **choice).choices[0].message.tool_calls] == [name] * 2


def test_text_streams_through_and_a_departure_is_passed_on(scripted):
    model, served = scripted
    seen, hung_up = threading.Event(), threading.Event()

    def endless(connection):
        seen.wait(PATIENCE)
        try:
            while not hung_up.wait(0.1):
                connection.sendall(f"data: {json.dumps(chunk({}))}\n\n".encode())
        except OSError:
            hung_up.set()

    model.script = [[chunk({"content": "First"}), endless]]
    with chat(served, stream=True) as stream:
        assert next(filter(None, (part.choices[0].delta.content for part in stream))) == "First"
        seen.set()
    assert hung_up.wait(PATIENCE)


@pytest.mark.parametrize(
    ("reply", "status", "cause"),
    [
        ((429, {"retry-after": "7"}, {"error": {"message": "slow down"}}), 429, "slow down"),
        ((401, {}, {"detail": "far-away-key is wrong"}), 401, "[hidden] is wrong"),
        ((200, {}, "a page"), 502, "before it was complete"),
        ([chunk({"content": "Half"})], 502, "before it was complete"),
        ([{"error": {"message": "out of memory", "code": 500}}], 500, "out of memory"),
        ([lambda connection: connection.recv(1)], 504, "sent nothing for 3 s"),
        (calls("levitate"), 502, "which it was not offered"),
        (calls(("get_battery_status", [])), 502, "breaks its schema"),
    ],
)
def test_errors_are_passed_on(scripted, reply, status, cause):
    model, served = scripted
    model.script = [reply]
    with pytest.raises(openai.APIStatusError) as raised:
        chat(served)
    assert raised.value.status_code == status and cause in raised.value.message
    assert raised.value.response.headers.get("retry-after") == ("7" if status == 429 else None)


def test_the_penalty_has_both_servers_names_and_unreported_figures_are_named(scripted):
    model, served = scripted
    usage = {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 9}}
    model.script = [[chunk({"reasoning": "Let me see"}), chunk({}, "length"), usage]]
    cached, thinking = chat(served, extra_body={"repeat_penalty": 1.1}).shortlist["warnings"][-2:]
    assert "what it had cached" in cached and "token limit on thinking" in thinking
    sent = model.requests[-1]
    assert sent["repeat_penalty"] == sent["repetition_penalty"] == 1.1 and "reasoning_effort" not in sent


def test_ollama_is_shown_the_bounds_and_held_to_a_required_call(tmp_path):
    speed = {"type": "integer", "description": "Percent.", "minimum": 0, "maximum": 100}
    parameters = {
        "properties": {"speed": speed, "way": {"$ref": "#/$defs/way"}},
        "$defs": {"way": {"enum": ["left", "right"]}},
    }
    tools = [{"type": "function", "function": {"name": "drive", "parameters": parameters}}, function("wait")]
    call = {"name": "drive", "arguments": {"speed": 5, "way": "left"}}
    with ScriptedModel(is_ollama=True) as model, daemon(tmp_path, "--upstream", model.url) as served:
        model.script = [says("Hello"), says(json.dumps(call)[:9], json.dumps(call)[9:])]
        assert chat(served, tools=tools).choices[0].message.content == "Hello"
        said = [{"role": "user", "content": "Drive left at speed 5"}]
        parts = chat(served, messages=said, tools=tools, tool_choice="required", stream=True)
        deltas = [part.choices[0].delta for part in parts]
    [made] = [made.function for delta in deltas for made in delta.tool_calls or []]
    assert {"name": made.name, "arguments": json.loads(made.arguments)} == call
    assert not any(delta.content for delta in deltas)

    free, required = model.requests
    shown = free["tools"][0]["function"]["parameters"]["properties"]["speed"]["description"]
    assert (shown, free["reasoning_effort"]) == ("Percent. (minimum: 0, maximum: 100)", "none")
    assert "response_format" not in free and model.fetched.count("/api/version") == 1
    allows = jsonschema.Draft202012Validator(required["response_format"]["json_schema"]["schema"]).is_valid
    assert allows(call) and allows({"name": "wait", "arguments": {}})
    assert not any(allows(call | {"arguments": wrong}) for wrong in [{"speed": 101}, {"way": "up"}])


def test_the_full_list_can_be_compared(scripted):
    model, served = scripted
    model.script = [says("Short"), says("Full")]
    reply = chat(served, extra_body={"shortlist": {"compare": True}})
    assert reply.shortlist["baseline"]["text"] == "Full" and len(model.offered()) == 70


def test_a_taught_example_names_the_tool_for_the_server_too(tmp_path):
    examples = tmp_path / "examples.yaml"
    examples.write_text("version: 1\nexamples:\n  get_battery_status:\n    - Feeling peckish?\n")
    with ScriptedModel() as model:
        model.script = [calls("get_battery_status")]
        flags = ["--tools", ROBOT, "--examples", examples, "--upstream", model.url]
        [answer] = ask(*flags, requests=["Feeling peckish?"])
        assert answer["calls"][0]["name"] == "get_battery_status"
        assert (model.offered(), model.requests[0]["tool_choice"]) == (["get_battery_status"], "required")


def test_a_server_that_is_gone_is_named_without_its_password():
    address = f"127.0.0.1:{free_port()}"
    done = shortlist("ask", "--json", "--tools", ROBOT, "--upstream", f"http://me:hush@{address}", "Hi")
    message = json.loads(done.stdout)["error"]["message"]
    assert "cannot be reached" in message and address in message
    assert "hush" not in done.stdout + done.stderr
