"""Labels wherever publishers keep them, and cells as spreadsheets leave them."""

import csv
import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from listed import manifest_of, touch

from simclr.data.image_set import number_classes
from simclr.io.console import Notes
from simclr.io.errors import UserError


def listing(header, rows, delimiter=",", **dataset):
    """A list with an image for each row, whose other cells are given."""
    touch(*(f"{number}.png" for number in range(len(rows))))
    with open("list.csv", "w", newline="", encoding="utf-8") as file:
        numbered = [[f"{number}.png", *row] for number, row in enumerate(rows)]
        csv.writer(file, delimiter=delimiter).writerows([["path", *header], *numbered])
    return manifest_of("list.csv", **dataset)


def shard(members, **dataset):
    with tarfile.open("0.tar", "w") as archive:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return manifest_of("0.tar", **dataset)


def parquet(columns, **dataset):
    arrow, tables = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    count = len(next(iter(columns.values())))
    tables.write_table(arrow.table({"image": [b"x"] * count, **columns}), "0.parquet")
    return manifest_of("0.parquet", **dataset)


def metadata(cells):
    touch(*(f"d/{number}.png" for number in range(len(cells))))
    records = ({"file_name": f"{n}.png", "label": c, "group": c} for n, c in enumerate(cells))
    Path("d/metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    return manifest_of("d")


TABLES = {
    "list": lambda cells: listing(["label", "patient"], [[cell, cell] for cell in cells]),
    "metadata": metadata,
    "parquet": lambda cells: parquet({"label": cells, "patient": cells}),
    "shard": lambda cells: shard(
        {f"{n}.png": "" for n in range(len(cells))}
        | {f"{n}.json": json.dumps({"label": c, "who": c}) for n, c in enumerate(cells)},
        group_column="who",
    ),
}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("sea ice|sea\u00a0ice|sea  ice |e\u0301", "sea ice|sea ice|sea ice|é"),
        ("a1|#N/A|#DIV/0!|#NAME?|#WERT!|N/A|NA|NaN|#3", "a1||||||||#3"),
        ("01|1|7|7.0|null", "1|1|7|7|"),
        ("x|7|7.0|1 000|1000", "x|7|7|1000|1000"),
        ("p7|P7|p7|p07", "p7|p7|p7|p07"),
        ("01|02|10", "01|02|10"),
        ("EU|NA|AS", "EU|NA|AS"),
        ("a|A|none|Na|1.1|1.10", "a|A|none|Na|1.1|1.10"),
    ],
)
def test_one_rule_cleans_labels_and_groups(table, cells, expected):
    manifest = TABLES[table](cells.split("|"))
    assert manifest.labels == manifest.groups == expected.split("|")


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        ("1.0|2.0|nan", ",", "1|2|"),
        ("0.000|1.000", ",", "0|1"),
        ("1,000|2,000", ";", "1|2"),
        ("500|1,000|1,000,000", ",", "500|1000|1000000"),
        ("500|1\u202f000", ";", "500|1000"),
    ],
)
def test_classes_that_are_numbers(cells, delimiter, expected):
    rows = [[cell] for cell in cells.split("|")]
    assert listing(["label"], rows, delimiter).labels == expected.split("|")


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("cell", ["1,000", "1.000"])
def test_a_label_that_may_have_thousands_is_refused(cell, delimiter):
    with pytest.raises(UserError, match=f"line 3: .*{cell} may be"):
        listing(["label"], [["500"], [cell]], delimiter)


def test_a_class_list_keeps_its_names_and_matches_other_spellings():
    Path("classes.txt").write_text("AA\naa\nnan\nSea\u00a0Ice\n", encoding="utf-8")
    manifest = listing(["label"], [["aa"], ["AA"], ["nan"], ["sea ice"]], classes="classes.txt")
    classes, labels = number_classes(manifest, np.arange(4), Notes(), "classes.txt")
    assert (classes, labels.tolist()) == (["AA", "aa", "nan", "Sea Ice"], [1, 0, 2, 3])


@pytest.mark.parametrize("table", ["list", "parquet"])
def test_a_column_for_each_class(table):
    def read(ripe, green):
        if table == "parquet":
            return parquet({"ripe": ripe, "green": green, "width": [64] * 3})
        return listing(["ripe", "green", "width"], list(zip(ripe, green, [64] * 3, strict=True)))

    assert read([1, 0, 0], [0.0, 1.0, 0.0]).labels == ["ripe", "green", ""]
    several = read([1, 0, 1], [0, 1, 1])
    assert several.labels is None and "several ones" in several.label_hint
    assert read([1, 0, 0], [0, 0, 0]).labels is None


