#!/usr/bin/env python3
"""Turns ROS 2 .srv and .action files into a catalog of tools, on stdout. It needs no ROS.

A service's request, or an action's goal, becomes the arguments, and comments become descriptions.
Message types are looked up beside the inputs, under --path, and along AMENT_PREFIX_PATH.
"""

import argparse
import ast
import json
import math
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

INTEGER = re.compile(r"(u?)int(8|16|32|64)")
MEMBER = re.compile(
    r"(?P<type>[A-Za-z][\w/]*)(?:<=(?P<length>\d+))?(?P<array>\[(?P<bounded><=)?(?P<items>\d*)\])?"
    r"\s+(?P<name>[A-Za-z]\w*)\s*(?P<constant>=)?\s*(?P<value>.*)"
)
# A `#` inside a quoted value starts no comment.
CODE = re.compile(r"""(?:[^#"']|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|["'])*""")
TIME = "int32 sec\nuint32 nanosec"
# These are in nearly every interface, and are known without an installation.
BUILT_IN = {
    "builtin_interfaces/Time": TIME,
    "builtin_interfaces/Duration": TIME,
    "std_msgs/Header": "builtin_interfaces/Time stamp\nstring frame_id",
}


class InterfaceError(Exception):
    """A file cannot be converted."""


@dataclass
class Member:
    """A field or a constant."""

    parts: re.Match[str]
    comment: str
    # Members that no blank line parts have the same number.
    block: int
    constants: list["Member"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.parts["name"]

    def value(self) -> Any:
        text, kind = self.parts["value"], self.parts["type"]
        try:
            if not self.parts["array"]:
                return literal(text, kind)
            items = re.findall(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^,\s][^,]*""", text[1:-1])
            return [literal(item.strip(), kind) for item in items]
        except (ValueError, KeyError, SyntaxError) as error:
            raise InterfaceError(f"`{text}` is not a value for {kind} {self.name}") from error


def literal(text: str, kind: str) -> Any:
    if kind in ("string", "wstring"):
        return ast.literal_eval(text) if text[0] == text[-1] and text[0] in "\"'" else text
    if kind == "bool":
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    if kind.startswith("float"):
        return float(text) if math.isfinite(float(text)) else None
    return int(text, 10 if text.lstrip("+-").isdigit() else 0)


def parse(text: str) -> tuple[str, list[Member]]:
    """Returns the opening comment and the members of a file's first section."""
    opening: list[str] = []
    members: list[Member] = []
    above: list[str] = []
    block = 0
    for number, line in enumerate(text.splitlines(), 1):
        code = (CODE.match(line) or [""])[0]
        comment, code = line[len(code) :].strip("#-=* \t"), code.strip()
        if code == "---":
            break
        if code:
            if not (parts := MEMBER.fullmatch(code)):
                raise InterfaceError(f"line {number}: `{code}` is not a field or a constant")
            # As in ROS's own parser, a comment above the first field is the file's only if it starts the file.
            if len(above) == number - 1:
                opening, above = above, []
            members.append(Member(parts, " ".join([*above, comment]).strip(), block))
            above = []
        elif not line.strip():
            block += 1
            if not members and not opening:
                opening, above = above, []
        elif members and line[0].isspace() and members[-1].block == block and not above:
            members[-1].comment = f"{members[-1].comment} {comment}".strip()
        elif not re.match(r"copyright|spdx|(goal|request)( definition)?$", comment, re.IGNORECASE):
            above.append(comment)
    return " ".join(" ".join(opening or ([] if members else above)).split()), members


def assign_constants(members: list[Member]) -> list[Member]:
    """Gives each constant to the field that it is for. Returns the fields."""
    fields = [member for member in members if not member.parts["constant"]]
    for constant in (member for member in members if member.parts["constant"]):
        typed = [member for member in fields if member.parts["type"] == constant.parts["type"]]
        named = [member for member in typed if constant.name.lower().startswith(f"{member.name}_")]
        near = [member for member in typed if member.block == constant.block]
        for candidates in (sorted(named, key=lambda member: -len(member.name))[:1], near, typed):
            if len(candidates) == 1:
                candidates[0].constants.append(constant)
                break
    return fields


class Converter:
    def __init__(self, roots: list[Path]) -> None:
        self.messages = {
            f"{path.parent.parent.name}/{path.stem}": path
            for root in reversed(roots)
            for path in root.absolute().rglob("*.msg")
        }

    def tool(self, path: Path) -> Schema:
        package = package_of(path).name
        description, members = parse(read(path))
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", path.stem).lower()
        return {
            "name": name,
            "server": package,
            "description": description or name.replace("_", " ").capitalize(),
            "inputSchema": self.message(members, package, ()),
            "interface": f"{package}/{path.suffix[1:]}/{path.stem}",
        }

    def message(self, members: list[Member], package: str, within: tuple[str, ...]) -> Schema:
        fields = assign_constants(members)
        properties = {member.name: self.field(member, package, within) for member in fields}
        # ROS fills in whatever is left out, so only a top-level field without a default is demanded.
        required = [member.name for member in fields if not member.parts["value"] and not within]
        return {"type": "object", "properties": properties} | ({"required": required} if required else {})

    def field(self, member: Member, package: str, within: tuple[str, ...]) -> Schema:
        parts = member.parts
        schema = self.type(parts["type"], package, within)
        if parts["length"]:
            schema["maxLength"] = int(parts["length"])
        # Limits and bit masks are constants too, but do not list a field's values.
        is_choice = not any(
            re.search(r"(^|_)(MIN|MAX|DEFAULT|FLAGS?|MASK)(_|$)", c.name) for c in member.constants
        )
        if len(member.constants) > 1 and is_choice and schema["type"] in ("integer", "string"):
            schema = {
                "type": schema["type"],
                "enum": list(dict.fromkeys(c.value() for c in member.constants)),
            }
        if parts["array"]:
            schema = {"type": "array", "items": schema}
            if parts["items"]:
                count = int(parts["items"])
                schema |= {"maxItems": count} if parts["bounded"] else {"minItems": count, "maxItems": count}
        legend = ", ".join(
            f"{c.parts['value']} = {c.name}" + (f" ({c.comment})" if c.comment else "")
            for c in member.constants
        )
        if description := ". ".join(part.rstrip(".") for part in (member.comment, legend) if part):
            schema["description"] = description
        if parts["value"] and member.value() is not None:
            schema["default"] = member.value()
        return schema

    def type(self, kind: str, package: str, within: tuple[str, ...]) -> Schema:
        if integer := INTEGER.fullmatch("uint8" if kind in ("byte", "char") else kind):
            unsigned, bits = bool(integer[1]), int(integer[2])
            low, high = (0, 2**bits - 1) if unsigned else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
            # Wide bounds would cost tokens and rule nothing out.
            bounds = {"minimum": low, "maximum": high} if bits <= 16 else {"minimum": 0} if unsigned else {}
            return {"type": "integer", **bounds}
        simple = {
            "bool": "boolean",
            "float32": "number",
            "float64": "number",
            "string": "string",
            "wstring": "string",
        }
        if kind in simple:
            return {"type": simple[kind]}
        name = kind.replace("/msg/", "/") if "/" in kind else f"{package}/{kind}"
        if name in within:
            raise InterfaceError(f"{name} contains itself")
        if name not in self.messages and name not in BUILT_IN:
            raise InterfaceError(
                f"the message {name} was not found; source ROS, or add its package with --path"
            )
        try:
            _, members = parse(read(self.messages[name]) if name in self.messages else BUILT_IN[name])
            return self.message(members, name.split("/")[0], (*within, name))
        except InterfaceError as error:
            raise InterfaceError(f"in {name}: {error}") from error


def package_of(path: Path) -> Path:
    folder = path.absolute().parent
    return folder.parent if folder.name in ("srv", "action") else folder


def read(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+", type=Path, help="files, or folders to search")
    parser.add_argument("--path", action="append", default=[], type=Path, help="a folder of message packages")
    arguments = parser.parse_args()
    files = [
        path
        for given in arguments.inputs
        for path in (sorted([*given.rglob("*.srv"), *given.rglob("*.action")]) if given.is_dir() else [given])
    ]
    if not files:
        sys.exit("error: no .srv or .action file was found")
    installed = [
        Path(prefix, "share") for prefix in os.environ.get("AMENT_PREFIX_PATH", "").split(":") if prefix
    ]
    own = [given.absolute() for given in arguments.inputs] + [package_of(path) / "msg" for path in files]
    converter, tools = Converter([*dict.fromkeys(own), *arguments.path, *installed]), []
    for path in files:
        try:
            tools.append(converter.tool(path))
        except (InterfaceError, OSError) as error:
            print(f"error: {path}: {error}", file=sys.stderr)
    print(json.dumps(tools, indent=2))
    sys.exit(len(tools) < len(files))


if __name__ == "__main__":
    main()
