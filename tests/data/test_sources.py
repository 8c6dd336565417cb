"""Each kind of source against its clean twin: the same pixels and the same classes."""

import io
import json
import os
import pickle
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from listed import manifest_of, said, touch
from PIL import Image
from support import class_names, open_source, patterns, save_image, unit_pixels

from simclr.io.errors import UserError

LABELS = [0, 0, 0, 1, 1, 1]
PIXELS = patterns(LABELS, side=8)
NAMES = ["cat"] * 3 + ["dog"] * 3


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def write(paths):
    for path, pixels in zip(paths, PIXELS, strict=True):
        save_image(Path("data") / path, pixels, format="PNG")
    return "data"


def check(source, names=None, splits=None, **settings):
    images = open_source(source, **{"test_size": 0} | settings)
    found = unit_pixels(images)
    assert len(found) == len(PIXELS)
    order = [int(np.abs(found - twin / 255).sum(axis=(1, 2, 3)).argmin()) for twin in PIXELS]
    np.testing.assert_allclose(found[order], PIXELS / 255, atol=1e-6)
    assert [class_names(images)[row] for row in order] == (names or [None] * 6)
    split_of = {row: name for name, rows in images.splits.named().items() for row in rows}
    assert [split_of[row] for row in order] == (splits or ["train"] * 6)
    return images


def test_a_flat_folder():
    check(write(["a.png", "b b.PNG", "c,d.Png", "é.png", "猫.png", "собака.png"]))


def test_nested_class_folders():
    check(
        write(["cat/1.png", "cat/x/2.png", "cat/x/y/3.png", *(f"dog/{n}.png" for n in "123")]),
        NAMES,
    )


def test_folders_that_are_not_classes():
    check(write(f"{name}/{n}.png" for n, name in enumerate(NAMES)), labels="none")


@pytest.mark.parametrize("valid", ["val", "Valid", "VALIDATION"])
def test_split_folders_match_classes_by_name(valid):
    folders = ["Train/cat", f"{valid}/cat", "Unlabeled/x", "Train/dog", "TEST/dog", "TEST/dog"]
    source = write(f"{folder}/{n}.png" for n, folder in enumerate(folders))
    splits = ["train", "val", "unlabeled", "train", "test", "test"]
    check(source, ["cat", "cat", None, "dog", "dog", "dog"], splits)


def test_clutter_is_passed_over_and_links_are_followed():
    write(f"{name}/{n}.png" for n, name in enumerate(NAMES))
    for clutter in (
        ".hidden/a.png",
        "__MACOSX/cat/a.png",
        "cat/._0.png",
        "cat/.ipynb_checkpoints/a.png",
    ):
        save_image(f"data/{clutter}", PIXELS[0])
    Path("data/notes").mkdir()
    for other in ("cat/Thumbs.db", "notes/read me.txt"):
        Path("data", other).write_text("x")
    shutil.move("data/dog", "elsewhere")
    os.symlink(Path("elsewhere").resolve(), "data/dog")
    os.symlink("..", "data/cat/loop")
    assert check("data", NAMES).classes == ["cat", "dog"]


def test_a_class_list_fixes_the_order():
    source = write(f"{name}/{n}.png" for n, name in enumerate(NAMES))
    Path("classes.txt").write_text("dog\nemu\ncat\n")
    assert check(source, NAMES, classes="classes.txt").classes == ["dog", "emu", "cat"]
    Path("classes.txt").write_text("dog\n")
    with pytest.raises(UserError, match="lacks the classes cat"):
        open_source(source, classes="classes.txt")


@pytest.mark.parametrize("array", [PIXELS, PIXELS.transpose(0, 3, 1, 2), (PIXELS / 255)])
def test_npy(array):
    np.save("images.npy", array)
    check("images.npy")


def test_npz_in_the_medmnist_layout():
    parts = {"train": [0, 3], "val": [1, 4], "test": [2, 5]}
    arrays = {f"{split}_images": PIXELS[rows] for split, rows in parts.items()}
    arrays |= {f"{split}_labels": np.array(LABELS)[rows, None] for split, rows in parts.items()}
    np.savez_compressed("set.npz", **arrays)
    check("set.npz", list("000111"), ["train", "val", "test"] * 2)


def test_zip():
    with zipfile.ZipFile("set.zip", "w") as archive:
        for number, (name, pixels) in enumerate(zip(NAMES, PIXELS, strict=True)):
            archive.writestr(f"set/{name}/é{number}.png", png(pixels))
        archive.writestr("__MACOSX/set/cat/._0.png", b"x")
    check("set.zip", NAMES)


