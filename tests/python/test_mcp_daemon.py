"""The daemon before MCP servers: its `/mcp` route, and calls run on the chat routes."""

import json
import signal
import urllib.error
import urllib.request

import httpx2
import ollama
import openai
import pytest
from mcp.client.streamable_http import streamable_http_client
from mcp_support import (
    ScriptedModel,
    Servers,
    calls,
    connect,
    daemon,
    eventually,
    function,
    is_running,
    reference,
    says,
    shortlist,
    stdio_host,
)

pytestmark = pytest.mark.offline

KEY = "open-sesame"
BEARER = {"Authorization": f"Bearer {KEY}"}
ALLOWED = ["crash", "echo", "environment", "wait"]
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("daemon")
    (folder / "key").write_text(KEY)
    servers = Servers(folder, broken={"command": "false"}).script("one", API_TOKEN="s3cret-value")
    flags = [
        "--mcp",
        servers.path,
        "--execute",
        "--allow",
        ",".join(ALLOWED),
        "--api-key-file",
        folder / "key",
    ]
    with (
        ScriptedModel() as model,
        daemon(folder, *flags, "--upstream", model.url, "--log-text", key=KEY) as served,
    ):
        yield model, servers, served


def chat(served, messages, **fields):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return served.openai.chat.completions.create(model="large", messages=messages, **fields)


def http(url, body=None, **headers):
    kinds = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), kinds | headers)
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def remote_host(served, **options):
    client = httpx2.AsyncClient(headers=BEARER, timeout=None)
    return connect(streamable_http_client(f"{served.url}/mcp", http_client=client), **options)


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_a_host_finds_and_calls_over_http(setup, mode):
    _, servers, served = setup
    with remote_host(served, mode=mode) as host:
        assert [tool.name for tool in host.tools().tools] == ["find_tools", "call_tool"]
        assert host.find("repeat a text")["tools"][0]["name"] == "echo"
        assert host.call("one", "echo", text=mode) == mode
        assert "no --allow rule" in host.error("one", "erase")
        starts = len(servers.pids("one"))
        assert "may have run" in host.error("one", "crash")
        assert host.call("one", "echo", text="back") == "back"
        assert len(servers.pids("one")) == starts + 1
        eventually(lambda: "echo" in host.names("one"))


def test_the_key_and_the_origin_and_host_checks_hold(setup):
    url = f"{setup[2].url}/mcp"
    assert http(url, PING, **BEARER)[0] == 200
    assert http(url, PING)[0] == 401
    assert http(url, PING, **BEARER, Origin="http://elsewhere.test")[0] == 403
    assert http(url, PING, **BEARER, Host="elsewhere.test")[0] == 403
    assert http(url, PING, **BEARER, Host="192.0.2.7:8080")[0] == 200
    assert http(url, [PING], **BEARER)[0] == 400


def test_headers_reach_a_server_over_http(setup, tmp_path):
    url = f"{setup[2].url}/mcp?token=in-the-url"
    servers = Servers(tmp_path, far={"url": url, "headers": {"Authorization": "Bearer ${env:FAR_KEY}"}})
    with stdio_host(servers.add("locked", {"url": url}), env={"FAR_KEY": KEY}) as host:
        assert (
            host.call("far", "call_tool", name="echo", arguments={"text": "twice removed"}) == "twice removed"
        )
        assert "`locked` is down" in host.log.read_text() and "in-the-url" not in host.log.read_text()


def test_calls_are_run_on_both_chat_routes(setup):
    model, _, served = setup
    model.script = [calls(("echo", {"text": "a"})), says("It ", "said a.")] * 2
    chunks = list(chat(served, "Repeat a", stream=True, tool_choice="required"))
    assert "".join(part.choices[0].delta.content or "" for part in chunks) == "It said a."
    assert chunks[-1].choices[0].finish_reason == "stop" and not any(
        c.choices[0].delta.tool_calls for c in chunks
    )
    assert [len(step["calls"]) for step in chunks[-1].shortlist["steps"]] == [1, 0]
    assert [request["tool_choice"] for request in model.requests[-2:]] == ["required", "auto"]
    assert model.offered() == ALLOWED
    reply = ollama.Client(served.url, headers=BEARER).chat("large", [{"role": "user", "content": "Repeat a"}])
    assert reply.message.content == "It said a." and not reply.message.tool_calls


@pytest.mark.parametrize("claim", [{}, {"server": "one"}])
def test_a_requests_own_tool_is_returned_though_its_name_matches(setup, claim):
    model, servers, served = setup
    before, model.script = servers.calls("one"), [calls("crash")]
    reply = chat(served, "Crash", tools=[function("crash") | claim])
    assert reply.choices[0].message.tool_calls[0].function.name == "crash"
    assert sorted(model.offered()) == ALLOWED and servers.calls("one") == before


def test_a_turn_that_mixes_both_runs_ours_once_and_returns_theirs(setup):
    model, servers, served = setup
    ours, tools, before = ("echo", {"text": "mixed"}), [function("wave")], len(servers.calls("one"))
    model.script = [calls(ours, "wave"), calls(ours), says("Both done.")]
    messages = [{"role": "user", "content": "Repeat mixed, and wave"}]
    first = chat(served, messages, tools=tools).choices[0]
    assert [call.function.name for call in first.message.tool_calls] == ["wave"]
    assert first.finish_reason == "tool_calls"
    messages += [
        first.message,
        {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "waved"},
    ]
    assert chat(served, messages, tools=tools).choices[0].message.content == "Both done."
    assert [turn["content"] for turn in model.requests[-2]["messages"] if turn["role"] == "tool"] == [
        "mixed",
        "waved",
    ]
    assert servers.calls("one")[before:] == ["echo"]


