"""Observes what users depend on. `tests/released/record.py` stores that, and `test_released.py` compares it.

A probe runs the binary in a copy of a release's folder, and yields named observations. An observation has
`values`, which must stay the same, or `fields`, whose paths and types must stay, or both.
"""

import csv
import io
import json
import math
import os
import re
import shutil
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from mcp_support import BINARY, PATIENCE, ROOT, ScriptedModel, calls, chunk, eventually, process, says
from prometheus_client.openmetrics.parser import text_string_to_metric_families

try:
    import tomllib
except ImportError:  # Before Python 3.11, where pytest brings it.
    import tomli as tomllib

RELEASES = ROOT / "tests/released"
KEY = {"Authorization": "Bearer open-sesame"}
# The flags for the real model.
LOCAL = "--tools tools.json --model model.toml --device cpu --prefix-disk 0 --sysfs-root board"
OPENAI, OLLAMA = "POST /v1/chat/completions", "POST /api/chat"
HEADERS = ["content-type", "retry-after", "www-authenticate", "access-control-allow-origin"]

# Clients branch on these, so their values are pinned and not only their type.
CONSTANT = re.compile(
    r"\b(object|type|code|role|finish|finish_reason|done_reason|outcome|kind|status|state)$"
)
# The keys of these objects are data.
MAP = re.compile(r"\btotals\.(requests|tools)$")
# A busy machine can miss the sensor's readings, and then these are null.
NULLABLE = re.compile(r"\b(energy|\w*joules)$")
# The items of these lists depend on the processor and on its load.
UNLISTED = re.compile(r"\b(kernels\.\w+|doubts)$")
TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
TYPES |= {list: "array", dict: "object"}


def fields(value):
    """The types at each path of a JSON value."""
    found = {}

    def visit(path, value):
        is_constant = CONSTANT.search(path) and type(value) in (str, int)
        kind = json.dumps(value) if is_constant else TYPES[type(value)]
        if kind == "object" and value:
            for key, member in value.items():
                visit(f"{path}.{'*' if MAP.search(path) else key}".lstrip("."), member)
        elif kind == "array" and value and not UNLISTED.search(path):
            for item in value:
                visit(f"{path}[]", item)
        else:
            found.setdefault(path, set()).add(kind)

    visit("", value)
    return {path: "|".join(sorted(kinds)) for path, kinds in found.items()}


def lost_fields(pinned, seen):
    """What `seen` lacks of the `pinned` fields. It may have more, and anything where there was only null."""
    unmeasured = [path for path, kinds in seen.items() if NULLABLE.search(path) and "null" in kinds]
    for path, kinds in pinned.items():
        old, new = set(kinds.split("|")), set(seen[path].split("|") if path in seen else [])
        new |= {"object" for other in seen if other.startswith(f"{path}.")}
        new |= {"array" for other in seen if other.startswith(f"{path}[]")}
        if "number" in old and "integer" in new - old:
            new = new - {"integer"} | {"number"}
        if any(f"{path}.".startswith(f"{null}.") for null in unmeasured):
            is_kept = old == {"null"} or new <= old | {"null"}
        else:
            is_kept = new if old == {"null"} else old - {"null"} <= new and new & set(TYPES.values()) <= old
        if not is_kept:
            yield f"{path} was {kinds}, and is {'|'.join(sorted(new)) or 'gone'}"


def lost_values(pinned, seen, path=""):
    """Where `seen` differs from `pinned`. Its objects may have more keys."""
    if isinstance(pinned, dict) and isinstance(seen, dict):
        for key, member in pinned.items():
            if key in seen:
                yield from lost_values(member, seen[key], f"{path}.{key}")
            else:
                yield f"{path}.{key} is gone"
    elif isinstance(pinned, list) and isinstance(seen, list) and len(pinned) == len(seen):
        for index, pair in enumerate(zip(pinned, seen, strict=True)):
            yield from lost_values(*pair, f"{path}[{index}]")
    elif isinstance(pinned, float) and type(seen) in (int, float):
        if not math.isclose(pinned, seen, rel_tol=1e-6):
            yield f"{path} was {pinned}, and is {seen}"
    elif (type(pinned), pinned) != (type(seen), seen):
        yield f"{path} was {pinned!r}, and is {seen!r}"


