"""What earlier releases stored still opens, and their flags, routes and fields still work.

`tests/released/record.py` made the folders that these tests read, and says how to add one.
"""

import json
import re

import pytest
from released import RELEASES, WITH_WEIGHTS, WITHOUT_WEIGHTS, Home, fields, losses

FOLDERS = sorted(path.parent for path in RELEASES.glob("*/flags.json"))
assert FOLDERS, f"there is no release in {RELEASES}"


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def home(request, tmp_path):
    return Home(request.param, tmp_path)


def assert_nothing_is_lost(probe, home):
    pinned = json.loads(home.read(f"observed/{probe.__name__}.json"))
    lost = list(losses(pinned, dict(probe(home))))
    assert pinned and not lost, "\n".join(lost)


@pytest.mark.parametrize("probe", WITHOUT_WEIGHTS)
def test_nothing_is_lost_without_weights(probe, home):
    assert_nothing_is_lost(probe, home)


@pytest.mark.parametrize("probe", WITH_WEIGHTS)
def test_nothing_is_lost_with_the_real_model(probe, home):
    assert_nothing_is_lost(probe, home)


def spellings(flag, option):
    """Each way to give an option. A positional argument has its name in brackets."""
    if not flag.startswith("-"):
        return [[value] for value in option["values"]]
    if option.get("bare"):
        return [[flag], [f"{flag}=true"], [f"{flag}=false"]]
    return [[flag, value] for value in option["values"]] or [[flag]]


def test_every_command_accepts_its_flags(home):
    # Arguments are read in order, so a last `--help` is reached only if all before it were accepted.
    for wrong in ["--no-such-flag", "--strategy no-such-value", "one two"]:
        home.run(f"ask {wrong} --help", code=2)
    flags = json.loads(home.read("flags.json"))
    for command, own in flags["own"].items():
        ways = [spellings(*item) for item in (flags["common"] | own).items()]
        for turn in range(max(map(len, ways))):
            home.run(command, *(word for way in ways for word in way[turn % len(way)]), "--help")
    for flag in ["-h", "-V", "--version", "help"]:
        assert "shortlist" in home.run(flag)


def test_every_variable_is_read_as_its_flag(home):
    # A config file from the future stops a command that would otherwise run.
    home.write("config/shortlist/config.toml", "version = 999")
    flags = json.loads(home.read("flags.json"))
    for command, options in [("doctor", flags["common"]), *flags["own"].items()]:
        for flag, option in options.items():
            if "variable" in option:
                # No flag takes both of these: a path may be any bytes, and a name may be empty.
                bad = ["\udcff", ""]
                by_flag = [home.attempt(command, f"{flag}={value}").stderr for value in bad]
                by_variable = [home.attempt(command, **{option["variable"]: value}).stderr for value in bad]
                refusals = [pair for pair in zip(by_flag, by_variable, strict=True) if "999" not in pair[0]]
                assert any(a.splitlines()[0] == b.splitlines()[0] for a, b in refusals), (option, by_variable)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("config.toml", "examples list --config"),
        ("tuned.toml", "examples list --config"),
        ("model.toml", "models path"),
        ("embedder.toml", "models path"),
    ],
)
def test_every_key_is_still_read(home, name, command):
    """Some settings show in no reply. A key that is read at all refuses a value of the wrong type."""
    home.run(command, name)
    text = home.read(name)
    values = list(re.finditer(r"(?m)^\w+ = (.*)", text))
    assert len(values) >= 3
    for value in values:
        home.write(name, f"{text[: value.start(1)]}[[true]]{text[value.end(1) :]}")
        assert home.attempt(command, name).returncode in (1, 2), value[0]


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ({"a": 1.5, "b": None, "c": []}, {"a": 2, "b": {"x": 1}, "c": [1], "d": 1}, True),
        ({"energy": {"joules": 1.5}}, {"energy": None}, True),
        ({"energy": {"joules": 1.5}}, {"energy": {"joules": "1.5"}}, False),
        ({"energy": {"joules": 1.5}}, {"energy": {"watt_seconds": 1.5}}, False),
        ({"a": None}, {}, False),
        ({"a": 1}, {"a": 1.5}, False),
        ({"a": "x"}, {"a": None}, False),
        ({"a": [{"b": 1}]}, {"a": []}, False),
        ({"a": [{"b": 1}]}, {"a": [{"b": 1}, {"b": "1"}]}, False),
        ({"code": "busy"}, {"code": "full"}, False),
    ],
)
def test_a_field_may_be_added_but_not_dropped_or_changed(old, new, is_kept):
    pinned, seen = ({"reply": {"fields": fields(value)}} for value in (old, new))
    assert (not list(losses(pinned, seen))) == is_kept
