"""Tables in memory and workbooks are read as the same table in a CSV file is."""

import datetime
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from data.listed import listing, manifest_of, touch
from PIL import Image
from support import class_names, open_source, patterns, save_image, unit_pixels

from feature_eval.train.feeds import takes_tensors
from simclr.config.dataset import DatasetSettings
from simclr.ingest import WithUnlabeled, list_images, refuse_label_sets, with_label_sets
from simclr.ingest.dataset_csv import write_dataset_csv
from simclr.ingest.dispatch import open_manifest
from simclr.io.errors import UserError

PATHS = [f"im/{row}.png" for row in range(6)]
LABELS = ["cat", "dog", "none", "dog", "cat", "cat"]
ORDER = [4, 1, 5, 2, 0]
PIXELS = patterns(range(6))


@pytest.fixture(autouse=True)
def _images(_in_an_empty_folder):
    for path, pixels in zip(PATHS, PIXELS, strict=True):
        save_image(path, pixels)


def read(data, **dataset):
    return open_manifest(DatasetSettings(**dataset), data)


def pairs(manifest):
    return list(zip(manifest.names, manifest.labels, strict=True))


def shuffled(**columns):
    return pd.DataFrame({"path": PATHS, "label": LABELS} | columns).iloc[ORDER]


FORMS = {
    "table": lambda df: df,
    "one index for all": lambda df: df.set_axis(["a"] * len(df)),
    "paths as the index": lambda df: df.set_index("path"),
    "categories": lambda df: df.astype("category"),
    "other titles": lambda df: df.set_axis(["File name", "Class"], axis=1),
    "no titles": lambda df: df.set_axis([0, 1], axis=1),
    "columns": lambda df: (df.path, df.label),
    "arrays": lambda df: (df.path.to_numpy(), df.label.to_numpy()),
    "Path objects": lambda df: (df.path.map(Path), list(df.label)),
    "other labels": lambda df: (df.assign(label="x"), df.label),
    "a table of labels": lambda df: (df[["path"]], df[["label"]]),
    "one-hot labels": lambda df: (df.path, pd.get_dummies(df.label)),
    "pyarrow": lambda df: pytest.importorskip("pyarrow").Table.from_pandas(df),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_shuffled_table_is_read_by_position(form):
    data = FORMS[form](shuffled())
    assert pairs(read(data)) == [(PATHS[row], LABELS[row]) for row in ORDER]
    assert list_images(data).names == [PATHS[row] for row in ORDER]


@pytest.mark.parametrize("kind", ["Int64", "float64", "category", "string"])
def test_missing_labels(kind):
    df = shuffled(label=pd.array([1, None, 0, 1, 0, 1], "Int64").astype(kind))
    for data in (df, (df.path, df.label), (PIXELS[ORDER], df.label)):
        assert read(data).labels == ["0", "", "1", "0", "1"]


def test_splits_groups_targets_and_unlabelled_images():
    df = pd.DataFrame({"file": PATHS, "target": np.arange(6) / 4, "patient": list("aabbcd")})
    splits = {"train": df[:4], "test": (df.file[4:5], df.target[4:5])}
    manifest = read(WithUnlabeled(splits, df.file[5:]), unlabeled="<python>")
    assert manifest.splits == ["train"] * 4 + ["test", "unlabeled"]
    assert manifest.groups[:4] == list("aabb")
    np.testing.assert_array_equal(manifest.targets, [0, 0.25, 0.5, 0.75, 1, np.nan])


@pytest.mark.parametrize("kind", [Image.fromarray, np.array])
def test_a_column_of_images(kind):
    df = shuffled(picture=pd.Series([kind(pixels) for pixels in PIXELS]))
    for data in (df, (df.picture, df.label), {"train": df[:3], "val": df[3:]}):
        images = open_source(data)
        np.testing.assert_allclose(unit_pixels(images), PIXELS[ORDER] / 255, atol=1e-6)
        assert class_names(images) == [LABELS[row] for row in ORDER]


def test_each_row_of_a_table_is_predicted():
    paths = [None, PATHS[1], "gone.png", PATHS[1], None, PATHS[0]]
    df = pd.DataFrame({"path": paths, "label": LABELS, "split": "unheard of"})
    assert list_images(df).names == list_images(df.path).names == [x or "" for x in paths]


def test_an_own_model_takes_tables_as_images_and_arrays_unchanged():
    df = shuffled(x=pd.Series(list(PIXELS)))
    assert not any(map(takes_tensors, (df, (df.path, df.label), {"train": df}, None)))
    assert takes_tensors((df.x, df.label)) and takes_tensors((torch.zeros(5, 2), df.label))


def test_a_row_for_each_label():
    rows = {"path": [PATHS[n] for n in (0, 1, 0, 0)], "label": ["rust", "dent", "dent", "rust"]}
    for manifest in (manifest_of(listing(**rows)), read(pd.DataFrame(rows))):
        assert with_label_sets(manifest).label_sets.cells() == ["dent|rust", "dent"]
        with pytest.raises(UserError, match="lines 2 and 4 disagree.*task=multilabel"):
            refuse_label_sets(manifest, DatasetSettings(infer=False))
    with pytest.raises(UserError, match="lines 2 and 3 disagree"):
        manifest_of(listing(path=PATHS[:1] * 2, label=[0.5, 0.7]))


def workbook(path="l.xlsx", change=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(path)
    return path


ROWS = [("path", "label"), *zip(PATHS, LABELS, strict=True)]


def test_a_workbook_as_people_lay_it_out():
    rows = [["Survey, spring"], [], *([None, *row] for row in ROWS), [], [None, "Total", "=1+5"]]
    rows.insert(5, [])
    source = workbook(notes=[["cat", 3], ["dog", 2]], labels=rows, empty=[])
    assert pairs(manifest_of(source)) == ROWS[1:]


def test_numbers_dates_and_merged_cells():
    def change(book):
        book.active.merge_cells("C2:C3")
        for cell in book.active["A"]:
            cell.number_format = "000"

    touch("007.png", "008.png", "009.png")
    day = datetime.datetime(2024, 3, 1)
    rows = [["id", "label", "patient"], [7, 1.0, day], [8, 2], [9, None, 10**15]]
    manifest = manifest_of(workbook(change=change, a=rows))
    assert pairs(manifest) == [("007.png", "1"), ("008.png", "2"), ("009.png", "")]
    assert manifest.groups == ["2024-03-01", "2024-03-01", str(10**15)]


def test_several_sheets():
    manifest = manifest_of(workbook(Train=ROWS[:5], Test=ROWS[:1] + ROWS[5:]))
    assert pairs(manifest) == ROWS[1:] and manifest.splits == ["train"] * 4 + ["test"] * 2
    with pytest.raises(UserError, match="the sheets old and new"):
        manifest_of(workbook(old=ROWS[:3], new=ROWS))
    source = workbook(
        change=lambda x: setattr(x["old"], "sheet_state", "hidden"), new=ROWS, old=ROWS
    )
    assert pairs(manifest_of(source)) == ROWS[1:]


def test_formulas_count_by_their_saved_results():
    source = workbook(a=[ROWS[0], [PATHS[0], "=1+1"], [PATHS[1], 3]])
    with pytest.raises(UserError, match="formulas without results"):
        manifest_of(source)
    with zipfile.ZipFile(source) as old, zipfile.ZipFile("saved.xlsx", "w") as new:
        for name in old.namelist():
            content = old.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            new.writestr(name, content.replace(b"<v></v>", b"<v>2</v>"))
    assert manifest_of("saved.xlsx").labels == ["2", "3"]


def test_workbooks_as_metadata_classes_and_dataset_csv():
    workbook("im/metadata.xlsx", a=[ROWS[0], *((Path(x).name, y) for x, y in ROWS[1:])])
    Path("im/~$metadata.xlsx").write_text("Excel's lock")
    images = open_source("im", classes=workbook(a=[["none"], ["dog"], [], ["cat"]]))
    assert images.classes == ["none", "dog", "cat"] and class_names(images) == LABELS
    write_dataset_csv(images.resolved_manifest(), Path("dataset.csv"))
    pd.read_csv("dataset.csv").to_excel("dataset.xlsx", index=False)
    for source in ("dataset.xlsx", pd.read_csv("dataset.csv")):
        again = open_source(source)
        assert again.classes == images.classes and pairs(again.manifest) == pairs(images.manifest)
    Path("l.xlsx").write_text("no workbook")
    with pytest.raises(UserError, match="Save it as .xlsx"):
        manifest_of("l.xlsx")


def test_a_patient_column_that_is_added_to_dataset_csv_gives_the_groups():
    write_dataset_csv(read(shuffled()), Path("dataset.csv"))
    table = pd.read_csv("dataset.csv").assign(patient=list("aabbc"))
    table.to_csv("edited.csv", index=False)
    assert manifest_of("edited.csv").groups == list("aabbc")
    with pytest.raises(UserError, match="Set dataset.group_column"):
        read(table.assign(lesion_id=list("vwxyz")))
