"""Converts between catalogs and the suites of `shortlist bench`. As a command, exports the held-out ones."""

import argparse
import json
from pathlib import Path

from .chat import Call, Json, calling, dumped, from_messages, to_messages
from .corpus import CORPUS, Case, Catalog, held_out_catalogs
from .decisions import exchanges


def export(catalog: Catalog, folder: Path) -> None:
    """Writes one case for each labelled point. A call that lacks a value is never sent, so none is expected."""
    lines: list[str] = []
    for case in catalog.cases:
        for before, calls in exchanges(case):
            sent = all(call.complete or call.arguments is None for call in calls)
            entry = {
                "id": f"{catalog.name}-{len(lines) + 1:03}",
                "tag": case.tag if sent else "missing-value",
                "messages": to_messages(case.system, before),
                "expect": [_expected(call, catalog) for call in calls] if sent else [],
            }
            lines.append(dumped(entry) + "\n")
    folder.mkdir(parents=True, exist_ok=True)
    tools = ",\n".join(dumped(tool) for tool in catalog.tools.values())
    (folder / "tools.json").write_text(f"[\n{tools}\n]\n", "utf-8")
    (folder / "cases.jsonl").write_text("".join(lines), "utf-8")


def _expected(call: Call, catalog: Catalog) -> Json:
    if call.arguments is None:
        return {"name": call.name}
    accepted = {key: [value] for key, value in call.arguments.items()}
    for key, field in catalog.tools[call.name]["inputSchema"]["properties"].items():
        # Spelling out a default changes nothing.
        if key not in accepted and field.get("default") is not None:
            accepted[key] = ["", field["default"]]
    return {"name": call.name, "arguments": accepted}


def load(folder: Path) -> Catalog:
    """A suite as a catalog in which only the tools are labelled. Cases of several calls are left out."""
    tools = {tool["name"]: tool for tool in json.loads((folder / "tools.json").read_text("utf-8"))}
    cases = []
    for entry in map(json.loads, (folder / "cases.jsonl").read_text("utf-8").splitlines()):
        system, turns = from_messages(entry["messages"])
        if len(entry["expect"]) < 2:
            # Earlier calls are not labelled points, but they stay in the history.
            answer = calling(Call(call["name"], None) for call in entry["expect"])
            cases.append(Case(entry.get("tag", ""), system, (*turns, answer)))
    return Catalog(folder.name, "held-out", tools, cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="gets a folder for each held-out catalog")
    parser.add_argument("--corpus", type=Path, default=CORPUS)
    args = parser.parse_args()
    for catalog in held_out_catalogs(args.corpus):
        export(catalog, args.out / catalog.name)
        print(args.out / catalog.name)


if __name__ == "__main__":
    main()
