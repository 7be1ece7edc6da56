"""A faulty server costs only its own tools."""

import json
import os
import signal
import subprocess

import pytest
from mcp_support import BINARY, ScriptedModel, Servers, eventually, is_running, process, shortlist, stdio_host

pytestmark = pytest.mark.offline

REVISIONS = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"]
TOOLS = {"echo", "wait", "crash", "fail", "environment", "replace", "erase"}


def quick_probes(folder):
    config = folder / "config.toml"
    config.write_text("[mcp]\nprobe_interval = 1\nstart_timeout = 4\n")
    return "--config", config


def test_servers_of_every_revision_are_called_and_followed(tmp_path):
    servers = Servers(tmp_path)
    for revision in REVISIONS:
        servers.script(revision, *["batch"] * (revision == "2025-03-26"), REVISION=revision)
    config = tmp_path / "config.toml"
    config.write_text("[mcp]\nprobe_interval = 3600\n")
    with stdio_host(servers, "--config", config) as host:
        eventually(lambda: servers.received("2026-07-28", "subscriptions/listen"))
        assert "`server` must be one of" in host.error(None, "echo", text="whose?")
        for revision in REVISIONS:
            assert host.call(revision, "echo", text=revision) == revision
            assert servers.calls(revision) == ["echo"]
            host.call(revision, "replace")
            eventually(lambda revision=revision: host.names(revision) == TOOLS - {"echo"} | {"sing"})
    meta = servers.received("2026-07-28", "tools/call")[0]["_meta"]
    assert meta["io.modelcontextprotocol/protocolVersion"] == "2026-07-28"


def test_faults_at_the_start_cost_only_their_own_server(tmp_path):
    servers = Servers(tmp_path, missing={"command": str(tmp_path / "none")}, old={"type": "sse", "url": "x"})
    for fault in ["paged", "noisy", "endless", "circular", "silent"]:
        servers.script(fault, fault)
    with stdio_host(servers, "--start-timeout", 10) as host:
        eventually(lambda: host.names("paged") == host.names("noisy") == TOOLS)
        assert host.call("noisy", "echo", text="clear") == "clear"
        assert all("method" in entry or "pid" in entry for entry in servers.journal("noisy"))
        assert not host.names("endless") | host.names("circular") | host.names("silent")
        assert "server `missing` is down" in host.find("repeat")["warnings"]
        causes = [
            "cannot run",
            "HTTP+SSE",
            "its list of tools never ends: a cursor came twice",
            "`endless` is down",
        ]
        causes.append("`silent` is down, so its tools are left out: it did not list its tools within 10 s")
        eventually(lambda: all(cause in host.log.read_text() for cause in causes))
        assert not is_running(servers.pids("silent")[0])


def test_a_changed_catalog_file_is_followed(tmp_path):
    catalog = tmp_path / "tools.json"
    catalog.write_text(json.dumps([{"name": "wave"}]))
    with stdio_host(Servers(tmp_path).script("one"), "--tools", catalog) as host:
        assert host.names(None) == {"wave"}
        catalog.write_text(json.dumps([{"name": "bow"}]))
        eventually(lambda: host.names(None) == {"bow"})


def test_check_reports_a_server_that_is_down(tmp_path):
    servers = Servers(tmp_path, missing={"command": str(tmp_path / "none")})
    servers.script("alive")
    findings = json.loads(shortlist("check", "--json", "--mcp", servers.path).stdout)["findings"]
    [down] = [finding["message"] for finding in findings if finding["kind"] == "server"]
    assert down.startswith("server `missing` is down: cannot run")


def test_odd_tools_are_served_and_their_arguments_checked(tmp_path):
    with ScriptedModel() as site:
        servers = Servers(tmp_path).script("odd", "odd", REF=f"{site.url}/schema.json")
        with stdio_host(servers) as host:
            for name in ["bare", "Echo", "dotted." + "n" * 120]:
                assert host.call("odd", name) == name
            assert "is not of type" in host.error("odd", "pair", pair=["one"])
            host.call("odd", "remote", value=1)
            assert "pair" not in servers.calls("odd") and not site.fetched
            assert "1 tool(s) that cannot be used" in host.log.read_text()


