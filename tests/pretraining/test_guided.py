"""SimCLR with a teacher and with a few labels."""

import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from pretend_gpu import pretend_gpu
from sklearn.neighbors import KNeighborsClassifier
from support import (
    INTERRUPTED,
    TINY,
    assert_same_weights,
    assert_similar_change,
    call,
    finish,
    metrics,
    patterns,
    refusal,
    saved,
    start,
    torchrun,
    words,
    write_classes,
)

import simclr
from feature_eval import fine_tune, linear_probe
from simclr.config.schema import DEFAULT_STUDENT
from simclr.engine import Batch, Quota, Sampler
from simclr.export import export_encoder
from simclr.guided import LabelTerm, PseudoLabels, Targets, TeacherTerm
from simclr.io.errors import UserError
from simclr.models import UNLISTED_LABELS, read_weights

QUIET = TINY | {"monitor.enabled": False}
BARE = {"baselines": False, "weight_decays": [0.1]}


def used(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def batch_of(labels, rows=None, progress=1.0):
    return Batch(1, None, torch.tensor(labels), slice(0, len(labels)), progress, rows)


# The terms, against naive formulas


def test_the_teachers_term_is_a_cross_entropy_over_the_images_that_it_saw():
    torch.manual_seed(0)
    bank, outputs = torch.nn.functional.normalize(torch.randn(5, 4)), torch.randn(3, 2, 4)
    term = TeacherTerm(8, Targets(torch.tensor([9, 2, 4, 0, 7]), bank, 10), weight=3)
    losses = [
        -((bank @ bank[place] / 0.07).softmax(0) * (bank @ x / x.norm() / 0.1).log_softmax(0)).sum()
        for image, place in [(0, 2), (2, 0)]
        for x in outputs[image]
    ]
    found = term.loss(outputs, batch_of([-1] * 3, torch.tensor([4, 5, 9])))
    torch.testing.assert_close(found, 3 * torch.stack(losses).mean())
    assert term.loss(outputs, batch_of([-1] * 3, torch.tensor([1, 3, 5]))) == 0


def test_the_label_term_starts_as_a_smoothed_cross_entropy_on_the_labels_alone():
    torch.manual_seed(0)
    logits, term = torch.randn(4, 2, 3), LabelTerm(8, 3, weight=2)
    expected = torch.nn.functional.cross_entropy(
        logits[[0, 3]].flatten(0, 1), torch.tensor([2, 2, 0, 0]), label_smoothing=0.1
    )
    torch.testing.assert_close(
        term.loss(logits, batch_of([2, -1, -1, 0], progress=0)), 2 * expected
    )
    assert term.loss(logits, batch_of([2, -1, -1, 0])) > 2 * expected


def test_pseudo_labels_keep_unequal_classes_and_resist_a_collapse():
    truth, everyone = (torch.arange(60) < 6).long(), torch.ones(60, dtype=torch.bool)
    signs = (2 * torch.nn.functional.one_hot(truth) - 1.0)[:, None]
    assert PseudoLabels(2)(signs, everyone).argmax(dim=1).equal(truth)  # nine in ten are one class
    biased = 0.4 * signs + torch.tensor([0.9, 0.0])
    assert not biased.argmax(dim=2).any()
    assert PseudoLabels(2)(biased, everyone).argmax(dim=1).equal(truth)


def test_a_class_gains_no_pseudo_labels_by_missing_one_batch():
    pseudo_labels, everyone = PseudoLabels(4), torch.ones(4, dtype=torch.bool)
    for _ in range(30):
        pseudo_labels(3 * torch.eye(4)[:, None], everyone)
    logits = torch.tensor([3.0, 2, 0, 0]).expand(4, 1, 4)
    assert pseudo_labels(logits, everyone)[0, 0] > 0.8  # without balancing it would be 0.88


@given(st.integers(8, 60), st.integers(2, 8), st.integers(1, 5), st.integers(0, 9))
def test_a_quota_fills_its_places_without_repeats_and_resumes(count, size, few, skipped):
    sampler = Sampler(np.arange(count), size, 0, quotas=[Quota(np.arange(few), 0.75)])
    batches = list(islice(sampler.after(0), 12))
    for rows in batches:
        assert len(set(rows)) == size and (rows < few).sum() >= min(few, 0.75 * size)
    assert np.array_equal(batches[skipped:], list(islice(sampler.after(skipped), 12 - skipped)))


# A planted task


def planted(count, seed):
    """A faint tint decides the class, under bold grey patterns that are all that SimCLR needs."""
    generator, labels = np.random.default_rng(seed), np.arange(count) % 2
    tint = np.where(labels[:, None, None, None], [12, 0, -12], [-12, 0, 12])
    bold = patterns(generator.integers(3, size=count), seed=seed, bands=1, noise=0.03)
    return (bold + tint).clip(0, 255).astype(np.uint8), labels


def trained(data, **settings):
    plain = {"optimizer": "muon", "model.readout": "last", "max_steps": 60, "batch_size": 32}
    views = {"views": 2, "crop_scale": (1, 1), "view_scale": 1, "grey_probability": 0.5}
    options = {"augment": views, "dataset": {"test_size": 0, "valid_size": 0}}
    return simclr.pretrain([QUIET, plain, options, settings], data=data)


def knn_score(run):
    encoder, (images, labels) = simclr.load_encoder(run), planted(400, seed=9)
    features = encoder.embed(images)
    knn = KNeighborsClassifier(3, metric="cosine").fit(features[:20], labels[:20])
    return 100 * knn.score(features[20:], labels[20:])


@pytest.mark.slow
def test_each_term_helps_on_a_planted_task_and_noise_labels_give_chance():
    images, labels = planted(200, seed=0)
    few = np.where(np.arange(200) < 40, labels, -1)
    semi = trained((images, few), loss={"label_weight": 2})
    teacher = trained(planted(200, seed=1), loss={"label_weight": 20})
    taught = trained(images, teacher=teacher, loss={"teacher_weight": 8})
    plain, *guided = map(knn_score, [trained(images), semi, taught])
    assert plain < 60 and min(guided) > 80, (plain, guided)

    noise = np.random.default_rng(0).integers(2, size=400)
    data = {"train": (images[:100], noise[:100]), "test": (planted(300, seed=2)[0], noise[100:])}
    run = trained(data, loss={"label_weight": 2})
    assert max(metrics(run, "label_top1").values()) > 70  # it has learnt the noise by heart
    assert linear_probe(run, data, baselines=False)["top1"] == pytest.approx(50, abs=9)


# Runs


def guided_words(teacher, data):
    settings = QUIET | {"teacher": teacher, "max_steps": 6, "checkpoint_every_n_steps": 2}
    return "--config", "semi", "--data", data, *words(settings), "teacher_images=40"


@pytest.fixture
def few_labels():
    write_classes("labelled", 6, seed=2), write_classes("pool", 30, seed=3)
    return "labelled"


@pytest.mark.slow
def test_a_killed_run_resumes_exactly_without_its_teacher(run, few_labels, capsys):
    shutil.copy(run / "encoder.pt", "teacher.pt")
    arguments = *guided_words("teacher.pt", few_labels), "dataset.unlabeled=pool"
    assert call("simclr", *arguments, "--out", "whole") == 0
    finish(
        start(INTERRUPTED, "SIGKILL", "step", 5, "simclr", *arguments, "--out", "parts"), status=-9
    )
    Path("teacher.pt").unlink()
    Path("parts/teacher.pt").rename("away.pt")
    assert "Restore that file" in refusal(capsys, "simclr", "--out", "parts", "--resume")
    Path("away.pt").rename("parts/teacher.pt")
    assert call("simclr", *arguments[:4], "max_steps=6", "--out", "parts", "--resume") == 0
    assert_same_weights("whole/encoder.pt", "parts/encoder.pt")


@pytest.mark.slow
def test_two_processes_and_a_pretend_gpu_run_the_same_terms(run, few_labels):
    arguments = *guided_words(run, few_labels), "dataset.unlabeled=pool", "log_every_n_steps=1"
    arguments += "model.base_model=resnet_small", "optimizer=sgd", "learning_rate=0.01"
    assert call("simclr", *arguments, "--out", "start", "learning_rate=1e-30") == 0
    # BatchNorm sees half of a batch in both.
    assert call("simclr", *arguments, "--out", "one", "micro_batch_size=8") == 0
    finish(torchrun(2, "-m", "simclr", *arguments, "--out", "two"))
    with pretend_gpu():
        assert call("simclr", *arguments, "--out", "gpu", "micro_batch_size=8", "device=auto") == 0
    for name in ("two", "gpu"):
        assert_similar_change(Path("start"), Path(name), Path("one"), 0.02)


def test_a_probe_judges_nothing_on_labels_that_the_run_trained_on(few_labels, capsys):
    dataset = {"unlabeled": "pool"}
    run = simclr.pretrain(["semi", QUIET], data=few_labels, dataset=dataset, max_steps=2)
    assert "15 are trained on, and 90 images get pseudo-labels" in capsys.readouterr().out
    found = linear_probe(run, baselines=False)
    assert found["n_test"] == 3 and found["selected_on"].startswith("nothing: the model was")
    assert any("not calibrated" in caveat for caveat in found["caveats"])
    tuned = fine_tune(run, max_steps=1, dataset={"valid_size": 0.3})
    assert tuned["n_train"] == 15  # labels that cannot validate are not lost to training either


def test_semi_refuses_images_with_several_labels(few_labels, capsys):
    files = sorted(Path(few_labels).rglob("*.png"))
    rows = (f"{file},{['a', 'b', 'a|b'][at % 3]}" for at, file in enumerate(files))
    Path("tags.csv").write_text("\n".join(["path,label", *rows]))
    message = refusal(capsys, "simclr", "--config", "semi", "--data", "tags.csv", "--out", "x")
    assert "name several classes. Set loss.label_weight=0" in message


def test_a_run_that_goes_on_from_a_taught_one_keeps_its_teacher(run):
    first = simclr.pretrain(QUIET, data=patterns(range(40)), teacher=run, max_steps=1)
    more = {"data": patterns(range(40)), "fine_tune_from": first, "max_steps": 1}
    assert used(simclr.pretrain(**more))["teacher"] == str(run)
    assert used(simclr.pretrain(**more, teacher=None))["teacher"] is None


@pytest.mark.slow
def test_a_teachers_history_and_marks_pass_to_its_student(shapes, few_labels):
    teacher = simclr.pretrain(["semi", QUIET], data=shapes / "test", max_steps=1)
    seen = len(read_weights(teacher).history.fitted_on) // 2  # each image has two digests
    student = simclr.pretrain(QUIET, data="pool", teacher=teacher, max_steps=1)
    found = linear_probe(student, shapes, **BARE)
    assert found["n_test_copies"] == seen > 20 and found["n_test"] == 33 - seen

    export_encoder(teacher, "safetensors", "shared.safetensors")
    student = simclr.pretrain(QUIET, data="pool", teacher="shared.safetensors", max_steps=1)
    assert UNLISTED_LABELS in saved(student / "encoder.pt")["settings"]
    assert simclr.pretrain(out=student, resume=True) == student


@pytest.mark.slow
def test_a_probe_has_the_teacher_as_a_baseline_with_both_speeds(public, shapes, capsys):
    run = simclr.pretrain(["teacher", QUIET], data=shapes, teacher=public, max_steps=2)
    assert used(run)["optimizer"] == "muon" and used(run)["model"]["base_model"] == "resnet_small"
    found = linear_probe(run, weight_decays=[0.1])
    theirs = found["baselines"]["teacher"]
    assert found["images_per_second"] > 0 < theirs["images_per_second"]
    alone = linear_probe(public, shapes, dataset={"center_crop": 1}, **BARE)
    assert theirs["top1"] == pytest.approx(alone["top1"], abs=10) and str(public) in theirs["name"]
    assert "images/s" in capsys.readouterr().out
    other = simclr.pretrain(QUIET, data=shapes, teacher=public, teacher_side=14, max_steps=1)
    smaller = linear_probe(other, weight_decays=[0.1])["baselines"]["teacher"]
    assert smaller["loss"] != theirs["loss"]  # it is not taken from the other size's cache
    assert read_weights(run).sources == read_weights(public).sources != {}


def test_the_teachers_time_counts_and_limits_its_images(run, monkeypatch):
    from simclr.engine.clock import Schedule
    from simclr.training import guidance, plan, teacher

    lengths, real = [], Schedule.progress
    monkeypatch.setattr(
        Schedule, "progress", lambda x, *a: lengths.append(x.seconds) or real(x, *a)
    )
    monkeypatch.setattr(plan, "now", lambda: 0)
    monkeypatch.setattr(guidance, "now", lambda: 0.6)  # the teacher seems to take 0.6 s of the 1.2
    monkeypatch.setattr(teacher, "now", lambda: 100.0)  # which leaves it time for one chunk
    found = simclr.pretrain(QUIET, data=patterns(range(300)), teacher=run, max_minutes=0.02)
    assert set(lengths) == {0.6} and used(found)["max_minutes"] == 0.02
    assert used(found)["teacher_images"] == len(saved(found / "teacher.pt")["rows"]) == 128


@pytest.fixture
def mock_hub(public, monkeypatch):
    """Serves the tiny DINOv2 as the teacher, and an untrained timm model as the student."""
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_efficientnet")
    timm.models.save_for_hf(network, "student", safe_serialization=True)
    models = {DEFAULT_STUDENT: read_weights("student"), "hf:a/teacher": read_weights(public)}

    def read_hub(name):
        if name not in models:
            raise UserError("the hub is out of reach.")
        return models[name]

    monkeypatch.setattr("simclr.models.loading.read_hub", read_hub)
    monkeypatch.setattr("simclr.training.auto._STUDENT_BLOCKS", 2)
    monkeypatch.setattr("simclr.training.auto._STUDENT_SIDES", {np.inf: 32})
    return models


@pytest.mark.slow
def test_a_public_teacher_gets_a_pretrained_student_unless_another_is_chosen(
    mock_hub, shapes, monkeypatch
):
    # An untrained teacher finds all images alike.
    monkeypatch.setattr("simclr.training.guidance._MAX_LIKENESS", 1.0)
    settings = {"data": shapes, "teacher": "hf:a/teacher", "max_steps": 2, "precision": "fp32"}
    run = simclr.pretrain("teacher", **settings)
    assert used(run)["fine_tune_from"] == DEFAULT_STUDENT and used(run)["optimizer"] == "adam"
    encoder = simclr.load_encoder(run)
    assert encoder.preprocessing.input_shape == (32, 32, 3) and encoder.num_features > 256
    export_encoder(run, "transformers", "exported")
    assert simclr.load_encoder("exported").num_features == 256

    del mock_hub[DEFAULT_STUDENT]
    with pytest.raises(UserError, match="set model.base_model=resnet_small"):
        simclr.pretrain("teacher", **settings)
    for chosen in ({"fine_tune_from": None}, {"model.width": 8}):
        run = simclr.pretrain(["teacher", chosen], **settings)
        assert used(run)["model"]["base_model"] == "resnet_small"


@pytest.mark.slow
def test_images_that_the_teacher_finds_alike_keep_the_small_network(mock_hub, shapes):
    run = simclr.pretrain("teacher", data=shapes, teacher="hf:a/teacher", max_steps=1)
    assert used(run)["model"]["base_model"] == "resnet_small"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["--config", "semi", "dataset.labels=none"], "at least two classes"),
        (["teacher=nowhere"], "teacher: there are no weights at nowhere"),
        (["teacher={run}", "teacher_side=64"], "Drop teacher_side"),
    ],
)
def test_mistakes_are_refused_before_a_run_is_begun(settings, message, shapes, run, capsys):
    settings = [each.format(run=run) for each in settings]
    assert message in refusal(capsys, "simclr", "--data", shapes / "train", "--out", "x", *settings)
    assert not Path("x/environment.json").exists()


def test_a_callers_loss_does_not_combine_with_a_teacher(run):
    with pytest.raises(UserError, match="Drop one or the other"):
        simclr.pretrain(teacher=run, loss=simclr.NTXentLoss())
