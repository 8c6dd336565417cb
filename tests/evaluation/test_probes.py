from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import events, saved

from feature_eval import knn_probe, linear_probe
from feature_eval.core.eval_data import EvalData
from feature_eval.core.groups import GroupData
from feature_eval.core.result import evaluate
from feature_eval.core.settings import LabelSettings
from feature_eval.core.tasks.kinds import Classification
from feature_eval.estimators import solvers
from simclr.io.errors import UserError


def blobs(count, seed, classes=7, width=40):
    """Overlapping classes, in features that are correlated, off centre and unevenly scaled."""
    fixed, generator = np.random.default_rng(0), np.random.default_rng(seed)
    centres, mixing = fixed.normal(size=(classes, width)), fixed.normal(size=(width, width))
    targets = generator.integers(classes, size=count)
    features = (0.35 * centres[targets] + generator.normal(size=(count, width))) @ mixing
    return (features * fixed.uniform(0.1, 3, width) + 5).astype(np.float32), targets


def files(train, test, **extra):
    for name, (features, targets) in {"train": train, "test": test}.items():
        content = {"features": torch.as_tensor(features), "targets": torch.as_tensor(targets)}
        torch.save(content | extra, f"{name}.pt")
    return {"train_features": "train.pt", "test_features": "test.pt"}


TRAIN, TEST = blobs(3000, 1), blobs(4000, 2)


def head_outputs(results, features):
    head = saved(Path(results["out"], "model.pt"))["predictor"]
    return features.astype(np.float64) @ head["weight"].double().numpy().T + head["bias"].numpy()


def but_for_temperature(logits):
    centred = np.asarray(logits) - np.asarray(logits).mean(axis=1, keepdims=True)
    return centred / centred.std()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "decays"),
    [({}, np.logspace(-1, -6, 6)), ({"solver": "sgd", "weight_decays": 1e-3}, np.array([1e-3]))],
    ids=["lbfgs", "sgd"],
)
def test_the_probe_is_as_good_as_tuned_scikit_learn(settings, decays):
    model = LogisticRegression(solver="newton-cholesky")
    tuned = GridSearchCV(model, {"C": 1 / (decays * 3000)}, cv=3)
    tuned_top1 = 100 * make_pipeline(StandardScaler(), tuned).fit(*TRAIN).score(*TEST)
    results = linear_probe(**files(TRAIN, TEST), **settings)
    assert results["top1"] == pytest.approx(tuned_top1, abs=0.5)
    assert 100 * (head_outputs(results, TEST[0]).argmax(1) == TEST[1]).mean() == pytest.approx(
        results["top1"]
    )
    assert {"fit/loss", "selection/held_out_top1"} <= set(events(results["out"]).Tags()["scalars"])
    assert list(results["baselines"]) == ["majority"]


@pytest.mark.slow
@pytest.mark.parametrize(("count", "kept"), [(3000, 2**28), (3000, 0), (30, 2**28)])
def test_one_decay_gives_scikit_learns_logits(count, kept, monkeypatch):
    monkeypatch.setattr(solvers, "_KEPT_VALUES", kept)
    train = TRAIN[0][:count], TRAIN[1][:count]
    model = make_pipeline(StandardScaler(), LogisticRegression(C=1 / (0.1 * count), tol=1e-8))
    outputs = head_outputs(linear_probe(**files(train, TEST), weight_decays=0.1), TEST[0])
    expected = model.fit(*train).decision_function(TEST[0])
    np.testing.assert_allclose(*map(but_for_temperature, (outputs, expected)), atol=0.05)


