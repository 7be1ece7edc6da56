"""The trainer's token ids for the tuned format. `src/llm/tests/dialect.rs` checks the product's."""

import json
import subprocess
import sys

from huggingface_hub import hf_hub_download
from serving import ROOT

GRANITE = ("ibm-granite/granite-4.0-350m", "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2")


def test_the_trainer_gives_the_fixture_s_token_ids():
    lines = (ROOT / "tests/fixtures/dialect.jsonl").read_bytes()
    tokenizer = hf_hub_download(GRANITE[0], "tokenizer.json", revision=GRANITE[1])
    command = [sys.executable, "-m", "training.dialect", tokenizer]
    printed = subprocess.run(command, cwd=ROOT, input=lines, stdout=subprocess.PIPE, check=True).stdout
    expected = [json.loads(line)["ids"] for line in lines.splitlines()]
    assert [json.loads(line) for line in printed.splitlines()] == expected

    first = subprocess.run(
        [*command, "--format=1"], cwd=ROOT, input=lines, stdout=subprocess.PIPE, check=True
    )
    for line, ids in zip(lines.splitlines(), first.stdout.splitlines(), strict=True):
        assert json.loads(line).get("ids_1", {}).items() <= json.loads(ids).items()
