"""The teacher is a real llama-server, and a scripted server for its faults."""

import contextlib
import json
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from training import corpus
from training.owner import cases, teacher
from training.owner.options import parse
from training.owner.product import Product, Refusal

ROOT = Path(__file__).resolve().parents[2]
SILENCE = object()


@pytest.fixture(scope="module")
def product(owner):
    return Product([f"--tools={owner}/tools.json"], owner / "work")


def taught(product, folder, url, *flags):
    file = folder / "teacher.jsonl"
    teacher.teach(product, parse(["--out=.", f"--teacher={url}", *flags]), file)
    return cases.from_suite(product, file) if file.exists() else []


def says(text):
    return json.dumps({"choices": [{"message": {"content": text}}]})


def writes(*written):
    made = [{"request": text, "calls": [{"name": name, "arguments": given}]} for text, name, given in written]
    return says(f"Here they are:\n```json\n{json.dumps({'cases': made})}\n```")


@contextlib.contextmanager
def scripted(*script):
    """Gives a server's URL. Its replies are bodies or statuses, and the last of them repeats."""
    replies = list(script)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            reply = replies.pop(0) if len(replies) > 1 else replies[0]
            if reply is SILENCE:
                self.rfile.read(1)
                return
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            self.wfile.write(str(reply).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_real_llama_server_writes_cases(product, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher, "CASES_PER_REQUEST", 1)
    program = shutil.which("llama-server") or shutil.which("llama-server", path=ROOT / "target/llama.cpp/bin")
    assert program, "there is no llama-server; `scripts/setup --tests` installs it, or says how to"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, options = f"http://127.0.0.1:{port}", f"--port {port} --ctx-size 2048 --parallel 1 --threads 1"
    command = [program, "--model", product.export["model"]["weights"], *options.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.05)
            [lesson] = taught(product, tmp_path, url, "--teacher-cases=1")
        finally:
            server.kill()
    assert lesson.tag in teacher.KINDS and lesson.turns[0].text


def test_timeouts_and_malformed_replies_cost_only_their_own_cases(product, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(teacher, "job", lambda *_: ("direct", ["set_timer", "lock_door"]))
    mixed = writes(
        ("A timer for x", "set_timer", {"minutes": "x"}),
        ("A timer", "set_timer", {}),
        ("A red timer", "set_timer", {"minutes": 1, "colour": "red"}),
        ("Fly", "fly", {}),
        ("Half a \ud83d", "set_timer", {"minutes": 1}),
        ("Five minutes", "set_timer", {"minutes": 5}),
    )
    faults = [SILENCE, 500, "<html>", "[]", says(None), says('{"cases": [{"req'), says('{"cases": [1, {}]}')]
    flags = ["--teacher-model=m", "--teacher-timeout=0.5"]
    with scripted(*faults, 400, mixed, mixed, writes(("Ten minutes", "set_timer", {"minutes": 10}))) as url:
        lessons = taught(product, tmp_path, url, *flags, "--teacher-cases=2")
    assert [each.calls[0].arguments for each in lessons] == [{"minutes": 5}, {"minutes": 10}]
    assert "timed out" in capsys.readouterr().out

    # The owner's edits stay, and a teacher that gives nothing more is given up on.
    file = tmp_path / "teacher.jsonl"
    file.write_text(file.read_text().replace("Ten minutes", "Ten more minutes"))
    with scripted(500) as url:
        lessons = taught(product, tmp_path, url, *flags, "--teacher-cases=3")
    assert [each.turns[0].text for each in lessons] == ["Five minutes", "Ten more minutes"]
    assert "asked no more" in capsys.readouterr().out
    with scripted(401) as url, pytest.raises(Refusal, match="--teacher-key-file"):
        taught(product, tmp_path, url, *flags, "--teacher-cases=3")


def test_every_kind_of_the_corpus_is_asked_for(product):
    assert {teacher.job(number, product.tools)[0] for number in range(60)} == set(corpus.TAGS.values())


def test_a_case_with_a_past_becomes_a_conversation(product, tmp_path, monkeypatch):
    kinds = ["follow-up", "after-result"]
    monkeypatch.setattr(teacher, "job", lambda number, _: (kinds[number], ["set_timer", "lock_door"]))
    earlier = {"request": "Lock up", "call": {"name": "lock_door", "arguments": {}}, "result": {"ok": True}}
    calls = [{"name": "set_timer", "arguments": {"minutes": 2}}]
    with scripted(says(json.dumps([{"earlier": earlier, "request": "Now two", "calls": calls}]))) as url:
        lessons = taught(product, tmp_path, url, "--teacher-model=m", "--teacher-cases=2")
    assert [[turn.kind for turn in each.turns] for each in lessons] == [
        ["user", "calls", "result", "user"],
        ["user", "calls", "result"],
    ]
