#!/usr/bin/env python3
"""Measures what HTTP adds to a request, then loads the daemon with mixed requests from many clients.

It starts a daemon of its own, changes its catalog meanwhile, and at last kills it while it answers and looks
for every answer in its log. It prints one JSON report, and exits with 1 if a requirement is missed.
With --replay, it sends the cases of a suite instead, each with the suite's tools, as a client would.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
ROBOT = ROOT / "examples/robot/tools.json"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MAX_OVERHEAD_MS = 5.0
MAX_GROWTH_MB = 16.0
HANG_SECONDS = 180
# Most requests are cheap, so that the run takes minutes. Shares are in percent.
MIX = {
    "echo": 6,
    "served": 12,
    "responses": 5,
    "generate": 3,
    "tools": 4,
    "search": 15,
    "embed": 10,
    "malformed": 25,
    "abandoned": 5,
    "cancelled": 10,
    "status": 5,
}
RELOADS = 100
MIN_REQUESTS_PER_RELOAD = 20
MAX_ANSWERS_BEFORE_KILL = 500
STORY = "Tell a long story."
SCRIPT = [
    {"when": "repeat", "text": '"{request}"'},
    {"when": "story", "text": "and then " * 200, "word_ms": 1},
    {"when": "battery", "call": "get_battery_status", "confidence": 0.9},
]
QUERIES = ["How much battery is left?", "Take a photo.", "Where are you?", "Open the gripper."]
MALFORMED = [
    b"",
    b'{"messages": [{"role": "user", "content": "cut o',
    b"\xff\xfe\x00",
    b"[" * 5000,
    b'{"messages": "hello"}',
    b'{"messages": [{"role": "wizard"}]}',
    b'{"messages": [{"role": "user", "content": "hi"}], "tools": [{"type": "function"}]}',
    b'{"messages": [{"role": "user", "content": "hi"}], "tool_choice": {"function": {"name": "none such"}}}',
]


@dataclass
class Daemon:
    port: int
    pid: int
    folder: Path
    # The id of each chat request whose whole answer arrived.
    answered: list[str] = field(default_factory=list)

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=HANG_SECONDS)

    def resident_mb(self) -> float:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6, 1)

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def ask(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        with contextlib.closing(self.connect()) as connection:
            status, reply = exchange(connection, path, body)
        if status == 200 and path in (CHAT, RESPONSES, "/api/chat", "/api/generate"):
            self.answered.append(json.loads(reply.splitlines()[-1])["shortlist"]["id"])
        return status, reply

    def reloads(self) -> int:
        return (self.folder / "stderr").read_text().count(" tools with ") - 1


@contextlib.contextmanager
def serve(binary: str, flags: list[str], *, scripted: bool, has_catalog: bool) -> Iterator[Daemon]:
    with tempfile.TemporaryDirectory() as folder:
        # The log has room for every entry, so that one which is missing was lost.
        command = [binary, "serve", "--listen", "127.0.0.1:0", "--log", f"{folder}/log", "--log-size", "1TB"]
        if has_catalog:
            command += ["--tools", str(write_catalog(Path(folder), "first"))]
        if scripted:
            Path(folder, "script.json").write_text(json.dumps(SCRIPT))
            command += ["--script", f"{folder}/script.json"]
        stderr = Path(folder, "stderr")
        with stderr.open("w") as sink, subprocess.Popen([*command, *flags], stderr=sink) as process:
            try:
                while "listening on " not in (said := stderr.read_text()):
                    if process.poll() is not None:
                        sys.exit(stderr.read_text())
                    time.sleep(0.1)
                port = int(said.split("listening on http://127.0.0.1:")[1].split()[0])
                yield Daemon(port, process.pid, Path(folder))
            finally:
                process.terminate()


def write_catalog(folder: Path, mark: str) -> Path:
    """Saves the robot's tools and one that is new, as an editor would."""
    draft = folder / f"draft-{mark}"
    draft.write_text(json.dumps([*json.loads(ROBOT.read_text()), {"name": f"added_{mark}"}]))
    return draft.replace(folder / "tools.json")


