"""Saved reports: the page in a real browser, and the JSON form."""

import json
import os
import pickle
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import matplotlib
import pytest
import torch
from playwright.sync_api import sync_playwright
from support import ACTIVATION, Tower, train

import elbowroom as er
from elbowroom.report.files import VERSION
from elbowroom.report.picture import Picture, Site

HOSTILE = '</script><b>"$\\frac{{$ {{ 7 * 7 }} é'
FIRST_VERSION = Path(__file__).parent / "stored" / "report-1.json"


@pytest.fixture(scope="module")
def report():
    model = Tower(depth=6)
    model.add_module(HOSTILE, torch.nn.Sigmoid())
    model.middle = lambda h: getattr(model, HOSTILE)(h)
    train(model, fit := er.budget(extra=12 * ACTIVATION, detail=True))
    assert fit.report.evictions > 0
    return fit.report


@pytest.fixture(scope="module")
def refused():
    with pytest.raises(er.BudgetExceeded):
        train(Tower(), fit := er.budget(extra=2 * ACTIVATION))
    return fit.report


def test_the_page_opens_in_chromium_with_no_error_and_no_request(report, refused, tmp_path):
    report.save(tmp_path / "step.html")
    refused.save(tmp_path / "refused.html")
    er.Report.load(FIRST_VERSION.with_stem("report-4")).save(tmp_path / "managed.html")
    names = "chromium-headless-shell", "chromium", "google-chrome"
    with sync_playwright() as driver:
        found = next(filter(None, map(shutil.which, names)), None)
        page, trouble, requests = driver.chromium.launch(executable_path=found).new_page(), [], []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "step.html").as_uri())
        assert requests == [page.url]
        assert f"Tower.{HOSTILE} (Sigmoid)" in page.locator("td code").all_inner_texts()
        assert page.locator("script, td b, code b").count() == 0
        assert any(HOSTILE in tip for tip in page.locator(".tips span").evaluate_all(TITLES))
        memory, frontier = page.locator("svg").all()
        assert memory.bounding_box()["width"] > 800
        for label in ("weights", "gradients", "activations", "without a budget", "backward"):
            assert label in memory.text_content()
        assert "least: " in frontier.text_content()
        assert "The least budget that would work is" in page.inner_text("body")

        page.goto((tmp_path / "refused.html").as_uri())
        assert page.inner_text("h1") == "The step did not fit in 256.0 KiB"
        for text in ("the program still refers to it", "Try: er.budget(extra=", "detail=True"):
            assert text in page.inner_text("body")
        assert "In the tier" not in page.inner_text("body")

        page.goto((tmp_path / "managed.html").as_uri())
        device, tier = (chart.text_content() for chart in page.locator("svg").all())
        assert all("weights" in chart and "optimizer state" in chart for chart in (device, tier))
        assert ("gradients" in device, "gradients" in tier) == (True, False)
        assert "optimizer state\t-\t512.0 KiB" in page.inner_text(".placement")
        assert any(
            "in the tier: w" in one for one in page.locator(".tips span").evaluate_all(TITLES)
        )
        assert (trouble, len(requests)) == ([], 3)


TITLES = "all => all.map(one => one.title)"


def test_a_notebook_gets_the_same_page_and_matplotlib_is_left_as_it_was(report, tmp_path):
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        shown = report._repr_mimebundle_(include=None, exclude=None)
        assert matplotlib.rcParams["text.usetex"]
    report.save(tmp_path / "step.html")
    assert shown["text/html"].strip() in (tmp_path / "step.html").read_text()
    assert "<html" not in shown["text/html"]
    assert shown["text/plain"] == str(report)


