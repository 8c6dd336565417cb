"""`fit` and `distill` use what the user names or stop, and say first what replaces a default."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import briefly, patterns, stop_after

from feature_eval import distill_classifier, fit_classifier, linear_probe
from simclr.io.errors import StoppedError, UserError

DATA = patterns(range(45)), np.arange(45) % 3
QUICK = {"precision": "fp32", "views": "photos", "out": "fit"}


@pytest.fixture(autouse=True)
def asked_for(monkeypatch):
    """The names of the models that are requested from a hub, which has none of them."""
    names = []

    def read_hub(name):
        names.append(name)
        raise UserError(f"{name} cannot be downloaded.")

    briefly(monkeypatch)
    monkeypatch.setattr("simclr.models.loading.read_hub", read_hub)
    return names


def tried(found):
    return {each["name"].partition(",")[0] for each in found["candidates"]}


@pytest.mark.parametrize("key", ["ckpt", "public"])
@pytest.mark.parametrize("name", ["hf:facebook/dinov2-small", "timm:resnet18.typo"])
def test_a_named_encoder_that_cannot_be_opened_stops_a_fit(key, name):
    with pytest.raises(UserError, match=f"{name} cannot be downloaded"):
        fit_classifier(DATA, **QUICK | {key: name})
    assert not Path("fit").exists()


def test_a_named_encoder_that_cannot_take_the_images_stops_a_fit(run):
    with pytest.raises(UserError, match="cannot be used"):
        fit_classifier((patterns(range(45), bands=5), DATA[1]), ckpt=run, **QUICK)


@pytest.mark.parametrize("name", ["resized", "whole", "tuned"])
def test_a_candidate_that_does_not_apply_is_refused_before_any_work(run, name):
    with pytest.raises(UserError, match=f"the candidate {name} cannot be made"):
        fit_classifier(DATA, ckpt=run, candidates=name, **QUICK)
    assert not Path("fit").exists()


@pytest.mark.parametrize(
    ("name", "why"), [("siglip", "siglip.* cannot be downloaded"), ("own", "too little time")]
)
def test_a_named_candidate_is_not_skipped(run, name, why):
    with pytest.raises(UserError, match=why):
        fit_classifier(DATA, ckpt=run, candidates=name, max_minutes=0.01, **QUICK)


@pytest.mark.slow
def test_named_frozen_encoders_are_tried_without_time(public, run):
    settings = {"public": str(run), "candidates": "resized,whole", "max_minutes": 0.01}
    found = fit_classifier(DATA, ckpt=public, **QUICK | settings)
    assert tried(found) == {str(public), str(run), "resized", "whole"}


@pytest.mark.slow
def test_a_run_named_like_a_candidate_and_a_next_round_keep_that_candidate(run):
    shutil.copytree(run, "runs/own")
    found = fit_classifier(DATA, ckpt="own", candidates="own", **QUICK)
    assert tried(found) == {str(Path("runs/own").resolve()), "own"}
    fit_classifier(DATA, **QUICK | {"public": "none", "out": "one"})
    fit_classifier(DATA, ckpt="one", candidates="own", out="two")
    assert Path("two/own/encoder.pt").exists()


@pytest.mark.slow
def test_the_first_caveat_names_what_replaces_the_default_even_after_a_resume(
    monkeypatch, asked_for
):
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError, match="--out 'my fit' --resume"):
        fit_classifier(DATA, **QUICK | {"out": "my fit"})
    first, *others = fit_classifier(DATA, out="my fit", resume=True)["caveats"]
    assert "from scratch on your images, in place of hf:facebook/dinov2-small" in first
    assert others and len(asked_for) == 1


@pytest.mark.slow
def test_a_named_student_needs_its_weights_and_a_default_one_is_replaced_openly(run, asked_for):
    pytest.importorskip("timm")
    linear_probe(run, DATA, out="probe", baselines=False, weight_decays=0.1)
    settings = {"max_steps": 1, "precision": "fp32", "views": "photos"}
    with pytest.raises(UserError, match="timm:resnet18 cannot be downloaded"):
        distill_classifier("probe", DATA, student="resnet18", **settings)
    first, *others = distill_classifier("probe", DATA, **settings)["caveats"]
    assert f"pretrained on your images, in place of {asked_for[-1]}" in first and others


def test_a_second_fit_is_refused_while_the_first_reads_its_images(run):
    class Images:
        def __len__(self):
            return 45

        def __getitem__(self, row):
            with pytest.raises(UserError, match="another process"):
                fit_classifier(DATA, ckpt=run, **QUICK)
            raise SystemExit

    with pytest.raises(SystemExit):
        fit_classifier(Images(), ckpt=run, **QUICK)
