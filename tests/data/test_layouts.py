"""Which folders are splits and which are classes."""

import zipfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from listed import manifest_of, touch

from simclr.config.dataset import DatasetSettings
from simclr.ingest.files import FileReader
from simclr.ingest.layout import with_layout
from simclr.ingest.splits import splits_of_shards
from simclr.io.errors import UserError
from simclr.manifest import Manifest


def places(folders, **dataset):
    """Each folder's `split:class`, or `out` if it is left out."""
    folders = folders.split(",")
    names = [f"{folder}/{number}.png" for number, folder in enumerate(folders)]
    layout = with_layout(Manifest.of(FileReader("", names), names), DatasetSettings(**dataset))
    empty = [""] * len(layout.names)
    found = zip(layout.names, layout.splits or empty, layout.labels or empty, strict=True)
    by_name = {name: f"{split}:{label}" for name, split, label in found}
    return " ".join(by_name.get(name, "out") for name in names)


@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        ("seg_train/seg_train", "seg_test/seg_test", "test"),
        ("train_images", "test_images", "test"),
        ("Training Set", "Validation Set", "val"),
        ("trainset", "TestData", "test"),
        ("train2017", "val2017", "val"),
        ("ILSVRC2012_img_train", "ILSVRC2012_img_val", "val"),
        ("train", "dev", "val"),
        ("train", "evaluation", "test"),
        ("train", "final_test", "test"),
        ("trainval", "test", "test"),
        ("train_val", "test", "test"),
        ("train/images", "test/images", "test"),
        ("images/train", "images/test", "test"),
        ("train/data", "test/data", "test"),
        ("train/train", "train/val", "val"),
    ],
)
def test_split_names(train, other, split):
    found = places(f"{train}/a,{train}/b,{other}/a,{other}/b")
    assert found == f"train:a train:b {split}:a {split}:b"


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("x_train/a,x_train/b,x_pred/x_pred", "train:a train:b unlabeled:"),
        ("train,eval,test", "train: val: test:"),
        ("train,dev,eval", "train: val: test:"),
        ("train/a,train/b,val/a,test/a,eval/a", "train:a train:b val:a test:a out"),
        ("train/a,train/b,train_aug/a,test/a", "train:a train:b out test:a"),
        ("train/a/images,train/b/images,val/images", "train:a train:b val:"),
        ("a/train,a/test,b/train/images,b/test", "train:a test:a train:b test:b"),
        ("trainA,trainB,testA,testB", "train:a train:b test:a test:b"),
        ("a,b,test/a,test/b", "train:a train:b test:a test:b"),
        ("a,b,dev/a,dev/b", "train:a train:b val:a val:b"),
        ("labeled/a,labeled/b,unlabeled", "train:a train:b unlabeled:"),
        ("train,val,docs", "train: val: out"),
        ("images,test", "train: test:"),
        ("bus,train,unlabeled", "train:bus train:train unlabeled:"),
        ("test_tube,freight_train,beaker", ":test_tube :freight_train :beaker"),
        ("test_tube,freight_train", ":test_tube :freight_train"),
        ("test_tube/x,freight_train/x,bus/x", ":test_tube :freight_train :bus"),
        ("test1,test2,control", ":test1 :test2 :control"),
        ("dev,ops", ":dev :ops"),
        (
            "train/test,train/control,test/test,test/control",
            "train:test train:control test:test test:control",
        ),
        ("images,masks", ": out"),
        ("JPEGImages,SegmentationClass", ": out"),
        ("images/a,images/b,annotations/a", ":a :b out"),
        ("a/images,a/masks,b/images,b/masks", ":a out :b out"),
        ("train/images,train/labels,test/images", "train: out test:"),
        ("train,train_masks,test", "train: out test:"),
        ("a,b,images", ":a :b :"),
        ("mask,no_mask", ":mask :no_mask"),
        ("masks,gloves,gowns", ":masks :gloves :gowns"),
    ],
)
def test_layouts(folders, expected):
    assert places(folders) == expected


@pytest.mark.parametrize(
    ("folders", "as_classes", "as_splits"),
    [
        ("control,test", ":control :test", "train: test:"),
        ("a,b,test_images", ":a :b :test_images", "train:a train:b test:"),
        ("a/2023,b/2023,test/2024", ":a :b :test", "train:a train:b test:2024"),
        ("bus/x,train/x,train/y", ":bus :train :train", "out train:x train:y"),
        ("a/2024,test/2024,train/2024", ":a :test :train", "out test: train:"),
        ("bus,test,train", ":bus :test :train", "out test: train:"),
        ("test_tube/x,train_car/x", ":test_tube :train_car", "test: train:"),
        ("images,text", ":images :text", ": :"),
        ("images/a,images/b,plots", ":images :images :plots", ":a :b :plots"),
    ],
)
def test_two_readings_need_the_setting(folders, as_classes, as_splits):
    with pytest.raises(UserError, match="dataset.layout"):
        places(folders)
    assert places(folders, layout="classes") == as_classes
    assert places(folders, layout="splits") == as_splits