@pytest.mark.parametrize(
    ("name", "written", "setting"),
    [("bär", "utf-8", None), ("bär", "cp437", "cp437"), ("кот", "cp866", "cp866")],
)
def test_zip_names_without_the_unicode_flag(name, written, setting):
    stand_in = "X" * len(name.encode(written))
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr(f"{stand_in}/1.png", b"one")
    content = Path("set.zip").read_bytes()
    Path("set.zip").write_bytes(content.replace(stand_in.encode(), name.encode(written)))
    manifest = manifest_of("set.zip", encoding=setting)
    assert (manifest.names, manifest.reader[0]) == ([f"{name}/1.png"], b"one")
    if setting:
        with pytest.raises(UserError, match=r"not UTF-8. Set dataset\.encoding"):
            manifest_of("set.zip")


def test_images_of_other_types_are_named():
    touch("d/a.png", "d/slide.SVS", "d/1.nii", "d/2.nii", "d/notes.pdf")
    assert manifest_of("d").names == ["a.png"]
    assert "(2 .nii, 1 .svs): 1.nii, 2.nii, slide.SVS." in said(manifest_of("d"))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_pipes_are_never_opened():
    touch("d/a.png")
    for name in ("d/pipe.png", "d/metadata.csv", "pipe.csv", "pipe.zip", "pipe.npy", "pipe.tar"):
        os.mkfifo(name)
    os.symlink("pipe.png", "d/link.png")
    assert manifest_of("d").names == ["a.png"]
    Path("list.txt").write_text("d/a.png\nd/pipe.png\n")
    with pytest.raises(OSError, match="not a regular file"):
        manifest_of("list.txt").reader[1]
    for source in ("pipe.csv", "pipe.zip", "pipe.npy", "pipe.tar", "*.tar"):
        with pytest.raises(UserError, match="not a regular file"):
            manifest_of(source)


def test_npz_with_dev_and_eval():
    np.savez("set.npz", x_train=PIXELS[:4], x_dev=PIXELS[4:5], x_eval=PIXELS[5:])
    check("set.npz", splits=["train"] * 4 + ["val", "test"])


