"""The figures of `shortlist bench` against independent implementations, and its reports in Chromium."""

import csv
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import pytrec_eval
import tomllib
from playwright.sync_api import sync_playwright
from scipy.stats import binomtest

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("SHORTLIST_BIN", ROOT / "target/release/shortlist")
MARKUP = "=1+1 <script>document.title='run'</script> <img src=x> | **bold**"
WATTS = 5


def bench(folder, *flags):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SHORTLIST_")}
    environment["XDG_CONFIG_HOME"] = str(folder)
    subprocess.run([BINARY, "bench", *flags], cwd=folder, env=environment, check=True)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def summaries(folder):
    return json.loads((folder / "summary.json").read_text())["runs"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A small sweep on a simulated board at a steady 5 W. One case is mislabelled, so it always fails."""
    folder = tmp_path_factory.mktemp("bench")
    for place, files in tomllib.loads((ROOT / "tests/boards/orin-nano.toml").read_text()).items():
        for name, content in files.items():
            path = folder / "board" / place.lstrip("/") / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")
    tools = {"lock_door": "Lock the door.", "start_fan": "Start the fan.", "ring_bell": "Ring the bell."}
    (folder / "tools.json").write_text(json.dumps([{"name": n, "description": d} for n, d in tools.items()]))
    with (folder / "cases.csv").open("w", newline="") as file:
        cases = [("Lock the door.", "lock_door", MARKUP), (f"{MARKUP} Ring the bell.", "start_fan", "odd")]
        csv.writer(file).writerows([("request", "tool", "tag"), *cases])
    flags = "--suite . --sizes 2,3 --catalogs 1 --strategies routed,full --max-tokens 24 --sysfs-root board"
    bench(folder, *flags.split(), "--out", "run")
    return folder / "run"


@pytest.fixture(scope="module")
def page():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        yield playwright.chromium.launch(executable_path=path).new_page()


def test_retrieval_metrics_and_intervals_agree_with_trec_eval_and_scipy(tmp_path):
    bench(tmp_path, "--retrieval-only", "--limit", "40", "--out", ".")
    rankings = lines(tmp_path / "retrieval.jsonl")
    assert any(len(ranked["expected"]) > 1 for ranked in rankings)
    rows = summaries(tmp_path)[0]["retrieval"]
    assert {row["method"] for row in rows} == {"random", "bm25", "dense", "rank_fusion", "weighted"}
    for row in rows:
        k, same = row["k"], ("method", "dense_weight")
        ranked = [one for one in rankings if all(one.get(key) == row.get(key) for key in same)]
        ranked = [one for one in ranked if row["tag"] in (None, one["tag"])]
        labels = {one["case"]: dict.fromkeys(one["expected"], 1) for one in ranked}
        found = {one["case"]: {tool: -at for at, tool in enumerate(one["ranking"][:k])} for one in ranked}
        names = {"hit": f"success_{k}", "recall": f"recall_{k}", "ndcg": f"ndcg_cut_{k}"}
        names |= {"set_f1": "set_F", "mrr": "recip_rank"}
        judged = pytrec_eval.RelevanceEvaluator(labels, set(names.values())).evaluate(found).values()
        want = {ours: np.mean([case[theirs] for case in judged]) for ours, theirs in names.items()}
        want["all_found"] = np.mean([case[f"recall_{k}"] == 1 for case in judged])
        assert {name: metric["value"] for name, metric in row["metrics"].items()} == pytest.approx(want)
        hit = row["metrics"]["hit"]
        interval = binomtest(round(want["hit"] * len(ranked)), len(ranked)).proportion_ci(method="wilson")
        assert (hit["low"], hit["high"]) == pytest.approx((interval.low, interval.high))


def test_the_summary_follows_from_the_trials(run):
    trials = lines(run / "results.jsonl")
    cells = [cell for cell in summaries(run)[0]["cells"] if cell["tag"] is None and cell["sweep"] == "size"]
    assert len(cells) == 4
    for cell in cells:
        own = [trial for trial in trials if all(trial[k] == cell[k] for k in ("sweep", "strategy", "size"))]
        ms = [trial["record"]["latency_ms"]["total"] for trial in own]
        value = {name: metric["value"] for name, metric in cell["metrics"].items()}
        assert value["right_tool"] == np.mean([trial["called"] == trial["expected"] for trial in own])
        assert [value["latency_p50_ms"], value["latency_p95_ms"]] == pytest.approx(
            np.percentile(ms, [50, 95])
        )
        assert "right_call" not in value


def test_energy_is_the_simulated_power_over_the_requests_time(run):
    # On a starved machine the meter loses readings, and rightly gives no figure for that block.
    trials = [trial for trial in lines(run / "results.jsonl") if trial["block_share"]]
    seconds = sum(trial["record"]["latency_ms"]["total"] for trial in trials) / 1000
    assert sum(trial["block_share"]["joules"] for trial in trials) / seconds == pytest.approx(WATTS, rel=0.05)
    assert "simulated" in (run / "energy.svg").read_text()


def test_a_suites_text_stays_text(run, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((run / "report.html").as_uri())
    assert page.get_by_role("cell", name=MARKUP, exact=True).count() > 0
    assert (page.locator("script, img").count(), requests) == (0, [page.url])
    for name in ("results.csv", "summary.csv", "retrieval.csv"):
        with (run / name).open(newline="") as file:
            assert f"'{MARKUP}" in {row["tag"] for row in csv.DictReader(file)}


LAYOUT_FAULTS = """() => {
    const frame = document.documentElement.getBoundingClientRect();
    const texts = [...document.querySelectorAll('text')].map(t => [t.textContent, t.getBoundingClientRect()]);
    const outside = b => b.left < frame.left || b.right > frame.right || b.bottom > frame.bottom;
    const overlap = (a, b) =>
        a.left < b.right && b.left < a.right && a.top + 3 < b.bottom && b.top + 3 < a.bottom;
    const isBad = (box, at) => outside(box) || texts.slice(at + 1).some(other => overlap(box, other[1]));
    return texts.length ? texts.filter(([, box], at) => isBad(box, at)).map(([text]) => text) : ['no text'];
}"""


def test_charts_of_one_run_and_of_an_overlay_keep_their_labels_apart(run, page, tmp_path):
    shutil.copytree(run, tmp_path / "other")
    bench(tmp_path, "report", run, "other", "--out", "both")
    assert [summary["label"].split(", ")[-1] for summary in summaries(tmp_path / "both")] == ["run", "other"]
    for folder in (run, tmp_path / "both"):
        for name in ("overview", "latency", "accuracy", "tokens", "energy", "needle", "retrieval"):
            page.goto((folder / f"{name}.svg").as_uri())
            assert page.locator("parsererror").count() == 0
            assert page.evaluate(LAYOUT_FAULTS) == [], name
