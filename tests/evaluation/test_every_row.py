"""Predicting gives each image a row, whatever it is called and in whichever form it comes."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import call, patterns, rows_in, save_image
from torchvision import datasets, transforms

from feature_eval import linear_probe, load_classifier

QUICK = {"baselines": False, "solver": "lda"}
PIXELS = patterns(range(7), seed=5)
NAMES = ["control/1.png", "control/1_mask.png", "control/IM0001", "masks/1.png", "stray.png"]
NAMES += ["test/1.png", "train/1.png"]


@pytest.fixture(scope="module")
def probe(tmp_path_factory, run, shapes):
    return linear_probe(run, shapes, out=tmp_path_factory.mktemp("probe"), **QUICK)["out"]


@pytest.fixture
def paths():
    pairs = zip(NAMES, PIXELS, strict=True)
    return [str(save_image(f"new/{name}", pixels, format="PNG")) for name, pixels in pairs]


def test_python_and_the_command_give_the_same_row_for_every_image(probe, paths):
    for name in ("test/broken.png", "test/camera.nef"):
        Path("new", name).write_text("x")
    Path("new/notes.txt").write_text("no image")
    classifier = load_classifier(probe)
    assert call("feature_eval.predict", "--ckpt", probe, "--data", "new", "--out", "p.csv") == 0
    expected = {x: row["class"] for x, row in zip(NAMES, classifier.predict(PIXELS), strict=True)}
    for rows in (rows_in("p.csv"), classifier.predict("new")):
        assert {x["path"]: x["class"] for x in rows if x["status"] != "unreadable"} == expected
        assert [x["path"] for x in rows if not x["class"]] == ["test/broken.png", "test/camera.nef"]


def test_similar_looks_up_every_image(probe, paths):
    for number, query in enumerate(((), ("--query", "new"))):
        words = ("--ckpt", probe, "--data", "new", *query, "--out", f"{number}.csv")
        assert call("feature_eval.similar", *words) == 0
        assert sorted(row["path"] for row in rows_in(f"{number}.csv")) == NAMES


def test_tables_are_read_by_position(probe, paths):
    pandas = pytest.importorskip("pandas")
    classifier = load_classifier(probe)
    table = pandas.DataFrame({"note": "x", "path": paths}).iloc[[3, 0, 6, 3]]
    expected = classifier.encoder.embed(PIXELS[[3, 0, 6, 3]])
    for given in (table, table.path):
        torch.testing.assert_close(classifier.encoder.embed(given), expected)
        assert [row["path"] for row in classifier.predict(given)] == list(table.path)


def test_streams_and_lists_keep_their_order(probe, paths, monkeypatch):
    classifier = load_classifier(probe)
    monkeypatch.setattr(type(classifier.encoder), "batch_size", 2)
    expected = classifier.predict(PIXELS)
    assert classifier.predict(iter(PIXELS)) == expected and classifier.predict([]) == []
    Path("list.txt").write_text("\n".join(paths))
    assert [x["class"] for x in classifier.predict("list.txt")] == [x["class"] for x in expected]


def test_an_open_file_is_one_image(probe, paths):
    encoder = load_classifier(probe).encoder
    upload = io.BytesIO(Path(paths[0]).read_bytes())
    torch.testing.assert_close(encoder.embed(upload), encoder.embed(PIXELS[:1]))
    with open(paths[1], "rb") as file:
        torch.testing.assert_close(encoder.embed([upload, file]), encoder.embed(PIXELS[:2]))


NORMALISE = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.45] * 3, [0.2] * 3)])
FORMS = {
    "paths": lambda files, pixels: files,
    "PIL": lambda files, pixels: list(map(Image.open, files)),
    "bytes": lambda files, pixels: pixels,
    "integers": lambda files, pixels: pixels.astype(np.int64),
    "floats to 255": lambda files, pixels: pixels.astype(np.float32),
    "floats to 1": lambda files, pixels: torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255,
    "normalising": None,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_files_get_the_score_that_another_form_of_them_got(form, run):
    data, labels = {}, [0, 1, 2] * 6
    for seed, split in enumerate(("train", "test")):
        pixels = patterns(labels, seed=20 + seed) // 5  # dark, so a measured range would differ
        files = [save_image(f"{split}/{labels[n]}/{n}.png", x) for n, x in enumerate(pixels)]
        convert = FORMS[form]
        folder = datasets.ImageFolder(split, NORMALISE)
        data[split] = (convert(files, pixels), labels) if convert else folder
    promised = linear_probe(run, data, out="probe", baselines=False, weight_decays=[0.1])["loss"]
    found = load_classifier("probe").probabilities(files)[range(len(labels)), labels]
    assert float(-found.log().mean()) == pytest.approx(promised, abs=0.01)
