"""Groups that only names and pixels show, and class folders in several spellings."""

import csv
import hashlib
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from listed import manifest_of, touch
from PIL import Image
from support import TINY, open_source, save_image

import feature_eval
import simclr
from simclr.config.dataset import DatasetSettings
from simclr.data.image_set import open_images
from simclr.data.splits import RecordedSplits
from simclr.ingest.dispatch import open_manifest
from simclr.io.errors import UserError
from simclr.io.run_folder import RunFolder
from simclr.preprocessing import Preprocessing


def write(name_of, subjects=range(16), views=range(6), are_alike=True):
    """Writes noisy views of subjects in two classes, and returns the subject of each name."""
    subject_of = {}
    for subject in subjects:
        for view in views:
            noise = np.random.default_rng((1, subject, view))
            look = np.random.default_rng((2, subject)) if are_alike else noise
            coarse = Image.fromarray(look.integers(0, 256, (4, 4, 3), np.uint8))
            pixels = np.array(coarse.resize((16, 16))) + noise.normal(0, 25, (16, 16, 3))
            name = name_of("ab"[subject % 2], subject, view)
            save_image(f"d/{name}", pixels.clip(0, 255).astype(np.uint8))
            subject_of[name] = subject
    return subject_of


def partition(group_of):
    members = defaultdict(set)
    for name, group in group_of.items():
        members[group or name].add(name)
    return set(map(frozenset, members.values()))


def groups_in(images):
    return partition(dict(zip(images.manifest.names, images.manifest.groups, strict=True)))


def true_groups(subject_of):
    return partition({name: f"#{subject}" for name, subject in subject_of.items()})


def hashed(*parts):
    return hashlib.sha1(repr(parts).encode()).hexdigest()


NAMES = {
    "slices": lambda c, s, v: f"{c}/scan_{s:03}_t1_{v}.png",
    "series": lambda c, s, v: f"{c}/s{s}r{v // 3}i{v % 3}.png",
    "restarting": lambda c, s, v: f"{c}/{s // 2}_{v}.png",
    "hashes": lambda c, s, v: f"{c}/{'my-' * (s % 3)}photo{s}_png.x.{hashed(s, v)}.png",
    "suffixes": lambda c, s, v: f"{c}/{s}{['', '_flip', '_a_1', '_a_2', ' (1)', '-b'][v]}.png",
    "prefixes": lambda c, s, v: f"{c}/{'uvwxyz'[v]}_photo{s}.png",
    "words": lambda c, s, v: f"{c}/{chr(97 + s) * 3}_{v}.png",
    "both classes": lambda c, s, v: f"{'ab'[v % 2]}/{s}_{v}.png",
    "counters": lambda c, s, v: f"{c}/frame{6 * s + v}.png",
}


@pytest.mark.parametrize("form", NAMES)
@pytest.mark.slow
def test_related_images_are_one_group_in_one_split(form):
    subject_of = write(NAMES[form])
    images = open_source("d")
    assert groups_in(images) == true_groups(subject_of)
    train, test = ({subject_of[x] for x in images.names(y)} for y in images.splits.named().values())
    assert test and not train & test


@pytest.mark.parametrize("form", ["slices", "restarting", "counters"])
def test_names_alone_make_no_group(form):
    write(NAMES[form], are_alike=False)
    assert open_source("d").manifest.groups is None


def test_groups_are_the_same_for_any_encoder_and_can_be_turned_off():
    subject_of = write(NAMES["counters"])
    settings = DatasetSettings(source="d", cache=False)
    cropped = Preprocessing((8, 8, 1), (0.0,), (1.0,), center_crop=0.5)
    images = open_images(open_manifest(settings), cropped, settings)
    assert groups_in(images) == true_groups(subject_of)
    assert open_source("d", groups="none").manifest.groups is None
    assert open_source("d", infer=False).manifest.groups is None


def test_a_class_is_never_one_group():
    write(lambda c, s, v: f"{c}/clip{s}_{v}.png", range(2), range(30))
    images = open_source("d")
    assert np.bincount(images.labels[images.splits.test]).tolist() == [6, 6]


@pytest.mark.parametrize("form", ["slices", "restarting", "counters"])
def test_a_test_split_that_shares_its_subjects_is_refused(form):
    write(lambda c, s, v: f"{'test' if v == 2 else 'train'}/{NAMES[form](c, s, v)}")
    with pytest.raises(UserError, match="share a group.*dataset.groups=none"):
        open_source("d")


def test_the_few_test_images_of_a_training_subject_are_left_out():
    write(lambda c, s, v: f"{'test' if s > 11 or s == v == 0 else 'train'}/{c}/{s}_{v}.png")
    images = open_source("d")
    assert len(images.splits.test) == 24 and "test/a/0_0.png" not in images.names(
        images.splits.test
    )


@pytest.mark.parametrize("form", ["slices", "restarting", "counters"])
def test_a_test_split_whose_numbering_restarts_is_kept(form):
    subject_of = write(
        lambda c, s, v: f"{'train' if s < 16 else 'test'}/{NAMES[form](c, s % 16, v)}", range(24)
    )
    images = open_source("d")
    assert len(images.splits.test) == 48
    assert true_groups({x: s for x, s in subject_of.items() if s < 16}) <= groups_in(images)


