import numpy as np
import pytest
import torch
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import StandardScaler
from support import refusal

from feature_eval import linear_probe
from feature_eval.core.head import Examples
from feature_eval.core.tasks.kinds import Classification
from feature_eval.estimators import neighbours as spreading

CPU = torch.device("cpu")


def clusters(sizes, seed, apart=1.0):
    generator, labels = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    centres = np.random.default_rng(0).normal(size=(len(sizes), 24)) * apart
    return torch.tensor(centres[labels] + generator.normal(size=(len(labels), 24))).float(), labels


def probed(sizes, given, apart, **settings):
    features, labels = clusters(sizes, 1, apart)
    firsts = np.cumsum([0, *sizes[:-1]])
    is_given = np.arange(len(labels)) - firsts[labels] < np.array(given)[labels]
    torch.save(
        {"features": features, "targets": torch.tensor(np.where(is_given, labels, -1))}, "a.pt"
    )
    features, labels = clusters([200] * len(sizes), 2, apart)
    torch.save({"features": features, "targets": torch.tensor(labels)}, "b.pt")
    return linear_probe(train_features="a.pt", test_features="b.pt", weight_decays=0.1, **settings)


def test_spread_labels_are_those_of_the_dense_formula(monkeypatch):
    monkeypatch.setattr(spreading, "_CLASSES_AT_ONCE", 2)
    features, labels = clusters([40, 30, 50], 0, 0.5)
    points = StandardScaler().fit_transform(features.double())
    links = kneighbors_graph(points, 10, mode="distance", metric="cosine")
    links.data = (1 - links.data).clip(min=0) ** 3
    links = (links + links.T).toarray()
    links /= np.sqrt(np.outer(links.sum(axis=0), links.sum(axis=0)))
    seeds, start = np.array([0, 1, 2, 3, 40, 70, 71]), np.zeros((120, 3))
    start[seeds, labels[seeds]] = np.bincount(labels[seeds])[labels[seeds]] ** -0.5
    scores = start
    for _ in range(20):
        scores = 0.9 * links @ scores + 0.1 * start
    graph = spreading.Graph(
        Examples(features, np.arange(120), labels), Classification([*"abc"]), CPU
    )
    assert graph._spread(seeds, labels[seeds]).tolist() == scores.argmax(axis=1).tolist()


def test_unlabelled_images_help_where_the_classes_are_clusters():
    plain, spread = (probed([300] * 4, [3] * 4, 0.7, unlabeled=way) for way in ("none", "spread"))
    assert spread["top1"] > plain["top1"] + 3 and spread["n_train"] == 12


def test_a_rare_class_is_not_swallowed():
    plain, spread = (
        probed([900, 900, 12], [30, 30, 2], 1.0, unlabeled=way) for way in ("none", "spread")
    )
    assert spread["confusion"][2][2] > 0.9 * plain["confusion"][2][2] > 50


@pytest.mark.parametrize("setting", ["task=regression", "level=group", "score_only=true"])
def test_what_cannot_be_spread_is_refused(setting, run, capsys):
    words = ("--ckpt", run, "unlabeled=spread", setting)
    assert "unlabeled" in refusal(capsys, "feature_eval.linear", *words)


@pytest.mark.slow
def test_only_training_images_enter_the_graph(run, monkeypatch, capsys):
    sizes, build = [], spreading.Graph.__init__

    def noting(self, nodes, *arguments):
        sizes.append(len(nodes))
        build(self, nodes, *arguments)

    monkeypatch.setattr(spreading.Graph, "__init__", noting)
    found = linear_probe(run, out="a", labels_per_class=2, repeats=1, unlabeled="spread")
    assert sizes == [90] * 3 and found["n_train"] == 6
    words = ("--ckpt", run, "--out", "b", "unlabeled=spread")
    assert "no images to spread to" in refusal(capsys, "feature_eval.linear", *words)
