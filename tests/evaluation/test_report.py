import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import TINY, call, patterns, save_image, write_classes

import simclr
from feature_eval import linear_probe
from feature_eval._report import verdict

HOSTILE = ["<img src=x onerror=document.title=1>", 'a&b "$\\frac$"', "_猫"]


def report(run, *arguments):
    assert call("feature_eval.report", "--ckpt", run, "--out", "report.html", *arguments) == 0
    return Path("report.html").read_text(encoding="utf-8")


def sections(page):
    return re.findall(r'<section id="(\w+)"', page)


@pytest.fixture
def browser(tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = (
        shutil.which("chromium") or shutil.which("google-chrome"),
        shutil.which("chromedriver"),
    )
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
    flags += [
        "disable-background-networking",
        "disable-component-update",
        f"user-data-dir={tmp_path / 'profile'}",
    ]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.mark.slow
def test_the_page_in_a_browser(browser):
    data = write_classes("data", 25, classes=HOSTILE)
    shutil.copy(data / "_猫/000.png", data / "_猫/<b>twin.png")
    save_image(data / "_猫/blank.png", np.zeros((16, 16, 3), np.uint8))
    run = simclr.pretrain(TINY, data=data, max_steps=20)
    assert len(sections(report(run))) == 10
    browser.get(Path("report.html").resolve().as_uri())

    def text(name):
        return browser.find_element("id", name).text

    assert browser.title.startswith("SimCLR report")
    assert f"{linear_probe(run)['top1']:.1f}%" in text("verdict")
    assert "<b>twin.png" in text("duplicates") and "same file" in text("duplicates")
    assert "blank.png" in text("outliers") and "--config" in text("settings")
    assert browser.execute_script("return [...document.images].every(i => i.naturalWidth > 0)")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
    assert not browser.find_elements("css selector", "b, script, [onerror]")


@pytest.mark.parametrize("bands", [1, 13])
def test_without_labels_it_shows_all_that_needs_none(bands):
    np.save("tiles.npy", patterns(range(30), bands=bands))
    page = report(simclr.pretrain(TINY, data="tiles.npy", max_steps=4))
    assert sections(page) == [
        "verdict",
        "curves",
        "views",
        "neighbours",
        "map",
        "duplicates",
        "outliers",
        "settings",
    ]
    assert "Only labels can show" in page


def test_regression(run):
    pixels = patterns(range(40))
    np.savez("set.npz", images=pixels, targets=pixels.mean(axis=(1, 2, 3)))
    page = report(run, "--data", "set.npz", "task=regression")
    assert "R²" in page and "mistakes" in sections(page)


@pytest.mark.parametrize(
    ("top1", "count", "tone"), [(85, 5000, "good"), (85, 50, "unclear"), (70, 5000, "bad")]
)
def test_the_verdict_follows_the_measurements(top1, count, tone):
    baselines = {"random": {"top1": 80, "n_train": 9}, "pixels": {"top1": 60, "n_train": 9}}
    found = {
        "top1": top1,
        "top1_interval": [0, 100],
        "n_test": count,
        "n_train": 9,
        "n_test_copies": 0,
    }
    judged = verdict.with_labels([found | {"baselines": baselines}])
    assert judged.tone == tone and f"{top1 - 60}.0 points above" in judged.sentences[0]
