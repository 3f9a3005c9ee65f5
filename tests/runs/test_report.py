import json
import os
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import pytest

import pullback as pb

NAME = "<script>alert(1)</script><img src=x> $a_$ & b"

# Runs in a page of its own, since the report itself allows no script.
INSPECTOR = """<iframe src="report.html" width="420" height="900" onload="
  const page = this.contentDocument, all = (query) => [...page.querySelectorAll(query)];
  document.body.textContent = 'BEGIN' + JSON.stringify({
    headings: all('h2').map((h) => h.textContent),
    cells: all('td').map((cell) => cell.textContent),
    pictures: all('img').map((image) => image.naturalWidth),
    captions: all('figcaption').map((caption) => caption.textContent),
    texts: all('pre').map((block) => block.textContent),
    links: all('a').map((a) => page.querySelector(a.getAttribute('href')) !== null),
    scripts: page.scripts.length,
    fetched: this.contentWindow.performance.getEntriesByType('resource').length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  }) + 'END'"></iframe>"""


@pytest.fixture
def page(toy, cli):
    pb.run(toy, {"label": NAME}, out="a <b> $_$")
    pb.run(toy, {"train.lr": 0.5}, out="second")
    cli("run", toy, "fault=diverge", "--out", "broken")
    assert cli("report", "a <b> $_$", "second", "broken").exit_code == 0
    return Path("report.html")


def test_the_report_compares_and_shows_a_failed_run(page):
    text = page.read_text()
    differences = text.split("<h2>Config differences</h2>")[1].split("</section>")[0]
    assert "train.lr" in differences and "train.steps" not in differences
    results = text.split("<h2>Result differences</h2>")[1].split("</section>")[0]
    assert re.findall(r">([\w.]+)</t[hd]>", results) == ["run", "score", "1", "second", "5"]
    assert "the loss is nan at step 2" in text
    assert "<script" not in text and not re.search(r'(src|href)="(?!data:|#)', text)


def inspect_in_browser(tmp_path):
    """What Chromium makes of report.html at a phone's width. Every page must be sound."""
    browser = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if browser is None:
        pytest.skip("no Chromium on PATH")
    Path("inspect.html").write_text(INSPECTOR)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}/user",
    ]
    dom = subprocess.check_output([*command, (tmp_path / "inspect.html").as_uri()], timeout=300)
    seen = json.loads(unescape(dom.decode().split("BEGIN")[1].split("END")[0]))
    assert seen["pictures"] and all(seen["pictures"]) and all(seen["links"])
    assert (seen["scripts"], seen["fetched"], seen["overflow"]) == (0, 0, 0)
    return seen


def test_the_report_in_a_browser(page, tmp_path):
    seen = inspect_in_browser(tmp_path)
    assert seen["headings"] == [
        "Runs",
        "Config differences",
        "Result differences",
        "Curves",
        "a <b> $_$",
        "second",
        "broken",
    ]
    assert NAME in seen["cells"]


@pytest.mark.slow
def test_a_report_on_every_kind_of_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    short, steps = {"sampler.chains": 2, "sampler.draws": 200}, {"train.steps": 2}
    pb.report(
        pb.run("radon", {"profile.seconds": 0.02}),
        pb.run("radon_sample", short),
        pb.run("radon_fit", short),
        pb.run("lenet5", steps),
        pb.run("transformer", steps | {"sample.prompt": NAME, "sample.tokens": 5}),
    )
    seen = inspect_in_browser(tmp_path)
    assert {"XLA, in a compiled loop", "beta[0]", "Intercept"} <= set(seen["cells"])
    assert {"The breakdown, and XLA as the baseline", "Confusion matrix", "trace"} <= set(
        seen["captions"]
    )
    assert any(text.startswith(NAME) for text in seen["texts"])


def test_a_report_replaces_only_a_report(toy):
    run = pb.run(toy)
    assert pb.report(run) == pb.report(run)
    with pytest.raises(pb.InputError, match="is not a report"):
        pb.report(run, out=toy)
    with pytest.raises(pb.InputError, match="is not a run folder"):
        pb.report("nowhere")


def test_a_sweep_gives_its_table_picture_and_curves(toy):
    text = pb.report(pb.sweep(toy, {"sweep.grid.label": ["x", "$_$"]})).read_text()
    assert "Sweep toy" in text and text.count("<img") == 2