def losses(pinned, seen):
    """Everything that the observations `seen` lack of those that were pinned."""
    for name, old in pinned.items():
        if name not in seen:
            yield f"{name}: no longer observed"
            continue
        lost = [*lost_values(old.get("values"), seen[name].get("values"))]
        lost += lost_fields(old.get("fields", {}), seen[name].get("fields", {}))
        yield from (f"{name}: {loss}" for loss in lost)


class Home:
    """A copy of a release's files, with a simulated board and none of the user's settings."""

    def __init__(self, release, folder):
        self.folder = folder
        shutil.copytree(release, folder, dirs_exist_ok=True)
        shutil.copy(Path(__file__).with_name("scripted_server.py"), folder)
        # With the same matrix, the manifest names the converted file that is already in the cache.
        matrix = tomllib.loads(self.read("model.toml"))["llm"]["convert"]["imatrix"]
        shutil.copy(ROOT / "models" / matrix, folder)
        for place, files in tomllib.loads((ROOT / "tests/boards/orin-nano.toml").read_text()).items():
            for name, content in files.items():
                self.write(f"board{place}/{name}", f"{content}\n")
        # A sensor that averages nothing settles at once.
        self.write("board/sys/class/hwmon/hwmon1/samples", "1\n")
        self.write("board/sys/class/hwmon/hwmon1/update_interval", "20\n")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("SHORTLIST_")}
        self.env |= {"XDG_CONFIG_HOME": str(folder / "config"), "XDG_STATE_HOME": str(folder / "state")}
        self.env |= {"SHORTLIST_INPUT_PYTHON": sys.executable, "HF_HUB_OFFLINE": "1"}

    def read(self, name):
        return (self.folder / name).read_text()

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def attempt(self, flags, *arguments, stdin="", **env):
        command = [Path(BINARY).resolve(), *flags.split(), *arguments]
        options = {"cwd": self.folder, "env": self.env | env, "timeout": 5 * PATIENCE, "errors": "replace"}
        return subprocess.run(command, input=stdin, capture_output=True, check=False, **options)

    def run(self, flags, *arguments, code=0, **options):
        done = self.attempt(flags, *arguments, **options)
        assert done.returncode == code, f"{flags} {arguments}: {done.stderr}"
        return done.stdout

    def json(self, flags, *arguments, **options):
        return json_lines(self.run(flags, *arguments, **options))

    def config(self, upstream=None):
        """The flag for a copy of the config that answers with `upstream`, or else with the local model."""
        text = self.read("config.toml")
        if upstream:
            # An upstream model's calls have no confidence.
            text = re.sub(r"(?m)^min_confidence = .*", "", text).replace(
                "http://127.0.0.1:8000", upstream.url
            )
        else:
            text = re.sub(r"\[upstream\][^[]*", "", text)
        self.write("in-use.toml", text)
        return "--config in-use.toml"

    @contextmanager
    def daemon(self, flags):
        stderr, command = self.folder / "stderr", [Path(BINARY).resolve(), "serve", *flags.split()]
        with stderr.open("w") as sink, process(*command, cwd=self.folder, env=self.env, stderr=sink) as child:
            eventually(
                lambda: child.poll() is not None or re.search(r"listening on \S+\n", stderr.read_text())
            )
            assert child.poll() is None, stderr.read_text()
            yield Daemon(re.search(r"listening on (\S+)", stderr.read_text())[1], child.pid)
            child.terminate()
            assert child.wait() == 0, stderr.read_text()


