"""`shortlist mcp` before the reference servers, with the official SDK as its host."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from mcp import MCPError
from mcp_support import (
    BINARY,
    ROBOT,
    Servers,
    eventually,
    free_port,
    is_listening,
    process,
    reference,
    shortlist,
    stdio_host,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("front")
    (folder / "note.txt").write_text("The gate code is 4711.")
    return folder


@pytest.fixture(scope="module")
def host(folder):
    servers = Servers(
        folder,
        files=reference("filesystem", folder),
        memory=reference("memory", MEMORY_FILE_PATH=str(folder / "memory.jsonl")),
        everything=reference("everything", "stdio", str(folder)),
        time=reference("time"),
    )
    with stdio_host(servers, "--tools", ROBOT, "--start-timeout", 300) as host:
        yield host


def test_two_tools_stand_for_all_in_under_400_tokens(host, tmp_path):
    listed = host.tools()
    assert [tool.name for tool in listed.tools] == ["find_tools", "call_tool"]
    assert listed.next_cursor is None
    assert listed.tools[1].annotations.destructive_hint
    with stdio_host(Servers(tmp_path).script("one")) as small:
        assert small.tools().tools == listed.tools
    catalog = tmp_path / "two.json"
    catalog.write_text(listed.model_dump_json(by_alias=True, exclude_none=True))
    counted = json.loads(shortlist("search", "--tools", catalog, "--json", "tools").stdout)
    assert len(counted["tools"]) == 2 and counted["tokens"] < 400


@pytest.mark.parametrize(
    ("query", "server", "name"),
    [
        ("read a text file", "files", "read_text_file"),
        ("what time is it in Tokyo", "time", "get_current_time"),
        ("search the knowledge graph", "memory", "search_nodes"),
        ("add two numbers", "everything", "get-sum"),
    ],
)
def test_tools_are_found_on_every_server(host, query, server, name):
    assert (server, name) in [(tool["server"], tool["name"]) for tool in host.find(query)["tools"]]


def test_found_tools_fit_the_budget(host):
    small, large = (host.find("work with files", k=50, budget=budget) for budget in [300, 1500])
    assert 0 < small["tokens"] <= 300 < large["tokens"] <= 1500


def test_results_pass_through_whole(host, folder):
    assert host.call("files", "read_text_file", path=str(folder / "note.txt")) == "The gate code is 4711."
    assert "Asia/Tokyo" in host.call(None, "get_current_time", timezone="Asia/Tokyo")
    host.call(
        "memory", "create_entities", entities=[{"name": "Ada", "entityType": "cat", "observations": []}]
    )
    assert host.begin("memory", "read_graph").result().structured_content["entities"][0]["name"] == "Ada"
    assert "image" in [part.type for part in host.begin("everything", "get-tiny-image").result().content]
    assert "ENOENT" in host.error("files", "read_text_file", path=str(folder / "none.txt"))


def test_mistakes_are_results_that_name_the_cause(host):
    assert '"path" is a required property; the call was not made' in host.error("files", "read_text_file")
    assert "no tool is named" in host.error("files", "levitate")
    assert '`server` must be one of ["files"]' in host.error("time", "read_text_file", path="a")
    assert "comes from a catalog file" in host.error(None, "get_battery_status")
    assert host.find("battery status")["tools"][0]["callable"] is False
    for arguments, cause in [
        ({}, "missing field `query`"),
        ({"query": " "}, "`query` is empty"),
        ({"query": "a", "k": 0}, "nonzero"),
        ({"query": "a", "budget": 1}, "raise the budget"),
    ]:
        result = host.use("find_tools", arguments)
        assert result.is_error and cause in result.content[0].text
    with pytest.raises(MCPError, match="find_tools"):
        host.use("read_text_file", {})


def pid_of_everything(folder):
    """The server that the `host` fixture started, known by the folder in its arguments."""
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if f"mcp-server-everything\0stdio\0{folder}\0" in path.read_text():
                return int(path.parent.name)
        except OSError:
            continue
    raise AssertionError("it is not running")


def long_call(host, server):
    """Starts a call of ten minutes, and returns once the server has it."""
    call = host.begin(server, "trigger-long-running-operation", duration=600, steps=1)
    for _ in range(3):
        host.call(server, "echo", message="after it")
    return call


def test_killing_a_server_fails_its_call_and_the_next_call_works(host, folder):
    for _ in range(2):
        call = long_call(host, "everything")
        os.kill(pid_of_everything(folder), signal.SIGKILL)
        assert "was lost during the call; the call may have run" in call.result().content[0].text
        assert host.call("everything", "echo", message="back") == "Echo: back"


def test_a_server_over_http_is_used_lost_and_found_again(tmp_path):
    port = free_port()
    command = [reference("everything")["command"], "streamableHttp"]
    options = {"env": os.environ | {"PORT": str(port)}, "stdout": subprocess.DEVNULL}
    servers = Servers(tmp_path, far={"type": "http", "url": f"http://127.0.0.1:{port}/mcp"})
    with process(*command, **options) as server:
        eventually(lambda: is_listening(port))
        with stdio_host(servers) as host:
            call = long_call(host, "far")
            server.kill()
            assert "was lost during the call" in call.result().content[0].text
            eventually(lambda: not host.names("far"))
            with process(*command, **options):
                eventually(lambda: host.names("far"))
                assert host.call("far", "get-sum", a=2, b=3).endswith("5.")


def test_the_handshake_of_each_revision_is_answered(tmp_path):
    servers = Servers(tmp_path).script("one")
    with stdio_host(servers, mode="2026-07-28") as host:
        assert host.call("one", "echo", text="new") == "new"
        assert host.tools().ttl_ms > 0
    with stdio_host(servers, mode="legacy") as host:
        assert host.call("one", "echo", text="old") == "old"


def test_stdout_holds_only_the_protocol_and_a_batch_is_refused_in_words(tmp_path):
    servers = Servers(tmp_path).script("one", "noisy")
    hello = {"protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    find = {"name": "find_tools", "arguments": {"query": "repeat"}}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with process(BINARY, "mcp", "--mcp", servers.path, **pipes) as front:

        def exchange(message):
            print(json.dumps(message), file=front.stdin, flush=True)
            return json.loads(front.stdout.readline())

        request = {"jsonrpc": "2.0", "id": 1}
        reply = exchange(request | {"method": "initialize", "params": hello})
        assert reply["result"]["protocolVersion"] == "2025-03-26"
        assert exchange([request | {"method": "ping"}])["error"]["code"] == -32600
        assert (
            "echo"
            in exchange(request | {"method": "tools/call", "params": find})["result"]["content"][0]["text"]
        )
        assert front.communicate()[0] == "" and front.returncode == 0
