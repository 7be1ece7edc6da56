"""Derives corpus files from two public sets of requests that people wrote: CLINC150 and Snips.

Only five of CLINC150's ten domains are read, and only their training part. The other five and the
test part are kept for measuring the product.
"""

import argparse
import json
import random
import re
from collections import defaultdict
from pathlib import Path

from .corpus import CORPUS

TOOLS = Path(__file__).parent / "sources" / "intents.txt"
CLINC_DOMAINS = ("banking", "credit_cards", "travel", "work", "meta")
HELD_OUT = "clinc-work-a"
REQUESTS_PER_TOOL = 50
# Without an earlier turn these ask for nothing, whatever the catalog.
REMARKS = ("yes", "no", "maybe", "repeat")
# An out-of-scope request on one of these subjects might be served by a tool here, so it is dropped.
SERVED = re.compile(
    r"bank|card|account|credit|spending|billing|transfer|flight|airline|louvre|see art|phone|movie|film"
    r"|show\b|shows|netflix|season|tv|bachelor|video|song|smash|winter|summer|rewind|clock me|benefits"
    r"|language|settting|released|market"
)
CLINC_CREDIT = """\
# Requests from CLINC150, by Stefan Larson et al. (EMNLP 2019), under CC BY 3.0: see ../README.md.
# They were selected and reformatted by import_intents.py. Any tools are model-written.
"""
SNIPS_CREDIT = """\
# Requests from the Snips benchmark, by Alice Coucke et al. (2018), under CC0: see ../README.md.
# Those that need no call are from CLINC150, by Stefan Larson et al. (EMNLP 2019), under CC BY 3.0.
# They were selected and reformatted by import_intents.py. The tools are model-written.
"""


def read_tools() -> dict[str, dict[str, str]]:
    """For each catalog, each intent's tool."""
    catalogs: dict[str, dict[str, str]] = {}
    for line in TOOLS.read_text("utf-8").splitlines():
        if line.startswith("["):
            tools = catalogs[line.strip("[]")] = {}
        elif line and not line.startswith("#"):
            intent, _, tool = line.partition(" ")
            tools[intent] = tool
    return catalogs


def read_clinc(checkout: Path) -> dict[str, list[str]]:
    domains = json.loads((checkout / "data" / "domains.json").read_text("utf-8"))
    data = json.loads((checkout / "data" / "data_oos_plus.json").read_text("utf-8"))
    allowed = {intent for domain in CLINC_DOMAINS for intent in domains[domain]}
    requests = defaultdict(list)
    for text, intent in data["train"]:
        if intent in allowed:
            requests[intent].append(text)
    requests["oos"] = [text for text, _ in data["oos_train"] if not SERVED.search(text)]
    return requests


def read_snips(checkout: Path) -> dict[str, list[str]]:
    requests = {}
    for path in sorted(checkout.glob("2017-06-custom-intent-engines/*/train_*_full.json")):
        # One file holds bytes that are not UTF-8. The requests with them are dropped.
        [(intent, examples)] = json.loads(path.read_text("utf-8", "replace")).items()
        texts = (" ".join("".join(part["text"] for part in example["data"]).split()) for example in examples)
        requests[intent] = [text for text in texts if "\ufffd" not in text]
    if not requests:
        raise FileNotFoundError(f"{checkout} is not a checkout of sonos/nlu-benchmark")
    return requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clinc", type=Path, help="a checkout of github.com/clinc/oos-eval")
    parser.add_argument("snips", type=Path, help="a checkout of github.com/sonos/nlu-benchmark")
    args, rng = parser.parse_args(), random.Random(0)
    requests = read_clinc(args.clinc) | read_snips(args.snips)
    for texts in requests.values():
        rng.shuffle(texts)

    def take(intent: str, count: int) -> list[str]:
        """Requests that no other file gets."""
        taken, requests[intent] = requests[intent][:count], requests[intent][count:]
        return taken

    held_out = take("oos", 50) + [text for intent in (*REMARKS, "cancel") for text in take(intent, 10)]
    remarks = [f"o {text} => -\n" for intent in REMARKS for text in take(intent, 40)]
    (CORPUS / "remarks" / "clinc-remarks.txt").write_text(CLINC_CREDIT + "".join(remarks), "utf-8")
    cancels = take("cancel", 40)
    for name, tools in read_tools().items():
        lines = [f"T {tool}" for tool in tools.values()]
        for intent, tool in tools.items():
            lines += [f"t {text} => {tool.split()[0]}" for text in take(intent, REQUESTS_PER_TOOL)]
        unserved = rng.sample(requests["oos"], 60) + ([] if "cancel" in tools else rng.sample(cancels, 6))
        lines += [f"o {text} => -" for text in (held_out if name == HELD_OUT else unserved)]
        credit = CLINC_CREDIT if name.startswith("clinc") else SNIPS_CREDIT
        path = CORPUS / ("held-out" if name == HELD_OUT else "intents") / f"{name}.txt"
        path.write_text(credit + "\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    main()
