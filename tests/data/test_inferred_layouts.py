"""Data sets as publishers and labelling tools leave them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from listed import listing, manifest_of, touch
from PIL import Image
from support import TINY, open_source

import simclr
from simclr.config.dataset import DatasetSettings
from simclr.ingest.companions import band_sets
from simclr.ingest.files import IMAGE_SUFFIXES
from simclr.ingest.labels import refuse_label_sets, with_label_sets
from simclr.io.errors import UserError
from simclr.io.tensor_files import load_tensors, save_tensors

RANDOM = np.random.default_rng(0)


def write(pattern, kind="photo", count=3):
    names = [pattern.format(number) for number in range(count)]
    for name in names:
        pixels = RANDOM.integers(0, 256, (8, 8, 3) if kind == "photo" else (8, 8), np.uint8)
        touch(f"d/{name}")
        Image.fromarray(pixels > 128 if kind == "mask" else pixels).save(f"d/{name}")
    return names


@pytest.mark.parametrize(
    ("image", "other", "kind", "is_sample"),
    [
        ("a/x ({}).png", "a/x ({})_mask_1.png", "mask", False),
        ("{}_sat.jpg", "{}_mask.png", "mask", False),
        ("image{}.png", "mask{}.png", "mask", False),
        ("{}.jpg", "{}.png", "mask", False),
        ("{}.bmp", "{}_lesion.bmp", "mask", False),
        ("{}.jpg", "{}_depth.png", "grey", False),
        ("scans/{}.jpg", "GroundTruth/{}_segmentation.png", "mask", False),
        ("set_with_GT/scans/{}.jpg", "set_with_GT/lung masks/{}.png", "mask", False),
        ("face{}.jpg", "face{}_mask.jpg", "photo", True),
        ("bare/{}.png", "mask/{}.png", "grey", True),
        ("photo/{}.png", "sketch/{}.png", "mask", True),
    ],
)
def test_masks(image, other, kind, is_sample):
    images, others = write(image), write(other, kind)
    assert manifest_of("d").names == sorted(images + others * is_sample)
    assert len(manifest_of("d", infer=False).names) == 6


@pytest.mark.parametrize("form", ["zip", "tar"])
def test_masks_in_archives(form):
    images, _ = write("{}.png"), write("{}_mask.png", "mask")
    assert manifest_of(shutil.make_archive("d", form, "d")).names == images


@pytest.mark.parametrize(("source", "copy"), [("d", "d/d"), ("d", "d/old/v1"), ("d/a", "d/a copy")])
def test_a_second_copy(source, copy):
    names = write("a/{}.png") + write("b/{}.png")
    shutil.copytree(shutil.copytree(source, "spare"), copy)
    assert manifest_of("d").names == names


def test_what_only_resembles_a_copy():
    names = write("a/{}.png") + write("b/{}.png")
    shutil.copy("d/a/0.png", "d/0.png")
    assert manifest_of("d").names == ["0.png", *names]
    write("small/a/{}.png"), write("small/b/{}.png")
    with pytest.raises(UserError, match="second copy"):
        manifest_of("d")


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        ("_untagged a b", ["", "a", "b"]),
        ("a b to-label", ["a", "b", ""]),
        ("label no_label", ["label", "no_label"]),
        ("- a b", ["", "a", "b"]),
        ("+ -", ["+", "-"]),
        ("a unknown", ["a", "unknown"]),
        ("images_001/images images_002/images", None),
        ("grade_1_images grade_2_images", ["grade_1_images", "grade_2_images"]),
        ("test/unknown train/a train/b", ["", "a", "b"]),
    ],
)
def test_a_folder_of_untagged_images(folders, labels):
    touch(*(f"d/{folder}/0.png" for folder in folders.split()))
    assert manifest_of("d").labels == labels


@pytest.mark.parametrize(
    ("lists", "splits"),
    [
        ({"meta/train.txt": "a/x\na/y", "meta/test.txt": "b/z"}, "train train test unlabeled"),
        ({"TestImages.txt": "C:\\my set\\b\\z.png"}, "train train test train"),
        ({"trainval.txt": "x 1 1\ny 1 1", "val.txt": "y 1 1"}, "train val unlabeled unlabeled"),
        ({"my_train.csv": "id\nx\ny\nz", "my_test.csv": "id\nzz"}, "train train train test"),
        ({"splits.csv": "id,part\nx,train\nz,test"}, "train train test train"),
        ({"test_results.csv": "a/x.png", "test.txt": 'say "hello'}, None),
    ],
)
def test_lists_of_splits(lists, splits):
    touch("d/im/a/x.png", "d/im/a/y.png", "d/im/b/z.png", "d/im/b/zz.png")
    for name, text in lists.items():
        touch(f"d/{name}")
        Path("d", name).write_text(text)
    manifest = manifest_of("d")
    assert (manifest.splits, manifest.labels) == (splits and splits.split(), list("aabb"))
    assert manifest_of("d", layout="classes").splits is None


def test_lists_of_splits_bring_labels_and_must_not_overlap():
    touch("d/im/x.png", "d/im/y.png")
    Path("d/train.csv").write_text("file,label\nx.png,a")
    Path("d/test.csv").write_text("file,label\ny.png,b")
    manifest = manifest_of("d")
    assert (manifest.splits, manifest.labels) == (["train", "test"], ["a", "b"])
    Path("d/test2.csv").write_text("file,label\nx.png,a")
    with pytest.raises(UserError, match="both list im/x.png.*dataset.layout"):
        manifest_of("d")


def test_split_folders_take_their_labels_from_the_lists_beside_them():
    touch("d/train/0.png", "d/train/1.png", "d/test/0.png")
    Path("d/train.csv").write_text("id,kind\n0.0,a\n1.0,b")
    for text, label in {"id\n0": "", "id,kind\n0,b": "b"}.items():
        Path("d/test.csv").write_text(text)
        manifest = manifest_of("d", label_column="kind")
        assert (manifest.splits, manifest.labels) == (["test", "train", "train"], [label, "a", "b"])


def test_numbered_splits_are_read_or_refused():
    touch(*(f"d/{name}.png" for name in "abcde"))
    Path("d/partition.txt").write_text("a.png 0\nb.png 0\nc.png 0\nd.png 1\ne.png 2")
    assert manifest_of("d").splits == ["train"] * 3 + ["val", "test"]
    Path("d/partition.txt").write_text("1 0\n2 1\n3 0\n4 1\n5 0")
    with pytest.raises(UserError, match="partition.txt.*dataset.layout=classes"):
        manifest_of("d")


@pytest.mark.parametrize(
    ("columns", "splits"),
    [
        ({"is_valid": [False, False, True]}, "train train val"),
        ({"isTraining": [1, 1, 0]}, "train train test"),
        ({"holdout": ["no", "no", "yes"], "val": ["x", "", ""]}, "val train test"),
        ({"Usage": ["Training", "Training", "PublicTest"]}, "train train test"),
        ({"valid": [1, 1, 0]}, None),
        ({"bus": [1, 1, 0], "train": [0, 0, 1]}, None),
    ],
)
def test_columns_of_splits(columns, splits):
    assert manifest_of(listing(**columns)).splits == (splits and splits.split())
    assert manifest_of("l.csv", infer=False).splits is None


@pytest.mark.parametrize(
    "both",
    ["a b", "a, b", "a;b", "a|b", '["a", "b"]', "['a' 'b']", "('a', 'b')", '{"choices":["a","b"]}'],
)
def test_several_tags_in_a_cell(both):
    manifest = manifest_of(listing(label=["a", both, "b", ""]))
    sets = with_label_sets(manifest).label_sets
    assert (sets.classes, sets.marks.tolist()) == (["a", "b"], [[1, 0], [1, 1], [0, 1], [-1, -1]])
    with pytest.raises(UserError, match="task=multilabel"):
        refuse_label_sets(manifest, DatasetSettings())


@pytest.mark.parametrize("mark", [" ", ","])
def test_numbered_tags_are_not_one_number(mark):
    cells = [cell.replace(" ", mark) for cell in ("3", "3 100", "100 3 7")]
    sets = with_label_sets(manifest_of(listing(Target=cells))).label_sets
    assert (sets.classes, sets.marks.tolist()) == (
        ["3", "7", "100"],
        [[1, 0, 0], [1, 0, 1], [1, 1, 1]],
    )


def test_listed_paths_keep_the_splits_of_their_folders():
    touch(*(paths := ["val/Train/0.png", "val/test/0.png", "val/bus/0.png", "val/unlabeled/0.png"]))
    assert manifest_of(listing(path=paths[:2])).splits == ["train", "test"]
    assert manifest_of(listing(path=paths)).splits is None
    assert manifest_of(listing(path=paths[::3])).splits is None


def test_names_of_several_words():
    dogs = ["terrier", "bull terrier", "english bull terrier", "pit bull"]
    refuse_label_sets(manifest_of(listing(label=dogs)), DatasetSettings())
    names = ["oak", "red fox", "red oak"]
    refuse_label_sets(manifest := manifest_of(listing(label=names)), DatasetSettings())
    with pytest.raises(UserError, match="dataset.label_separator"):
        with_label_sets(manifest)
    for how, classes in {"none": names, "space": ["fox", "oak", "red"]}.items():
        assert (
            with_label_sets(manifest_of("l.csv", label_separator=how)).label_sets.classes == classes
        )
    assert manifest_of(listing(label=["['red oak']", '["fox"]'])).labels == ["red oak", "fox"]


@pytest.mark.parametrize(
    "pattern",
    [
        "C:\\Users\\Ann Lee\\set\\{}",
        "/mnt/old/{}",
        "../input/set/{}",
        "https://example.invalid/set/{}?sig=1&b=2",
        "/data/local-files/?d=set/{}",
        "{}",
    ],
)
def test_paths_from_another_computer(pattern):
    names = ["a/1.png", "b/1.png", "b/2 x.png", "a/2 x.png"]
    touch(*(f"here/im/{name}" for name in names[:3]))
    cells = [pattern.format(name.replace(" ", "%20" if "?" in pattern else " ")) for name in names]
    found = manifest_of(listing(path=cells), root="here").names
    assert found[:3] == [f"im/{name}" for name in names[:3]]
    assert not Path("here", found[3]).exists()


def test_two_paths_never_become_one_file():
    touch("a/1.png")
    with pytest.raises(UserError, match="both be 1.png.*dataset.root"):
        manifest_of(listing(path=["/old/a/1.png", "/old/b/1.png"]), root="a")


def test_names_of_band_files():
    scene = ["s/T_B8A_20m.jp2", "s/T_B11_20m.jp2", "s/T_B08_10m.jp2", "s/T_B02_10m.jp2"]
    assert band_sets(scene) == {"s/T.jp2": [scene[3], scene[2], scene[0], scene[1]]}
    assert list(band_sets(["p/B02_s1_w1.png", "p/B02_s1_w2.png"])) == ["p/B02_s1.png"]
    assert not band_sets([f"plate_{row}0{column}.tif" for row in "ABC" for column in "123"])
    assert not band_sets([f"{folder}/img_B{number}.png" for folder in "ab" for number in "123"])
    assert list(band_sets(["L/L_SR_B1.TIF", "L/L_SR_B2.TIF", "L/L_ST_B10.TIF"])) == ["L.TIF"]


def test_band_files_are_stacked():
    files = [write(f"x{{0}}/x{{0}}_{band}.png", "grey") for band in ("red", "green", "blue", "nir")]
    write("x{0}/x{0}_preview.jpg")
    images = open_source("d")
    assert (images.manifest.names, images.manifest.labels) == (["x0.png", "x1.png", "x2.png"], None)
    expected = [np.asarray(Image.open(f"d/{names[1]}")) for names in files]
    assert np.array_equal(images.pixels(np.array([1])).values[0].numpy(), np.stack(expected, -1))
    for paths in (["x1"], [names[1] for names in files]):
        assert manifest_of(listing(path=paths), root="d").reader[0] == images.manifest.reader[1]
    Path("d", files[3][0]).unlink()
    with pytest.raises(UserError, match="x0.png has red, green, blue and others"):
        manifest_of("d")


def test_colour_variants_are_no_bands():
    names = write("shirt{}_blue.png") + write("shirt{}_red.png")
    assert manifest_of("d").names == sorted(names)


def test_pillow_reads_each_suffix():
    formats = Image.registered_extensions()
    assert set(IMAGE_SUFFIXES) - formats.keys() == {
        ".dcm",
        ".dicom",
        ".ima",
        ".heic",
        ".heif",
        ".hif",
    }
    names = write("{}.avif", count=1) + write("{}.ppm", count=1)
    touch("d/a.h5", "d/a.pdf", "d/a.mpg")
    assert manifest_of("d").names == names
    assert manifest_of("d", suffixes=["PPM"]).names == names[1:]


@pytest.mark.slow
def test_a_run_from_before_inference_resumes_with_its_own_data():
    for folder in ("a/p1", "a/p2", "b/p3", "b/p4", "no_label"):
        write(folder + "/{}.png"), write(folder + "/{}_mask.png", "mask")
    write("a/{}.ppm")
    first_rules = {"infer": False, "suffixes": [".png"]}
    simclr.pretrain(TINY, data="d", out="run", max_steps=2, dataset=first_rules)
    for path in Path("run").glob("dataset.*"):
        path.unlink()
    for path in Path("run").rglob("*.pt"):
        content = load_tensors(path)
        for key in {"settings", "requested"} & content.keys():
            del content[key]["dataset.infer"], content[key]["dataset.suffixes"]
        save_tensors(content, path)
    simclr.pretrain(out="run", resume=True)
    with pytest.raises(UserError, match="other settings"):
        simclr.pretrain(out="run", resume=True, dataset={"groups": "none"})


def test_infer_is_true_or_false():
    with pytest.raises(ValueError, match="infer"):
        DatasetSettings(infer=None)