def test_a_head_of_the_bank_is_torchs_sgd():
    features, targets = torch.tensor(TRAIN[0][:200]), torch.tensor(TRAIN[1][:200])
    scaler, layer = StandardScaler().fit(features), torch.nn.Linear(40, 7)
    for weight in layer.parameters():
        weight.data.zero_()
    groups = [{"params": layer.weight, "weight_decay": 0.01}, {"params": layer.bias}]
    optimizer = torch.optim.SGD(groups, 0.1, 0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    for _ in range(12):
        optimizer.zero_grad()
        outputs = layer(torch.tensor(scaler.transform(features)).float())
        torch.nn.functional.cross_entropy(outputs, targets).backward()
        optimizer.step()
        schedule.step()
    settings = {"solver": "sgd", "learning_rates": 0.1, "weight_decays": 0.01, "epochs": 12}
    results = linear_probe(**files((features, targets), TEST), **settings)
    expected = layer(torch.tensor(scaler.transform(TEST[0]))).detach()
    outputs = head_outputs(results, TEST[0])
    np.testing.assert_allclose(*map(but_for_temperature, (outputs, expected)), atol=1e-3)


def test_regression_is_ridge():
    train, test = ((x, 1000 + 3.0 * x[:, 0] + 9 * y) for x, y in (TRAIN, TEST))
    expected = make_pipeline(StandardScaler(), Ridge(0.01 * 3000)).fit(*train).predict(test[0])
    results = linear_probe(**files(train, test), task="regression", weight_decays=0.01)
    assert results["mae"] == pytest.approx(sk.mean_absolute_error(test[1], expected), rel=1e-3)
    assert results["rmse"] == pytest.approx(sk.root_mean_squared_error(test[1], expected), rel=1e-3)
    assert results["r2"] == pytest.approx(sk.r2_score(test[1], expected), abs=1e-3)
    assert 0.3 < knn_probe(**files(train, test), task="regression")["r2"] < 1


def test_knn_agrees_with_scikit_learn():
    results = knn_probe(**files(TRAIN, TEST), k=[1, 7, 30], temperature=0.1)
    for k in (1, 7, 30):
        model = KNeighborsClassifier(k, weights=lambda d: np.exp(-d / 0.1), metric="cosine")
        assert results["top1_by_k"][str(k)] == pytest.approx(
            100 * model.fit(*TRAIN).score(*TEST), abs=0.03
        )
    assert results["top1"] == results["top1_by_k"][str(results["selected"]["k"])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("probe", "settings"),
    [(linear_probe, {}), (linear_probe, {"solver": "sgd", "epochs": 3}), (knn_probe, {})],
)
def test_test_labels_pick_nothing(probe, settings):
    train, shuffled = (
        (TRAIN[0][:500], TRAIN[1][:500]),
        np.random.default_rng(0).permutation(TEST[1]),
    )
    true = probe(**files(train, TEST), **settings)
    false = probe(**files(train, (TEST[0], shuffled)), **settings)
    assert true["selected"] == false["selected"] and true["top1"] > 25 > false["top1"]


@pytest.mark.slow
def test_a_label_budget_is_stratified_repeated_and_kept():
    results = linear_probe(**files(TRAIN, TEST), labels_per_class=10, repeats=4)
    scores = [repeat["top1"] for repeat in results["repeats"]]
    assert results["n_train"] == 70 and len(set(scores)) == 4
    assert (results["top1"], results["top1_std"]) == pytest.approx(
        (np.mean(scores), np.std(scores, ddof=1))
    )

    rows = np.arange(3000)
    data = EvalData(Classification(list("0123456")), TRAIN[1], rows, rows[:0], rows[:0])
    drawn = data.draws(LabelSettings(label_fraction=0.1))[0].train
    np.testing.assert_allclose(np.bincount(TRAIN[1][drawn]), np.bincount(TRAIN[1]) / 10, atol=0.5)
    outside = TRAIN[0].copy()
    outside[np.setdiff1d(rows, drawn)] = 0
    first, second = (
        linear_probe(**files((x, TRAIN[1]), TEST), label_fraction=0.1, repeats=1)
        for x in (TRAIN[0], outside)
    )
    assert (first["selected"], first["loss"]) == (second["selected"], second["loss"])


def test_one_label_a_class_is_enough():
    results = linear_probe(**files(TRAIN, TEST), labels_per_class=1)
    assert results["n_train"] == 7 and "too few labels" in results["selected_on"]


def test_folds_keep_groups_whole():
    rows = np.arange(100)
    data = EvalData(
        Classification(["a", "b"]), rows % 2, rows, rows[:0], rows[:0], groups=rows % 17
    )
    folds = data.folds(seed=0)
    assert len(folds.pairs) == 5 and sorted(folds.held_out) == list(rows)
    assert not any({*(fitting % 17)} & {*(held_out % 17)} for fitting, held_out in folds.pairs)


@pytest.mark.slow
def test_a_saved_head_is_scored_and_started_from():
    first = linear_probe(**files(TRAIN, TEST))
    scored = linear_probe(test_features="test.pt", head=first["out"], score_only=True)
    assert (scored["top1"], scored["confusion"]) == (first["top1"], first["confusion"])
    idle = {"solver": "sgd", "learning_rates": 1e-9, "weight_decays": 0, "epochs": 1}
    again = linear_probe(**files(TRAIN, TEST), head=first["out"], **idle)
    assert again["confusion"] == first["confusion"]


@pytest.mark.slow
def test_classes_are_matched_by_name_between_files():
    expected = linear_probe(**files(TRAIN, TEST, classes=list("abcdefg")), weight_decays=0.01)
    np.savez("other.npz", features=TEST[0], targets=6 - TEST[1], classes=list("gfedcba"))
    found = linear_probe(train_features="train.pt", test_features="other.npz", weight_decays=0.01)
    assert found["confusion"] == expected["confusion"]


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ((TEST[0][:, :5], TEST[1]), "40 features a row"),
        ((TEST[0], TEST[1][:9]), r"\[N, D\] and \[N\]"),
        ((TEST[0] * np.nan, TEST[1]), "NaN"),
        ((TEST[0], TEST[1] + 0.5), "task=regression"),
        ((TEST[0], TEST[1] * 0 - 1), "no labels"),
    ],
)
def test_unfit_files_are_refused(test, message):
    with pytest.raises(UserError, match=message):
        linear_probe(**files(TRAIN, test))


