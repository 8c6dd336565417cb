"""Positions, groups from folders, and a second source of unlabelled images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from listed import manifest_of, touch
from support import open_source, patterns, save_image

from simclr.config.dataset import DatasetSettings
from simclr.data.auto_preprocessing import open_for_training
from simclr.ingest.dispatch import open_manifest
from simclr.ingest.merging import WithUnlabeled
from simclr.io.errors import UserError
from simclr.training.data import open_data
from simclr.training.inputs import DataSource


def write_tiles(root, slides=4, tiles=2, classes=("normal", "tumour"), seed=0):
    names = [f"{c}/s{s}/{t}.png" for c in classes for s in range(slides) for t in range(tiles)]
    for name, image in zip(names, patterns([0] * len(names), seed, side=8), strict=True):
        save_image(Path(root, name), image)
    return names


def named(images):
    return {split: images.names(rows) for split, rows in images.splits.named().items()}


def for_pretraining(source, **dataset):
    source = DataSource(DatasetSettings(source=source, num_workers=0, **dataset))
    return open_data(source, source.manifest(), None, None, torch.device("cpu"))


def test_positions_are_read_where_x_and_y_are_numbers():
    touch("a.png", "b.png", "c.png")
    Path("l.csv").write_text("path;label;X;Y\na.png;p;0;224\nb.png;q;1,5;12 544\nc.png;q;7;\n")
    np.testing.assert_equal(manifest_of("l.csv").positions, [[0, 224], [1.5, 12544], [np.nan] * 2])
    Path("l.csv").write_text("path,label,x,y\na.png,p,left,1\nb.png,q,right,2\n")
    manifest = manifest_of("l.csv")
    assert manifest.positions is None and manifest.labels == ["p", "q"]
    Path("l.csv").write_text("path,x,y,z\na.png,1,0,0\nb.png,0,1,0\nc.png,0,0,1\n")
    assert manifest_of("l.csv").labels == ["x", "y", "z"]


def test_folders_are_groups_that_no_split_divides():
    names = write_tiles("d")
    images = open_source("d", groups="folder")
    assert not any(note.is_warning for note in images.notes)
    assert images.manifest.groups == [name.rpartition("/")[0] for name in names]
    train, test = ({name[:-6] for name in part} for part in named(images).values())
    assert len(test) == 2 and not train & test
    assert set(manifest_of("d/normal/s1", groups="folder").groups) == {"s1"}
    with pytest.raises(UserError, match="needs image files"):
        open_source(patterns([0] * 4), groups="folder")


@pytest.mark.parametrize("groups", ["none", "folder"])
def test_a_folder_that_also_holds_the_labelled_images_adds_only_the_new(groups):
    write_tiles("all/labelled")
    new = write_tiles("all/pool", slides=1, seed=1)
    alone = for_pretraining("all/labelled", groups=groups)
    both = for_pretraining("all/labelled", groups=groups, unlabeled="all")
    splits = named(both.images)
    assert splits.pop("unlabeled") == [f"all/pool/{name}" for name in new]
    assert splits == named(alone.images)
    assert both.valid.tolist() == alone.valid.tolist()
    assert both.train.tolist() == [*alone.train, *both.images.splits.unlabeled]
    assert (both.images.labels[both.images.splits.unlabeled] == -1).all()
    added = both.images.pixels(both.images.splits.unlabeled).values
    np.testing.assert_equal(added.numpy(), patterns([0] * 4, 1, side=8))


@pytest.mark.parametrize("is_copy", [False, True])
def test_unlabelled_tiles_of_held_out_slides_are_not_trained_on(is_copy):
    """They are known by their folder, or, in a copy of the data, by the labelled tile with them."""
    names = write_tiles("tiles")
    rows = (f"tiles/{n},{n[:6]},slide {n[:-6]}" for n in names if n.endswith("0.png"))
    Path("l.csv").write_text("\n".join(["path,label,slide", *rows]))
    second = {"unlabeled": "tiles"}
    if is_copy:
        shutil.copytree("tiles", "copy")
        Path("u.csv").write_text("\n".join(["path,group", *(f"copy/{n},{n[:-6]}" for n in names)]))
        second = {"unlabeled": "u.csv"}
    data = for_pretraining("l.csv", **second)
    slides = [name.split("/")[-3:-1] for name in data.images.names(data.train)]
    own = slides[: len(slides) // 2]
    assert len(own) == 4 and slides == own + own


def test_a_second_source_keeps_its_own_test_split_out():
    write_tiles("d")
    for seed, folder in enumerate(["train", "test", "val", "more"], 1):
        save_image(f"u/{folder}/a.png", patterns([0], seed, side=8)[0])
    added = named(open_source("d", unlabeled="u"))["unlabeled"]
    assert [name.split("/")[-2] for name in added] == ["more", "train"]
    with pytest.raises(UserError, match=r"dataset\.unlabeled: .*gone does not exist"):
        manifest_of("d", unlabeled="gone")


def test_a_second_list_needs_neither_the_columns_nor_the_root_of_the_first():
    touch("images/a.png", "images/b.png", "images/old/c.png", "more/c.png")
    Path("l.csv").write_text("path,kind,case\na.png,p,1\nb.png,q,2\n")
    Path("more/u.txt").write_text("c.png\n")
    first = {"root": "images", "label_column": "kind", "group_column": "case"}
    manifest = manifest_of("l.csv", unlabeled="more/u.txt", **first)
    assert manifest.labels == ["p", "q", ""] and manifest.names[2].endswith("u.txt/c.png")
    assert manifest.reader[2] == b""


def test_unlabelled_images_may_be_an_array():
    images = patterns([0] * 12, side=8)
    settings = DatasetSettings(source="<python>", unlabeled="<python>")
    manifest = open_manifest(settings, WithUnlabeled((images[:8], [0, 1] * 4), images[6:]))
    splits = named(open_for_training(manifest, settings, 8, None))
    assert splits["unlabeled"] == [f"unlabeled/{row}" for row in range(2, 6)]
