"""Several labels an image, in each form that a source may hold them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from listed import manifest_of, said, touch
from support import patterns

from simclr.config.dataset import DatasetSettings
from simclr.data.auto_preprocessing import open_for_training
from simclr.data.splits import RecordedSplits
from simclr.ingest.labels import with_label_sets
from simclr.io.errors import UserError
from simclr.training.data import open_data
from simclr.training.inputs import DataSource

# Both classes, the second, neither, and not labelled.
MARKS = [[1, 1], [0, 1], [0, 0], [-1, -1]]
LISTS = [["cat", "dog"], ["dog"], [], None]


def listing(*lines):
    touch(*(f"d/{row}.png" for row in range(len(lines) - 1)))
    rows = (f"{row}.png,{line}" for row, line in enumerate(lines[1:]))
    Path("d/metadata.csv").write_text("\n".join([f"file_name,{lines[0]}", *rows]))
    return "d/metadata.csv"


def table(metadata=None, **columns):
    arrow, tables = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    tables.write_table(
        arrow.table({"image": [b"x"] * 4, **columns}, metadata=metadata), "0.parquet"
    )
    return "0.parquet"


def json_lines():
    touch(*(f"{row}.png" for row in range(4)))
    records = ({"path": f"{row}.png", "labels": names} for row, names in enumerate(LISTS))
    Path("l.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "l.jsonl"


def omitting_the_last():
    listing("cat,dog", "1,1", "0,1", "0,0")
    touch("d/3.png")
    return "d"


NAMED = {"info": {"features": {"labels": {"feature": {"names": ["cat", "dog"]}}}}}
FORMS = {
    "digits": lambda: listing("cat,dog,x,y", "1,1.0,0,0", "0,1,0,0", "0,0,0,0", ",,224,224"),
    "words": lambda: listing("cat,dog,sex", "Yes,TRUE,F", "no,y,F", "N,false,M", "#N/A,,F"),
    "crosses": lambda: listing("cat,dog,note", "x,X,a", ",✓,", "0,,b", ",,"),
    "signs": lambda: listing("cat,dog", "1,1", "-1,1", "-1,-1", ","),
    "metadata": omitting_the_last,
    "json lines": json_lines,
    "lists": lambda: table(labels=LISTS),
    "positions": lambda: table({"huggingface": json.dumps(NAMED)}, labels=[[1, 0], [1], [], None]),
    "flags": lambda: table({"huggingface": json.dumps(NAMED)}, labels=[*MARKS[:3], None]),
    "columns": lambda: table(cat=[True, False, False, None], dog=["yes", "yes", "no", None]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_sets_and_no_classes(form):
    manifest = manifest_of(FORMS[form]())
    assert not manifest.labels and "task=multilabel" in manifest.label_hint
    sets = with_label_sets(manifest).label_sets
    assert sets.classes == ["cat", "dog"] and sets.marks.tolist() == MARKS
    assert sets.strata().tolist() == [0, 1, 2, -1]


def test_cells_are_split_only_when_asked():
    manifest = manifest_of(listing("label", "dog | cat", "dog|", "|", ""))
    assert manifest.labels == ["dog | cat", "dog|", "|", ""]
    assert with_label_sets(manifest).label_sets.marks.tolist() == MARKS


def test_a_gap_among_zeros_and_ones_is_named():
    manifest = with_label_sets(manifest_of(listing("cat,dog", "1,1", "#N/A,1", "0,0")))
    assert manifest.label_sets.marks.tolist() == MARKS[:3]
    assert "1 cells have no value, and count as no" in said(manifest)


def test_an_odd_cell_is_refused_once_the_sets_are_used():
    manifest = manifest_of(listing("cat,dog", "yes,yes", "no,yes", "maybe,no"))
    with pytest.raises(UserError, match=r"column cat .* holds 'maybe'"):
        with_label_sets(manifest)


def test_pretraining_sets_aside_the_test_split_that_evaluation_makes():
    marks = np.array([[1, 0, 0]] * 10 + [[1, 1, 0]] * 5 + [[1, 0, 1]] * 5 + [[0, 0, 0]] * 5)
    settings, data = DatasetSettings(), (patterns([0] * 25, side=8), marks)

    def test_rows(recorded_splits):
        source = DataSource(settings, data, recorded_splits=recorded_splits)
        return open_data(
            source, source.manifest(), None, None, torch.device("cpu")
        ).images.splits.test

    Path("classes.txt").write_text("2\n0\n1\n")
    manifest = with_label_sets(DataSource(settings, data).manifest())
    images = open_for_training(manifest, settings.updated(classes="classes.txt"), 8, None)
    assert images.manifest.label_sets.marks.tolist() == marks[:, [2, 0, 1]].tolist()
    assert marks[images.splits.test].sum(axis=0).tolist() == [4, 1, 1]
    assert test_rows(RecordedSplits()).tolist() == images.splits.test.tolist()
    assert not len(test_rows(RecordedSplits([])))  # a run that made none goes on as it began