def write_shards(suffix):
    Path("shards").mkdir()
    for shard in range(2):
        with tarfile.open(
            f"shards/part-{shard:03}{suffix}", "w:gz" if "gz" in suffix else "w"
        ) as archive:
            for row in range(shard, 6, 2):
                for name, content in (
                    ("png", png(PIXELS[row])),
                    ("cls", str(LABELS[row]).encode()),
                ):
                    member = tarfile.TarInfo(f"{row // 2}.{name}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("pattern", ["shards", "shards/part-*{}", "shards/part-{{000..001}}{}"])
def test_webdataset_shards(suffix, pattern):
    write_shards(suffix)
    check(pattern.format(suffix), list("000111"))


def test_a_shard_that_is_cut_short_is_refused():
    write_shards(".tar")
    os.truncate("shards/part-001.tar", 2148)
    with pytest.raises(UserError, match="part-001.tar.*cut short"):
        open_source("shards")


def test_parquet_as_hugging_face_stores_it():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    features = {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    Path("data").mkdir()
    for split, rows in {"train": [0, 1, 3, 4], "test": [2, 5]}.items():
        images = [{"bytes": png(PIXELS[row]), "path": None} for row in rows]
        table = arrow.table(
            {"image": images, "label": [LABELS[r] for r in rows]}, metadata=metadata
        )
        parquet.write_table(table, f"data/{split}-00000-of-00001.parquet", row_group_size=3)
    check("data", NAMES, ["train", "train", "test"] * 2)


def test_from_python():
    tensors = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
    check(PIXELS)
    check((tensors, LABELS), list("000111"))
    check(torch.utils.data.TensorDataset(tensors, torch.tensor(LABELS)), list("000111"))
    check(
        torchvision.datasets.ImageFolder(write(f"{c}/{n}.png" for n, c in enumerate(NAMES))), NAMES
    )
    check({"train": PIXELS[:4], "Test": PIXELS[4:]}, splits=["train"] * 4 + ["test"] * 2)


@pytest.mark.parametrize(
    ("name", "folder"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")]
)
def test_idx_data_sets_by_name(name, folder):
    raw, grey = Path("root", folder, "raw"), PIXELS[..., 0]
    raw.mkdir(parents=True)
    for prefix, rows in {"train": slice(4), "t10k": slice(4, 6)}.items():
        labels = bytes(LABELS[rows])
        header = struct.pack(">4i", 2051, len(labels), 8, 8)
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(header + grey[rows].tobytes())
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, len(labels)) + labels
        )
    images = open_source(name, root="root")
    np.testing.assert_allclose(unit_pixels(images)[..., 0], grey / 255, atol=1e-6)
    assert images.labels.tolist() == LABELS and images.splits.test.tolist() == [4, 5]


def test_stl10_comes_with_its_unlabelled_part(monkeypatch):
    monkeypatch.setattr(torchvision.datasets.STL10, "_check_integrity", lambda _: True)
    folder, pixels = Path("root/stl10_binary"), patterns(LABELS, side=96)
    folder.mkdir(parents=True)
    (folder / "class_names.txt").write_text("cat\ndog\n")
    for split, rows in {"train": [0, 3], "test": [1, 4], "unlabeled": [2, 5]}.items():
        pixels[rows].transpose(0, 3, 2, 1).tofile(folder / f"{split}_X.bin")
        (folder / f"{split}_y.bin").write_bytes(bytes([1, 2]))
    images = open_source("stl10", root="root", input_shape=(96, 96, 3))
    np.testing.assert_allclose(unit_pixels(images), pixels[[0, 3, 1, 4, 2, 5]] / 255, atol=1e-6)
    assert class_names(images) == ["cat", "dog", "cat", "dog", None, None]


@pytest.mark.parametrize(("name", "key"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar_by_name(name, key, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    stock, pixels = getattr(torchvision.datasets, name.upper()), patterns([0, 1], side=32)
    folder = Path("root", stock.base_folder)
    folder.mkdir(parents=True)
    for file, _ in stock.train_list + stock.test_list:
        batch = {"data": pixels.transpose(0, 3, 1, 2).reshape(2, -1), key: [0, 1]}
        (folder / file).write_bytes(pickle.dumps(batch))
    (folder / stock.meta["filename"]).write_bytes(pickle.dumps({stock.meta["key"]: ["cat", "dog"]}))
    images = open_source(name, root="root")
    np.testing.assert_allclose(unit_pixels(images, images.splits.test), pixels / 255, atol=1e-6)
    assert class_names(images)[-2:] == ["cat", "dog"]


def test_a_failed_download_says_where_the_files_go(monkeypatch):
    def offline(_):
        raise OSError("no network")

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "download", offline)
    with pytest.raises(UserError, match="Put cifar-10-python.tar.gz in .*root"):
        open_source("cifar10", root="root")


@pytest.mark.slow
def test_the_bundled_sample():
    images = open_source(None)
    assert (len(images.splits.train), len(images.splits.test)) == (10_000, 5_000)
    assert (
        images.preprocessing.input_shape == (28, 28, 1) and class_names(images)[0] == "Ankle boot"
    )


def test_empty_and_missing_sources():
    Path("empty").mkdir()
    with pytest.raises(UserError, match="holds no images"):
        open_source("empty")
    with pytest.raises(UserError, match="does not exist"):
        open_source("absent")


@pytest.mark.parametrize(
    ("folders", "names", "splits"),
    [
        (["bus", "train"], ["bus", "train"], ["train", "train"]),
        (["invalid", "valid"], ["invalid", "valid"], ["train", "train"]),
        (["train/bus", "train/train"], ["bus", "train"], ["train", "train"]),
        (["train/train/cat", "test/test/dog"], ["cat", "dog"], ["train", "test"]),
    ],
)
def test_a_class_may_have_a_splits_name(folders, names, splits):
    source = write(f"{folders[label]}/{n}.png" for n, label in enumerate(LABELS))
    check(source, *([values[label] for label in LABELS] for values in (names, splits)))


def test_datasets_by_split_match_classes_by_name():
    write(f"{'test' if n == 5 else 'train'}/{name}/{n}.png" for n, name in enumerate(NAMES))
    parts = {
        split: torchvision.datasets.ImageFolder(f"data/{split}") for split in ("train", "test")
    }
    parts["train"].classes = np.array(parts["train"].classes)
    check(parts, NAMES, ["train"] * 5 + ["test"])


def test_a_dataset_with_masks_is_unlabelled():
    check([(pixels, np.zeros((n + 1, 4))) for n, pixels in enumerate(PIXELS)])


def test_minus_one_is_no_label_unless_it_is_one_of_two():
    check((PIXELS, [0, 0, -1, 1, 1, -1]), ["0", "0", None, "1", "1", None])
    check((PIXELS, [-1, -1, -1, 1, 1, 1]), ["-1"] * 3 + ["1"] * 3)
