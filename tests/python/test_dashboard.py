"""The dashboard in a real browser, and the metrics in Prometheus's own parser."""

import contextlib
import json
import re
import shutil
import signal
import threading
import urllib.request

import pytest
from mcp_support import PATIENCE, ScriptedModel, Servers, calls, chunk, daemon, eventually, free_port
from playwright.sync_api import expect, sync_playwright
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from serving import LOCK, TIMER, WEATHER, get, tool, user

pytestmark = pytest.mark.offline

MARKUP = '<img src=x onerror="document.title=1">\\' + "long" * 15
KEY = "open-sesame"
# A simulated board that draws 5 W at 47.5 degrees.
BOARD = {
    "proc/meminfo": "MemTotal: 7802880 kB\nMemAvailable: 5900000 kB",
    "sys/class/hwmon/hwmon0/name": "ina3221",
    "sys/class/hwmon/hwmon0/in1_label": "VDD_IN",
    "sys/class/hwmon/hwmon0/in1_input": "5000",
    "sys/class/hwmon/hwmon0/curr1_input": "1000",
    "sys/class/thermal/thermal_zone0/type": "cpu-thermal",
    "sys/class/thermal/thermal_zone0/temp": "47500",
}

SCRIPT = [
    {"when": "Paris", "call": "get_weather", "arguments": {"city": "Paris"}, "confidence": 0.93},
    {"when": "Lock up", "call": "lock_door", "confidence": 0.9},
    {"when": "90 minutes", "call": "set_timer", "arguments": {"minutes": 90}, "confidence": 0.99},
    {"when": "song", "call": MARKUP},
    {"when": "Echo", "call": "echo", "arguments": {"text": "hi"}},
    {"when": "slowly", "text": "one two three", "word_ms": 100},
    {"when": "forever", "text": "word " * 5000, "word_ms": 50},
]
PARIS = "What is the weather in Paris?"

expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture
def serve(tmp_path):
    """Starts a daemon with four tools, whose corrections stay in this test's folder."""
    tools = [WEATHER, TIMER, LOCK, tool(MARKUP, "Play a song.")]
    files = BOARD | {"key": KEY, "tools.json": json.dumps(tools), "script.json": json.dumps(SCRIPT)}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    flags = ["--tools", tmp_path / "tools.json", "--script", tmp_path / "script.json", "--warm-up=false"]
    with contextlib.ExitStack() as daemons:
        yield lambda *more, **options: daemons.enter_context(
            daemon(
                tmp_path,
                *flags,
                "--strategy",
                "routed",
                *more,
                env={"XDG_STATE_HOME": str(tmp_path)},
                **options,
            )
        )


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("chromium-browser")
        )


@pytest.fixture
def page(browser):
    """It must raise no error, and ask no other server for anything."""
    page, faults, origins = browser.new_page(), [], set()
    page.on("pageerror", faults.append)
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert faults == [] and len(origins) == 1


def visit(page, served):
    page.goto(served.url)
    expect(page.get_by_role("status")).to_have_text("Ready")
    return served


def log_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Connect").click()


def send(page, request, compare=False):
    if page.get_by_label("Compare with the full list").is_enabled():
        page.get_by_label("Compare with the full list").set_checked(compare)
    page.get_by_label("Request", exact=True).fill(request)
    page.get_by_role("button", name="Send").click()


def figure(page, side, name):
    return page.locator(f"{side} tr", has_text=name).locator("td").last


def milliseconds(text):
    number, unit = re.search(r"([\d.]+)\s(m?s)", text).groups()
    return float(number) * (1000 if unit == "s" else 1)


def test_a_request_is_shown_beside_the_full_list_and_counted(page, serve, tmp_path):
    visit(page, serve("--sysfs-root", tmp_path))
    send(page, PARIS, compare=True)
    for side, offered in [("#short", "1 of 4"), ("#full", "4 of 4")]:
        expect(page.locator(f"{side} pre")).to_have_text('get_weather({"city":"Paris"})')
        expect(page.locator(side)).to_contain_text(offered)
    expect(figure(page, "#short", "Confidence")).to_have_text("93%")
    expect(page.locator("#short")).to_contain_text("Menu: get_weather")
    expect(page.locator("#comparison")).to_contain_text("cold against warm: the short list's tools were not")
    expect(page.locator("#ranking .called")).to_contain_text("get_weather")
    expect(page.locator("#tools tr", has_text="get_weather").locator("td")).to_have_text(
        ["get_weather", "1", "1"]
    )
    for total in ["1 of 1", "not cached in 1 against 0"]:
        expect(page.locator("#saving")).to_contain_text(total)
    for reading in ["5.0 W now (simulated)", "47.5 °C", "MB free"]:
        expect(page.locator("#live")).to_contain_text(reading)
    page.screenshot(path=tmp_path / "desktop.png", full_page=True)


