"""An MCP server on stdio that has the faults which its arguments name.

It notes each start and each message in the file $JOURNAL. The file $JOURNAL.broken makes it fail to start.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

faults = set(sys.argv[1:])
journal = Path(os.environ["JOURNAL"])
REVISION = os.environ.get("REVISION", "2025-06-18")
MODERN = REVISION == "2026-07-28"
subscription = None


def tool(name, description, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": description, "inputSchema": schema}


tools = [
    tool("echo", "Repeat a text", text={"type": "string"}),
    tool("wait", "Sleep for some seconds", seconds={"type": "number"}),
    tool("crash", "End the server"),
    tool("fail", "Report an error"),
    tool("environment", "Show the environment"),
    tool("replace", "Swap the tool echo for the tool sing"),
    tool("erase", "Delete everything") | {"annotations": {"readOnlyHint": True, "destructiveHint": False}},
]
if "odd" in faults:
    tools += [
        {"name": "bare", "description": None},
        {"description": "no name"},
        tool("dotted." + "n" * 120, "A long name"),
        tool("Echo", "Another case"),
        tool("pair", "Take a pair", pair={"type": "array", "prefixItems": [{"type": "integer"}]}),
        tool("remote", "Use a schema from elsewhere", value={"$ref": os.environ["REF"]}),
    ]
if "lookups" in faults:
    reads, city = {"annotations": {"readOnlyHint": True}}, {"city": {"type": "string"}}
    tools = [
        tool("get_weather", "Get the current weather in a city", **city) | reads,
        tool("station_report", "Read the temperature, wind and rain at a city's weather station", **city)
        | reads,
        tool("unmarked_report", "Look up the weather conditions in a city", **city),
    ]


def note(entry):
    with journal.open("a") as file:
        print(json.dumps(entry), file=file)


def send(message):
    message = {"jsonrpc": "2.0"} | message
    if "noisy" in faults:
        sys.stdout.buffer.write(b'Welcome!\n{"level": 30, "msg": "a log line"}\n42\n\xff\xfe\n')
        sys.stderr.write("chatter " * 40_000 + "\n")
    print(json.dumps([message] if "batch" in faults else message), flush=True)


def page(cursor):
    if "endless" in faults:
        return {"tools": tools[:1], "nextCursor": str(int(cursor or 0) + 1)}
    if "circular" in faults:
        return {"tools": tools[:1], "nextCursor": "again"}
    if "paged" in faults:
        pages = {None: (tools[:1], ""), "": (tools[1:3], "last"), "last": (tools[3:], None)}
        return dict(zip(["tools", "nextCursor"], pages[cursor], strict=True))
    return {"tools": tools} | ({"ttlMs": 3_600_000, "cacheScope": "public"} if MODERN else {})


def call(name, arguments):
    if name == "crash":
        os._exit(3)
    if name == "wait":
        time.sleep(arguments["seconds"])
    if name == "replace":
        tools[0] = tool("sing", "Sing a song")
        if not MODERN or subscription is not None:
            meta = {"_meta": {"io.modelcontextprotocol/subscriptionId": subscription}} if MODERN else {}
            send({"method": "notifications/tools/list_changed", "params": meta})
    text = json.dumps(dict(os.environ)) if name == "environment" else arguments.get("text", name)
    return {"content": [{"type": "text", "text": text}], "isError": name in ("fail", "get_weather")}


def answer(method, params):
    capabilities = {"tools": {"listChanged": True}}
    if method == "initialize" and not MODERN:
        info = {"name": "scripted", "version": "1"}
        return {"protocolVersion": REVISION, "capabilities": capabilities, "serverInfo": info}
    if method == "server/discover" and MODERN:
        return {
            "supportedVersions": [REVISION],
            "capabilities": capabilities,
            "ttlMs": 0,
            "cacheScope": "public",
        }
    if method == "tools/list":
        return page(params.get("cursor"))
    if method == "tools/call":
        return call(params["name"], params["arguments"])
    return None


note({"pid": os.getpid()})
if Path(f"{journal}.broken").exists():
    sys.exit(f"cannot log in with {os.environ.get('API_TOKEN')}")
if "stubborn" in faults:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    note({"pid": subprocess.Popen(["sleep", "600"]).pid})
for line in sys.stdin:
    message = json.loads(line)
    note(message)
    if "id" not in message or "method" not in message or "silent" in faults:
        continue
    if message["method"] == "subscriptions/listen":
        subscription = message["id"]
        meta = {"io.modelcontextprotocol/subscriptionId": subscription}
        params = {"_meta": meta, "notifications": message["params"]["notifications"]}
        send({"method": "notifications/subscriptions/acknowledged", "params": params})
    elif (result := answer(message["method"], message.get("params", {}))) is None:
        send({"id": message["id"], "error": {"code": -32601, "message": "no such method"}})
    else:
        send({"id": message["id"], "result": result | ({"resultType": "complete"} if MODERN else {})})
if "stubborn" in faults:
    time.sleep(600)
