"""Pins a release: has its binary write each stored format, and records its flags, routes and fields.

    cp -r tests/released/PREVIOUS tests/released/COMMIT
    SHORTLIST_BIN=the/release/shortlist target/venv/bin/python tests/released/record.py tests/released/COMMIT

Before recording, add the release's new keys to the files that users write, such as `config.toml`, and its
new routes and outputs to the probes in `tests/python/released.py`. Never record an earlier release again
with a later binary. `tests/python/test_released.py` holds every later binary to every folder here.
"""

import json
import re
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

from mcp_support import ROOT, ScriptedModel, calls, says
from released import LOCAL, OPENAI, WITH_WEIGHTS, WITHOUT_WEIGHTS, Home, local_chats, said

# A value that each flag takes, by the name that the help gives it. Any other takes 1.
SAMPLES = {"BOOL": "true", "SIZE": "64MB", "TOOLSET=TOOLS": "admin=a,b", "[TOOL=]N": "a=0.5", "RATE": "80%"}
SAMPLES |= {"N,...": "5,all", "URL": "http://127.0.0.1:8000", "ADDRESS": "127.0.0.1:0", "LIST": "0-1,3"}


@contextmanager
def home_of(release):
    with tempfile.TemporaryDirectory() as folder:
        yield Home(release, Path(folder))


def write_small_files(home, release):
    generated = home.run(f"examples generate {LOCAL} --examples examples.yaml")
    (release / "generated-examples.yaml").write_text(generated)
    home.run("tune --save --device cpu")
    (release / "tuned.toml").write_text(home.read("config/shortlist/config.toml"))
    home.run("examples add lock_door", "Call it a day")
    home.run("examples add switch_on --server house", "Fiat lux, s'il vous plaît")
    (release / "corrections.json").write_text(home.read("state/shortlist/examples.json"))


def write_log(home, release):
    """Entries of the local model with and without text, of an upstream model, and of a phrase."""
    (home.folder / "log.sqlite").unlink(missing_ok=True)
    flags = f"{LOCAL} --listen 127.0.0.1:0 --warm-up=false --ctx 1024 --log log.sqlite"
    with home.daemon(f"{flags} --log-text") as daemon:
        for _, request in local_chats():
            daemon.send(OPENAI, request)
    with home.daemon(flags) as daemon:
        daemon.send(OPENAI, said("Switch on the lamp."))
    with ScriptedModel() as model, home.daemon(home.config(model)) as daemon:
        model.script = [calls(("echo", {"text": "a"})), says("=Done, café.")]
        for text in ["Repeat a text", "Mic check"]:
            daemon.send(OPENAI, said(text))
    shutil.copyfile(home.folder / "log.sqlite", release / "log.sqlite")


def write_benchmark(home, release):
    sweeps = "--sizes 2,3 --catalogs 1 --strategies routed,full --top-k 1,2 --needle --max-tokens 32"
    home.run(f"bench {LOCAL} --cases cases.jsonl {sweeps} --out run")
    (release / "bench").mkdir(exist_ok=True)
    for name in ["run.json", "results.jsonl", "retrieval.jsonl"]:
        shutil.copyfile(home.folder / "run" / name, release / "bench" / name)


def options(text):
    """Each flag and positional argument of a long help text."""
    for entry in re.split(r"\n(?= {2}[-<\[]| {6}--)", text)[1:]:
        head, _, rest = entry.strip().partition("\n")
        value = re.search(r"<(.*)>", head)
        listed = re.search(r"\[possible values: (.*?)\]", " ".join(rest.split()))
        choices = listed[1].split(", ") if listed else re.findall(r"(?m)^ {10}- ([\w-]+)", rest)
        option = {"values": choices or ([SAMPLES.get(value[1], "1")] if value else [])}
        if variable := re.search(r"\[env:\s+(\w+)", rest):
            option["variable"] = variable[1]
        if not head.startswith("-"):
            yield head.rstrip("."), {"values": option["values"] or ["text"]}
            continue
        if "[=<" in head:
            option["bare"] = True
        for flag in re.findall(r"(?:^|, )(--?[\w-]+)", head):
            if flag not in ["-h", "--help", "-V", "--version"]:
                yield flag, option


def command_line(home, command=""):
    """The options of a command and of those below it."""
    text = home.run(f"{command} --help")
    yield command, dict(options(text))
    listing = re.search(r"\nCommands:\n(.*?)\n\n", text, re.DOTALL)
    for name in re.findall(r"(?m)^ {2}(\w+)", listing[1] if listing else ""):
        if name != "help":
            yield from command_line(home, f"{command} {name}".strip())


def write_json(path, value, depth):
    """Writes a line for each member at `depth`, so that the file is short and its changes can be read."""

    def text(value, depth, indent):
        if not (depth and value and isinstance(value, dict | list)):
            return json.dumps(value, ensure_ascii=False)
        is_object = isinstance(value, dict)
        members = value.items() if is_object else enumerate(value)
        lines = [
            f"{indent} {f'{json.dumps(key)}: ' * is_object}{text(member, depth - 1, indent + ' ')}"
            for key, member in members
        ]
        opening, closing = "{}" if is_object else "[]"
        return "\n".join([opening, ",\n".join(lines), indent + closing])

    path.parent.mkdir(exist_ok=True)
    path.write_text(text(value, depth, "") + "\n")


def main(release):
    for write in [write_small_files, write_log, write_benchmark]:
        with home_of(release) as home:
            write(home, release)
    with home_of(release) as home:
        commands = dict(command_line(home))
    common = commands.pop("")
    for own in commands.values():
        for flag, option in common.items():
            assert own.pop(flag, option) == option, flag
    write_json(release / "flags.json", {"common": common, "own": commands}, 3)
    for probe in WITHOUT_WEIGHTS + WITH_WEIGHTS:
        with home_of(release) as home:
            write_json(release / f"observed/{probe.__name__}.json", dict(probe(home)), 3)
    for path in filter(Path.is_file, release.rglob("*")):
        for place in [ROOT, Path.home(), Path(tempfile.gettempdir())]:
            assert f"{place}/".encode() not in path.read_bytes(), f"{path} holds the path {place}"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
