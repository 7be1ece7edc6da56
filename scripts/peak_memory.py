#!/usr/bin/env python3
"""Fills the context and the prefix cache of `shortlist serve`, and compares its peak memory with its plan.

The daemon runs under a hard limit on its data (RLIMIT_DATA) of the given size, so going over ends it.
Usage: scripts/peak_memory.py MEGABYTES [OPTION...]    the options are common ones, such as --model
"""

import json
import os
import random
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BINARY = os.environ.get("SHORTLIST_BIN", str(ROOT / "target/release/shortlist"))
# Each is one token, after a space.
WORDS = ["red", "green", "left", "right", "door", "wheel", "arm", "box", "one", "two"]


def chat(url: str, text: str) -> Any:
    body = {"model": "shortlist", "max_tokens": 32, "messages": [{"role": "user", "content": text}]}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)["shortlist"]


def fill(url: str, context_tokens: int) -> None:
    """Short requests, and then long ones until twice the context has gone through the cache."""
    for line in (ROOT / "examples/robot/cases.jsonl").read_text().splitlines()[:5]:
        chat(url, json.loads(line)["messages"][-1]["content"])
    for seed in range(2):
        words = random.Random(seed).choices(WORDS, k=context_tokens - 700)
        record = chat(url, " ".join(words))
        print(f"a request of {record['prompt_tokens']} tokens was answered", file=sys.stderr)


def main(megabytes: int, options: list[str]) -> bool:
    options = ["--memory", f"{megabytes}MB", "--prefix-disk", "0", *options]
    plan = json.loads(subprocess.check_output([BINARY, "doctor", "--json", *options]))["plan"]
    if plan is None:
        sys.exit("there is no plan; `shortlist doctor` with the same options says why")
    serve = [BINARY, "serve", "--tools", str(ROOT / "examples/robot"), "--listen", "127.0.0.1:0", *options]
    serve += ["--log-size", "0", "--timeout", "3600"]
    with NamedTemporaryFile() as log:
        daemon = subprocess.Popen(["prlimit", f"--data={megabytes * 10**6}", *serve], stdout=log, stderr=log)
        try:
            while not (url := re.search(r"http://127\.0\.0\.1:\d+", Path(log.name).read_text())):
                if daemon.poll() is not None:
                    sys.exit("the daemon ended")
                time.sleep(0.2)
            fill(url[0], plan["requests"]["context_tokens"])
            status = Path(f"/proc/{daemon.pid}/status").read_text()
        finally:
            daemon.terminate()
            daemon.wait()
            print(Path(log.name).read_text(), file=sys.stderr)
    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
    unused = plan["full_list"]["context_bytes"] + plan["full_list"]["prefix_cache_bytes"]
    planned: int = plan["total_bytes"] - unused
    print(
        f"limit {megabytes} MB, planned {planned / 1e6:.0f} MB without the full list, peak {peak / 1e6:.0f} MB"
    )
    return peak <= planned


if __name__ == "__main__":
    if len(sys.argv) < 2 or not sys.argv[1].isdigit():
        sys.exit(__doc__)
    sys.exit(0 if main(int(sys.argv[1]), sys.argv[2:]) else 1)
