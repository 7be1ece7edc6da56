#!/usr/bin/env python3
"""Make a model's importance matrix from the tool conversations in models/calibration.

Needs jinja2, a shortlist binary, and llama-imatrix from llama.cpp.
The matrix is written beside the manifest, as NAME.imatrix.gguf.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jinja2

CALIBRATION = Path(__file__).resolve().parent.parent / "models" / "calibration"
# Long enough that most calls share a chunk with the menu that they answer.
CHUNK_TOKENS = 1024


def read_lines(name: str) -> list[Any]:
    return [json.loads(line) for line in (CALIBRATION / name).read_text("utf-8").splitlines()]


def calibration_text(template_source: str) -> str:
    """Render every conversation as Transformers would."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    template = environment.from_string(template_source)
    tools = {tool["name"]: {"type": "function", "function": tool} for tool in read_lines("tools.jsonl")}
    return "".join(
        template.render(
            tools=[tools[name] for name in conversation["menu"]], messages=conversation["messages"]
        )
        for conversation in read_lines("conversations.jsonl")
    )


def pull_unquantized(shortlist: str, manifest: Path, work: Path) -> Path:
    """Convert the manifest's model to F16, with every cache inside `work`."""
    text = re.sub(r"(?m)^quantization = .*", 'quantization = "F16"', manifest.read_text("utf-8"))
    unquantized = work / "f16.toml"
    unquantized.write_text(re.sub(r"(?m)^imatrix = .*", "", text), "utf-8")
    caches = {"XDG_CACHE_HOME": str(work), "HF_HUB_CACHE": str(work / "hub")}
    subprocess.run([shortlist, "models", "pull", unquantized], env=os.environ | caches, check=True)
    return next(work.glob("shortlist/models/*.gguf"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="must pin a chat_template.jinja")
    parser.add_argument("--shortlist", default="shortlist", help="the shortlist binary")
    parser.add_argument("--llama-imatrix", default="llama-imatrix", help="the llama-imatrix binary")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        model = pull_unquantized(arguments.shortlist, arguments.manifest, work)
        template = next(work.glob("hub/*/snapshots/*/chat_template.jinja"))
        (work / "calibration.txt").write_text(calibration_text(template.read_text("utf-8")), "utf-8")
        output = arguments.manifest.resolve().with_suffix(".imatrix.gguf")
        # The matrix records the text's path, so that path is relative.
        command = [arguments.llama_imatrix, "-m", model, "-f", "calibration.txt", "-o", output]
        options = ["-c", str(CHUNK_TOKENS), "--parse-special", "--no-escape", "--no-ppl"]
        subprocess.run(command + options, cwd=work, check=True)


if __name__ == "__main__":
    main()
