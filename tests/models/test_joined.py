import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TINY, call, patterns, refusal, saved
from torch.nn import functional as F

import simclr
from feature_eval import extract_features, fine_tune, linear_probe
from simclr.export import export_encoder
from simclr.io.errors import UserError

BARE = {"baselines": False, "weight_decays": 0.1}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Unlike `run`, it takes one band, at another size."""
    out = tmp_path_factory.mktemp("runs") / "grey"
    images = patterns(range(20), side=24, bands=1)
    return simclr.pretrain(TINY, data=images, out=out, max_steps=2, dataset={"center_crop": 0.75})


def test_each_side_has_its_own_features_at_the_length_one(run, other, shapes):
    alone = [simclr.load_encoder(ckpt).embed(shapes / "test") for ckpt in (run, other)]
    expected = torch.cat([F.normalize(features) for features in alone], dim=1)
    both = simclr.load_encoder(f"{run}+{other}")
    assert both.num_features == expected.shape[1]
    torch.testing.assert_close(both.embed(shapes / "test"), expected)
    found = extract_features(f"{run}+{other}", out="features")["test"]
    torch.testing.assert_close(found["features"], expected)


@pytest.mark.slow
def test_a_probe_stands_alone_and_predicts_as_it_scored(run, other, shapes, capsys):
    shutil.copytree(other, "gone")
    found = linear_probe(f"{run}+gone", out="probe", weight_decays=0.1)
    assert "+gone at 16 + 24 px" in capsys.readouterr().out and len(found["baselines"]) == 3
    shutil.rmtree("gone")
    again = linear_probe("probe", score_only=True)
    assert again["loss"] == pytest.approx(found["loss"], abs=1e-5)
    words = ("--ckpt", "probe", "--data", shapes / "test", "--out", "p.csv")
    assert call("feature_eval.predict", *words) == 0
    rows = [line.replace('"', "").split(",") for line in Path("p.csv").read_text().splitlines()[1:]]
    assert 100 * np.mean([path.startswith(name) for path, name, *_ in rows]) == found["top1"]


@pytest.mark.slow
def test_a_given_encoder_is_part_of_the_start_of_a_join(run):
    torch.save(simclr.ResNetSimCLR("resnet_small", width=8).state_dict(), "given.pt")
    found = linear_probe(f"{run}+given.pt", weight_decays=0.1)["baselines"]
    assert list(found) == ["start", "random", "pixels", "majority"]
    assert found["start"]["loss"] != found["random"]["loss"]


def test_a_wide_encoder_does_not_drown_a_narrow_one():
    generator, top1 = torch.Generator().manual_seed(0), {}
    for widths in ([2, 2000], [2002]):
        for split, count in (("train", 40), ("test", 400)):
            targets, features = (
                torch.arange(count) % 2,
                torch.randn(count, 2002, generator=generator),
            )
            features[:, :2] += 3 * targets[:, None]
            torch.save({"features": features, "targets": targets, "widths": widths}, f"{split}.pt")
        found = linear_probe(train_features="train.pt", test_features="test.pt")
        top1[len(widths)] = found["top1"]
    assert top1[2] > 95 > 85 > top1[1]


def test_called_directly_it_resizes_for_each_side(run, other):
    both = simclr.load_encoder(f"{run}+{other}")
    assert both.preprocessing.input_shape == (32, 32, 3)
    images = patterns(range(4), side=32)
    batch = (torch.from_numpy(images).permute(0, 3, 1, 2) / 255).requires_grad_()
    found = both(batch)
    torch.testing.assert_close(found, both.embed(images), atol=1e-3, rtol=0)
    assert torch.autograd.grad(found[:, -1000:].sum(), batch)[0].any()


@pytest.mark.parametrize("form", ["safetensors", pytest.param("onnx", marks=pytest.mark.slow)])
def test_exports(form, run, other, shapes):
    export_encoder(f"{run}+{other}", form, f"both.{form}")  # which checks its own features
    if form == "safetensors":
        found, expected = (
            simclr.load_encoder(ckpt).embed(shapes / "test")
            for ckpt in ("both.safetensors", f"{run}+{other}")
        )
        torch.testing.assert_close(found, expected)
    assert Path(f"both.{form}").stat().st_size > 100_000


def test_a_path_that_holds_a_plus_is_that_path(run, other):
    for source, name in ((run, "a"), (run, "b"), (other, "a+b"), (run, "c++")):
        shutil.copytree(source, name)
    widths = [simclr.load_encoder(name).num_features for name in ("a+b", "b+a", "c+++a+b+a")]
    assert widths == [widths[0], 2 * widths[0], 3 * widths[0]]
    with pytest.raises(UserError, match="no weights at absent"):
        simclr.load_encoder("a+absent")
    with pytest.raises(UserError, match="one side of a"):
        simclr.load_encoder("a+")


def test_what_cannot_be_joined_or_trained_is_refused(run, other, shapes, capsys):
    bands = simclr.pretrain(TINY, data=patterns(range(8), bands=5), max_steps=1)
    with pytest.raises(UserError, match="3 and 5 bands"):
        simclr.load_encoder(f"{run}+{bands}")
    with pytest.raises(UserError, match="only one can be trained"):
        fine_tune(f"{run}+{other}", out="tuned")
    assert "only one can be trained" in refusal(capsys, "simclr", f"fine_tune_from={run}+{other}")
    assert saved(run / "encoder.pt")["start"] is None