def test_without_matplotlib_json_still_saves_and_the_page_says_what_to_install(
    report, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    report.save(tmp_path / "step.json")
    with pytest.raises(ImportError, match="pip install matplotlib"):
        report.save(tmp_path / "step.html")
    assert list(report._repr_mimebundle_()) == ["text/plain"]
    assert os.listdir(tmp_path) == ["step.json"]


def test_json_loads_again_whole(report, refused, tmp_path):
    odd = Picture(sites=(Site("\udc80", "", "", 1, 0, 0, 0, 0.0),))
    for one in (report, refused, er.Report(), replace(report).drawn_by(lambda: odd)):
        one.save(tmp_path / "step.JSON")
        loaded = er.Report.load(tmp_path / "step.JSON")
        assert (loaded, loaded.picture) == (one, one.picture)
    loaded.save(tmp_path / "step.html")
    assert "\\udc80" in (tmp_path / "step.html").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_of_the_first_version_opens_however_an_editor_saved_it(encoding, tmp_path):
    stored = json.loads(FIRST_VERSION.read_text())
    text = json.dumps(stored, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "step.json").write_bytes(text.encode(encoding))
    loaded = er.Report.load(tmp_path / "step.json")
    assert loaded.evictions == sum(site.evictions for site in loaded.picture.sites) > 0
    assert loaded == er.Report.load(FIRST_VERSION)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_version_opens_whole(version, tmp_path):
    path = FIRST_VERSION.with_stem(f"report-{version}")
    stored, loaded = json.loads(path.read_text()), er.Report.load(path)
    assert (stored["version"], type(loaded)) == (version, er.Report)
    loaded.save(tmp_path / "again.json")
    again = json.loads((tmp_path / "again.json").read_text())
    for phase in stored["picture"]["phases"] if version < 4 else ():
        phase["samples"] = [[*one, 0, 0, 0, 0] for one in phase["samples"]]
    assert again["picture"] == stored["picture"]
    assert stored["report"].keys() - again["report"].keys() <= {"scripted_steps"}
    stored["report"].pop("scripted_steps", None)
    assert again["report"] | stored["report"] == again["report"]
    copy = pickle.loads(pickle.dumps(loaded))
    assert (copy, copy.picture) == (loaded, loaded.picture)


def test_the_second_version_adds_the_tier():
    paths = FIRST_VERSION, FIRST_VERSION.with_stem("report-2")
    first, second = map(er.Report.load, paths)
    assert (first.tier, first.waited_seconds) == (None, 0)
    assert "offloaded to the folder '/scratch', at " in str(second)


def test_the_third_version_drops_scripted_steps():
    second, third = (FIRST_VERSION.with_stem(f"report-{version}") for version in (2, 3))
    assert "scripted_steps" in second.read_text()
    assert er.Report.load(second) == er.Report.load(third)
    assert "scripted_steps" not in third.read_text()


def test_the_fourth_version_adds_what_ran_by_rows():
    third, fourth = (er.Report.load(FIRST_VERSION.with_stem(f"report-{n}")) for n in (3, 4))
    assert (third.row_ops, third.reordered) == (0, ())
    assert (fourth.row_ops, len(fourth.reordered)) == (9, 1)


def test_the_fourth_version_adds_state_and_what_is_in_the_tier():
    third, fourth = (er.Report.load(FIRST_VERSION.with_stem(f"report-{n}")) for n in (3, 4))
    assert (third.device_bytes, third.tier_bytes, third.picture.uses_tier) == ({}, {}, False)
    assert "in the tier" not in str(third)
    assert fourth.tier_bytes["state"] == 512 << 10
    assert fourth.tier_bytes in [one.tier_bytes for p in fourth.picture.phases for one in p.samples]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: "[1]", "not an elbowroom report"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "version 99.*Upgrade"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has no `tier`"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "no format version"),
        (lambda text: text.replace('"peak_bytes": ', '"peak_bytes": -'), "damaged: -"),
        (lambda text: text.replace('"peak_bytes"', '"peek_bytes"'), "has no `peak_bytes`"),
        (lambda text: text.replace('"older_gradients": 0', '"older_gradients": NaN'), "NaN"),
        (lambda text: text.replace('"detailed": true', '"detailed": []'), "picture.detailed"),
    ],
)
def test_a_damaged_or_newer_report_is_named_as_such(damage, message, tmp_path):
    (tmp_path / "step.json").write_text(damage(FIRST_VERSION.read_text()))
    with pytest.raises(er.Error, match=message) as caught:
        er.Report.load(tmp_path / "step.json")
    assert "step.json" in str(caught.value)


def test_a_path_that_cannot_serve_is_named_and_nothing_is_left(report, tmp_path):
    (tmp_path / "folder.json").mkdir()
    for name, message in [
        ("step.png", r"\.html or \.json"),
        ("missing/step.json", "there is no folder"),
        ("folder.json", "it is not a file"),
    ]:
        with pytest.raises(er.Error, match=message):
            report.save(tmp_path / name)
    with pytest.raises(OSError, match="No such file"):
        er.Report.load(tmp_path / "step.json")
    assert os.listdir(tmp_path) == ["folder.json"]


def test_a_full_disk_leaves_the_earlier_report(report, tmp_path, monkeypatch):
    def fill(path, text, **_):
        path.write_bytes(b"{")
        raise OSError(28, "No space left on device")

    er.Report().save(tmp_path / "step.json")
    monkeypatch.setattr(Path, "write_text", fill)
    with pytest.raises(er.Error, match="No space left"):
        report.save(tmp_path / "step.json")
    assert er.Report.load(tmp_path / "step.json") == er.Report()
    assert os.listdir(tmp_path) == ["step.json"]