def exchange(connection: http.client.HTTPConnection, path: str, body: bytes | None) -> tuple[int, bytes]:
    connection.request("GET" if body is None else "POST", path, body)
    response = connection.getresponse()
    return response.status, response.read()


def encode(text: str, **fields: Any) -> bytes:
    return json.dumps({"messages": [{"role": "user", "content": text}], **fields}).encode()


def overhead(daemon: Daemon, tools: list[Any], rounds: int) -> dict[str, float]:
    """The client's time for each request, less the router's own as its record gives it."""
    added, body = [], encode(QUERIES[0], tools=tools, max_tokens=1)
    with contextlib.closing(daemon.connect()) as connection:
        exchange(connection, CHAT, body)
        for _ in range(rounds):
            started = time.perf_counter()
            _, reply = exchange(connection, CHAT, body)
            elapsed_ms = (time.perf_counter() - started) * 1e3
            latency = json.loads(reply)["shortlist"]["latency_ms"]
            added.append(elapsed_ms - (latency["total"] - latency["queue"]))
    median, high = statistics.median(added), statistics.quantiles(added, n=20)[-1]
    return {"tools": len(tools), "rounds": rounds, "median_ms": round(median, 2), "p95_ms": round(high, 2)}


def echo(daemon: Daemon, mark: str, streamed: bool) -> tuple[int, bool]:
    """The schema lets the model say only this request's mark, so a reply meant for another shows."""
    words = f"Repeat {mark}"
    status, reply = daemon.ask(
        "/api/chat", encode(words, model="m", format={"const": words}, stream=streamed)
    )
    text = "".join(json.loads(line).get("message", {}).get("content", "") for line in reply.splitlines())
    return status, text.strip() == json.dumps(words)


def cancel_stream(daemon: Daemon) -> tuple[int, bool]:
    """Hangs up after the first event of a stream."""
    with contextlib.closing(daemon.connect()) as connection:
        connection.request("POST", CHAT, encode(STORY, stream=True, tool_choice="none"))
        with connection.getresponse() as response:
            return response.status, b'"choices"' in response.readline()


def send(daemon: Daemon, tools: list[Any], number: int) -> tuple[str, str]:
    """Makes request `number`, and returns its kind and what became of it."""
    chance = random.Random(number)
    kind = chance.choices(list(MIX), list(MIX.values()))[0]
    mark, query = f"n{number}", chance.choice(QUERIES)
    expected, is_ours = 200, True
    try:
        if kind == "abandoned":
            with contextlib.closing(daemon.connect()) as connection:
                connection.request("POST", CHAT, encode(STORY, stream=chance.random() < 0.5))
                time.sleep(chance.random() * 0.05)
            return kind, "left"
        if kind == "echo":
            status, is_ours = echo(daemon, mark, chance.random() < 0.5)
        elif kind == "cancelled":
            status, is_ours = cancel_stream(daemon)
        elif kind in ("served", "tools"):
            fields: dict[str, Any] = (
                {"tools": tools, "max_tokens": 2} if kind == "tools" else {"max_tokens": 24}
            )
            status, reply = daemon.ask(CHAT, encode(query, model=mark, **fields))
            is_ours = json.loads(reply).get("model") == mark
        elif kind in ("responses", "generate"):
            routes: dict[str, tuple[str, dict[str, Any]]] = {
                "responses": (RESPONSES, {"input": query, "max_output_tokens": 24}),
                "generate": ("/api/generate", {"prompt": query, "options": {"num_predict": 24}}),
            }
            path, fields = routes[kind]
            status, reply = daemon.ask(path, json.dumps({"model": mark, **fields}).encode())
            is_ours = json.loads(reply.splitlines()[-1]).get("model") == mark
        elif kind == "search":
            # Each list is new, so that the cache of lists fills and has to evict.
            own = [*tools[:20], {"name": mark, "description": query}]
            status, reply = daemon.ask(
                "/v1/search", json.dumps({"query": query, "tools": own, "k": 21}).encode()
            )
            is_ours = f'"{mark}"'.encode() in reply
        elif kind == "embed":
            status, _ = daemon.ask("/v1/embeddings", json.dumps({"input": f"{query} {mark}"}).encode())
        elif kind == "malformed":
            expected = 400
            status, _ = daemon.ask(chance.choice([CHAT, "/api/chat"]), chance.choice(MALFORMED))
        else:
            status, _ = daemon.ask(chance.choice(["/health", "/metrics", "/v1/models"]))
    except TimeoutError:
        return kind, "FAULT: hang"
    except (OSError, http.client.HTTPException, ValueError) as error:
        return kind, f"FAULT: {type(error).__name__}"
    if status not in (expected, 429):
        return kind, f"FAULT: {status}"
    return kind, "FAULT: wrong reply" if status == 200 and not is_ours else str(status)


