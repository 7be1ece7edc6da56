#!/usr/bin/env python3
"""Measures what shortlist adds to a call of the reference server `everything`, with the official SDK.

Both routes are compared with a direct call on stdio, so that of `/mcp` includes the SDK's cost of HTTP.
Run `scripts/setup --tests` and `cargo build --release` first, then
`target/venv/bin/python benches/mcp_overhead.py`. It exits 1 if a route adds 5 ms or more to the median.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters
from mcp.types import TextContent

ROOT = Path(__file__).resolve().parents[1]
BINARY = os.environ.get("SHORTLIST_BIN", str(ROOT / "target/release/shortlist"))
EVERYTHING = str(ROOT / "target/mcp-servers/node_modules/.bin/mcp-server-everything")
LIMIT_MS = 5.0
WARM_UP_CALLS = 50
DIRECT = "direct, on stdio"


@contextmanager
def daemon(flags: list[str]) -> Iterator[str]:
    command = [BINARY, "serve", "--listen", "127.0.0.1:0", "--warm-up=false", "--log-size", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            for line in process.stderr or []:
                if line.startswith("listening on "):
                    break
                said += line
            else:
                sys.exit(said)
            yield line.split()[-1]
        finally:
            process.terminate()


async def timed_echo(client: Client, is_direct: bool, message: str) -> float:
    echo: dict[str, Any] = {"message": message}
    name, arguments = ("echo", echo) if is_direct else ("call_tool", {"name": "echo", "arguments": echo})
    started = time.perf_counter()
    result = await client.call_tool(name, arguments)
    elapsed = time.perf_counter() - started
    part = result.content[0]
    if not isinstance(part, TextContent) or part.text != f"Echo: {message}":
        raise RuntimeError(f"a wrong result: {result}")
    return elapsed * 1000


async def measure(flags: list[str], url: str, calls: int) -> dict[str, list[float]]:
    routes: dict[str, StdioServerParameters | str] = {
        DIRECT: StdioServerParameters(command=EVERYTHING),
        "through `shortlist mcp`": StdioServerParameters(
            command=BINARY, args=["mcp", *flags], env=dict(os.environ)
        ),
        "through `/mcp`": f"{url}/mcp",
    }
    samples: dict[str, list[float]] = {route: [] for route in routes}
    async with AsyncExitStack() as stack:
        clients = {route: await stack.enter_async_context(Client(server)) for route, server in routes.items()}
        # The routes take turns, so that a change in the machine's load meets all alike.
        for number in range(WARM_UP_CALLS + calls):
            for route, client in clients.items():
                samples[route].append(await timed_echo(client, route == DIRECT, str(number)))
    return {route: times[WARM_UP_CALLS:] for route, times in samples.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000, help="calls on each route (default: 1000)")
    calls = max(2, parser.parse_args().calls)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "mcp.json")
        config.write_text(json.dumps({"mcpServers": {"everything": {"command": EVERYTHING}}}))
        flags = ["--mcp", str(config), "--tools", str(ROOT / "examples/robot/tools.json")]
        with daemon(flags) as url:
            samples = asyncio.run(measure(flags, url, calls))
    medians = {route: statistics.median(times) for route, times in samples.items()}
    print(f"{calls} calls on each route; {os.cpu_count()} cores; load average {os.getloadavg()[0]:.1f}\n")
    print("| Route | Median (ms) | 95th percentile (ms) | Added to the median (ms) |\n|---|---|---|---|")
    for route, times in samples.items():
        tail = statistics.quantiles(times, n=20)[-1]
        print(f"| {route} | {medians[route]:.2f} | {tail:.2f} | {medians[route] - medians[DIRECT]:.2f} |")
    return int(max(medians.values()) - medians[DIRECT] >= LIMIT_MS)


if __name__ == "__main__":
    sys.exit(main())
