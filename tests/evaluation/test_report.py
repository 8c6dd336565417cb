import os
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import ttest_rel
from support import TINY, call, open_source, patterns, refusal, save_image, write_classes

import simclr
from feature_eval import linear_probe
from feature_eval.core.eval_data import EvalData
from feature_eval.core.result import evaluate
from feature_eval.core.tasks.kinds import Classification
from feature_eval.core.tasks.metrics import PerSampleScores, paired_gap
from feature_eval.probing import baselines as _baselines
from feature_eval.reporting import comparison, verdict
from simclr.models import HubUnreachableError
from simclr.training.thumbnails import make_thumbnails

HOSTILE = ["<img src=x onerror=document.title=1>", 'a&b "$\\frac$"', "_猫"]


def report(run, *arguments):
    assert (
        call(
            "feature_eval.report", "--ckpt", run, "--out", "report.html", "public=none", *arguments
        )
        == 0
    )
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
    assert len(sections(report(run))) == 12
    browser.get(Path("report.html").resolve().as_uri())

    def text(name):
        return browser.find_element("id", name).text

    assert browser.title.startswith("SimCLR report")
    assert f"{linear_probe(run)['top1']:.1f}%" in text("verdict")
    assert "<b>twin.png" in text("duplicates") and "same file" in text("duplicates")
    assert "blank.png" in text("outliers") and "--config" in text("settings")
    assert browser.execute_script("return [...document.images].every(i => i.naturalWidth > 0)")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    for width in (360, 1400):
        browser.set_window_size(width, 900)
        assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
    figures = browser.find_elements("css selector", "figure .file")
    assert len(figures) == len(browser.find_elements("tag name", "figure"))
    assert all(each.text.endswith(".png") for each in figures)
    assert not browser.find_elements("css selector", "b, script, [onerror]")


@pytest.mark.slow
def test_names_of_classes_and_files_stay_text(run):
    data = write_classes("data", 12, classes=HOSTILE)
    shutil.copy(data / "_猫/000.png", data / '_猫/"><b>{{ 7 * 7 }}.png')
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.extend([name, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(report(run, "--data", data))
    assert not {"b", "onerror"} & set(tags)
    assert {'_猫/"><b>{{ 7 * 7 }}.png', HOSTILE[0]} <= set(texts)


@pytest.mark.slow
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
        "licences",
    ]
    assert "Only labels can show" in page


@pytest.mark.slow
def test_regression(run):
    pixels = patterns(range(40))
    np.savez("set.npz", images=pixels, targets=pixels.mean(axis=(1, 2, 3)))
    page = report(run, "--data", "set.npz", "task=regression")
    assert "R²" in page and "mistakes" in sections(page)


def marks(right, count):
    return PerSampleScores(np.arange(count), 100.0 * (np.arange(count) < right * count / 100)[None])


def probed(right, count=5000, labels=9):
    """The result of a classifier that gets the first `right` percent of the images right."""
    rows = np.arange(count)
    data = EvalData(Classification(["a", "b"]), rows % 2, rows[:labels], rows[:0], rows)
    return evaluate(torch.eye(2)[(rows + (rows >= right * count / 100)) % 2], data)


@pytest.mark.parametrize(
    ("top1", "count", "tone"), [(84, 5000, "good"), (84, 50, "unclear"), (70, 5000, "bad")]
)
def test_the_verdict_follows_the_measurements(top1, count, tone):
    baselines = {"start": probed(80, count), "pixels": probed(60, count)}
    judged = verdict.on_pretraining([probed(top1, count).with_baselines(baselines)], "it")
    assert judged.tone == tone
    assert f"that it started from, the difference is {top1 - 80:+.1f} points" in judged.sentences[1]


def test_no_gain_counts_until_the_score_is_above_chance():
    judged = verdict.on_pretraining(
        [probed(51, 200).with_baselines({"pixels": probed(20, 200)})], "it"
    )
    assert judged.tone == "bad" and "always answering the commonest class" in judged.title
    assert "51.0% is not clearly above chance" in judged.caveats[0]


def test_the_interval_is_paired_and_covers_the_draws():
    generator, rows = np.random.default_rng(0), np.arange(3000)
    first = 100.0 * (generator.random(3000) < 0.7)
    second = np.where(generator.random(3000) < 0.1, 100 - first, first)
    found = paired_gap(PerSampleScores(rows, first[None]), PerSampleScores(rows, second[None]), 100)
    assert found[1:] == pytest.approx(ttest_rel(first, second).confidence_interval(), abs=0.01)
    lucky = PerSampleScores(rows, np.stack([first, second, second]))
    assert (
        found.sign == 1
        and paired_gap(lucky, PerSampleScores(rows, np.stack([second] * 3)), 100).sign == 0
    )
    assert paired_gap(marks(100, 3), marks(0, 3), 100).sign == 0


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([(80, 80), (70, 80.02), (80, 80.04)], "Use P with 10 to 99 labels."),
        ([(80, 80), (90, 90), (90, 90)], "Use own with 10 to 99 labels."),
        ([(80, 80), (70, 85), (75, 90)], "Use P with 10 labels, and both with 99 labels."),
    ],
)
def test_the_advice_is_the_simplest_that_is_not_beaten(scores, expected):
    contenders = [
        (name, [probed(few, labels=10), probed(many, labels=99)])
        for name, (few, many) in zip(("P", "own", "both"), scores, strict=True)
    ]
    public, own, both = (f"{curve[-1].score:.1f}%" for _, curve in contenders)
    summary = f"With 99 labels, P scores {public}, own scores {own}, and both scores {both}."
    assert verdict.advice(dict(contenders)) == f"{summary} {expected}"