def test_a_wrong_key_is_named_and_never_locks_the_page(page, serve, tmp_path):
    page.goto(serve("--api-key-file", tmp_path / "key").url)
    for wrong in ["open-barley", "open\N{EN DASH}sesame"]:
        expect(page.get_by_role("status")).to_have_text("Needs the API key")
        expect(page.get_by_role("alert")).to_be_hidden()
        log_in(page, wrong)
        expect(page.get_by_role("alert")).to_have_text("That key was not accepted.")
        page.reload()
    log_in(page, KEY)
    expect(page.get_by_role("status")).to_have_text("Ready")
    page.reload()
    # Only the wrong key that could be sent counts, and none of the page's own checks.
    expect(page.locator("#live")).to_contain_text("0 refused, 1 without the right key")


def test_small_talk_shows_no_call_and_the_median_is_between_two_requests(page, serve):
    served = visit(page, serve())
    send(page, "Nice weather")
    expect(page.locator("#short")).to_contain_text("No tool was called")
    expect(page.locator("#ranking")).to_contain_text("get_weather")
    assert page.locator(".called").count() == 0
    send(page, "Say it slowly")
    expect(page.locator("#live .figure").first).to_have_text("2")
    quick, slow = (answer["latency_ms"] for answer in get(f"{served.url}/v1/stats")["totals"]["recent"])
    assert milliseconds(page.get_by_text("median").inner_text()) == pytest.approx((quick + slow) / 2, abs=50)


def test_waiting_for_another_client_is_not_charged_to_the_short_list(page, serve):
    served = visit(page, serve())
    with served.openai.chat.completions.create(
        model="", messages=[user("Talk forever")], stream=True
    ) as other:
        send(page, PARIS, compare=True)
        eventually(lambda: page.title() and get(f"{served.url}/health")["queue"] == 2)
        for _ in range(12):
            next(other)
    expect(page.locator("#comparison")).to_contain_text(re.compile(r"\d times as fast|the same time"))
    totals = eventually(
        lambda: (now := get(f"{served.url}/v1/stats")["totals"])["compared"]["requests"] and now
    )
    work, whole = totals["compared"]["shortlist"]["latency_ms"], totals["recent"][-1]["latency_ms"]
    assert milliseconds(figure(page, "#short", "Time").inner_text()) == pytest.approx(work, abs=50)
    assert milliseconds(figure(page, "#short", "Waiting").inner_text()) == pytest.approx(whole - work, abs=50)


def test_the_call_comes_before_the_full_list_and_above_the_ranking(page, serve):
    seen = threading.Event()
    page.set_viewport_size({"width": 360, "height": 740})
    with ScriptedModel() as model:
        model.script = [
            calls("lock_door"),
            [chunk({}), lambda _: seen.wait(2 * PATIENCE), *calls("lock_door")],
        ]
        visit(page, serve("--upstream", model.url))
        send(page, "Lock the front door", compare=True)
        expect(page.locator("#short pre")).to_have_text("lock_door({})")
        expect(page.locator("#short pre")).to_be_in_viewport()
        expect(page.locator("#full")).to_contain_text("Working")
        assert page.locator("#short").bounding_box()["y"] < page.locator("#ranking").bounding_box()["y"]
        seen.set()
        expect(page.locator("#full pre")).to_have_text("lock_door({})")