class Daemon:
    def __init__(self, url, pid):
        self.url, self.pid = url, pid

    def send(self, route, body=None, headers=KEY):
        """The status, the headers that clients read, and the body: JSON, a list of events, or text."""
        method, path = route.split()
        kinds = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, kinds | headers, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=5 * PATIENCE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text, kind = response.read().decode(), response.headers.get_content_type()
        head = {"status": response.status}
        head |= {name: response.headers[name].split(";")[0] for name in HEADERS if name in response.headers}
        if kind == "text/event-stream":
            head["done"] = text.endswith("data: [DONE]\n\n")
            return head, [json.loads(event) for event in re.findall(r"(?m)^data: (\{.*)", text)]
        return head, {"application/json": json.loads, "application/x-ndjson": json_lines}.get(kind, str)(text)

    def observe(self, route, body=None, case=None, **options):
        head, reply = self.send(route, body, **options)
        return f"{route}, {case}" if case else route, {"values": head, "fields": fields(reply)}

    def metrics(self):
        families = text_string_to_metric_families(self.send("GET /metrics")[1])
        return {
            family.name: {"type": family.type}
            | {sample.name: " ".join(sorted(sample.labels)) for sample in family.samples}
            for family in families
        }


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def said(text, **more):
    return {"model": "any", "messages": [{"role": "user", "content": text}]} | more


def named(name):
    return {"type": "function", "function": {"name": name}}


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def ranked(found):
    return [tool["name"] for tool in found["tools"]]


def stored_log(home):
    yield "log", {"values": home.json("log --log log.sqlite")}
    yield "log --csv", {"values": csv_rows(home.run("log --log log.sqlite --csv"))}
    home.run("log --log log.sqlite --tools tools.json --suite suite")
    suite = {
        "tools": json.loads(home.read("suite/tools.json")),
        "cases": json_lines(home.read("suite/cases.jsonl")),
    }
    yield "log --suite", {"values": suite}


def stored_benchmark(home):
    home.run("bench report bench --out report")
    yield "summary.json", {"values": json.loads(home.read("report/summary.json"))}
    yield "results.csv", {"values": csv_rows(home.read("report/results.csv"))}
    columns = {
        name: dict.fromkeys(csv_rows(home.read(f"report/{name}.csv"))[0]) for name in ["summary", "retrieval"]
    }
    yield "columns", {"values": columns}
    yield "files", {"values": dict.fromkeys(sorted(path.name for path in (home.folder / "report").iterdir()))}


def stored_corrections(home):
    home.write("state/shortlist/examples.json", home.read("corrections.json"))
    corrections = home.json("examples list --json")
    yield "examples list --json", {"values": corrections}
    requests = "\n".join(correction["text"] for correction in corrections)
    found = home.json("search --json -k 1 --tools tools.json", stdin=requests)
    yield "the tool that each finds", {"values": [ranked(one) for one in found]}
    home.run("examples add halt Freeze")
    yield "after one more", {"values": home.json("examples list --json")}