def test_odd_cells_in_the_columns_of_classes():
    rows = [["1e0", "0", "#N/A"], ["0", "TRUE", "0"], ["", "0", "1.0"], ["0", "0", "1"]]
    assert listing("abc", rows).labels == list("abcc")
    rows[1][1] = "yes"
    rows[3] = ["0", "1", "0"]
    spoilt = listing("abc", rows)
    assert spoilt.labels is None and "column b " in spoilt.label_hint


@pytest.mark.parametrize("zipped", [False, True])
def test_metadata_files(zipped):
    touch("d/train/x/1.png", "d/train/2.png", "d/train/3.png", "d/test/1.png")
    Path("d/train/metadata.csv").write_text("file_name,label\n2.png,Cat\nx/1.png,Cat\n9.png,a\n")
    Path("d/test/metadata.jsonl").write_text('{"label": "cat", "file_name": "1.png", "box": [1]}')
    manifest = manifest_of(shutil.make_archive("d", "zip", "d") if zipped else "d")
    assert manifest.names == ["test/1.png", "train/2.png", "train/3.png", "train/x/1.png"]
    assert manifest.labels == ["Cat", "Cat", "", "Cat"]
    assert manifest.splits == ["test", "train", "train", "train"]


@pytest.mark.parametrize(
    ("column", "cells", "dataset", "expected"),
    [
        ("text", "xyz", {}, "aab"),
        ("label", "001", {}, "aab"),
        ("label", "xyx", {}, "xyx"),
        ("label", "xyx", {"labels": "folders"}, "aab"),
        ("text", "xyx", {"label_column": "text"}, "xyx"),
    ],
)
def test_metadata_beside_class_folders(column, cells, dataset, expected):
    names = ["a/1.png", "a/2.png", "b/3.png"]
    touch(*(f"d/{name}" for name in names))
    rows = map(",".join, [("file_name", column), *zip(names, cells, strict=True)])
    Path("d/metadata.csv").write_text("\n".join(rows))
    assert manifest_of("d", **dataset).labels == list(expected)


def test_hints_name_the_file_or_the_column():
    hint = listing(["note", "dx"], [["x", "a"], ["y", "b"], ["z", "a"]]).label_hint
    assert "(dx, note)" in hint and "dataset.label_column" in hint
    touch("set/train/1.png", "set/train_labels.csv", "set/README.txt")
    for source in ("set", "set/train"):
        hint = manifest_of(source).label_hint
        assert "train_labels.csv: " in hint and "--data" in hint
    assert "(dx)" in shard({"1.png": "", "1.json": '{"dx": "a"}'}).label_hint
    assert "(dx)" in parquet({"dx": ["a", "b"]}).label_hint


@pytest.mark.parametrize(
    ("images", "label", "dataset"),
    [
        (["input.jpg"], "output.cls", {}),
        (["png", "mask.png"], "cls", {}),
        (["rgb.jpg", "depth.png", "normals.png"], "label.txt", {}),
        (["right.jpg", "left.jpg"], "cls", {"path_column": "right"}),
        (["jpg"], "species.txt", {"label_column": "species"}),
    ],
)
def test_shard_members_with_named_parts(images, label, dataset):
    members = {f"s{n}.{part}": part for n in range(2) for part in images}
    manifest = shard(members | {f"s0.{label}": "a", f"s1.{label}": "b"}, **dataset)
    assert (manifest.names, manifest.labels) == ([f"s0.{images[0]}", f"s1.{images[0]}"], ["a", "b"])
    assert manifest.reader[1] == images[0].encode()


@pytest.mark.parametrize("images", [["left.jpg", "right.jpg"], ["jpg", "png"]])
def test_a_sample_with_two_images_of_equal_rank_is_refused(images):
    with pytest.raises(UserError, match="dataset.path_column"):
        shard({f"s{n}.{part}": "" for n in range(2) for part in images})


def test_dots_in_the_names_of_a_plain_tar_file():
    manifest = shard(
        {"im.1.jpg": "", "im.1.cls": "a", "im.2.jpg": "", "im.2.cls": "b", "im.3.jpg": ""}
    )
    assert manifest.labels == ["a", "b", ""]
