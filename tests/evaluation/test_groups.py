import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from support import call, patterns, refusal, save_image, saved

import simclr
from feature_eval import extract_features, linear_probe
from feature_eval.core.feature_writers import file_names
from feature_eval.estimators import solvers

TILES = 4


def table(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_list(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    """12 slides to train on and 6 to test. Half of a tumour slide's tiles are checked."""
    root, rows = tmp_path_factory.mktemp("tiles"), []
    for tile in range(TILES):  # so that no slide's rows follow one another
        for slide in range(18):
            (image,) = patterns([slide % 2 * (tile < 2)], seed=100 * slide + tile)
            rows.append(
                {
                    "path": str(save_image(root / f"{slide}_{tile}.png", image)),
                    "group": f"s{slide}",
                    "x": 16 * tile,
                    "y": slide,
                    "label": ("normal", "tumour")[slide % 2],
                    "split": "train" if slide < 12 else "test",
                }
            )
    return write_list(root / "list.csv", rows)


@pytest.fixture(scope="module")
def embedded(run, tiles):
    """Each slide's features, by another route than the commands take."""
    features = simclr.load_encoder(run).embed([row["path"] for row in table(tiles)])
    return {f"s{slide}": features[slide::18] for slide in range(18)}


@pytest.fixture(scope="module")
def model(run, tiles, tmp_path_factory):
    out = tmp_path_factory.mktemp("model")
    return linear_probe(run, tiles, out=out, level="group", pooling="attention", epochs=20)


def write_bags(name, count, target, size=12, **more):
    """One tile in each bag stands out in feature 0, and its features 1 and 2 give the target."""
    random = np.random.default_rng(count)
    features = random.normal(size=(count, size, 4)).astype(np.float32)
    features[:, 0, 0] += 8
    targets = target(features[:, 0, 1:3]).repeat(size, axis=0)
    groups = np.repeat([f"{name}{bag}" for bag in range(count)], size)
    content = {"features": features.reshape(-1, 4), "targets": targets, "groups": groups}
    np.savez(f"{name}.npz", **content | more)
    return features, targets[::size]


def is_positive(key):
    return (key[:, 0] > 0).astype(int)


def probe_bags(**settings):
    files = {"train_features": "train.npz", "test_features": "test.npz"}
    return linear_probe(**{"level": "group"} | files | settings)


def test_the_mean_is_a_logistic_regression_on_each_groups_mean():
    (x, y), (test_x, test_y) = (
        write_bags(name, count, is_positive, size=3)
        for name, count in (("train", 40), ("test", 30))
    )
    found = probe_bags(pooling="mean", weight_decays=[0.1])
    scaler = StandardScaler().fit(x.mean(axis=1))
    # Two rows of weights share the decay that scikit-learn puts on their difference.
    peer = LogisticRegression(C=2 / (0.1 * 40)).fit(scaler.transform(x.mean(axis=1)), y)
    scores = peer.decision_function(scaler.transform(test_x.mean(axis=1)))
    assert found["auroc"] == pytest.approx(roc_auc_score(test_y, scores), abs=0.005)
    assert found["top1"] == pytest.approx(100 * np.mean((scores > 0) == test_y))
    assert (found["n_train"], found["n_test"], found["n_test_images"]) == (40, 30, 90)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "target", "metric", "least"),
    [
        ("classification", is_positive, "auroc", 0.95),
        ("regression", lambda key: 1000 + 50 * key[:, 0], "r2", 0.9),
        ("multilabel", lambda key: (key > 0).astype(int), "map", 95),
    ],
)
def test_validation_picks_attention_where_one_tile_decides(task, target, metric, least):
    write_bags("train", 64, target)
    write_bags("test", 40, target)
    found = probe_bags(task=task, weight_decays=[0.01], epochs=20, out="out")
    assert found["selected"]["pooling"] == "attention" and found[metric] > least
    again = probe_bags(train_features=None, head="out", score_only=True)
    assert again["loss"] == pytest.approx(found["loss"], rel=1e-3)


def test_attention_is_the_same_with_one_group_in_memory_at_a_time(monkeypatch):
    write_bags("train", 6, is_positive)
    write_bags("test", 8, is_positive)
    probe_bags(pooling="attention", epochs=3, out="whole")
    monkeypatch.setattr(solvers, "_VALUES_AT_ONCE", 1)
    probe_bags(pooling="attention", epochs=3, out="parts")
    whole, parts = (saved(f"{name}/model.pt")["pooling"]["query"] for name in ("whole", "parts"))
    assert whole.abs().max() > 0.1
    torch.testing.assert_close(parts, whole, atol=1e-3, rtol=0)


def test_groups_of_three_classes_get_an_auroc():
    for name, count in (("train", 60), ("test", 30)):
        write_bags(name, count, lambda x: np.digitize(x[:, 0], [-0.4, 0.4]), size=1)
    files = {"train_features": "train.npz", "test_features": "test.npz"}
    assert linear_probe(**files, level="group", pooling="mean")["auroc"] > 0.8


