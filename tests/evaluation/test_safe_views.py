"""The training labels decide which flips, turns and crops a command trains with."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import TINY, assert_same_weights, briefly, open_source, patterns, stop_after

import simclr
from feature_eval import distill_classifier, fine_tune, fit_classifier, linear_probe
from feature_eval.core.eval_data import EvalData
from feature_eval.core.tasks.kinds import Classification, Regression
from feature_eval.core.views import unsafe_for_labels
from simclr.io.errors import StoppedError

ALL = ["mirror", "flip", "turn", "crop"]
LABELS = np.arange(160) % 2


def drawn(draw, labels=LABELS):
    """Noisy images of 16 px, in which `draw(label, y, x)` lights a shape around a random centre."""
    generator, (y, x) = np.random.default_rng(0), np.mgrid[:16, :16]
    shapes = [
        draw(label, *np.array([y, x]) - generator.integers(6, 10, (2, 1, 1))) for label in labels
    ]
    colours = generator.uniform(100, 160, (len(labels), 1, 1, 3))
    pixels = np.array(shapes)[..., None] * colours + generator.normal(
        60, 15, (len(labels), 16, 16, 3)
    )
    return pixels.clip(0, 255).astype(np.uint8)


def sideways(label, y, x):
    return (abs(y) <= (4 + (-x if label else x)) / 2) & (abs(x) <= 4)


def up_or_down(label, y, x):
    return sideways(label, x, y)


def lying_or_standing(label, y, x):
    return (abs(y) <= (1, 4)[label]) & (abs(x) <= (4, 1)[label])


def six_or_nine(label, y, x):
    y, x = (-y, -x) if label else (y, x)
    return ((x == -2) & (abs(y) <= 4)) | ((abs(x) <= 2) & (y >= 1) & (y <= 4))


def ring_or_disc(label, y, x):
    return (y**2 + x**2 <= 16) & (y**2 + x**2 >= 6 * label)


def marked_at_the_edge():
    images = drawn(lambda _, y, x: ring_or_disc(0, y, x))
    for row in np.flatnonzero(LABELS):
        np.rot90(images[row], row // 2)[:2, 5:11] = 255
    return images


def unsafe(images, targets=LABELS, groups=None):
    rows, names = np.arange(len(images)), list(map(str, np.unique(targets)))
    task = Regression() if targets.dtype.kind == "f" else Classification(names)
    data = EvalData(task, targets, rows, rows[:0], rows[:0], groups=groups)
    return unsafe_for_labels(open_source(images), data, ALL)


def used(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (sideways, ["mirror", "turn"]),
        (up_or_down, ["flip", "turn"]),
        (lying_or_standing, ["turn"]),
        (six_or_nine, ["flip", "turn"]),
        (ring_or_disc, []),
    ],
)
def test_only_what_changes_a_class_is_left_out(draw, expected):
    assert unsafe(drawn(draw)) == expected


def test_a_mark_at_the_edge_is_not_cropped():
    assert unsafe(marked_at_the_edge()) == ["crop"]


def test_two_rare_classes_a_number_and_groups_decide_too():
    labels = np.r_[np.arange(30) % 2, np.arange(1200) % 2 + 2]
    images = drawn(lambda label, *at: (sideways, ring_or_disc)[label // 2](label % 2, *at), labels)
    assert unsafe(images, labels) == ["mirror", "turn"]
    assert unsafe(drawn(sideways), LABELS * 7.5) == ["mirror", "turn"]
    frames = drawn(sideways, LABELS[:40]).repeat(4, axis=0)
    assert "mirror" in unsafe(frames, LABELS[:40].repeat(4), np.arange(160) // 4)


def test_labels_that_the_quick_head_cannot_learn_allow_no_flip():
    assert unsafe(patterns([0] * 160)) == ["mirror", "flip", "turn"]


@pytest.mark.parametrize(("stated", "expected"), [("auto", 0), (0.5, 0.5)])
def test_a_fine_tune_mirrors_arrows_only_if_that_is_stated(run, stated, expected):
    settings = {"max_steps": 1, "precision": "fp32", "augment": {"flip_probability": stated}}
    fine_tune(run, (drawn(sideways)[:60], LABELS[:60]), out="tuned", from_scratch=True, **settings)
    augment = used("tuned")["augment"]
    assert (augment["flip_probability"], augment["crop_scale"]) == (expected, [0.6, 1])


@pytest.mark.slow
def test_a_fine_tune_keeps_the_edges_and_reads_no_test_label(run):
    data = {"train": (marked_at_the_edge(), LABELS), "test": (drawn(sideways)[:60], LABELS[:60])}
    fine_tune(run, data, out="tuned", from_scratch=True, max_steps=1, precision="fp32")
    augment = used("tuned")["augment"]
    assert (augment["flip_probability"], augment["crop_scale"]) == (0.5, [1, 1])


@pytest.mark.slow
def test_a_student_learns_up_from_down_and_resumes_with_the_same_views(run, monkeypatch):
    data = drawn(up_or_down), LABELS
    monkeypatch.setattr("feature_eval.core.views.lacks_orientation", lambda *_: True)
    linear_probe(run, data, out="probe", baselines=False, weight_decays=0.01)
    settings = {"student": str(run), "max_steps": 40, "precision": "fp32"}
    assert distill_classifier("probe", data, out="whole", **settings)["top1"] > 90
    assert used("whole")["avoid"] == ["flip", "turn"]
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError):
        distill_classifier("probe", data, out="parts", **settings)
    monkeypatch.setattr("feature_eval.core.views.unsafe_augmentations", None)
    distill_classifier("probe", data, out="parts", resume=True)
    assert_same_weights("whole/model.pt", "parts/model.pt")


@pytest.mark.slow
def test_a_fit_pretrains_with_the_views_that_it_recorded(monkeypatch):
    briefly(monkeypatch)
    monkeypatch.setattr("feature_eval.core.views.lacks_orientation", lambda *_: True)
    fit_classifier((drawn(sideways), LABELS), out="fit", public="none")
    recorded = json.loads(Path("fit/fit.json").read_text())["decided"]["views"]
    augment = used("fit/own")["augment"]
    assert recorded == ["satellite", ["mirror", "turn"]] and not augment["quarter_turns"]
    assert (augment["flip_probability"], augment["vertical_flip_probability"]) == (0, 0.5)


def chosen_by_semi(images, **settings):
    quick = TINY | {"max_steps": 1, "monitor.enabled": False}
    return used(simclr.pretrain(["semi", quick, settings], data=(images, LABELS)))


@pytest.mark.slow
def test_pretraining_with_labels_measures_its_views_unless_they_are_stated(capsys):
    found = chosen_by_semi(drawn(ring_or_disc))["augment"]
    assert found["quarter_turns"] and found["flip_probability"] == 0.5
    assert "mirrors, vertical flips, quarter turns" in capsys.readouterr().out
    found = chosen_by_semi(drawn(sideways))["augment"]
    assert not found["quarter_turns"] and found["flip_probability"] == 0
    stated = chosen_by_semi(drawn(sideways), augment={"flip_probability": 0.5}, dataset={"s": 0.9})
    assert (stated["augment"]["flip_probability"], stated["dataset"]["s"]) == (0.5, 0.9)


@pytest.mark.slow
def test_colours_are_jittered_mildly_only_if_the_lighting_tells_the_class():
    light = np.random.default_rng(1).uniform(0.05, 1, (160, 1, 1, 1))
    assert chosen_by_semi((drawn(ring_or_disc) * light).astype(np.uint8))["dataset"]["s"] == 0.6
    dimmed = drawn(ring_or_disc, 0 * LABELS) // (1 + LABELS.astype(np.uint8)[:, None, None, None])
    assert chosen_by_semi(dimmed)["dataset"]["s"] == 0.3
