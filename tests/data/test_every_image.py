"""No image is lost to its name, none of our own output is taken for one, and none is altered."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from data.listed import listing, manifest_of, touch
from PIL import Image
from support import class_names, open_source, patterns, save_image, unit_pixels, write_classes
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision import datasets, transforms

from feature_eval.core.settings import FitSettings, LinearSettings
from simclr.config.dataset import DatasetSettings
from simclr.config.layers import from_arguments, from_data, load_settings
from simclr.ingest import list_images
from simclr.ingest.dispatch import resume_manifest
from simclr.ingest.saved_manifest import save_manifest
from simclr.io.errors import UserError
from simclr.io.files import OUTPUT_MARKER

PIXELS = patterns(range(8))
ODD = ["a/1.2.840.1", "a/1.2.840.2", "a/IM0001", "b/photo.jpg_large", "b/x.IMA", "b/y.jpg"]
KINDS = pytest.mark.parametrize("kind", [None, "zip", "tar", "gztar"])


def packed(kind):
    return shutil.make_archive("packed", kind, "d") if kind else "d"


def write_jpegs(names):
    for name, pixels in zip(names, PIXELS, strict=False):
        save_image(f"d/{name}", pixels, format="JPEG")


@KINDS
def test_images_are_recognised_by_their_content(kind):
    write_jpegs([*ODD, "b/y.jpg.bak", "b/raw.dng"])
    Path("d/a/README").write_text("no image")
    manifest = manifest_of(packed(kind))
    assert sorted(zip(manifest.names, manifest.labels, strict=True)) == [(x, x[0]) for x in ODD]
    assert manifest.reader[0] == Path("d", manifest.names[0]).read_bytes()
    assert manifest_of(packed(kind), suffixes=[".jpg"]).names == ODD[-1:]


def test_lists_find_images_without_a_suffix():
    write_jpegs(ODD)
    for paths in (ODD, [Path(x).name for x in ODD], [f"C:/scans/{x}" for x in ODD]):
        assert manifest_of(listing(path=paths, label=list("aaabbb")), root="d").names == ODD
    assert len(manifest_of("d/a/IM0001")) == len(manifest_of("d/a/1.2.840.1")) == 1


def test_an_earlier_run_resumes_without_the_files_that_it_passed_over():
    write_jpegs(ODD)
    settings, run = DatasetSettings(source="d"), Path("run")
    save_manifest(manifest_of("d"), settings, run)
    touch("d/notes.txt")  # so the source is read again
    assert resume_manifest(run, settings).names == ODD
    record = json.loads((run / "dataset.json").read_text())
    del record["rules"]
    (run / "dataset.json").write_text(json.dumps(record))
    assert resume_manifest(run, settings).names == ODD[-1:]


@KINDS
def test_our_own_output_is_no_data(kind):
    own = ["cat/confusion.png", "cat/views.png", "dog/1.png"]
    ours = ["why/cat/1.png.png", "picks.png", "runs/a/views.png", "old/confusion.png"]
    signs = [f"why/{OUTPUT_MARKER}", f".picks.png{OUTPUT_MARKER}", "runs/a/environment.json"]
    touch(*(f"d/{name}" for name in (*own, *ours, OUTPUT_MARKER)), *(f"d/{x}" for x in signs))
    for name in ("runs/a/environment.json", "old/results.json"):
        Path("d", name).write_text("{}")
    source = packed(kind)
    assert sorted(manifest_of(source).names) == sorted(list_images(source).names) == own
    assert manifest_of("d/why").names == ["cat/1.png.png"]


@KINDS
def test_prediction_applies_no_rule_about_folders_masks_or_copies(kind):
    names = ["control/1.png", "control/1.mask.png", "masks/1.png", "stray.png", "test/1.png"]
    for name in names:
        save_image(f"d/{name}", PIXELS[0] * 0)
    Path("d/metadata.csv").write_text("path,split\nstray.png,unheard of\n")
    for with_places in (False, True):
        assert sorted(list_images(packed(kind), with_places=with_places).names) == sorted(names)


@KINDS
def test_prediction_lists_what_it_cannot_read_as_unreadable(kind):
    for name in ("a.nef", "b.btf", "c.mov"):
        save_image(f"d/{name}", PIXELS[0], format="TIFF")
    manifest = list_images(packed(kind))
    assert manifest.names == ["a.nef", "b.btf"] and manifest.reader[1].startswith(b"II")
    with pytest.raises(OSError, match="its type cannot be read"):
        manifest.reader[0]


def test_prediction_keeps_groups_and_positions():
    touch(*(f"d/{label}/p{n}/{tile}.png" for n, label in enumerate("aabb") for tile in "xy"))
    assert list_images("d", with_places=True).groups == manifest_of("d").groups is not None
    manifest = list_images(listing(slide=["s1", "s2"], x=[0, 8], y=[4, 4]), with_places=True)
    assert manifest.bags == ["s1", "s2"] and manifest.positions.tolist() == [[0, 4], [8, 4]]


def test_python_objects_are_listed_by_position():
    path = str(save_image("a.png", PIXELS[0]))
    content = Path(path).read_bytes()
    with Path(path).open("rb") as file:
        for one in (file, io.BytesIO(content), content):
            assert [*map(list_images(one).reader.__getitem__, [0])] == [content]
    assert list_images((path, path)).names == list_images(iter([path, path])).names == [path] * 2
    assert list_images([Image.open(path), Path(path)]).names == ["0", path]
    assert len(list_images((PIXELS, range(8)))) == len(list_images({"new": PIXELS})) == 8


NORMALISE = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.45] * 3, [0.2] * 3)])


class Own(Dataset):
    def __init__(self, get, steps=None):
        self.get, self.steps = get, steps

    def __len__(self):
        return len(PIXELS)

    def __getitem__(self, row):
        return self.get(self, PIXELS[row]), row % 2


def test_datasets_are_read_without_their_transforms():
    steps = transforms.Compose([transforms.RandomCrop(8), NORMALISE])
    folder = datasets.ImageFolder(write_classes("d", 2), steps)
    files = open_source("d")
    for data in (folder, Subset(folder, range(6)), {"train": ConcatDataset([folder])}):
        np.testing.assert_array_equal(unit_pixels(open_source(data)), unit_pixels(files))
    assert class_names(open_source(folder)) == class_names(files) and folder.transform is steps
    assert np.array_equal(list_images(folder).reader[0], Image.open(folder.samples[0][0]))
    own = Own(lambda self, pixels: self.steps(pixels), NORMALISE)
    np.testing.assert_allclose(unit_pixels(open_source(own)), PIXELS / 255, atol=1e-6)


def test_what_cannot_be_undone_is_refused():
    tensors = torch.stack(list(map(NORMALISE, PIXELS)))
    standard = np.stack([(x - x.mean()) / x.std() for x in PIXELS[..., 0]])
    np.save("a.npy", PIXELS / 127.5 - 1)
    inline = Own(lambda _, pixels: NORMALISE(pixels))
    for data in (tensors, TensorDataset(tensors), inline, tensors[:, 0], standard, "a.npy"):
        with pytest.raises(UserError, match="normalised"):
            open_source(data)
    open_source(tensors, float_range=(-2.25, 2.75))
    open_source(np.random.default_rng(0).normal(-12, 3, (8, 16, 16, 3)))  # radar, in decibels
    with pytest.raises(UserError, match="at random"):
        open_source(Own(lambda _, pixels: torch.rand(3, 8, 8)))
    with pytest.raises(UserError, match="without its transforms"):
        open_source(Own(lambda self, pixels: self.steps(pixels).float(), NORMALISE))


def test_none_is_a_name_wherever_it_cannot_mean_null():
    def load(schema, *words):
        return load_settings(schema, [from_arguments(words)])

    found = load(LinearSettings, "target_class=none", "target_recall=0.9", "head=None")
    assert (found.target_class, found.head) == ("none", None)
    assert load(LinearSettings, "target_class=none").target_class is None
    found = load(FitSettings, "public=None", "candidates=none")
    assert (found.public, found.candidates) == ("none", [])
    assert load_settings(FitSettings, [from_data("none")[0]]).dataset.source == "none"
    assert class_names(open_source(write_classes("d", 1, classes=["None", "some"])))[0] == "None"
    assert manifest_of(listing(label=["none", "1", "2"])).labels == ["none", "1", "2"]
