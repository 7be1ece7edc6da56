"""Both trainers run a few steps on the real models, and the product agrees with what they compute."""

import hashlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download

from training import corpus, train_retriever, train_router
from training.decisions import decisions
from training.disguise import undisguised
from training.embedder import Embedder
from training.examples import encoded
from training.router import Router

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("SHORTLIST_BIN", str(ROOT / "target/release/shortlist"))
LLM, EMBEDDER = "granite-4.0-350m", "all-MiniLM-L6-v2"
# The label is the opposite of what the words say, so only training can produce it.
CATALOG = """\
T ring_bell | Ring the bell.
T dim_lamp | Dim the lamp.
d Ring the bell => dim_lamp()
"""


def shortlist(home, *arguments, **env):
    env = os.environ | {"XDG_CONFIG_HOME": str(home), "XDG_STATE_HOME": str(home)} | env
    return subprocess.run([BINARY, *map(str, arguments)], env=env, capture_output=True, text=True, check=True)


def manifest_for(name, adapter):
    """A copy of a built-in manifest that names another adapter."""
    text = (ROOT / f"models/{name}.toml").read_text()
    table = f'file = "{adapter.name}"\nsha256 = "{hashlib.sha256(adapter.read_bytes()).hexdigest()}"'
    for beside in re.findall(r'imatrix = "(.*)"', text):
        (adapter.parent / beside).symlink_to(ROOT / "models" / beside)
    path = adapter.with_name(f"{name}.toml")
    path.write_text(re.sub(r"(?m)^file = .*\nsha256 = .*", table, text))
    return path


@pytest.fixture
def home(tmp_path):
    (tmp_path / "general").mkdir()
    (tmp_path / "general/bells.txt").write_text(CATALOG)
    [catalog] = corpus.training_catalogs(tmp_path)
    (tmp_path / "tools.json").write_text(json.dumps(list(catalog.tools.values())))
    return tmp_path


@pytest.fixture
def embedder(home):
    return Path(shortlist(home, "models", "path", EMBEDDER).stdout.strip()).parent


def test_the_retriever_learns_resumes_and_loads_in_the_product(home, embedder, capsys):
    out = home / "retriever.safetensors"
    flags = [f"--embedder={embedder}", f"--corpus={home}", f"--out={out}", "--rate=0.003"]
    train_retriever.main([*flags, "--steps=10"])
    train_retriever.main([*flags, "--steps=20"])
    assert "resuming after step 10" in capsys.readouterr().out
    [catalog], trained = corpus.training_catalogs(home), Embedder(embedder, out, "cpu")
    bell, lamp = trained.tools(list(catalog.tools.values())) @ trained.texts(["Ring the bell"])[0]
    assert lamp > bell
    flags = ["--tools", home / "tools.json", "--embedder", manifest_for(EMBEDDER, out), "--dense-weight", 1]
    found = json.loads(shortlist(home, "search", "--json", *flags, "Ring the bell").stdout)
    assert found["tools"][0]["name"] == "dim_lamp"


def test_the_router_learns_and_the_product_gets_its_appraisals(home, embedder, monkeypatch):
    # A few steps teach only the very tools that they see, so these keep the names that are checked below.
    monkeypatch.setattr("training.mix.disguised", lambda catalog, *_: undisguised(catalog))
    weights, out = Path(shortlist(home, "models", "path", LLM).stdout.strip()), home / "router.gguf"
    pins = dict(re.findall(r'(?m)^(repository|revision) = "(.*)"', (ROOT / f"models/{LLM}.toml").read_text()))
    tokenizer = Path(hf_hub_download(pins["repository"], "tokenizer.json", revision=pins["revision"]))
    flags = [f"--model={weights}", f"--tokenizer={tokenizer}", f"--embedder={embedder}", f"--corpus={home}"]
    flags += [f"--cache={home}/blocks", f"--start={ROOT}/models/{LLM}.router.gguf", f"--out={out}"]
    train_router.main([*flags, "--steps=12", "--batch=2", "--rate=0.002", "--format=2"])

    [catalog], routing = corpus.training_catalogs(home), Router(weights, tokenizer, home / "blocks", "cpu")
    decision = next(decisions(catalog.cases[0])).among([], undisguised(catalog))
    odds = []
    for adapter in [ROOT / f"models/{LLM}.router.gguf", out]:
        routing.load_adapter(adapter)
        with torch.no_grad():
            odds.append(float(routing.read([encoded(routing.dialect, decision)]).odds[0, 0]))
    assert odds[1] > odds[0] + 2 and routing.dialect.version == 2

    flags = ["--tools", home / "tools.json", "--model", manifest_for(LLM, out), "--always", "dim_lamp"]
    log = shortlist(
        home, "ask", "--prefix-disk", 0, *flags, "Ring the bell", RUST_LOG="shortlist=debug"
    ).stderr
    assert float(re.search(r"the appraisal of dim_lamp is (\S+)", log)[1]) == pytest.approx(odds[1], abs=1)
