"""Runs the daemon for the tests of its clients, and holds the tools that they share."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("SHORTLIST_BIN", str(ROOT / "target/release/shortlist"))


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


WEATHER = tool("get_weather", "Get the current weather in a city.", city={"type": "string"})
TIMER = tool("set_timer", "Start a countdown timer.", minutes={"type": "integer"})
LOCK = tool("lock_door", "Lock the front door.")
TOOLS = [WEATHER, TIMER, LOCK]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def user(text):
    return {"role": "user", "content": text}


def get(url):
    with urllib.request.urlopen(url) as response:
        return json.load(response)


@contextlib.contextmanager
def daemon(*flags):
    """Yields the daemon's URL. It has the real models, and no settings or log but its own."""
    with tempfile.TemporaryDirectory() as home:
        env = {name: value for name, value in os.environ.items() if not name.startswith("SHORTLIST_")}
        env |= {"XDG_CONFIG_HOME": home, "XDG_STATE_HOME": home}
        command = [BINARY, "serve", "--listen", "127.0.0.1:0", "--warm-up=false", "--prefix-disk", "0"]
        stderr = Path(home, "stderr")
        with stderr.open("w") as sink, subprocess.Popen([*command, *flags], env=env, stderr=sink) as process:
            try:
                while "listening on " not in (said := stderr.read_text()):
                    assert process.poll() is None, stderr.read_text()
                    time.sleep(0.05)
                yield said.split("listening on ")[1].split()[0]
            finally:
                process.terminate()
        assert process.returncode == 0 and "panicked" not in stderr.read_text(), stderr.read_text()
