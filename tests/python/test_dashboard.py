"""The dashboard in a real browser, and the metrics in Prometheus's own parser."""

import json
import shutil
import urllib.request

import pytest
from mcp_support import Servers
from playwright.sync_api import expect, sync_playwright
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from serving import TIMER, WEATHER, daemon, tool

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

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    files = BOARD | {"key": KEY, "tools.json": json.dumps([WEATHER, TIMER, tool(MARKUP, "Play a song.")])}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")
    flags = ["--tools", folder / "tools.json", "--api-key-file", folder / "key", "--sysfs-root", folder]
    with daemon(*flags, "--strategy", "routed") as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("chromium-browser")
        )


@pytest.fixture
def page(browser, url):
    """A page that is logged in. It must raise no error, and ask no other server for anything."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
    page.goto(url)
    expect(page.get_by_role("status")).to_have_text("Needs the API key")
    page.get_by_label("API key").fill(KEY)
    page.get_by_role("button", name="Connect").click()
    expect(page.get_by_role("status")).to_have_text("Ready")
    yield page
    page.close()
    assert faults == []


def send(page, request):
    page.get_by_label("Request").fill(request)
    page.get_by_role("button", name="Send").click()


def test_a_request_is_shown_beside_the_full_list_and_counted(page, tmp_path):
    send(page, "What is the weather in Paris?")
    for side, offered in [("#short", "1 of 3"), ("#full", "3 of 3")]:
        expect(page.locator(f"{side} pre")).to_have_text('get_weather({"city":"Paris"})')
        expect(page.locator(side)).to_contain_text(offered)
    expect(page.locator("#ranking .offered")).to_contain_text("get_weather")
    expect(page.locator("#tools tr", has_text="get_weather").locator("td")).to_have_text(
        ["get_weather", "1", "1"]
    )
    expect(page.locator("#saving")).to_contain_text("1 of 1")
    for figure in ["5.0 W now (simulated)", "47.5 °C", "MB free"]:
        expect(page.locator("#live")).to_contain_text(figure)
    page.screenshot(path=tmp_path / "desktop.png", full_page=True)


def test_a_server_that_runs_calls_says_so_and_offers_no_comparison(browser, tmp_path):
    servers = Servers(tmp_path)
    servers.script("scripted")
    with daemon("--mcp", servers.path, "--execute", "--allow", "echo") as url, browser.new_page() as page:
        page.goto(url)
        expect(page.get_by_text("This server runs calls")).to_be_visible()
        expect(page.get_by_label("Compare with the full list")).not_to_be_checked()


def test_markup_stays_text_on_a_phone_and_in_the_metrics(page, url, tmp_path):
    page.set_viewport_size({"width": 360, "height": 740})
    page.get_by_label("Compare with the full list").uncheck()
    send(page, "Play a song <b>now</b>")
    expect(page.locator("#ranking .offered")).to_contain_text(MARKUP)
    expect(page.locator("#tools")).to_contain_text(MARKUP)
    assert (page.locator("img, b").count(), page.title()) == (0, "shortlist")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.screenshot(path=tmp_path / "phone.png", full_page=True)

    request = urllib.request.Request(f"{url}/metrics", headers={"Authorization": f"Bearer {KEY}"})
    with urllib.request.urlopen(request) as response:
        families = {
            family.name: family.samples for family in text_string_to_metric_families(response.read().decode())
        }
    assert ({"tool": MARKUP}, 1) in [
        (sample.labels, sample.value) for sample in families["shortlist_tool_offers"]
    ]
    assert families["shortlist_power_watts"][0].value == 5
