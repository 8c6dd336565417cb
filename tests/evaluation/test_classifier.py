"""load_classifier, and the command `predict` around it."""

import csv
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import CLASSES, call, patterns

from feature_eval import Classifier, fine_tune, linear_probe, load_classifier
from simclr.io.errors import UserError

BARE = {"baselines": False, "weight_decays": 0.1}


@pytest.fixture(scope="module")
def probe(run, tmp_path_factory):
    return linear_probe(run, out=tmp_path_factory.mktemp("probe"), **BARE)


def test_the_loaded_type_is_exported(probe):
    assert type(load_classifier(probe["out"])) is Classifier


def predicted(ckpt, data, *settings):
    assert (
        call("feature_eval.predict", "--ckpt", ckpt, "--data", data, "--out", "p.csv", *settings)
        == 0
    )
    return list(csv.DictReader(Path("p.csv").read_text().splitlines()))


def test_it_gives_what_was_scored_in_silence_from_several_threads(probe, shapes, own_cache, capfd):
    paths = sorted(shapes.glob("test/*/*"))
    truth = torch.tensor([CLASSES.index(path.parent.name) for path in paths])
    classifier = load_classifier(probe["out"])
    forms = [shapes / "test", paths, [Image.open(path) for path in paths]]
    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(classifier.probabilities, [*forms, np.stack(forms[2])] * 2):
            loss = torch.nn.functional.nll_loss(found.log(), truth)
            assert float(loss) == pytest.approx(probe["loss"], abs=1e-4)
    assert classifier.classes == CLASSES
    assert capfd.readouterr() == ("", "") and not list(Path().iterdir())


def test_the_command_writes_what_python_gives_and_keeps_unreadable_rows(probe, shapes):
    shutil.copytree(shapes / "test/bars", "new")
    broken = ["0.png", "0041.png", "z.png"]  # the first, one between, and the last
    for name in broken:
        Path("new", name).write_bytes(b"x")
    written = predicted(probe["out"], "new", "top_k=2", "all_scores=true")
    given = load_classifier(probe["out"]).predict("new", top_k=2, all_scores=True)
    assert [row["path"] for row in given if row["status"] == "unreadable"] == broken
    assert len(written) == 14 and all(
        (row["class"] is None) == (row["path"] in broken) for row in given
    )
    for ours, theirs in zip(given, written, strict=True):
        assert list(ours) == list(theirs)
        for key, value in ours.items():
            is_number = isinstance(value, float)
            assert (
                abs(value - float(theirs[key])) < 1e-4
                if is_number
                else theirs[key] == (value or "")
            )
    with pytest.raises(UserError, match="0.png"):
        load_classifier(probe["out"]).probabilities("new")


@pytest.mark.parametrize("level", ["image", "group"])
def test_rows_are_kept_when_no_image_can_be_read(probe, shapes, level):
    Path("broken.png").write_bytes(b"x")
    tables = []
    for path in (next(shapes.glob("test/*/*")), "broken.png"):
        Path("list.csv").write_text(f"path,group\n{path},a\n")
        tables += predicted(probe["out"], "list.csv", f"level={level}", "top_k=2")
        Path("p.csv").unlink()
    readable, broken = tables
    assert list(broken) == list(readable)
    assert (broken["group"], broken["class"], broken["status"]) == ("a", "", "unreadable")
    assert load_classifier(probe["out"]).predict("broken.png")[0]["status"] == "unreadable"


def test_a_missing_extra_is_not_taken_for_an_unreadable_image(probe, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UserError, match=r"\[dicom\]"):
        load_classifier(probe["out"]).predict(bytes(128) + b"DICM")


@pytest.mark.parametrize("fit", [linear_probe, pytest.param(fine_tune, marks=pytest.mark.slow)])
def test_large_targets_keep_their_digits(fit, run):
    pixels = patterns(range(60))
    values = 1.7e9 + pixels[..., 0].mean(axis=(1, 2))
    data = {"train": (pixels[:50], values[:50]), "test": (pixels[50:], values[50:])}
    settings = BARE if fit is linear_probe else {"max_steps": 1, "precision": "fp32"}
    found = fit(run, data, out="out", task="regression", **settings)
    np.save("new.npy", pixels[50:])
    for rows in (predicted("out", "new.npy"), load_classifier("out").predict(pixels[50:])):
        error = np.abs([float(row["value"]) for row in rows] - values[50:]).mean()
        assert error == pytest.approx(found["mae"], abs=0.05) and error < 15
