import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics.pairwise import cosine_similarity
from support import CLASSES, call, open_source, patterns, refusal, results, save_image

import simclr
from feature_eval import linear_probe
from feature_eval.analysis import picking
from feature_eval.analysis.picking import as_files, pick_by_kmeans
from feature_eval.core.claim import claim_output
from feature_eval.core.head import Head
from feature_eval.core.tasks.kinds import Classification

QUIET = "dataset.num_workers=0"


def lines(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def pick(ckpt, out, *more):
    assert call("feature_eval.pick", "--ckpt", ckpt, "--out", out, QUIET, *more) == 0
    header, *rows = lines(out)
    assert header == ["path", "label", "split"] and not any(label for _, label, _ in rows)
    return [path for path, *_ in rows]


def similar(ckpt, out, *more):
    assert call("feature_eval.similar", "--ckpt", ckpt, "--out", out, QUIET, *more) == 0
    header, *rows = lines(out)
    assert header == ["path", "neighbour", "similarity"]
    return [(path, neighbour, float(similarity)) for path, neighbour, similarity in rows]


def write_pool(count):
    """A file's number tells its class."""
    return [
        save_image(f"pool/{number:02}.png", image).resolve()
        for number, image in enumerate(patterns(range(count), seed=7))
    ]


def clusters(sizes, width=40):
    generator, owners = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    noise = 0.1 * generator.normal(size=(len(owners), width))
    return torch.tensor(generator.normal(size=(len(sizes), width))[owners] + noise).float(), owners


def test_similar_agrees_with_scikit_learn(run):
    files = write_pool(12)
    files.append(Path(shutil.copy(files[3], "pool/=copy.png")))
    found = similar(run, "out.csv", "--data", "pool", "top_k=2")
    assert {found[0][:2], found[1][:2]} == {("03.png", "'=copy.png"), ("'=copy.png", "03.png")}
    assert [row[2] for row in found] == sorted((row[2] for row in found), reverse=True)
    expected = cosine_similarity(simclr.load_encoder(run).embed(files)) - 9 * np.eye(13)
    names = [file.name for file in files[:-1]] + ["'=copy.png"]
    for name, theirs in zip(names, expected, strict=True):
        own = [row for row in found if row[0] == name]
        assert [row[2] for row in own] == pytest.approx(np.sort(theirs)[:-3:-1], abs=1e-5)
        assert all(abs(theirs[names.index(row[1])] - row[2]) < 1e-5 for row in own)


def test_a_query_finds_its_copy_but_not_itself(run, capsys):
    files = write_pool(4)
    shutil.copy(files[1], "00.png")
    found = similar(run, "a.csv", "--data", "pool", "--query", "00.png", "top_k=9")
    assert len(found) == 4 and found[0] == ("00.png", "01.png", pytest.approx(1, abs=1e-5))
    found = similar(run, "b.csv", "--data", "pool", "--query", files[1], "top_k=9")
    assert sorted(row[1] for row in found) == ["00.png", "02.png", "03.png"]
    alone = ("--ckpt", run, "--data", "00.png", "--out", "c.csv")
    assert "one image" in refusal(capsys, "feature_eval.similar", *alone)


def test_picks_cover_the_clusters_that_lack_labels_with_the_largest_first():
    features, owners = clusters([20, 300, 5, 80])
    nothing = np.zeros(len(owners), bool)
    picks = [
        owners[pick_by_kmeans(features, nothing, None, 4, seed)].tolist() for seed in range(20)
    ]
    assert all({1, 3, 0} <= set(each) for each in picks) and picks.count([1, 3, 0, 2]) >= 5
    some = np.isin(np.arange(len(owners)), range(20, 60))
    assert owners[pick_by_kmeans(features, some, None, 3, 0)].tolist() == [3, 0, 2]
    assert sorted(pick_by_kmeans(torch.ones(5, 3), nothing[:5], None, 5, 0)) == [0, 1, 2, 3, 4]


def test_a_classifier_asks_for_each_cluster_that_it_doubts():
    features, owners = clusters([200, 200, 30, 30])
    features[:, 0] = torch.tensor([9.0, -9, 0, 0])[owners]
    head = Head(
        Classification(["a", "b"]),
        torch.eye(40)[[0, 0]] * torch.tensor([[1], [-1]]),
        torch.zeros(2),
    )
    picked = pick_by_kmeans(features, np.zeros(len(owners), bool), head, 2, 0)
    assert sorted(owners[picked]) == [2, 3]


@pytest.mark.slow
def test_two_rounds_of_labelling_through_a_spreadsheet(run, monkeypatch, capsys):
    files = write_pool(30)
    shutil.copy(files[0], "pool/twin.png")
    monkeypatch.setattr(picking, "_IMAGES_PER_SHEET", 12)
    first = pick(run, "lists/picks.csv", "--data", "pool", "count=20")
    sheet = np.asarray(Image.open("lists/picks-2.png"), float)
    shown = Image.open(first[13]).resize((160, 160), Image.Resampling.BICUBIC)
    assert np.abs(sheet[8:168, 176:336] - shown).mean() < 1

    filled = [f"{path};{CLASSES[int(Path(path).stem) % 3]}" for path in first[:15]]
    text = "\r\n".join(["path;label", *filled, *(f"{path};" for path in first[15:])])
    Path("saved.csv").write_text(text, encoding="utf-8-sig")
    linear_probe(run, "saved.csv", out="probe", baselines=False, weight_decays=0.1)
    assert results("probe")["n_train"] + results("probe")["n_test"] == 15
    second = pick("probe", "second.csv", "--data", "pool")
    assert sorted(second) == sorted(set(map(str, files)) - set(first[:15]))
    assert "by uncertainty" in capsys.readouterr().out
    assert sorted(pick("probe", "rest.csv")) == sorted(first[15:])


@pytest.mark.slow
def test_pick_leaves_labels_test_images_and_files_alone(run, shapes, capsys):
    def refused(out):
        return refusal(capsys, "feature_eval.pick", "--ckpt", run, "--out", out, QUIET)

    assert "dataset.labels=none" in refused("picks.csv") and ".csv" in refused("picks.png")
    Path("picks.png").write_text("mine")
    assert "picks.png already exists" in refused("picks.csv")
    assert [path.name for path in Path().iterdir()] == ["picks.png"]
    picked = pick(run, "all.csv", "dataset.labels=none")
    assert sorted(picked) == sorted(map(str, shapes.glob("train/*/*")))


@pytest.mark.parametrize(
    ("bands", "kind"), [(1, "uint8"), (3, "uint8"), (4, "uint8"), (3, "uint16"), (13, "float32")]
)
def test_images_of_an_array_come_back_as_the_same_images(bands, kind):
    np.save("all.npy", patterns(range(4), bands=bands).transpose(0, 3, 1, 2).astype(kind))
    images, rows = open_source("all.npy"), np.array([2, 0, 3])
    with claim_output(Path("list.txt")) as output:
        output.path.write_text("\n".join(as_files(images, rows, Path("copies"), output)))
        output.finish()
    assert (open_source("list.txt").contents()[:, 1] == images.contents(rows)[:, 1]).all()


def test_images_of_an_archive_come_back_byte_for_byte(run):
    originals = {file.read_bytes() for file in write_pool(6)}
    shutil.make_archive("pool", "zip", "pool")
    picked = pick(run, "picks.csv", "--data", "pool.zip", "count=3")
    assert len({Path(path).read_bytes() for path in picked} & originals) == 3
    assert {Path(path).suffix for path in picked} == {".png"}


def test_picks_keep_their_groups(run):
    groups = {str(file): f"slide {number // 3}" for number, file in enumerate(write_pool(12))}
    Path("list.csv").write_text("path,group\n" + "\n".join(map(",".join, groups.items())))
    words = ("--ckpt", run, "--data", "list.csv", "--out", "picks.csv", "count=5", QUIET)
    assert call("feature_eval.pick", *words) == 0
    header, *rows = lines("picks.csv")
    assert header == ["path", "label", "group", "split"] and len(rows) == 5
    assert all(groups[path] == group for path, _, group, _ in rows)
    (tested,), others = ({x[2] for x in rows if x[3] == split} for split in ("test", "train"))
    assert tested not in others
