"""The options of `scripts/train`. They are checked before PyTorch is installed, so any Python 3 must run this."""

from __future__ import annotations

import argparse
import math
import os
from pathlib import Path
from urllib.parse import urlsplit


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def count(text: str) -> int:
    return int(positive(str(int(text))))


def url(text: str) -> str:
    """The API's base. A bare host gets OpenAI's /v1."""
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
        raise argparse.ArgumentTypeError("must be an address such as http://localhost:8081/v1, without a key")
    path = parts.path.rstrip("/").split("/chat/completions")[0]
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="shortlist-train",
        description="Trains the default models on your own tools, and says whether that helped.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="the folder to give to `shortlist --adapter`")

    add = parser.add_argument_group("tools and examples, read as shortlist reads them").add_argument
    add("--tools", action="append", default=[], metavar="PATH", help="a file or folder of tools")
    add("--mcp", action="append", default=[], metavar="FILE", help="a file of MCP servers")
    add("--examples", action="append", default=[], metavar="FILE", help="a side file of examples")
    add("--overlay", action="append", default=[], metavar="FILE", help="an overlay on the tools")
    add("--config", metavar="FILE", help="a config file that names those")

    add = parser.add_argument_group("more cases").add_argument
    add("--suite", action="append", default=[], type=Path, metavar="PATH", help="a suite, or a file of cases")
    add("--teacher", type=url, metavar="URL", help="an OpenAI-compatible server that writes cases")
    add("--teacher-model", metavar="NAME", help="default: the first that it lists")
    add("--teacher-key-file", type=Path, metavar="FILE", help="holds its API key")
    add("--teacher-cases", type=count, default=1000, metavar="N", help="how many it writes (default: 1000)")
    add("--teacher-timeout", type=positive, default=120, metavar="SECONDS", help="of a reply (default: 120)")

    add = parser.add_argument_group("training").add_argument
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shortlist/training-blocks"
    add("--minutes", type=positive, metavar="N", help="the most time for training steps (default: no limit)")
    add("--steps", type=count, metavar="N", help="for each model (default: by the number of cases)")
    add("--hold-back", type=count, metavar="N", help="cases for the verdict (default: 15%%, up to 200)")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--cache", type=Path, default=cache, metavar="DIR", help="for tools' blocks (default: %(default)s)")
    add("--corpus", type=Path, metavar="DIR", help="the cases to mix in (default: the shipped corpus)")
    add("--seed", type=int, default=0, metavar="N", help="of the order of cases (default: 0)")
    return parser.parse_args(argv)