@pytest.mark.parametrize("keeps_ids", [True, False])
def test_two_conversations_with_the_same_words_never_get_each_others_results(setup, keeps_ids):
    model, _, served = setup
    tools, request = [function("wave")], {"role": "user", "content": f"Repeat it and wave ({keeps_ids})"}
    replies = {}
    for secret in ["first", "second"]:
        model.script = [calls(("echo", {"text": secret}), "wave")]
        replies[secret] = (
            chat(served, [request], tools=tools).choices[0].message.model_dump(exclude_none=True)
        )
    for secret, other in [("first", "second"), ("second", "first")]:
        [call] = replies[secret]["tool_calls"]
        call["id"] = call["id"] if keeps_ids else "rewritten"
        model.script = [says("Done.")]
        result = {"role": "tool", "tool_call_id": call["id"], "content": "waved"}
        chat(served, [request, replies[secret], result], tools=tools)
        sent = json.dumps(model.requests[-1]["messages"])
        assert other not in sent and (secret in sent) == keeps_ids


def test_a_failure_after_a_call_is_logged_and_not_retried_by_the_client(setup):
    model, servers, served = setup
    before, model.script = (
        len(servers.calls("one")),
        [calls("environment"), (503, {}, {"error": "overloaded"})],
    )
    with pytest.raises(openai.APIStatusError, match=r"after calling `environment`.*overloaded"):
        served.openai.with_options(max_retries=2).chat.completions.create(
            model="large", messages=[{"role": "user", "content": "Show the environment"}]
        )
    assert servers.calls("one")[before:] == ["environment"]
    eventually(lambda: "after calling" in shortlist("log", "--log", served.folder / "log.sqlite").stdout)
    stats = http(f"{served.url}/v1/stats", **BEARER)[1]
    assert [server["state"] for server in json.loads(stats)["mcp"]] == ["down", "ready"]
    assert json.loads(model.requests[-1]["messages"][-1]["content"])["API_TOKEN"] == "[hidden]"
    assert "s3cret-value" not in stats + json.dumps(model.requests) + served.log.read_text()


def test_a_departed_client_cancels_its_call(setup):
    model, servers, served = setup
    before, model.script = (
        len(servers.received("one", "notifications/cancelled")),
        [calls(("wait", {"seconds": 4}))],
    )
    with pytest.raises(openai.APITimeoutError):
        chat(served, "Wait 4 seconds", timeout=3)
    eventually(lambda: len(servers.received("one", "notifications/cancelled")) > before)


def test_a_denied_tool_is_neither_found_nor_run_though_it_is_allowed(tmp_path):
    servers = Servers(tmp_path).script("one")
    rules = ["--allow", "*", "--deny", "one/erase"]
    with (
        ScriptedModel() as model,
        daemon(tmp_path, "--mcp", servers.path, "--execute", "--upstream", model.url, *rules) as served,
        remote_host(served) as remote,
        stdio_host(servers, *rules) as local,
    ):
        for host in [remote, local]:
            assert "erase" not in host.names("one") and "echo" in host.names("one")
            assert "no tool is named" in host.error("one", "erase")
        for fields in [{}, {"tools": [function("wave")]}]:
            model.script = [calls("erase")]
            with pytest.raises(openai.APIStatusError, match="not offered"):
                chat(served, "Repeat a text", **fields)
    assert servers.calls("one") == []


def test_without_execute_calls_are_returned_and_changes_are_followed(tmp_path):
    servers = Servers(tmp_path).script("one", "stubborn")
    with ScriptedModel() as model, daemon(tmp_path, "--mcp", servers.path, "--upstream", model.url) as served:
        model.script = [calls("erase"), says("Hello")]
        assert chat(served, "Erase").choices[0].message.tool_calls[0].function.name == "erase"
        chat(served, "Erase", tools=[function("wave")])
        assert model.offered() == ["wave"] and servers.calls("one") == []
        with remote_host(served) as host:
            host.call("one", "replace")
        eventually(lambda: '"sing"' in http(f"{served.url}/v1/search", {"query": "sing a song"})[1])
        served.process.send_signal(signal.SIGTERM)
        assert served.process.wait() == 0
    assert not any(map(is_running, servers.pids("one")))


@pytest.mark.models
def test_the_local_model_runs_a_call_and_a_phrase_runs_at_once(tmp_path):
    servers = Servers(tmp_path, time=reference("time")).script("one")
    config = tmp_path / "config.toml"
    config.write_text(
        '[mcp]\nfiles = "mcp.json"\nexecute = true\nallow = ["time/get_*", "one/fail"]\nstart_timeout = 300\n'
        '[[serve.phrases]]\nsay = ["stop"]\ncall = "fail"\n'
    )
    with daemon(tmp_path, "--config", config, "--warm-up=false") as served:
        reply = chat(served, "What time is it in Asia/Tokyo?", max_tokens=40)
        [call] = reply.shortlist["steps"][0]["calls"]
        assert (call["name"], call["outcome"]) == ("get_current_time", "ok")
        assert reply.choices[0].message.content and not reply.choices[0].message.tool_calls
        assert chat(served, "Stop!").choices[0].message.content == "Error: fail"
        assert servers.calls("one") == ["fail"]
