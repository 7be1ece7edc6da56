#!/usr/bin/env python3
"""Compares shortlist with any OpenAI-compatible server: the same requests over HTTP, interleaved.

Start the peer afresh, on the same model file and threads, and give its URL. This starts shortlist itself.
Every request carries all of the suite's tools, and none is sent to a server twice. Prints JSON.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MAX_TOKENS = 256
GREETINGS = ["Hello.", "Good day."]
RESULT = '{"success": true}'
Json = dict[str, Any]


@dataclass
class Server:
    url: str
    pid: int | None
    model: str
    tools: list[Json]

    def post(self, messages: list[Json], **fields: Any) -> Any:
        body = {"model": self.model, "messages": messages, "tools": self.tools, "temperature": 0}
        data = json.dumps(body | {"max_tokens": MAX_TOKENS} | fields).encode()
        request = urllib.request.Request(
            f"{self.url}/chat/completions", data, {"Content-Type": "application/json"}
        )
        return urllib.request.urlopen(request, timeout=900)

    def ask(self, messages: list[Json], **fields: Any) -> Json:
        try:
            with self.post(messages, **fields) as response:
                return dict(json.load(response))
        except urllib.error.HTTPError as error:
            return {"choices": [{"message": {}}], "error": error.read().decode()}

    def first_word(self, messages: list[Json]) -> None:
        """Returns at the first word or call of the reply, and drops the rest."""
        with self.post(messages, stream=True) as response:
            for line in response:
                choices = json.loads(line[6:]).get("choices") if line.startswith(b"data: {") else None
                if choices and (choices[0]["delta"].get("content") or choices[0]["delta"].get("tool_calls")):
                    return

    def cpu_seconds(self) -> float:
        if self.pid is None:
            return 0.0
        fields = Path(f"/proc/{self.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def wait_until_idle(self) -> float:
        """Returns the CPU time spent meanwhile."""
        start, before = self.cpu_seconds(), -1.0
        while (now := self.cpu_seconds()) - before > 0.05:
            before = now
            time.sleep(2)
        return round(now - start, 1)


@dataclass
class Tally:
    seconds: list[float] = field(default_factory=list)
    cpu_seconds: float = 0.0
    right_tools: int = 0
    right_calls: int = 0
    replies: list[Json] = field(default_factory=list)

    def run(self, server: Server, case: Json, whole_turn: bool) -> None:
        cpu, started = server.cpu_seconds(), time.perf_counter()
        reply = server.ask(case["messages"])
        message = reply["choices"][0]["message"]
        calls = message.get("tool_calls") or []
        if whole_turn and calls:
            results = [{"role": "tool", "tool_call_id": call["id"], "content": RESULT} for call in calls]
            server.first_word([*case["messages"], message, *results])
        self.seconds.append(time.perf_counter() - started)
        # Lets a dropped stream, or threads that spin after a pass, end before the other server's turn.
        time.sleep(0.1)
        self.cpu_seconds += server.cpu_seconds() - cpu
        made, wanted = [call["function"] for call in calls], case["expect"]
        right = "error" not in reply and {call["name"] for call in made} == {call["name"] for call in wanted}
        self.right_tools += right
        self.right_calls += right and are_right(made, wanted)
        self.replies.append(reply)

    def report(self) -> Json:
        count = len(self.replies)
        report = {
            "requests": count,
            "errors": sum("error" in reply for reply in self.replies),
            "median_ms": round(1e3 * statistics.median(self.seconds)),
            "p95_ms": round(1e3 * statistics.quantiles(self.seconds, n=20, method="inclusive")[-1]),
            "cpu_ms_per_request": round(1e3 * self.cpu_seconds / len(self.seconds))
            if self.cpu_seconds
            else None,
            "right_tool_percent": round(100 * self.right_tools / count, 1),
            "right_call_percent": round(100 * self.right_calls / count, 1),
        }
        # shortlist's record, or llama-server's timings, where one pass decodes each token.
        work = [
            (r["shortlist"]["passes"], r["shortlist"]["evaluated_tokens"])
            for r in self.replies
            if "shortlist" in r
        ]
        timings = [reply["timings"] for reply in self.replies if "timings" in reply]
        work += [(t["predicted_n"], t["prompt_n"] + t["predicted_n"] - 1) for t in timings]
        if work:
            report["median_passes"] = statistics.median(passes for passes, _ in work)
            report["median_tokens_evaluated"] = statistics.median(tokens for _, tokens in work)
        return report


def are_right(made: list[Json], wanted: list[Json]) -> bool:
    def answers(call: Json, expected: Json) -> bool:
        try:
            arguments = json.loads(call["arguments"])
        except ValueError:
            return False
        labels = expected.get("arguments")
        return call["name"] == expected["name"] and (labels is None or matches(arguments, labels))

    orders = itertools.permutations(made) if len(made) == len(wanted) else []
    return any(all(map(answers, order, wanted)) for order in orders)


def matches(value: Any, label: Any) -> bool:
    """An object's label lists the acceptable values of each member, with "" if it may be left out."""
    if isinstance(label, dict) and isinstance(value, dict):
        given = all(
            any(matches(member, option) for option in label.get(key, [])) for key, member in value.items()
        )
        return given and all("" in options for key, options in label.items() if key not in value)
    if isinstance(label, list) and isinstance(value, list):
        return len(value) == len(label) and all(map(matches, value, label))
    if isinstance(label, str) and isinstance(value, str):
        return len({re.sub(r"[ ,./\-_*^]", "", text.lower()) for text in (value, label)}) == 1
    return bool(value == label)