@pytest.mark.parametrize("count", [2, 5, 8])
def test_metrics_match_scikit_learn(count):
    generator = np.random.default_rng(count)
    targets = generator.choice(count, 300, p=generator.dirichlet([5] * count))
    logits = torch.tensor(generator.normal(size=(300, count)) + np.eye(count)[targets])
    task, rows = Classification(list(map(str, range(count)))), np.arange(300)
    found = evaluate(logits, EvalData(task, targets, rows[:0], rows[:0], rows)).to_json()
    assert found["baselines"]["majority"]["top1"] == pytest.approx(np.bincount(targets).max() / 3)
    guesses = logits.argmax(1).numpy()
    assert found["top1"] == pytest.approx(100 * sk.accuracy_score(targets, guesses))
    assert found["loss"] == pytest.approx(sk.log_loss(targets, logits.softmax(1)))
    assert found["balanced_accuracy"] == pytest.approx(
        100 * sk.balanced_accuracy_score(targets, guesses)
    )
    assert found["macro"]["f1"] == pytest.approx(
        100 * sk.f1_score(targets, guesses, average="macro")
    )
    assert found["confusion"] == sk.confusion_matrix(targets, guesses).tolist()
    interval = binomtest(int((guesses == targets).sum()), 300).proportion_ci(method="wilson")
    assert found["top1_interval"] == pytest.approx([100 * end for end in interval])
    assert found.get("top5") == (
        pytest.approx(100 * sk.top_k_accuracy_score(targets, logits, k=5)) if count > 5 else None
    )
    assert found.get("auroc") == (
        pytest.approx(sk.roc_auc_score(targets, logits.softmax(1)[:, 1])) if count == 2 else None
    )


def test_whole_groups_get_an_auroc_for_any_number_of_classes():
    rows, targets = np.arange(200), TRAIN[1][:200]
    logits = torch.tensor(TRAIN[0][:200, :7] / 10 + np.eye(7)[targets])
    names = list(map(str, rows))
    data = EvalData(
        Classification(list("abcdefg")), targets, rows[:0], rows[:0], rows, bag_names=names
    )
    expected = sk.roc_auc_score(targets, logits.softmax(1), multi_class="ovr")
    assert evaluate(logits, GroupData.over(data)).metrics["auroc"] == pytest.approx(expected)


@pytest.mark.slow
def test_text_targets_in_another_tools_npz():
    names = np.arange(5, 12).astype("S")
    for name, (features, targets) in {"train": TRAIN, "test": TEST}.items():
        np.savez(name, features=features, targets=names[targets], paths=np.array([None], object))
    found = linear_probe(train_features="train.npz", test_features="test.npz", weight_decays=0.01)
    assert found["classes"] == names.astype(str).tolist()
    assert found["confusion"] == linear_probe(**files(TRAIN, TEST), weight_decays=0.01)["confusion"]