def test_test_labels_do_not_change_the_groups():
    subject_of, found = write(NAMES["slices"]), []
    for labels in ("ab", "ba", "aa"):
        with open("l.csv", "w", newline="") as file:
            rows = [
                (f"d/{name}", *((name[0], "train") if s < 12 else (labels[row % 2], "test")))
                for row, (name, s) in enumerate(subject_of.items())
            ]
            csv.writer(file).writerows([("path", "label", "split"), *rows])
        found.append(open_source("l.csv").manifest.groups)
    assert found[0] == found[1] == found[2] and len(set(found[0])) == 16


@pytest.mark.parametrize("began_with", ["auto", "none"])
def test_a_resume_that_reads_its_source_again_keeps_its_groups(began_with):
    write(NAMES["slices"])
    first, settings = open_source("d", groups=began_with), DatasetSettings(source="d")
    test = first.names(first.splits.test)
    recorded = RecordedSplits(test, recorded_copies=first.names_of_copies())
    again = open_images(open_manifest(settings), first.preprocessing, settings, recorded)
    assert again.resolved_manifest().groups == first.manifest.groups
    assert again.names(again.splits.test) == test


def test_patient_folders_without_digits_are_groups():
    people = ["a/ann", "a/bob", "a/cy", "b/di", "b/ed", "b/flo"]
    touch(*(f"d/{folder}/{row}.png" for folder in people for row in range(2)))
    assert manifest_of("d").groups[::2] == [folder[2:] for folder in people]
    shutil.rmtree("d")
    touch(*(f"d/{folder[2:]}/{label}/0.png" for folder in people for label in ("ill", "well")))
    with pytest.raises(UserError, match="dataset.layout=groups"):
        manifest_of("d")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Leaf Rust", "leaf_rust"),
        ("leaf-rust", "LeafRust"),
        ("caf\u00e9", "CAFE\u0301"),
        ("grade 1", "grade_\uff11"),
        ("1-10", "1_10"),
    ],
)
def test_a_class_takes_the_spelling_of_the_training_split(train, test):
    touch(f"d/train/{train}/0.png", f"d/test/{test}/1.png", "d/train/x/2.png", "d/test/x/3.png")
    assert manifest_of("d").labels == [train, "x"] * 2


def test_spellings_side_by_side_are_refused():
    touch(*(f"d/{name}/0.png" for name in ("-1", "1", "1-10", "110", "A-", "A+", "B", "oak leaf")))
    assert len(set(manifest_of("d").labels)) == 8
    touch("d/oak_leaf/0.png")
    with pytest.raises(UserError, match="'oak leaf'.*'oak_leaf'.*dataset.classes"):
        manifest_of("d")
    Path("classes.txt").write_text("oak leaf\noak_leaf")
    assert len(set(manifest_of("d", classes="classes.txt").labels)) == 9


def test_small_numbered_groups_need_no_likeness():
    subject_of = write(lambda c, s, v: f"a/{s}_{'lr'[v]}.png", range(200), range(2), False)
    assert groups_in(open_source("d")) == true_groups(subject_of)


def test_named_patients_need_no_likeness_and_may_restart_in_the_test_split():
    subject_of = write(
        lambda c, s, v: f"{'train' if s < 8 else 'test'}/{c}/person{s % 8}_{v}.png",
        are_alike=False,
    )
    images = open_source("d")
    assert groups_in(images) == true_groups(subject_of)
    assert any(note.is_warning and "person0" in note.text for note in images.notes)


def test_the_anonymised_studies_in_a_patients_folder_are_one_group():
    pydicom = pytest.importorskip("pydicom")
    for row in range(16):
        header = pydicom.Dataset()
        header.PatientID, header.StudyInstanceUID = "", f"1.2.{row // 2}"
        header.preamble, path = bytes(128), Path(f"d/{'ab'[row // 8]}/p{row // 4}/{row}.dcm")
        path.parent.mkdir(parents=True, exist_ok=True)
        header.save_as(path, implicit_vr=True, little_endian=True)
    assert manifest_of("d").groups == [f"p{row // 4}" for row in range(16)]
    assert manifest_of("d/a/p0").groups == ["1.2.0", "1.2.0", "1.2.1", "1.2.1"]


def test_a_run_lists_its_groups_and_a_probe_agrees():
    subject_of = write(NAMES["slices"])
    run = simclr.pretrain({"max_steps": 1, "monitor.enabled": False, **TINY}, data="d", out="run")
    with open("run/dataset.csv", newline="") as file:
        rows = {row["name_in_source"]: row for row in csv.DictReader(file)}
    assert partition({name: row["group"] for name, row in rows.items()}) == true_groups(subject_of)
    valid = RunFolder(Path("run")).recorded("validation")
    assert len(valid) == 6 * len({subject_of[name] for name in valid}) > 0
    paths = feature_eval.extract_features(run, "d", out="features")["test"]["paths"]
    assert set(paths) == {name for name, row in rows.items() if row["split"] == "test"}
