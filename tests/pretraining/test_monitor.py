import itertools

import numpy as np
import pytest
import torch
from support import TINY, assert_same_weights, events, metrics, patterns, saved

import simclr
from simclr import metrics as measures
from simclr.training.health import HealthCheck

SCALARS = {
    *("train_loss", "validation_loss", "chance_loss", "cosine_lr_decay", "contrastive_top1"),
    *("positive_similarity", "negative_similarity", "gradient_norm", "images_per_second"),
    *("data_wait_share", "effective_rank", "alignment", "uniformity", "knn_top1"),
}


def test_tensorboard_reads_everything_back(run):
    board = events(run)
    assert set(board.Tags()["scalars"]) >= SCALARS
    for name in SCALARS:
        logged = {event.step: event.value for event in board.Scalars(name)}
        assert logged == pytest.approx(metrics(run, name), rel=1e-6)
    assert set(board.Tags()["images"]) == {"views", "nearest_neighbours"}
    assert b"batch_size: 16" in board.Tensors("settings/text_summary")[0].tensor_proto.string_val[0]
    assert "sprite" in (run / "projector_config.pbtxt").read_text()


@pytest.mark.slow
def test_monitoring_does_not_change_the_weights(run, shapes):
    watched = simclr.pretrain(TINY, data=shapes, max_steps=20, eval_every_n_epochs=1)
    unwatched = simclr.pretrain(TINY, data=shapes, max_steps=20, monitor={"enabled": False})
    assert_same_weights(watched / "encoder.pt", unwatched / "encoder.pt")
    assert not metrics(unwatched, "effective_rank")


def test_measures_match_their_definitions():
    z = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0)).double()
    unit = (z / z.norm(dim=2, keepdim=True)).flatten(0, 1)
    pairs = [
        (i // 3 == j // 3, float(unit[i] @ unit[j]))
        for i, j in itertools.permutations(range(15), 2)
    ]
    nearest = [max(set(range(15)) - {i}, key=lambda j, i=i: unit[i] @ unit[j]) for i in range(15)]
    found = measures.contrast_measures(z, cosine=True)
    assert {name: value.item() for name, value in found.items()} == pytest.approx(
        {
            "contrastive_top1": 100 * np.mean([i // 3 == j // 3 for i, j in enumerate(nearest)]),
            "positive_similarity": np.mean([value for same, value in pairs if same]),
            "negative_similarity": np.mean([value for same, value in pairs if not same]),
        },
        abs=1e-5,
    )
    assert measures.effective_rank(torch.eye(9)[:6]) == pytest.approx(6)
    assert measures.effective_rank(torch.ones(9, 5)) == pytest.approx(1, abs=1e-3)
    assert measures.alignment(torch.eye(2), torch.eye(2).flip(0)) == pytest.approx(2)
    assert measures.uniformity(torch.eye(3)) == pytest.approx(-4)


@pytest.mark.slow
def test_a_collapsed_run_warns(shapes, capsys):
    crushing = {"optimizer": "sgd", "learning_rate": 0.1, "weight_decay": 5, "model.norm": "group"}
    simclr.pretrain(TINY | crushing, data=shapes, max_steps=50, log_every_n_steps=5)
    assert "collapsed" in capsys.readouterr().err


@pytest.mark.slow
def test_views_that_are_too_easy_warn(shapes, capsys):
    augment = {
        "crop_scale": (1, 1),
        "flip_probability": 0,
        "jitter_probability": 0,
        "grey_probability": 0,
    }
    simclr.pretrain(TINY, data=shapes, max_steps=50, log_every_n_steps=5, augment=augment)
    assert "so easy" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({}, None),
        ({"train_loss": 5.49}, "stuck at chance"),
        ({"data_wait_share": 0.7}, "starved"),
        ({"contrastive_top1": 100}, "so easy"),
        ({"contrastive_top1": 100, "contrastive_loss": 0.1}, None),
    ],
)
def test_each_warning_comes_once(change, phrase, capsys):
    healthy = {
        "train_loss": 3,
        "chance_loss": 5.5,
        "negative_similarity": 0.1,
        "contrastive_top1": 50,
        "data_wait_share": 0,
    }
    health = HealthCheck(0.2)
    for step in range(20, 401, 20):
        health.check(healthy | change, step, step / 400)
    warnings = capsys.readouterr().err.splitlines()
    assert len(warnings) == bool(phrase) and all(phrase in line for line in warnings)


@pytest.mark.slow
def test_the_default_settings_do_not_warn(capsys):
    simclr.pretrain(max_steps=45, log_every_n_steps=5)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_early_stopping_keeps_the_best_weights():
    noise = patterns(range(60), noise=5)
    run = simclr.pretrain(
        TINY, data=noise, epochs=300, eval_every_n_epochs=1, monitor={"patience": 2}
    )
    losses = metrics(run, "validation_loss")
    assert min(losses, key=losses.get) == list(losses)[-3] == saved(run / "encoder.pt")["step"]
    assert_same_weights(run / "encoder.pt", run / "checkpoints/best.pt")


@pytest.mark.slow
def test_two_validation_images_are_no_collapse(capsys):
    run = simclr.pretrain(TINY, data=patterns(range(40)), max_steps=40)
    assert metrics(run, "effective_rank")[40] > 3 and "collapsed" not in capsys.readouterr().err
