"""Patients, slides and the like, under any usual name, in columns and in paths."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from listed import listing, manifest_of, touch
from support import open_source, patterns, save_image

from simclr.ingest.groups import group_noun
from simclr.io.errors import UserError

LABELS = list("aabb" * 3)
PATIENTS = [f"p{row // 2}" for row in range(12)]


def test_titles():
    ids = "PatientID,Patient ID,case_id,CASE,StudyInstanceUID,lesionid,id_subject,mouse no"
    others = "patient_age,lesion_type,age_group_id,showcase_id,person,StudyDate,image_id,lesions"
    assert all(map(group_noun, [*ids.split(","), "bcr_patient_barcode", "case_submitter_id"]))
    assert not any(map(group_noun, others.split(",")))


def test_images_that_any_column_links_are_one_group():
    patients, lesions = ["p1", "p2", "p2", "p3", "p4", "", ""], ["x", "x", "y", "y", "", "z", "z"]
    manifest = manifest_of(listing(lesion_id=lesions, Patient=patients))
    assert manifest.groups == ["p1"] * 4 + ["p4", "z", "z"]
    assert manifest.patients == patients and manifest.slides is None
    assert manifest_of("l.csv", group_column="lesion_id").groups == lesions
    assert manifest_of("l.csv", groups="none").groups is None


def test_slides_stay_the_bags_of_their_patients():
    slides = [f"s{row}" for row in range(12)]
    manifest = manifest_of(listing(group=slides, patient=PATIENTS))
    assert (manifest.groups, manifest.slides, manifest.bags) == (PATIENTS, slides, slides)
    named = manifest_of("l.csv", group_column="patient")
    assert (named.slides, named.bags) == (slides, PATIENTS)
    assert manifest_of("l.csv", infer=False).groups == slides
    numbered = manifest_of(listing(case_id=PATIENTS, slide=[1, 2] * 6))
    assert numbered.groups == PATIENTS and len(set(numbered.slides)) == 12


@pytest.mark.parametrize(
    "column",
    [
        {"lesion": [0, 1] * 6},
        {"scene": ["in", "out"] * 6},
        {"StudyID": [1] * 12},
        {"subject": ["art", "law"] * 6},
        {"study_id": [7, 8] * 6},
        {"plant_name": ["oak", "elm", "fir"] * 4},
    ],
    ids=str,
)
def test_a_column_that_describes_images_is_no_group(column):
    assert manifest_of(listing(label=LABELS, **column)).groups is None


def test_groups_in_other_kinds_of_source():
    arrow, tables = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"image": [b"x"] * 12, "label": LABELS, "CaseID": PATIENTS}
    tables.write_table(arrow.table(columns), "0.parquet")
    np.savez("0.npz", train_x=np.zeros((12, 4, 4)), train_case_ids=PATIENTS)
    with tarfile.open("0.tar", "w") as archive:
        for row, patient in enumerate(PATIENTS):
            for part, content in {"png": "", "json": json.dumps({"case_id": patient})}.items():
                member = tarfile.TarInfo(f"{row}.{part}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content.encode()))
    for source in ("0.parquet", "0.npz", "0.tar"):
        assert manifest_of(source).groups == PATIENTS
        assert manifest_of(source, infer=False).groups is None


def test_dicom_files_are_grouped_by_their_patient():
    pydicom = pytest.importorskip("pydicom")
    Path("d").mkdir()
    for row, patient in enumerate(PATIENTS[:4]):
        header = pydicom.Dataset()
        header.PatientID, header.preamble = patient, bytes(128)
        header.save_as(f"d/{row}.dcm", implicit_vr=True, little_endian=True)
    assert manifest_of("d").groups == PATIENTS[:4]


def test_a_given_split_loses_the_images_that_share_an_inferred_group():
    splits = ["train"] * 7 + ["test"] * 5
    listing(label=LABELS, split=splits, lesion_id=PATIENTS)
    for row, image in enumerate(patterns([0] * 12, side=8)):
        save_image(f"{row}.png", image)
    parts = open_source("l.csv").splits.named()
    assert {name: rows.tolist() for name, rows in parts.items()} == {
        "train": list(range(7)),
        "test": [8, 9, 10, 11],
    }
    with pytest.raises(UserError, match="lesion_id.*dataset.groups=none"):
        manifest_of(listing(split=["train", "test"] * 6, lesion_id=PATIENTS))


def groups_of(folders, **dataset):
    touch(*(f"d/{folder}/{row}.png" for folder in folders.split() for row in range(2)))
    groups = manifest_of("d", **dataset).groups
    return groups and " ".join(groups[::2])


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("a/p1 a/p2 b/p2 b/p3", "p1 p2 p2 p3"),
        ("a/p1/left a/p1/right a/p2/left b/p3/left b/p4/left", "p1 p1 p2 p3 p4"),
        ("test/a/p5 train/a/p1 train/a/p2 train/b/p3 train/b/p4", "p5 p1 p2 p3 p4"),
        ("a/2023 a/2024 b/2023 b/2024", None),
        ("a/images b/images", None),
        ("a/batch1 a/batch2 a/batch3 b/batch1 b/batch2", None),
        ("fish/cod fish/eel tree/elm tree/fir tree/oak", None),
        ("a/day a/dusk a/night b/day b/dusk b/night", None),
        ("a/oak/p1 a/oak/p2 a/elm/p3 b/cod/p4 b/eel/p5", "p3 p1 p2 p4 p5"),
        ("p1/a p1/b p2/a p3/b", "p1 p1 p2 p3"),
        ("test/case3/study1 train/case1/study1 train/case2/study2", "case3 case1 case2"),
        ("test/a/oak test/b/cod train/a/oak train/a/elm train/b/cod train/b/eel", None),
    ],
)
def test_folders_inside_classes(folders, expected):
    assert groups_of(folders) == expected
    assert groups_of(folders, infer=False) is None


def test_people_in_every_class_are_groups():
    found = groups_of("a/ann a/bob a/cy a/di a/ed b/ann b/bob b/cy b/di b/ed")
    assert found == "ann bob cy di ed ann bob cy di ed"
    assert groups_of("", groups="none") is None


def test_classes_inside_numbered_folders():
    with pytest.raises(UserError, match="dataset.layout=groups"):
        groups_of("17/0 17/1 23/0 31/1")
    assert groups_of("", layout="groups") == "17 17 23 31"
    assert manifest_of("d", layout="groups").labels[::2] == list("0101")
    assert manifest_of("d", layout="classes").labels[::2] == ["17", "17", "23", "31"]


def test_patients_in_file_names():
    touch(*(f"d/{LABELS[row]}/Patient_{row // 2}_{row:02}.png" for row in range(12)))
    manifest = manifest_of("d")
    assert manifest.groups == [name[2:11].lower() for name in manifest.names]


def test_a_second_source_may_name_only_the_slides():
    Path(listing(slide=["s2", "s99"])).rename("u.csv")
    listing(patient=PATIENTS, slide=[f"s{row}" for row in range(12)])
    assert manifest_of("l.csv", unlabeled="u.csv").groups[12:] == ["p1", "s99"]
