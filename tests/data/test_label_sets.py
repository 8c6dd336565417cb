"""Several labels an image, in each form that a source may hold them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from listed import catalog_of, touch
from support import patterns

from simclr._config.dataset import DatasetSettings
from simclr._data.auto_preprocessing import open_for_training
from simclr._data.sources.labels import with_label_sets
from simclr._data.splits import Past
from simclr._errors import UserError
from simclr._inputs import DataSource
from simclr._pretraining.data import open_data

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
    catalog = catalog_of(FORMS[form]())
    assert not catalog.labels and "task=multilabel" in catalog.label_hint
    sets = with_label_sets(catalog).label_sets
    assert sets.classes == ["cat", "dog"] and sets.marks.tolist() == MARKS
    assert sets.strata().tolist() == [0, 1, 2, -1]


def test_cells_are_split_only_when_asked():
    catalog = catalog_of(listing("label", "dog | cat", "dog|", "|", ""))
    assert catalog.labels == ["dog | cat", "dog|", "|", ""]
    assert with_label_sets(catalog).label_sets.marks.tolist() == MARKS


def test_a_gap_among_zeros_and_ones_is_named(capsys):
    catalog = with_label_sets(catalog_of(listing("cat,dog", "1,1", "#N/A,1", "0,0")))
    assert catalog.label_sets.marks.tolist() == MARKS[:3]
    assert "1 cells have no value, and count as no" in capsys.readouterr().err


def test_an_odd_cell_is_refused_once_the_sets_are_used():
    catalog = catalog_of(listing("cat,dog", "yes,yes", "no,yes", "maybe,no"))
    with pytest.raises(UserError, match=r"column cat .* holds 'maybe'"):
        with_label_sets(catalog)


def test_pretraining_sets_aside_the_test_split_that_evaluation_makes():
    marks = np.array([[1, 0, 0]] * 10 + [[1, 1, 0]] * 5 + [[1, 0, 1]] * 5 + [[0, 0, 0]] * 5)
    settings, data = DatasetSettings(), (patterns([0] * 25, side=8), marks)

    def test_rows(past):
        source = DataSource(settings, data, past=past)
        return open_data(
            source, source.catalog(), None, None, torch.device("cpu")
        ).images.splits.test

    Path("classes.txt").write_text("2\n0\n1\n")
    catalog = with_label_sets(DataSource(settings, data).catalog())
    images = open_for_training(catalog, settings.updated(classes="classes.txt"), 8, None)
    assert images.catalog.label_sets.marks.tolist() == marks[:, [2, 0, 1]].tolist()
    assert marks[images.splits.test].sum(axis=0).tolist() == [4, 1, 1]
    assert test_rows(Past()).tolist() == images.splits.test.tolist()
    assert not len(test_rows(Past([])))  # a run that made none goes on as it began