@contextlib.contextmanager
def shortlist(args: argparse.Namespace, tools: list[Json], *flags: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        # Empty caches, apart from the models.
        model = subprocess.check_output([args.binary, "models", "path", *args.flags], text=True).strip()
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        places = {"XDG_STATE_HOME": folder, "XDG_CACHE_HOME": folder, "SHORTLIST_MODEL": model}
        command = [args.binary, "serve", "--listen", "127.0.0.1:0", *args.flags, *flags]
        stderr = Path(folder, "stderr")
        environment = {"HF_HOME": str(cache / "huggingface")} | dict(os.environ) | places
        with stderr.open("w") as sink, subprocess.Popen(command, stderr=sink, env=environment) as process:
            try:
                while not (address := re.search(r"listening on (http://\S+)\s", stderr.read_text())):
                    if process.poll() is not None:
                        sys.exit(stderr.read_text())
                    time.sleep(0.05)
                yield Server(f"{address[1].rstrip('/')}/v1", process.pid, args.model, tools)
            finally:
                process.terminate()


def system_of(case: Json) -> str:
    return str(case["messages"][0]["content"]) if case["messages"][0]["role"] == "system" else ""


def alternating(cases: list[Json]) -> list[Json]:
    """The cases of the two commonest system prompts, in turn."""
    groups = [list(group) for _, group in itertools.groupby(sorted(cases, key=system_of), key=system_of)]
    groups.sort(key=len, reverse=True)
    return [case for pair in zip(*groups[:2], strict=False) for case in pair]


def warm_up(server: Server, cases: list[Json]) -> float:
    """Shows the server the tools under each system prompt. Returns the CPU time that it then spent idle."""
    seconds = server.wait_until_idle()
    for system in dict.fromkeys(map(system_of, cases)):
        for text in GREETINGS:
            messages = [{"role": "system", "content": system}] if system else []
            server.ask([*messages, {"role": "user", "content": text}], max_tokens=1)
            seconds += server.wait_until_idle()
    return round(seconds, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the peer's base URL, such as http://127.0.0.1:8081/v1")
    parser.add_argument("flags", nargs="*", help="after --, common options of shortlist, such as --threads")
    parser.add_argument("--peer-pid", type=int, help="a local peer's process, for its CPU time")
    parser.add_argument("--model", default="default", help="the model name to send")
    parser.add_argument("--suite", type=Path, default=ROOT / "examples/robot")
    parser.add_argument("--binary", default=str(ROOT / "target/release/shortlist"))
    parser.add_argument(
        "--turns", action="store_true", help="time whole turns, with two system prompts alternating"
    )
    parser.add_argument("--limit", type=int, help="the most cases")
    parser.add_argument(
        "--cold", type=int, default=30, help="cases to run on shortlist with its prefix cache off"
    )
    parser.add_argument("--replies", type=Path, help="save the warm run's times and replies here")
    args = parser.parse_args()

    def function(tool: Json) -> Json:
        return {
            "name": tool["name"],
            "description": tool.get("description") or "",
            "parameters": tool["inputSchema"],
        }

    tools = [
        {"type": "function", "function": function(t)}
        for t in json.loads((args.suite / "tools.json").read_text())
    ]
    cases = [json.loads(line) for line in (args.suite / "cases.jsonl").read_text().splitlines()]
    cases = (alternating(cases) if args.turns else cases)[: args.limit]
    with shortlist(args, tools) as ours:
        servers = {"shortlist": ours, "peer": Server(args.peer.rstrip("/"), args.peer_pid, args.model, tools)}
        tallies = {name: Tally() for name in servers}
        report: dict[str, Json] = {}
        for name, server in servers.items():
            # The first case counts towards accuracy, but its time is shown apart.
            tallies[name].run(server, cases[0], args.turns)
            first_ms, tallies[name].cpu_seconds = round(1e3 * tallies[name].seconds.pop()), 0.0
            report[name] = {"first_request_ms": first_ms, "idle_warm_up_cpu_s": warm_up(server, cases)}
        for number, case in enumerate(cases[1:], 1):
            print(f"case {number + 1} of {len(cases)}", end="\r", file=sys.stderr)
            for name in sorted(servers, reverse=number % 2 == 1):
                tallies[name].run(servers[name], case, args.turns)
    for name, tally in tallies.items():
        report[name] |= tally.report()
    if args.replies:
        args.replies.write_text(json.dumps({name: vars(tally) for name, tally in tallies.items()}))
    if args.cold > 1 and not args.turns:
        with shortlist(args, tools, "--prefix-cache", "0") as ours:
            warm_up(ours, cases)
            cold = Tally()
            for case in cases[:: max(1, len(cases) // args.cold)]:
                cold.run(ours, case, whole_turn=False)
        report["shortlist_nothing_cached"] = cold.report()
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