@pytest.mark.slow
def test_it_compares_with_the_start_and_with_another_encoder(run, capsys, monkeypatch):
    monkeypatch.setattr(_baselines, "untrained", lambda _: pytest.fail("it is never shown"))
    second = simclr.pretrain(TINY, fine_tune_from=run, max_steps=1, learning_rate=1e-30, out="b")
    page = report(second, f"public={run}")
    assert "Pretraining helped" not in page and "untrained network" not in page
    assert "starting weights" in page and "the joined encoder at 16 + 16 px" in page
    assert ". Use the frozen " in capsys.readouterr().out


@pytest.mark.slow
def test_it_says_when_it_could_not_compare(run, monkeypatch, capsys):
    def offline(name):
        raise HubUnreachableError(f"cannot reach the hub for {name}.")

    words = ("--ckpt", run, "public=absent")
    assert "public: there are no weights" in refusal(capsys, "feature_eval.report", *words)
    monkeypatch.setattr(comparison, "read_weights", offline)
    words = ("--ckpt", run, "public=hf:someone/encoder")
    assert "public: cannot reach" in refusal(capsys, "feature_eval.report", *words)
    first_caveat = re.search("<li>(.*?)</li>", report(run, "public=auto"))[1]
    assert "could not compare with a public encoder: cannot reach" in first_caveat


def test_dark_images_look_as_in_their_files_unless_they_are_deeper():
    dark = patterns(range(6)) // 4
    shown = make_thumbnails(open_source(dark), np.arange(6), 16).permute(0, 2, 3, 1)
    assert np.array_equal(shown, dark)
    dark[0] //= 4
    deep = open_source(dark.astype(np.uint16), uint16_range=(0, 255))
    alone, among = (make_thumbnails(deep, np.arange(count), 16) for count in (1, 6))
    assert np.array_equal(alone[0], among[0]) and among.max() > 240


@pytest.mark.parametrize(("public", "leads"), [(99, True), (57, False), (40, False)])
def test_a_public_encoder_that_is_far_ahead_leads_the_verdict(public, leads):
    plain = verdict.Verdict("good", "Pretraining helped.", ["It scores 54%."])
    found = verdict.behind_public(plain, probed(54), probed(public), "the frozen P", False)
    assert (found != plain) == leads
    if leads:
        assert found.title.startswith("The frozen P scores 99.0% and your encoder 54.0%, so use it")
        assert "--config teacher" in found.title and found.tone == "bad"
        taught = verdict.behind_public(plain, probed(54), probed(public), "the frozen P", True)
        assert taught.title.endswith("or pretrain for longer.")
