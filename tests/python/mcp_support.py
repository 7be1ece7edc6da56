"""What the tests of MCP and of an upstream server share."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import openai
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("SHORTLIST_BIN", str(ROOT / "target/release/shortlist"))
ROBOT = ROOT / "examples/robot/tools.json"
PATIENCE = 120
# The user's own settings and examples must play no part.
HOME = tempfile.TemporaryDirectory()
ENV = os.environ | {"XDG_CONFIG_HOME": HOME.name, "XDG_STATE_HOME": HOME.name}


def eventually(check):
    deadline = time.monotonic() + PATIENCE
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] != "Z"
    except OSError:
        return False


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def process(*command, **options):
    with subprocess.Popen([str(word) for word in command], **{"env": ENV} | options) as child:
        try:
            yield child
        finally:
            child.kill()


def reference(name, *arguments, **env):
    """The entry of one of the protocol's own reference servers."""
    folder = Path(sys.executable).parent if name == "time" else ROOT / "target/mcp-servers/node_modules/.bin"
    return {"command": str(folder / f"mcp-server-{name}"), "args": [str(a) for a in arguments], "env": env}


class Servers:
    """A config file of servers, and what the scripted ones among them have seen."""

    def __init__(self, folder, **entries):
        self.folder, self.entries, self.path = folder, {}, folder / "mcp.json"
        for name, entry in entries.items():
            self.add(name, entry)

    def add(self, name, entry):
        self.entries[name] = entry
        self.path.write_text(json.dumps({"mcpServers": self.entries}))
        return self

    def script(self, name, *faults, **env):
        arguments = ["-IS", str(Path(__file__).with_name("scripted_server.py")), *faults]
        env["JOURNAL"] = str(self.folder / f"{name}.journal")
        return self.add(name, {"command": sys.executable, "args": arguments, "env": env})

    def journal(self, name):
        path = self.folder / f"{name}.journal"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def received(self, name, method):
        return [entry.get("params") for entry in self.journal(name) if entry.get("method") == method]

    def calls(self, name):
        return [params["name"] for params in self.received(name, "tools/call")]

    def pids(self, name):
        return [entry["pid"] for entry in self.journal(name) if "pid" in entry]

    def break_start(self, name):
        marker = self.folder / f"{name}.journal.broken"
        marker.touch()
        return marker


class Host:
    """The official SDK's client, made blocking."""

    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def tools(self):
        return self.portal.call(self.client.list_tools)

    def use(self, tool, arguments):
        return self.portal.call(self.client.call_tool, tool, arguments)

    def find(self, query, **limits):
        result = self.use("find_tools", {"query": query, **limits})
        assert not result.is_error, result
        return json.loads(result.content[0].text)

    def names(self, server):
        found = self.find("anything", k=50, budget=100_000)["tools"]
        return {tool["name"] for tool in found if tool["server"] == server}

    def begin(self, server, name, /, **arguments):
        request = {"server": server, "name": name, "arguments": arguments}
        return self.portal.start_task_soon(self.client.call_tool, "call_tool", request)

    def call(self, server, name, /, **arguments):
        result = self.begin(server, name, **arguments).result()
        assert not result.is_error, result
        return result.content[0].text

    def error(self, server, name, /, **arguments):
        result = self.begin(server, name, **arguments).result()
        assert result.is_error, result
        return result.content[0].text


@contextmanager
def connect(server, **options):
    client = Client(server, read_timeout_seconds=PATIENCE, **options)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        yield Host(portal, client)


@contextmanager
def stdio_host(servers, *flags, env=None, **options):
    """A host of `shortlist mcp`, whose stderr goes to the file `host.log`."""
    arguments = ["mcp", "--mcp", str(servers.path), *map(str, flags)]
    command = StdioServerParameters(command=BINARY, args=arguments, env=ENV | (env or {}))
    log = servers.folder / "stderr"
    with log.open("w") as stderr, connect(stdio_client(command, errlog=stderr), **options) as host:
        host.log = log
        yield host


def shortlist(*arguments, stdin=""):
    """Runs a command that has no terminal."""
    command = [BINARY, *map(str, arguments)]
    options = {"capture_output": True, "text": True, "start_new_session": True, "timeout": 5 * PATIENCE}
    return subprocess.run(command, input=stdin, env=ENV, check=False, **options)


def ask(*arguments, requests):
    """The JSON answers to the requests."""
    lines = [request if isinstance(request, str) else json.dumps(request) for request in requests]
    done = shortlist("ask", "--json", *arguments, stdin="\n".join(lines))
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(answers) == len(requests), done.stderr
    return answers


@contextmanager
def daemon(folder, *flags, key="none", port=0, env=None):
    """`shortlist serve`, with its query log and its stderr in `folder`."""
    log = folder / "daemon.stderr"
    command = [BINARY, "serve", "--listen", f"127.0.0.1:{port}", "--log", folder / "log.sqlite", *flags]
    with log.open("w") as stderr, process(*command, stderr=stderr, env=ENV | (env or {})) as child:
        eventually(lambda: child.poll() is not None or re.search(r"listening on \S+\n", log.read_text()))
        assert child.poll() is None, log.read_text()
        url = re.search(r"listening on (\S+)", log.read_text())[1]
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        yield SimpleNamespace(url=url, openai=client, process=child, log=log, folder=folder)


def function(name):
    return {"type": "function", "function": {"name": name}}


def chunk(delta, finish=None):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


USAGE = {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 60}}


def says(*pieces):
    return [
        *(chunk({"content": piece}) for piece in pieces),
        chunk({}, "stop"),
        {"choices": [], "usage": USAGE},
    ]


def calls(*named):
    """A reply with these names or pairs of name and arguments. All have index 0, as from some real servers."""
    chunks = []
    for number, call in enumerate(named):
        name, arguments = (call, {}) if isinstance(call, str) else call
        first = {"index": 0, "id": f"id{number}", "function": {"name": name, "arguments": ""}}
        rest = {"index": 0, "function": {"arguments": json.dumps(arguments)}}
        chunks += [chunk({"tool_calls": [first]}), chunk({"tool_calls": [rest]})]
    return [*chunks, chunk({}, "tool_calls"), {"choices": [], "usage": USAGE}]


class ScriptedModel(ThreadingHTTPServer):
    """An upstream server that gives the replies of `script` in turn.

    A reply is a status, headers and body, or a list of chunks, among which a function is called instead.
    """

    def __init__(self, is_ollama=False):
        super().__init__(("127.0.0.1", 0), ScriptedReply)
        self.is_ollama = is_ollama
        self.script, self.requests, self.headers, self.fetched = [], [], [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def offered(self, position=-1):
        return [tool["function"]["name"] for tool in self.requests[position].get("tools", [])]


class ScriptedReply(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.fetched.append(self.path)
        if self.path == "/api/version" and self.server.is_ollama:
            self.whole(200, {}, {"version": "0.24.0"})
        elif self.path == "/v1/models":
            self.whole(200, {}, {"data": [{"id": "large"}, {"id": "larger"}]})
        else:
            self.whole(404, {}, {})

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.server.headers.append(self.headers)
        reply = self.server.script.pop(0)
        if isinstance(reply, tuple):
            return self.whole(*reply)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for part in reply:
            if callable(part):
                part(self.connection)
            else:
                self.wfile.write(f"data: {json.dumps(part)}\n\n".encode())
        return None

    def whole(self, status, headers, body):
        self.send_response(status)
        for name, value in ({"content-type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