def commands(home):
    """The `--json` outputs that need no weights, and the settings of the config file that show in them."""
    with ScriptedModel() as model:
        config = home.config(model)
        [report] = home.json(f"doctor --json {config}")
        settings = {key: report[key] for key in ["simulated", "device"]}
        settings["models"] = [{"role": one["role"], "name": one["name"]} for one in report["models"]]
        plan = report["plan"]
        settings["plan"] = {key: plan[key] for key in ["kv_type", "budget"]}
        settings["requests"] = {
            key: plan["requests"][key] for key in ["context_tokens", "prefix_cache_bytes"]
        }
        yield "doctor --json", {"values": settings, "fields": fields(report)}

        first, second, error = home.json(
            f"search --json {config}", stdin='Batten the hatches\nBedtime\n{"messages": 1}', code=1
        )
        firsts = [ranked(found)[0] for found in (first, second)]
        is_offered = {
            "first": firsts,
            "always": "halt" in ranked(first),
            "at most three": len(first["tools"]) <= 3,
        }
        yield "search --json", {"values": is_offered, "fields": fields([first, second])}
        yield "search --json, a bad line", {"fields": fields(error)}
        [everything] = home.json(f"search --json -k 50 {config} anything")
        yield "the tools in scope", {"values": sorted(ranked(everything)), "fields": fields(everything)}

        model.script = [calls(("echo", {"text": "0123456789"})), says("Done.")]
        [answer] = home.json(f"ask --json {config}", "Repeat a text")
        values = {"result": answer["executed"][0]["result"][:9], "strategy": answer["record"]["strategy"]}
        yield "ask --json --execute", {"values": values, "fields": fields(answer)}

        model.script = [calls("halt"), (500, {}, {"error": "out of memory"})]
        answer, error = home.json(
            f"ask --json --compare --execute=false {config}", stdin='Stop\n{"messages": 1}', code=1
        )
        yield "ask --json --compare, a failed baseline", {"fields": fields(answer)}
        yield "ask --json, a bad line", {"fields": fields(error)}

    home.write("faulty.json", json.dumps([{"name": "frob", "server": "attic"}]))
    [report] = home.json("check --json --model model.toml --tools tools.json --tools faulty.json")
    yield "check --json", {"values": {"budget": report["budget"]}, "fields": fields(report)}
    debugged = home.attempt("search --tools tools.json halt", SHORTLIST_DEBUG="1")
    yield "SHORTLIST_DEBUG", {"values": "llama_model_loader" in debugged.stderr}


def mcp_requests():
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    yield "initialize", rpc("initialize", **hello)
    yield "tools/list", rpc("tools/list")
    find = {"query": "repeat a text", "k": 3, "budget": 500}
    yield "find_tools", rpc("tools/call", name="find_tools", arguments=find)
    call = {"name": "echo", "server": "one", "arguments": {"text": "a"}}
    yield "call_tool", rpc("tools/call", name="call_tool", arguments=call)
    yield "call_tool, not allowed", rpc("tools/call", name="call_tool", arguments={"name": "environment"})
    yield "an unknown tool", rpc("tools/call", name="echo", arguments={})


def mcp_observation(case, reply):
    result = reply.get("result", {})
    values = {key: result[key] for key in ["isError", "protocolVersion"] if key in result}
    if case == "tools/list":
        reply["result"]["tools"] = {tool["name"]: tool for tool in result["tools"]}
        for name, tool in result["tools"].items():
            values[name] = {"required": tool["inputSchema"]["required"], "annotations": tool["annotations"]}
    if case == "find_tools":
        reply["text as JSON"] = json.loads(result["content"][0]["text"])
        for tool in reply["text as JSON"]["tools"]:
            tool["inputSchema"] = {"type": tool["inputSchema"]["type"]}
    return {"values": values, "fields": fields(reply)}


