"""The `ollama` program as a client, and `/api/generate`, which it uses."""

import json
import shutil
import subprocess

import ollama
import pytest
from mcp_support import PATIENCE, ROOT, daemon
from serving import CITY, TOOLS

pytestmark = pytest.mark.offline

SCRIPT = [
    {"when": "Paris", "call": "get_weather", "arguments": {"city": "Paris"}},
    {"when": "5 minutes", "call": "set_timer", "arguments": {"minutes": 5}},
    {"when": "Oslo", "text": '{"city": "Oslo"}'},
]
WEATHER_CALL = {"name": "get_weather", "arguments": {"city": "Paris"}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    (folder / "script.json").write_text(json.dumps(SCRIPT))
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    with daemon(folder, "--script", folder / "script.json", "--tools", folder / "tools.json") as served:
        yield served


@pytest.fixture(scope="module")
def run(served):
    program = shutil.which("ollama") or shutil.which("ollama", path=ROOT / "target/ollama/bin")
    assert program, "there is no ollama; `scripts/setup --tests` installs it, or says how to"
    env = {"HOME": served.folder, "OLLAMA_HOST": served.url, "OLLAMA_NO_CLOUD": "1"}

    def run(*words, stdin=""):
        options = {"capture_output": True, "text": True, "timeout": PATIENCE}
        done = subprocess.run([program, *words], env=env, input=stdin, check=False, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


def test_run_prints_text_or_a_line_for_each_call(run):
    assert run("run", "any", "Good morning") == "You said: Good morning"
    assert json.loads(run("run", "any", stdin="What is the weather in Paris?")) == WEATHER_CALL
    lines = run("run", "any", "Get the weather in Paris, and set a timer for 5 minutes.").splitlines()
    assert [json.loads(line)["name"] for line in lines] == ["get_weather", "set_timer"]
    assert json.loads(run("run", "any", "--format", "json", "I live in Oslo")) == {"city": "Oslo"}


def test_the_model_is_listed_and_stays_loaded(run):
    run("pull", "any")
    run("stop", "scripted")
    assert "scripted" in run("list") and "tools" in run("show", "scripted")
    assert all(cell in run("ps") for cell in ["scripted", "100% CPU", "Forever"])


def test_the_package_generates_whole_and_in_parts(served):
    client = ollama.Client(served.url)
    *parts, last = client.generate("any", "Hello", stream=True)
    assert [part.response for part in parts] == ["You ", "said: ", "Hello"]
    assert (last.done_reason, last.eval_count) == ("stop", 3)
    instructed = client.generate("any", "Hello", system="Be brief. " * 40, options={"num_predict": 1})
    assert (instructed.response, instructed.done_reason) == ("You ", "length")
    assert instructed.prompt_eval_count > last.prompt_eval_count
    assert json.loads(client.generate("any", "Weather in Paris").response) == WEATHER_CALL
    assert json.loads(client.generate("any", "I live in Oslo", format=CITY).response) == {"city": "Oslo"}
    assert client.generate("any").done_reason == "load"


@pytest.mark.parametrize(
    "fields",
    [{"raw": True}, {"template": "{{ .Prompt }}"}, {"suffix": "."}, {"context": [1]}, {"images": [b"x"]}],
)
def test_what_goes_round_the_template_is_refused_by_name(served, fields):
    with pytest.raises(ollama.ResponseError, match=f"{next(iter(fields))}.* not supported"):
        ollama.Client(served.url).generate("any", "Hello", **fields)
