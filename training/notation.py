"""Parses the corpus's one-line notation for tools and conversations. corpus/README.md describes it."""

import ast
import json
import re
from collections.abc import Iterable, Mapping

from .chat import Call, Json, Tool, Turn, calling

SCALARS = {"str": "string", "int": "integer", "num": "number", "bool": "boolean"}
PYTHON_TYPES: dict[str, type | tuple[type, ...]] = {
    "string": str,
    "integer": int,
    "number": (int, float),
    "boolean": bool,
    "array": list,
    "object": dict,
}


def parse_tool(text: str) -> Tool:
    if " | " not in text:
        raise ValueError("a tool needs a name and a description, with ' | ' between them")
    name, description, *parameters = text.split(" | ")
    return {"name": name.strip(), "description": description.strip(), "inputSchema": _object(parameters)}


def _object(fields: Iterable[str]) -> Json:
    properties, required = {}, []
    for field in fields:
        head, _, description = field.partition(" = ")
        name, colon, kind = (part.strip() for part in head.partition(":"))
        if not colon:
            raise ValueError(f"parameter {name!r} has no type")
        kind, _, default = kind.partition(" default ")
        schema = _schema(kind)
        if description:
            schema["description"] = description.strip()
        if default:
            schema["default"] = json.loads(default)
        properties[name.rstrip("?")] = schema
        if not name.endswith("?"):
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def _schema(text: str) -> Json:
    text = text.strip()
    if text.startswith("["):
        return {"type": "array", "items": _schema(text[1:-1])}
    if text.startswith("{"):
        fields, depth, start = [], 0, 1
        for at, char in enumerate(text):
            depth += (char in "[{") - (char in "]}")
            if (char == "," and depth == 1) or depth == 0:
                fields.append(text[start:at])
                start = at + 1
        return _object(field for field in fields if field.strip())
    if "/" in text:
        return {"type": "string", "enum": [value.strip() for value in text.split("/")]}
    kind, _, span = text.partition(" ")
    if kind not in SCALARS:
        raise ValueError(f"unknown type {kind!r}; use str, int, num, bool, a/b, [type] or {{name: type}}")
    schema: Json = {"type": SCALARS[kind]}
    if span:
        schema["minimum"], schema["maximum"] = map(json.loads, span.split(".."))
    return schema


def parse_turns(text: str, tools: Mapping[str, Tool]) -> tuple[Turn, ...]:
    first, *rest = re.split(r" (=>|<=|~|>>) ", text)
    turns = [Turn("user", first)]
    for mark, part in zip(rest[::2], rest[1::2]):
        if mark == "=>":
            turns.append(calling(_calls(part.strip(), tools)))
        else:
            turns.append(Turn("user" if mark == ">>" else "reply" if mark == "~" else "result", part))
    if all(turn.kind != "calls" for turn in turns):
        raise ValueError("a case needs ' => ' and its calls, or '-' for none")
    return tuple(turns)


def _calls(text: str, tools: Mapping[str, Tool]) -> list[Call]:
    if text == "-":
        return []
    try:
        statements = ast.parse(text).body
    except SyntaxError as error:
        raise ValueError(f"{text!r} is not Python syntax: {error.msg}") from None
    return [_call(statement, tools) for statement in statements]


def _call(statement: ast.stmt, tools: Mapping[str, Tool]) -> Call:
    if not isinstance(statement, ast.Expr):
        raise ValueError(f"{ast.unparse(statement)!r} is not a call")  # noqa: TRY004
    node = statement.value
    name = ast.unparse(node.func if isinstance(node, ast.Call) else node)
    if name not in tools:
        raise ValueError(f"unknown tool {name!r}; declare it on a T line above")
    if not isinstance(node, ast.Call):
        return Call(name, None)
    if node.args:
        raise ValueError(f"{name} has an argument without a name")
    given = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
    schema = tools[name]["inputSchema"]
    if given and not schema["properties"]:
        raise ValueError(f"{name} takes no arguments")
    _check(given, schema, name)
    return Call(name, {key: given[key] for key in schema["properties"] if key in given})


def _check(value: object, schema: Json, where: str) -> None:
    if value is None:
        return
    if not isinstance(value, PYTHON_TYPES[schema["type"]]):
        raise ValueError(f"{where} should be of type {schema['type']}, not {value!r}")  # noqa: TRY004
    if value not in schema.get("enum", [value]):
        raise ValueError(f"{where} is {value!r}, which is not one of {schema['enum']}")
    if isinstance(value, list):
        for item in value:
            _check(item, schema["items"], where)
    if isinstance(value, dict) and schema["properties"]:
        if missing := set(schema["required"]) - set(value):
            raise ValueError(f"{where} lacks {sorted(missing)}; write None for a value to ask for")
        if unknown := set(value) - set(schema["properties"]):
            raise ValueError(f"{where} has no parameter {sorted(unknown)}")
        for key, item in value.items():
            _check(item, schema["properties"][key], f"{where}.{key}")