def mcp_on_stdio(home):
    command = [Path(BINARY).resolve(), "mcp", *home.config().split()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with process(*command, cwd=home.folder, env=home.env, **pipes) as front:
        for case, request in mcp_requests():
            print(json.dumps(request), file=front.stdin, flush=True)
            yield case, mcp_observation(case, json.loads(front.stdout.readline()))
        front.communicate()


def routes(home):
    """Every route of a daemon that has the config file and a scripted upstream model."""
    before = home.json("log --log log.sqlite")
    with ScriptedModel() as model, home.daemon(home.config(model)) as daemon:
        yield from chat_routes(daemon, model)
        yield from other_routes(daemon)
        yield from refusals(daemon, model)
        yield "metrics", {"values": daemon.metrics()}
        yield daemon.observe("GET /v1/stats")
        sent = {"model": model.requests[0]["model"], "key": model.headers[0]["authorization"]}
        yield "what the config file has sent upstream", {"values": sent}
        yield "niceness", {"values": os.getpriority(os.PRIO_PROCESS, daemon.pid)}
    after = home.json("log --log log.sqlite")
    kept = {"old entries": after[: len(before)] == before, "first new": after[len(before)]["messages"]}
    yield "the log goes on", {"values": kept}
    yield "log", {"fields": fields(after[len(before) :])}


def chat_routes(daemon, model):
    usage = {"stream_options": {"include_usage": True}}
    for route in [OPENAI, OLLAMA]:
        for case, request, script in [
            ("a call", said("Stop", stream=False), [calls("halt")]),
            ("text", said("Hello", stream=False), [says("Hi")]),
            ("a streamed call", said("Stop", stream=True), [calls("halt")]),
            ("streamed text", said("Hello", stream=True, **usage), [says("Hi", " there")]),
            ("a stream that fails", said("Hello", stream=True), [[chunk({"content": "Half"})]]),
            (
                "the upstream's error",
                said("Hello", stream=False),
                [(429, {"retry-after": "7"}, {"error": "a"})],
            ),
            ("no messages", {"messages": 1}, []),
        ]:
            model.script = script
            yield daemon.observe(route, request, case)
    model.script = [calls(("echo", {"text": "a"})), says("Done.")]
    yield daemon.observe(OPENAI, said("Repeat a text"), "a call that was run")
    model.script = [calls("fail"), (500, {}, {"error": "out of memory"})]
    yield daemon.observe(OPENAI, said("Report an error"), "a failure after a call")
    model.script = [calls("levitate")]
    yield daemon.observe(OPENAI, said("Fly"), "a tool that was not offered")
    replies = [daemon.send(OPENAI, said(phrase))[1] for phrase in ["Mic check!", "sound check"]]
    yield "phrases", {"values": [reply["choices"][0]["message"]["content"] for reply in replies]}
    yield daemon.observe(OLLAMA, {"model": "any"}, "loading")


def other_routes(daemon):
    for path in ["/", "/dashboard.css", "/dashboard.js", "/health"]:
        yield daemon.observe(f"GET {path}", headers={})
    for path in ["/v1/models", "/v1/models/any/name", "/api/tags", "/api/ps", "/api/version", "/metrics"]:
        yield daemon.observe(f"GET {path}")
    for path in ["/api/show", "/api/pull"]:
        yield daemon.observe(f"POST {path}", {"model": "any"})
    yield daemon.observe("POST /v1/search", {"query": "switch a device on", "k": 2, "budget": 500})
    yield daemon.observe(
        "POST /v1/search", said("Wave", tools=[named("wave"), {"type": "web_search"}]), "own tools"
    )
    for path in ["/v1/embeddings", "/api/embed"]:
        yield daemon.observe(f"POST {path}", {"input": ["a", "word " * 300]})
    yield daemon.observe("POST /v1/embeddings", {"input": "a", "encoding_format": "base64"}, "base64")
    yield daemon.observe("POST /v1/examples", {"text": "Lights", "tool": "switch_on", "server": "house"})
    yield daemon.observe("GET /v1/examples")
    yield daemon.observe("DELETE /v1/examples", {"text": "Lights"})
    for case, request in mcp_requests():
        head, reply = daemon.send("POST /mcp", request)
        observed = mcp_observation(case, reply)
        yield f"POST /mcp, {case}", observed | {"values": head | observed["values"]}


def refusals(daemon, model):
    for route in ["GET /v1/models", "GET /api/tags"]:
        yield daemon.observe(route, case="no key", headers={})
    for name, value in [("Host", "robot.test"), ("Host", "other.test")]:
        yield daemon.observe("GET /api/version", case=value, headers=KEY | {name: value})
    for origin in ["http://ui.test", "http://other.test"]:
        yield daemon.observe("OPTIONS /v1/chat/completions", case=origin, headers={"Origin": origin})
    for route in ["GET /v1/missing", "GET /api/missing", "GET /v1/chat/completions", "GET /api/chat"]:
        yield daemon.observe(route)
    yield daemon.observe(OPENAI, b" " * (5 << 20), "too large")

    # The upstream model holds the queue's one place, and then stays silent until its time is up.
    arrived, refused = threading.Event(), threading.Event()

    def hold(connection):
        arrived.set()
        while not refused.wait(0.1):
            connection.sendall(f"data: {json.dumps(chunk({}))}\n\n".encode())
        connection.recv(1)

    eventually(lambda: daemon.send("GET /health")[1]["queue"] == 0)
    model.script = [[hold]]
    with ThreadPoolExecutor() as pool:
        silent = pool.submit(daemon.observe, OPENAI, said("Hello"), "a silent upstream")
        try:
            assert arrived.wait(PATIENCE)
            busy = daemon.observe(OPENAI, said("Hello"), "a full queue")
        finally:
            refused.set()
    yield from [busy, silent.result()]


def local_commands(home):
    """The manifest with its judge, the values file and the examples, which only the real model shows whole."""
    requests = "Drive to shipping\nDrive to the ramp\nDrive to packing one\nSwitch on the reading lamp"
    answers = home.json(f"ask --json {LOCAL} --values values.yaml --strategy routed", stdin=requests)
    yield "ask --json", {"values": [answer["calls"] for answer in answers], "fields": fields(answers)}

    flags = f"ask --json --compare --execute=false {home.config()}"
    [answer] = home.json(flags, "Lock the front door.")
    withheld = {"calls": answer["calls"], "warned": "lock_door" in answer["record"]["warnings"][0]}
    yield "ask --json --compare, under a threshold", {"values": withheld, "fields": fields(answer)}

    lines = home.json(f"examples export {LOCAL} --examples examples.yaml --examples generated-examples.yaml")
    examples = {
        line["messages"][0]["content"]: line["messages"][1]["tool_calls"][0]["function"]["name"]
        for line in lines
    }
    for tool in (tool for line in lines for tool in line["tools"]):
        tool["function"]["parameters"] = {"type": tool["function"]["parameters"]["type"]}
    yield "examples export", {"values": examples, "fields": fields(lines)}

    home.write("config/shortlist/config.toml", home.read("tuned.toml"))
    [rates] = home.json("tune --json --save --device cpu")
    saved = tomllib.loads(home.read("config/shortlist/config.toml"))
    yield "tune --json", {"fields": fields(rates)}
    yield "tune --save", {"fields": fields(saved)}


def local_chats():
    """Requests whose replies only the real model gives."""
    routed = {"strategy": "routed", "budget": 400, "top_k": 3, "min_confidence": {"*": 0.01}, "compare": True}
    yield "compared", said("Stop all motors.", shortlist=routed)
    opposite = {"name": "unlock_door", "description": "Unlock the front door."}
    yield "appraised", said("Lock the front door.", tools=[opposite], shortlist={"budget": 80})
    yield "cut off", said("Count to 30.", tool_choice="none", max_tokens=2)
    long = {"name": "sing", "description": "Sing a song. " * 400}
    yield "a baseline that does not fit", said("Stop all motors.", tools=[long], shortlist=routed)
    yield "too long", said("word " * 1100)
    never = {"properties": {"n": {"type": "integer", "not": {"type": "integer"}}}, "required": ["n"]}
    yield (
        "a broken schema",
        said("Pick 3.", tools=[{"name": "pick", "parameters": never}], tool_choice=named("pick")),
    )


def local_routes(home):
    with home.daemon(f"{LOCAL} --listen 127.0.0.1:0 --warm-up=false --ctx 1024") as daemon:
        for case, request in local_chats():
            yield daemon.observe(OPENAI, request, case)
        yield daemon.observe(OLLAMA, said("Stop all motors.", shortlist={"strategy": "routed"}), "streamed")
        eventually(lambda: daemon.send("GET /v1/stats")[1]["totals"]["compared"]["requests"])
        yield "metrics", {"values": daemon.metrics()}
        yield daemon.observe("GET /v1/stats")
    yield "log", {"fields": fields(home.json("log"))}


WITHOUT_WEIGHTS = [stored_log, stored_benchmark, stored_corrections, commands, mcp_on_stdio, routes]
WITH_WEIGHTS = [local_commands, local_routes]