@pytest.mark.parametrize("groups", [np.array(["a"] * 12, object), np.arange(5)], ids=str)
def test_unusable_groups_are_not_passed_over(groups):
    for name, scale in (("a", 1), ("b", 2)):
        np.savez(name, features=scale * np.eye(12), targets=np.arange(12) % 2, groups=groups)
    files = {"train_features": "a.npz", "test_features": "b.npz"}
    with pytest.raises(ValueError, match="dataset.groups=none"):
        linear_probe(**files)
    assert linear_probe(**files, dataset={"groups": "none"})["n_test"] == 12


def test_files_that_share_a_group_are_refused():
    write_bags("train", 10, is_positive)
    write_bags("test", 4, is_positive, size=2, groups=np.array(["train3"] * 2 + [*"bbccdd"]))
    for level in ("image", "group"):
        with pytest.raises(ValueError, match="share the groups train3"):
            probe_bags(level=level)


def test_a_budget_counts_groups():
    write_bags("train", 20, is_positive)
    write_bags("test", 10, is_positive)
    found = probe_bags(pooling="mean", weight_decays=[1], labels_per_class=3, repeats=2)
    assert found["n_train"] == 6 and len(found["repeats"]) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": np.array([""] * 8)}, "8 images have none|the images have none"),
        ({"groups": np.array(["a", "", *"bbccdd"])}, "1 images have none"),
        ({"groups": np.arange(3)}, "not a number or a str for each row"),
        ({"targets": np.array([0, 0, 0, 1, 1, 1, 0, 0])}, r"test1 \(0, 1\)"),
        ({"targets": np.array([0, 0, -1, 1, 1, 1, 0, 0])}, r"test1 \(no label, 1\)"),
    ],
)
def test_groups_that_cannot_be_scored_are_named(changes, message):
    write_bags("train", 10, is_positive)
    write_bags("test", 4, is_positive, size=2, **changes)
    with pytest.raises(ValueError, match=message):
        probe_bags(out="out")
    assert not Path("out").exists()


def test_commands_say_how_to_give_groups(run, shapes, model, capsys):
    for name, ckpt, setting in (
        ("linear", run, "level=group"),
        ("predict", model["out"], "level=group"),
        ("extract", run, "format=dsmil"),
    ):
        arguments = ("--ckpt", ckpt, "--data", shapes, "--out", "out", setting)
        assert "dataset.groups=folder" in refusal(capsys, f"feature_eval.{name}", *arguments)
    assert "level=group" in refusal(capsys, "feature_eval.linear", "--ckpt", run, "pooling=mean")


def predictions(ckpt, data, *settings):
    out = f"predictions{len(list(Path().iterdir()))}.csv"
    assert (
        call("feature_eval.predict", "--ckpt", ckpt, "--data", data, "--out", out, *settings) == 0
    )
    return table(out)


