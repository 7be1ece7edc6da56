"""An overlay guards the calls that a host makes through `shortlist mcp`, and those of `--execute`."""

import json

import pytest
from mcp.types import ElicitResult
from mcp_support import Servers, ask, stdio_host

pytestmark = pytest.mark.offline

OVERLAY = """
tools:
  echo: {confirm: 'Say {text}?', success: 'I said {result}.'}
  wait: {parameters: {seconds: {maximum: 1}}}
"""


@pytest.fixture
def servers(tmp_path):
    (tmp_path / "overlay.yaml").write_text(OVERLAY)
    return Servers(tmp_path).script("one")


@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
def test_the_hosts_user_is_asked_and_only_a_yes_makes_the_call(servers, mode):
    questions = []
    answers = [("accept", {"confirm": False}), ("decline", None), ("accept", {"confirm": True})]

    async def person(_, form):
        questions.append(form.message)
        action, content = answers.pop(0)
        return ElicitResult(action=action, content=content)

    flags = ["--overlay", servers.folder / "overlay.yaml"]
    with stdio_host(servers, *flags, mode=mode, elicitation_callback=person) as host:
        for text in "ab":
            assert "did not confirm" in host.error("one", "echo", text=text)
        assert host.call("one", "echo", text="c") == "c"
        assert "maximum of 1" in host.error("one", "wait", seconds=2)
    assert (questions, servers.calls("one")) == (["Say a?", "Say b?", "Say c?"], ["echo"])


def test_a_host_that_cannot_ask_is_refused(servers):
    with stdio_host(servers, "--overlay", servers.folder / "overlay.yaml") as host:
        assert "cannot ask" in host.error("one", "echo", text="a")
    assert not servers.calls("one")


def test_execute_runs_a_call_only_after_its_yes(servers):
    script = servers.folder / "script.json"
    script.write_text(json.dumps([{"when": "repeat", "call": "echo", "arguments": {"text": "hi"}}]))
    flags = ["--mcp", servers.path, "--execute", "--allow", "one/*", "--script", script]
    flags += ["--overlay", servers.folder / "overlay.yaml"]
    answers = ask(*flags, requests=["repeat hi", "no", "repeat hi", "yes"])
    assert [answer["text"] for answer in answers] == [
        "Say hi?",
        "All right, I have not done it.",
        "Say hi?",
        "I said hi.",
    ]
    assert servers.calls("one") == ["echo"]