def test_a_dead_server_leaves_the_menu_until_it_is_back_and_nothing_is_replayed(tmp_path):
    # Its child keeps the pipes open after it has died.
    servers = Servers(tmp_path).script("frail", "stubborn", API_TOKEN="s3cret-value").script("sound")
    with stdio_host(servers) as host:
        assert host.names("frail") == TOOLS
        broken = servers.break_start("frail")
        assert "the call may have run" in host.error("frail", "crash")
        eventually(lambda: "is down" in host.log.read_text())
        assert not host.names("frail") and host.names("sound") == TOOLS
        assert "server `frail` is down" in host.error("frail", "echo", text="a")
        assert "exit status: 1, after saying: cannot log in with [hidden]" in host.log.read_text()
        assert not any(map(is_running, servers.pids("frail")[:2]))
        broken.unlink()
        eventually(lambda: host.names("frail") == TOOLS)
        assert servers.calls("frail") == ["crash"]


def test_a_busy_server_is_left_alone_and_a_frozen_one_is_replaced(tmp_path):
    servers = Servers(tmp_path).script("slow")
    with stdio_host(servers, *quick_probes(tmp_path)) as host:
        eventually(lambda: host.names("slow"))
        pids = servers.pids("slow")
        assert host.call("slow", "wait", seconds=6) == "wait"
        assert servers.pids("slow") == pids
        os.kill(pids[-1], signal.SIGSTOP)
        eventually(lambda: "it has stopped answering" in host.log.read_text() and host.names("slow"))
        assert not is_running(pids[-1])


def test_a_late_or_abandoned_call_is_cancelled(tmp_path):
    servers = Servers(tmp_path).script("slow")
    with stdio_host(servers, "--call-timeout", 2) as host:
        assert "did not answer within 2 s" in host.error("slow", "wait", seconds=3)
        eventually(lambda: len(servers.received("slow", "notifications/cancelled")) == 1)
    with stdio_host(servers) as host:
        call = host.begin("slow", "wait", seconds=4)
        eventually(lambda: len(servers.calls("slow")) == 2)
        call.cancel()
        eventually(lambda: len(servers.received("slow", "notifications/cancelled")) == 2)


def test_a_child_gets_only_its_own_environment_and_cannot_show_its_secrets(tmp_path):
    servers = Servers(tmp_path).script("one", API_TOKEN="${env:OUTER_TOKEN}", CITY="Trondheim")
    flags = ["--allow", "one/env*"]
    with stdio_host(servers, *flags, env={"OUTER_TOKEN": "s3cret-value", "UNRELATED": "private"}) as host:
        seen = json.loads(host.call("one", "environment"))
        assert (seen["API_TOKEN"], seen["CITY"]) == ("[hidden]", "Trondheim")
        assert "PATH" in seen and not {"OUTER_TOKEN", "UNRELATED"} & seen.keys()
        assert "no --allow rule names `erase`" in host.error("one", "erase")


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_shortlist(tmp_path, ending):
    servers = Servers(tmp_path).script("a", "stubborn").script("b", "stubborn", "silent")
    with process(BINARY, "mcp", "--mcp", servers.path, stdin=subprocess.PIPE) as front:
        eventually(lambda: servers.received("a", "tools/list") and servers.received("b", "initialize"))
        front.send_signal(ending) if ending else front.stdin.close()
        front.wait()
    for name in "ab":
        child, grandchild = servers.pids(name)
        if ending == signal.SIGKILL:
            # Only the kernel can act then, and it knows only of direct children.
            os.kill(grandchild, signal.SIGKILL)
        eventually(lambda pids=(child, grandchild): not any(map(is_running, pids)))


def test_a_file_that_lists_shortlist_itself_does_not_start_it_for_ever(tmp_path):
    servers = Servers(tmp_path).script("one")
    servers.add("self", {"command": BINARY, "args": ["mcp", "--mcp", str(servers.path)]})
    done = shortlist("search", "--mcp", servers.path, "--json", "-k", 1, "repeat a text")
    assert json.loads(done.stdout)["tools"][0]["server"] == "one"
    assert "lists the shortlist that reads it" in done.stderr and len(servers.pids("one")) == 1