def test_a_daemon_that_hangs_or_stops_is_not_shown_as_ready(page, serve):
    port = free_port()
    served, status, figures = (
        visit(page, serve(port=port)),
        page.get_by_role("status"),
        page.locator("#figures"),
    )
    served.process.send_signal(signal.SIGSTOP)
    expect(status).to_have_text("Not answering")
    expect(figures).to_have_css("opacity", "0.4")
    served.process.kill()
    served.process.wait()
    send(page, PARIS)
    expect(page.locator("#short")).to_have_text("No answer came from the daemon.")
    expect(status).to_have_text("Not connected")
    serve(port=port)
    expect(status).to_have_text("Ready")
    expect(figures).to_have_css("opacity", "1")
    expect(page.locator("#short")).to_contain_text("the daemon is back")
    assert page.locator("#result .error").count() == 0


def test_one_click_corrects_a_request_and_another_forgets_that(page, serve):
    served = visit(page, serve())
    send(page, "Batten the hatches")
    expect(page.locator("#short")).to_contain_text("No tool was called")
    page.get_by_label("Find another tool").fill("front door")
    page.get_by_role("button", name="Find").click()
    expect(page.locator("#ranking td").first).to_have_text("lock_door")
    page.get_by_role("button", name="Use lock_door for this").click()
    expect(page.locator("#correction")).to_contain_text("now goes to lock_door")
    reply = served.openai.chat.completions.create(model="", messages=[user("Batten the hatches")])
    assert reply.choices[0].message.tool_calls[0].function.name == "lock_door"
    page.get_by_role("button", name="Forget it").click()
    expect(page.locator("#correction")).to_contain_text("forgotten")
    assert get(f"{served.url}/v1/examples") == {"examples": []}


def test_a_held_call_shows_its_cause_and_a_click_answers_in_the_owners_words(page, serve, tmp_path):
    tools = {"lock_door": {"confirm": True}, "set_timer": {"parameters": {"minutes": {"maximum": 60}}}}
    overlay = tmp_path / "overlay.json"
    overlay.write_text(json.dumps({"tools": tools, "messages": {"yes": "oui", "no": "non"}}))
    visit(page, serve("--overlay", overlay, "--min-confidence", "get_weather=0.95"))
    short, held = page.locator("#short"), page.locator("#short .held")
    for request, cause in [
        (PARIS, 'get_weather({"city":"Paris"}) was withheld: not sure enough'),
        ("Set a timer for 90 minutes", 'set_timer({"minutes":90}) was withheld: a value is out of range'),
    ]:
        send(page, request)
        expect(held).to_contain_text(cause)
        expect(short).to_contain_text("No tool was called")
    for answer, outcome in [("non", "No tool was called"), ("oui", "lock_door({})")]:
        send(page, "Lock up")
        expect(held).to_have_text("lock_door({}) awaits confirmation: the request has a guarded tool.")
        assert page.locator(".called").count() == 0
        page.screenshot(path=tmp_path / "held.png")
        page.get_by_role("button", name=answer, exact=True).click()
        expect(short.locator(".verdict, .called")).to_have_text(outcome)
        expect(held).to_have_count(0)


def test_a_server_that_runs_calls_says_so_and_shows_what_ran(page, serve, tmp_path):
    visit(page, serve("--mcp", Servers(tmp_path).script("scripted").path, "--execute", "--allow", "echo"))
    expect(page.get_by_text("This server runs calls")).to_be_visible()
    expect(page.get_by_label("Compare with the full list")).not_to_be_checked()
    send(page, "Echo hi")
    expect(page.locator("#short .called")).to_have_text("scripted: echo: ok")
    expect(page.locator("#short")).not_to_contain_text("No tool was called")


def test_markup_stays_text_on_a_phone_and_in_the_metrics(page, serve, tmp_path):
    page.set_viewport_size({"width": 360, "height": 740})
    served = visit(page, serve("--sysfs-root", tmp_path))
    send(page, "Play a song <b>now</b>")
    page.locator("#ranking .called button").click()
    for place in ["#ranking .called", "#tools", "#correction"]:
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert (page.locator("img, b").count(), page.title()) == (0, "shortlist")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.screenshot(path=tmp_path / "phone.png", full_page=True)

    with urllib.request.urlopen(f"{served.url}/metrics") as response:
        families = {
            family.name: family.samples for family in text_string_to_metric_families(response.read().decode())
        }
    assert ({"tool": MARKUP}, 1) in [
        (sample.labels, sample.value) for sample in families["shortlist_tool_offers"]
    ]
    assert families["shortlist_power_watts"][0].value == 5