@pytest.mark.slow
def test_a_model_of_groups_predicts_as_it_scored(model, tiles, embedded):
    assert (model["n_train"], model["n_test"], *model["baselines"]) == (12, 6, "random", "majority")
    content = saved(Path(model["out"], "model.pt"))
    weight, bias = (content["predictor"][key].float() for key in ("weight", "bias"))
    shares = {name: (x @ content["pooling"]["query"][0]).softmax(0) for name, x in embedded.items()}
    rows = predictions(model["out"], tiles, "level=group", "all_scores=true")
    assert [(row["group"], row["images"]) for row in rows] == [(name, "4") for name in embedded]
    for row in rows:
        pooled = shares[row["group"]] @ embedded[row["group"]]
        expected = float((weight @ pooled + bias).softmax(0)[1])
        assert float(row["score_tumour"]) == pytest.approx(expected, abs=1e-3)
    truth = [float(row[f"score_{('normal', 'tumour')[n % 2]}"]) for n, row in enumerate(rows)]
    assert -np.log(truth[12:]).mean() == pytest.approx(model["loss"], abs=1e-3)
    again = linear_probe(model["out"], out="again", score_only=True, level="group")
    assert (again["n_test"], again["loss"]) == (6, pytest.approx(model["loss"], abs=1e-4))

    by_tile = predictions(model["out"], tiles)
    assert list(by_tile[0]) == [
        "path",
        "class",
        "confidence",
        "group",
        "x",
        "y",
        "attention",
        "status",
        "novelty",
    ]
    for row, listed in zip(by_tile, table(tiles), strict=True):
        assert all(row[key] == listed[key] for key in ("path", "group", "x", "y"))
        share = float(shares[row["group"]][int(row["x"]) // 16])
        assert float(row["attention"]) == pytest.approx(TILES * share, abs=1e-2)


def test_a_model_of_tiles_gives_a_group_its_mean_score(run, shapes, tiles):
    linear_probe(run, out="probe", baselines=False, weight_decays=[0.1])
    assert list(predictions("probe", shapes / "test")[0]) == [
        "path",
        "class",
        "confidence",
        "status",
        "novelty",
    ]
    by_tile = predictions("probe", tiles, "all_scores=true")
    for row in predictions("probe", tiles, "all_scores=true", "level=group"):
        own = [float(each["score_checks"]) for each in by_tile if each["group"] == row["group"]]
        assert float(row["score_checks"]) == pytest.approx(np.mean(own), abs=1e-5)
        assert float(row["share_checks"]) == np.mean(np.array(own) > 0.5)


@pytest.mark.parametrize("form", ["pt", "npy"])
def test_feature_files_keep_groups_and_positions(form, run, tiles):
    extract_features(run, tiles, out="f", format=form)
    listed = [(r["group"], int(r["x"]), int(r["y"])) for r in table(tiles) if r["split"] == "test"]
    if form == "pt":
        content = saved("f/test.pt")
        found = zip(content["groups"], *content["positions"].T.tolist(), strict=True)
    else:
        found = ((row["group"], int(row["x"]), int(row["y"])) for row in table("f/test.csv"))
    assert list(found) == listed
    settings = {"level": "group", "pooling": "mean", "weight_decays": [1]}
    files = {f"{split}_features": f"f/{split}.{form}" for split in ("train", "test")}
    direct = linear_probe(run, tiles, out="direct", baselines=False, **settings)
    assert linear_probe(**files, **settings)["loss"] == pytest.approx(direct["loss"])


def test_arrays_of_features_keep_slides_apart_within_a_patient(run, tiles):
    rows = [row | {"patient": f"p{int(row['y']) // 2}"} for row in table(tiles)]
    extract_features(run, write_list("list.csv", rows), out="f", format="npy")
    files = {f"{split}_features": f"f/{split}.npy" for split in ("train", "test")}
    assert linear_probe(**files, level="group", pooling="mean", weight_decays=1)["n_test"] == 6


def test_bags_for_dsmil(run, tiles, embedded, capsys):
    extract_features(run, tiles, out="sets/lung", format="dsmil")
    header, *lines = Path("sets/lung/lung.csv").read_text().splitlines()
    assert header == "0,label" and len(lines) == 18
    for slide, line in enumerate(lines):
        path = Path(f"sets/lung/{('normal', 'tumour')[slide % 2]}/s{slide}.csv").resolve()
        assert line == f"{path},{slide % 2}"
        numbers, *rows = np.loadtxt(path, delimiter=",")
        assert numbers.tolist() == list(range(len(numbers)))
        np.testing.assert_allclose(rows, embedded[f"s{slide}"], atol=1e-4)
    arguments = ("feature_eval.extract", "--ckpt", run, "--data", tiles, "--out", "sets/lung")
    assert "already exists" in refusal(capsys, *arguments, "format=dsmil")


def test_bags_for_clam_go_on_after_a_kill(run, tiles, embedded, capsys):
    h5py = pytest.importorskip("h5py")
    extract_features(run, tiles, out="bags", format="h5")
    for lost in ("s3.h5", "slide_list.csv"):
        Path("bags", lost).unlink()
    extract_features(run, tiles, out="bags", format="h5")
    rows = table("bags/slide_list.csv")
    assert rows[13] == {"case_id": "s13", "slide_id": "s13", "label": "tumour", "split": "test"}
    for slide, row in enumerate(rows):
        with h5py.File(f"bags/{row['slide_id']}.h5") as file:
            np.testing.assert_allclose(file["features"][:], embedded[f"s{slide}"], atol=1e-5)
            assert torch.equal(
                saved(f"bags/pt_files/s{slide}.pt"), torch.tensor(file["features"][:])
            )
            assert (
                Path(file.filename).read_bytes() == Path(f"bags/h5_files/s{slide}.h5").read_bytes()
            )
            assert file["coords"].dtype == np.int64
            assert file["coords"][:].tolist() == [[16 * tile, slide] for tile in range(TILES)]
    write_list("bare.csv", [{key: row[key] for key in ("path", "group")} for row in table(tiles)])
    arguments = ("--ckpt", run, "--data", "bare.csv", "--out", "bare", "format=h5")
    assert "columns x and y" in refusal(capsys, "feature_eval.extract", *arguments)


def test_names_become_safe_and_distinct_files():
    names = ["TCGA-01.a (2)", "a/b", "a:b", "A_b", "a_b-2", "..", "nul", "-rf", "é" * 300]
    expected = ["TCGA-01.a (2)", "a_b", "a_b-3", "A_b-4", "a_b-2", "__", "_nul", "_rf", "é" * 100]
    assert file_names(names) == expected