def load(daemon: Daemon, tools: list[Any], requests: int, clients: int) -> dict[str, Any]:
    outcomes: Counter[str] = Counter()
    memory, started = [], time.monotonic()
    per_reload = max(requests // RELOADS, MIN_REQUESTS_PER_RELOAD)

    def step(number: int) -> tuple[str, str]:
        if number % per_reload == per_reload // 2:
            write_catalog(daemon.folder, str(number))
            if number // per_reload % 2:
                os.kill(daemon.pid, signal.SIGHUP)
        return send(daemon, tools, number)

    with ThreadPoolExecutor(clients) as pool:
        for done, (kind, outcome) in enumerate(pool.map(step, range(requests)), 1):
            outcomes[f"{kind} {outcome}"] += 1
            if done % max(requests // 10, 1) == 0:
                memory.append(daemon.resident_mb())
                print(f"{done} of {requests}, {memory[-1]} MB", file=sys.stderr)
    seconds = round(time.monotonic() - started)
    # A reload waits for the file to be still, which in a short run may be only now.
    while not daemon.reloads() and time.monotonic() < started + seconds + HANG_SECONDS:
        time.sleep(0.1)
    return {
        "requests": requests,
        "clients": clients,
        "seconds": seconds,
        "reloads": daemon.reloads(),
        "outcomes": dict(sorted(outcomes.items())),
        "resident_mb": memory,
        "second_half_growth_mb": round(memory[-1] - memory[(len(memory) - 1) // 2], 1),
    }


def kill_while_answering(daemon: Daemon, binary: str, answers: int, clients: int) -> dict[str, int]:
    """Sends SIGKILL the moment that `answers` more have arrived, and counts what the log lacks."""
    enough, deadline = len(daemon.answered) + answers, time.monotonic() + HANG_SECONDS

    def ask_until_killed(_: int) -> None:
        with contextlib.suppress(OSError, http.client.HTTPException):
            while len(daemon.answered) < enough and time.monotonic() < deadline:
                daemon.ask(CHAT, encode("Hello.", max_tokens=1, tool_choice="none"))
            os.kill(daemon.pid, signal.SIGKILL)

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask_until_killed, range(clients)))
    export = subprocess.run(
        [binary, "log", "--log", daemon.folder / "log"], stdout=subprocess.PIPE, check=True
    )
    logged = {json.loads(line)["record"]["id"] for line in export.stdout.splitlines()}
    return {"answered": len(daemon.answered), "lost": len(set(daemon.answered) - logged)}


def queue_empties(daemon: Daemon) -> bool:
    """A request whose client has left keeps its place until the model notices."""
    deadline = time.monotonic() + HANG_SECONDS
    while json.loads(daemon.ask("/health")[1])["queue"] > 0:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def idle_cpu_percent(daemon: Daemon, seconds: float = 5) -> float:
    time.sleep(1)
    before = daemon.cpu_seconds()
    time.sleep(seconds)
    return round(100 * (daemon.cpu_seconds() - before) / seconds, 2)


def tools_of(path: Path) -> list[Any]:
    """A suite's tools as an OpenAI client sends them."""
    functions = (
        {"name": tool["name"], "description": tool.get("description"), "parameters": tool.get("inputSchema")}
        for tool in json.loads(path.read_text())
    )
    return [{"type": "function", "function": function} for function in functions]


def replay(daemon: Daemon, suite: Path, limit: int | None) -> bool:
    """Prints a line for each case. `shortlist bench` scores the arguments too."""
    tools, right, failed = tools_of(suite / "tools.json"), 0, 0
    cases = [json.loads(line) for line in (suite / "cases.jsonl").read_text().splitlines() if line][:limit]
    for case in cases:
        status, body = daemon.ask(CHAT, json.dumps({"messages": case["messages"], "tools": tools}).encode())
        reply = json.loads(body)
        if status != 200:
            failed += 1
            print(json.dumps({"id": case["id"], **reply}), flush=True)
            continue
        calls = [call["function"] for call in reply["choices"][0]["message"].get("tool_calls", [])]
        is_right = {call["name"] for call in calls} == {call["name"] for call in case["expect"]}
        right += is_right
        line = {"id": case["id"], "right_tool": is_right, "calls": calls, "record": reply["shortlist"]}
        print(json.dumps(line), flush=True)
    print(f"right tool in {right} of {len(cases)} cases; {failed} failed", file=sys.stderr)
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--binary", default=os.environ.get("SHORTLIST_BIN", ROOT / "target/release/shortlist")
    )
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument(
        "--rounds", type=int, default=100, help="requests that time the overhead; 0 times nothing"
    )
    parser.add_argument("--scripted", action="store_true", help="put a script in place of the models")
    parser.add_argument("--replay", type=Path, metavar="SUITE")
    parser.add_argument("--limit", type=int, help="cases to replay")
    parser.add_argument("flags", nargs="*", help="further flags of `serve`, after --")
    arguments = parser.parse_args()
    binary, flags, scripted = arguments.binary, arguments.flags, arguments.scripted
    if arguments.replay:
        with serve(binary, flags, scripted=scripted, has_catalog=False) as daemon:
            sys.exit(not replay(daemon, arguments.replay, arguments.limit))
    tools, requests, clients = tools_of(ROBOT), arguments.requests, arguments.clients
    # Warm-up would fill the prefix cache at a pace of its own, and blur the memory figure.
    with serve(binary, ["--warm-up=false", *flags], scripted=scripted, has_catalog=True) as daemon:
        added = overhead(daemon, tools, arguments.rounds) if arguments.rounds else None
        loaded = load(daemon, tools, requests, clients)
        is_drained = queue_empties(daemon)
        idle = idle_cpu_percent(daemon) if arguments.rounds else None
        killed = kill_while_answering(
            daemon, binary, min(requests // 10 + 1, MAX_ANSWERS_BEFORE_KILL), clients
        )
    missed = [outcome for outcome in loaded["outcomes"] if "FAULT" in outcome]
    missed += ["overhead"] * (added is not None and added["median_ms"] >= MAX_OVERHEAD_MS)
    missed += ["memory"] * (loaded["second_half_growth_mb"] > MAX_GROWTH_MB)
    missed += ["reloads"] * (loaded["reloads"] < 1)
    missed += ["queue"] * (not is_drained)
    missed += ["log"] * (killed["lost"] > 0)
    report = {"overhead": added, "load": loaded, "idle_cpu_percent": idle, "killed": killed, "missed": missed}
    print(json.dumps(report, indent=2))
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