def test_masks_are_known_by_their_file_names():
    touch("d/a/1.jpg", "d/b/2.jpg", "d/masks/1.png", "d/masks/2.png")
    assert manifest_of("d").names == ["a/1.jpg", "b/2.jpg"]
    touch("e/mask/1.jpg", "e/bare/1.jpg")
    assert manifest_of("e").labels == ["bare", "mask"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train-0 dev-0", ["train", "val"]),
        ("cats_trainset-0 cats_eval-0", ["train", "test"]),
        ("train-0 eval-0 test-0", ["train", "val", "test"]),
        ("cats-0 cats-test-0", ["train", "test"]),
        ("train-test_tubes val-test_tubes", ["train", "val"]),
        ("dev-0 dev-1", None),
    ],
)
def test_shard_names(names, expected):
    shards = [Path(f"{name}.tar") for name in names.split()]
    assert splits_of_shards(shards, Path(), DatasetSettings()) == expected


def test_a_shard_that_may_be_named_after_a_class():
    shards = [Path("beaker.tar"), Path("test_tube.tar")]
    with pytest.raises(UserError, match="dataset.layout"):
        splits_of_shards(shards, Path(), DatasetSettings())
    assert splits_of_shards(shards, Path(), DatasetSettings(layout="classes")) is None


def test_flat_train_and_dev_beside_a_class_have_two_readings():
    touch("d/cat/0.png", "d/train/1.png", "d/dev/2.png")
    with pytest.raises(UserError, match="dataset.layout"):
        manifest_of("d")


WORDS = {
    "train": ["train", "Training"],
    "val": ["val", "Validation", "dev"],
    "test": ["test", "Testing", "eval"],
}
PLAIN_CLASSES = ["cat", "Sea Ice", "n01", "7", "mask", "bär"]
TRICKY_CLASSES = ["test", "train", "test_tube", "freight_train", "dev", "no_mask"]


@st.composite
def data_sets(draw):
    """The split and the class of each path. None stands for a source without splits."""
    pool = draw(st.sampled_from([PLAIN_CLASSES, PLAIN_CLASSES + TRICKY_CLASSES]))
    classes = [draw(st.sampled_from(PLAIN_CLASSES))]
    others = st.sampled_from([name for name in pool if name not in classes])
    classes += draw(st.lists(others, min_size=1, max_size=3, unique=True))
    splits = draw(st.sampled_from([[None], ["train", "test"], ["train", "val"], list(WORDS)]))
    affix = draw(st.sampled_from(["{}", "seg_{}", "{}_images", "{} Set", "{}2017", "{0}/{0}"]))
    wrapper = draw(st.sampled_from(["", "archive/", "archive/images/"]))
    inner = draw(st.sampled_from(["", "images/", "2024/"]))
    truth, masks = {}, []
    for split in splits:
        folder = affix.format(draw(st.sampled_from(WORDS[split]))) + "/" if split else ""
        for name in classes:
            truth[f"{wrapper}{folder}{name}/{inner}im{len(truth)}.png"] = (split, name)
    if inner == "images/" and draw(st.booleans()):
        masks = ["/masks/".join(path.rsplit("/images/", 1)) for path in truth]
    return truth, masks


def write_list(truth, draw):
    delimiter = draw(st.sampled_from(",;\t"))
    spell = draw(st.sampled_from(["{}", " {} ", '"{}"']))
    has_ids, has_splits = draw(st.booleans()), next(iter(truth.values()))[0]
    rows = [["id" if has_ids else "File Name", "label", "split" if has_splits else "note"]]
    for path, (split, name) in truth.items():
        name = name.replace(" ", draw(st.sampled_from([" ", "\u00a0"])))
        word = draw(st.sampled_from(WORDS[split][:2])) if split else ""
        rows.append([path.removesuffix(".png") if has_ids else path, spell.format(name), word])
    if draw(st.booleans()):
        rows.append(["Total", str(len(truth)), ""])
    if draw(st.integers(0, 7)) == 7:
        rows[1][1] = '"' + rows[1][1].replace('"', "")
    text = draw(st.sampled_from(["\n", "\r\n"])).join(map(delimiter.join, rows))
    Path("d/list.csv").write_bytes(
        text.encode(draw(st.sampled_from(["utf-8", "utf-16", "cp1252"])))
    )
    return "d/list.csv"


def test_random_data_sets_read_back_or_are_refused(tmp_path_factory, monkeypatch):
    outcomes = Counter()

    @settings(max_examples=200)
    @given(data_sets(), st.sampled_from(["folder", "zip", "list"]), st.data())
    def reads_back(data_set, form, data):
        monkeypatch.chdir(tmp_path_factory.mktemp("layout"))
        truth, masks = data_set
        touch(*(f"d/{path}" for path in [*truth, *masks]))
        source = write_list(truth, data.draw) if form == "list" else "d"
        if form == "zip":
            with zipfile.ZipFile(source := "d.zip", "w") as archive:
                for path in [*truth, *masks]:
                    archive.writestr(path, b"")
        try:
            manifest = manifest_of(source)
        except UserError as error:
            assert ("quote" if form == "list" else "dataset.layout") in str(error)
            outcomes["refused"] += 1
            return
        found = zip(manifest.splits or [None] * len(truth), manifest.labels, strict=True)
        assert dict(zip(manifest.names, found, strict=True)) == truth
        outcomes["read"] += 1

    reads_back()
    assert 0 < 4 * outcomes["refused"] < outcomes["read"]
