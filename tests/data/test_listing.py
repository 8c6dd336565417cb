import csv
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from listed import said

from simclr.config.dataset import DatasetSettings
from simclr.ingest.groups import id_columns
from simclr.ingest.listing import read_listing
from simclr.ingest.tables import parse_numbers
from simclr.io.errors import UserError

PATHS, LABELS = ["im/a 1.png", "im/b.png", "im/é.png"], ["cat", "dog", "bär"]
CLEAN = "path,label\nim/a 1.png,cat\nim/b.png,dog\nim/é.png,bär\n"
BODY = CLEAN.partition("\n")[2]


@pytest.fixture(autouse=True)
def _files(_in_an_empty_folder):
    Path("im").mkdir()
    for path in PATHS:
        Path(path).touch()


def read(text, encoding="utf-8", name="list.csv", **settings):
    Path(name).write_bytes(text.encode(encoding))
    return read_listing(Path(name), DatasetSettings(**settings))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").replace("/", "\\"),
        CLEAN.replace("\n", "\n\n,\n"),
        "My images, 2nd try\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "File Name, CLASS\n" + BODY,
        "Image,Category\n" + BODY,
        ",path,label\n" + "".join(f"{n},{line}\n" for n, line in enumerate(BODY.splitlines())),
        "label,filename\ncat,im/a 1.png\ndog,./im/b.png\nbär,im/é.png",
        BODY,
        CLEAN + "Total,3\n",
        CLEAN + "3 images in all,,,\nExported by me, at 12.30, from here\n",
        CLEAN.replace("cat\n", "cat\nSubtotal,1\n"),
        CLEAN.replace("label", "label,note").replace("dog", 'dog,"two\nlines"'),
        CLEAN.replace(".png", "").replace("path", "image_id") + "Total,3\nThe end\n",
        CLEAN.replace("1.png", "1"),
    ],
)
def test_spreadsheet_forms_give_the_same_rows(text, encoding):
    manifest = read(text, encoding)
    assert (manifest.names, manifest.labels) == (PATHS, LABELS)


@pytest.mark.parametrize("header", ["", "0\n", "path\n"])
def test_plain_lists(header):
    manifest = read(header + "\n".join(PATHS))
    assert (manifest.names, manifest.labels) == (PATHS, None)


def test_a_plain_list_keeps_commas_in_names():
    Path("im/x,y.png").touch()
    assert read("im/b.png\nim/x,y.png\n", name="list.txt").names == ["im/b.png", "im/x,y.png"]


def test_ids_are_told_from_row_numbers_and_labels():
    for number in range(3):
        Path(f"im/{number}.jpg").touch()
    manifest = read(",label,id\n0,1,9\n1,0,2\n2,1,0\n3,2,1\n", root="im")
    assert (manifest.names, manifest.labels) == (["9", "2.jpg", "0.jpg", "1.jpg"], list("1012"))
    Path("im/2.png").touch()
    with pytest.raises(UserError, match="2.jpg or 2.png"):
        read("id,label\n2,cat\n", root="im")


def test_split_cells_with_longer_names():
    text = "path,split\nim/a 1.png,Training Set\nim/b.png,dev\nim/é.png,PrivateTest\n"
    assert read(text).splits == ["train", "val", "test"]


def test_text_that_is_not_unicode():
    text = "path,label\nim/b.png,берёза\n"
    assert "is read as windows-1252" in said(read(text, "cp1251"))
    assert read_listing(Path("list.csv"), DatasetSettings(encoding="cp1251")).labels == ["берёза"]
    assert read(text).labels == read("\ufeff" + text, "utf-16-be").labels == ["берёза"]
    assert "is read as" not in said(read(text))
    for encoding in ("shift_jis", "utf-16-le"):
        with pytest.raises(UserError, match="is not text in UTF-8.*dataset.encoding"):
            read("path,label\nim/b.png,猫、犬\n", encoding)
        stated = DatasetSettings(encoding=encoding)
        assert read_listing(Path("list.csv"), stated).labels == ["猫、犬"]


def test_named_columns_and_a_root():
    text = "scan;kind;age;part;who\na 1.png;cat;1,5;Train;p1\nb.png;dog;;validation;p2\n"
    columns = {"path": "scan", "label": "KIND", "target": "age", "split": "part", "group": "5"}
    manifest = read(text, root="im", **{f"{role}_column": name for role, name in columns.items()})
    assert manifest.files(1) == ["im/b.png"]
    assert (manifest.labels, manifest.splits, id_columns(manifest)["5"]) == (
        ["cat", "dog"],
        ["train", "val"],
        ["p1", "p2"],
    )
    np.testing.assert_array_equal(manifest.targets, [1.5, np.nan])


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (CLEAN, {"label_column": "kind"}, "no column kind"),
        ("path,split\nim/b.png,train\nim/b.png,test\n", {}, "lines 2 and 3 disagree"),
        ("path,split\nim/b.png,tran\n", {}, "line 2: 'tran' is not a split"),
        ("path,target\nim/b.png,1.5\nim/é.png,2x\n", {}, "line 3: the target '2x'"),
        ('path,target\nim/b.png,"1,234"\n', {}, "may be a fraction or thousands"),
        ("im/b.png,cat,x\nim/é.png,dog,y\n", {}, "no header"),
        ("path,label\n", {}, "lists no images"),
        (CLEAN.replace("dog", '"dog'), {}, "line 3: a quote"),
        (CLEAN.replace("bär\n", '"bär'), {}, "line 4: a quote"),
        (CLEAN.replace("cat", '"cat').replace("dog", 'dog"'), {}, "line 2: a quote"),
        (CLEAN + '"' + "x" * 200_000, {}, "line 5: a quote"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_unclear_lists_are_refused(text, settings, message):
    with pytest.raises(UserError, match=message):
        read(text, **settings)


@given(
    st.lists(
        st.text("abé ,;\"'猫", min_size=1, max_size=6).map("x{}x".format), min_size=2, max_size=5
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_reads_back(tmp_path_factory, labels, delimiter, quoting):
    folder, text = tmp_path_factory.mktemp("list"), io.StringIO()
    names = [f"{label}{number}.png" for number, label in enumerate(labels)]
    for name in names:
        (folder / name).touch()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows([("path", "label"), *zip(names, labels, strict=True)])
    manifest = read(text.getvalue(), name=folder / "list.csv")
    assert (manifest.names, manifest.labels) == (names, [" ".join(x.split()) for x in labels])


@given(st.lists(st.floats(-1e7, 1e7), min_size=1, max_size=5), st.booleans(), st.booleans())
def test_numbers_in_either_convention(values, decimal_comma, grouped):
    cells = [f"{value:{',' * grouped}.2f}" for value in values]
    written = (
        [cell.translate(str.maketrans(",.", ".,")) for cell in cells] if decimal_comma else cells
    )
    found = parse_numbers(written, ";", "list", range(len(cells)))
    assert found.tolist() == [float(cell.replace(",", "")) for cell in cells]
