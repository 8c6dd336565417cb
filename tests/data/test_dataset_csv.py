"""A run's dataset.csv: written, corrected, passed back as the data, and resumed from."""

import csv
import io
import json
import os
import shutil
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from listed import listing, manifest_of, said
from PIL import Image
from support import ROOT, class_names, open_source, patterns, save_image, write_classes

from simclr.config.dataset import DatasetSettings
from simclr.data.auto_preprocessing import open_for_training
from simclr.ingest import dispatch
from simclr.ingest.dispatch import resume_manifest, with_absolute_paths
from simclr.ingest.labels import with_label_sets
from simclr.ingest.saved_manifest import save_manifest
from simclr.io.errors import UserError

LABELS = [0, 1] * 6
PIXELS = patterns(LABELS, side=8)
TABLE = "run/dataset.csv"


def settings_of(source, **dataset):
    return with_absolute_paths(DatasetSettings(source=source, num_workers=0, **dataset))


def saved(source, **dataset):
    images = open_source(source, **dataset)
    save_manifest(images.resolved_manifest(), settings_of(source, **dataset), Path("run"))
    return images


def rows_of():
    with open(TABLE, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def rewrite(rows, delimiter=",", encoding="utf-8"):
    with open(TABLE, "w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def described(images):
    manifest, sets = images.manifest, images.manifest.label_sets
    return {
        "pixels": images.contents(),
        "classes": (images.classes, images.labels, images.targets),
        "sets": sets and (sets.classes, sets.marks),
        "splits": images.splits.named(),
        "rows": (manifest.names, manifest.own_count, manifest.positions),
        "groups": (manifest.groups, manifest.patients, manifest.slides, manifest.bags),
    }


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def folder(pattern="{label}/{row}.png", root="d", pixels=PIXELS):
    for row, image in enumerate(pixels):
        name = pattern.format(label=["NA", "=a  b"][LABELS[row]], row=row, pair=row // 4)
        save_image(Path(root, name), image)
    return root


def band_files():
    for band, name in enumerate(["red", "green", "blue"]):
        folder("{label}/x{row}_" + name + ".png", pixels=PIXELS[..., band])
    return "d"


def table(**columns):
    folder("{row}.png")
    return listing(path=[f"d/{row}.png" for row in range(12)], **columns)


def shards(suffix):
    Path("d").mkdir()
    for shard in range(2):
        with tarfile.open(f"d/{shard}{suffix}", "w:gz" if "gz" in suffix else "w") as archive:
            for row in range(6 * shard, 6 * shard + 6):
                record = json.dumps({"label": LABELS[row], "patient": f"p{row // 2}"}).encode()
                for part, content in {"png": png(PIXELS[row]), "json": record}.items():
                    member = tarfile.TarInfo(f"{row % 6}.{part}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return "d"


def parquet():
    arrow, tables = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    features = {"label": {"names": ["zebra", "ant", "unused"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    Path("d").mkdir()
    for split, rows in {"train": slice(8), "test": slice(8, 12)}.items():
        columns = {"image": list(map(png, PIXELS[rows])), "label": LABELS[rows]}
        content = arrow.table(columns, metadata=metadata)
        tables.write_table(content, f"d/{split}.parquet", row_group_size=3)
    return "d"


def arrays():
    np.savez("d.npz", x_train=PIXELS[:8], y_train=LABELS[:8], x_val=PIXELS[8:], y_val=LABELS[8:])
    return "d.npz"


def one_array():
    np.save("d.npy", PIXELS)
    return "d.npy"


def mnist():
    (raw := Path("root/MNIST/raw")).mkdir(parents=True)
    for prefix, rows in {"train": slice(6), "t10k": slice(6, 12)}.items():
        header = struct.pack(">4i", 2051, 6, 8, 8)
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(header + PIXELS[rows, ..., 0].tobytes())
        labels = struct.pack(">2i", 2049, 6) + bytes(LABELS[rows])
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(labels)
    return "mnist", {"root": "root"}


def with_unlabelled():
    folder("{row}.png", "u", np.concatenate([PIXELS[:2], patterns([2] * 3, 5, side=8)]))
    return folder(), {"unlabeled": "u"}


def with_class_list():
    Path("classes.txt").write_text("emu\ndog\ncat\n")
    return table(label=LABELS), {"classes": "classes.txt"}


def with_unreadable():
    Path(folder(), "NA/broken.png").write_text("x")
    return "d", {"max_unreadable": 0.5}


SOURCES = {
    "classes": folder,
    "flat": lambda: folder("{row}.png"),
    "patients": lambda: folder("{label}/p{pair}/{row}.png"),
    "band files": band_files,
    "zip": lambda: shutil.make_archive("d", "zip", folder()),
    "zipped bands": lambda: shutil.make_archive("d", "zip", band_files()),
    "tar": lambda: shards(".tar"),
    "compressed tar": lambda: shards(".tar.gz"),
    "parquet": parquet,
    "npz": arrays,
    "npy": one_array,
    "named": mnist,
    "targets": lambda: table(target=[-1.234, 1e-7, "", *np.linspace(0, 1, 9)]),
    "label sets": lambda: table(
        dog=[1, 1, 0, ""] * 3, ant=[1, 0, 0, ""] * 3, bee=[0, 0, 0, ""] * 3
    ),
    "tiles": lambda: table(
        label=LABELS, slide=range(12), patient=np.arange(12) // 2, x=range(12), y=[-5] * 12
    ),
    "left out": lambda: table(
        label=LABELS, split=["train"] * 7 + ["test"] * 5, lesion_id=np.arange(12) // 2
    ),
    "two sources": lambda: (table(label=LABELS), {"more_sources": [arrays()]}),
    "unlabelled": with_unlabelled,
    "class list": with_class_list,
    "unreadable": with_unreadable,
}
if sys.platform == "linux":
    SOURCES["not utf-8"] = lambda: folder(os.fsdecode(b"{label}/\xe9{row}.png"))


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.slow
def test_each_source_reads_back_from_another_directory_and_on_a_resume(kind, monkeypatch):
    source, dataset = made if isinstance(made := SOURCES[kind](), tuple) else (made, {})
    expected, settings = described(saved(source, **dataset)), settings_of(source, **dataset)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    np.testing.assert_equal(described(open_source(f"../{TABLE}", max_unreadable=0.5)), expected)
    monkeypatch.delattr(dispatch, "open_manifest")
    resumed = open_for_training(resume_manifest(Path("../run"), settings), settings, 64, None)
    np.testing.assert_equal(described(resumed), expected)


def test_the_bundled_sample_reads_back():
    original = manifest_of(None)
    save_manifest(original, DatasetSettings(), Path("run"))
    read = manifest_of(TABLE)
    assert (read.columns.keys(), read.class_order) == (
        original.columns.keys(),
        original.class_order,
    )
    np.testing.assert_equal(dict(read.columns), dict(original.columns))
    np.testing.assert_equal(read.reader[12_345], original.reader[12_345])


def test_the_table_shows_what_was_inferred():
    images = saved(folder("{label}/p{pair}/{row}.png"))
    rows = rows_of()
    assert list(rows[0])[:4] == ["path", "label", "split", "group"]
    assert {row["path"] for row in rows} == {str(x.absolute()) for x in Path("d").rglob("*.png")}
    assert {row["label"] for row in rows} == {"NA", "'=a  b"}  # a spreadsheet runs no formula
    assert all(row["group"] == Path(row["path"]).parent.name for row in rows)
    tested = [row["name_in_source"].lstrip("'") for row in rows if row["split"] == "test"]
    assert tested and tested == images.names(images.splits.made_test)


@pytest.mark.parametrize(("delimiter", "encoding"), [(",", "utf-8-sig"), (";", "utf-16")])
def test_corrections_are_applied(delimiter, encoding):
    saved(*with_class_list()[:1], classes="classes.txt", test_size=0)
    rows = rows_of()
    rows[0]["label"], rows[1]["label"], rows[2]["label"] = " Dog", "fox", "#N/A"
    rows[3]["split"], rows[4]["split"], rows[5]["group"] = "Test", "Left Out", "p1"
    added = save_image("new.png", patterns([2], 9, side=8)[0])
    rows[11] = {"path": f"../{added}", "label": "cat"}
    rewrite([*rows[:6], *rows[7:], {"path": "Total", "label": 11}], delimiter, encoding)
    images = open_source(TABLE)
    assert images.classes == ["emu", "dog", "cat", "fox"]
    assert class_names(images) == [
        "dog",
        "fox",
        None,
        "dog",
        "emu",
        "dog",
        "dog",
        "emu",
        "dog",
        "emu",
        "cat",
    ]
    assert images.splits.test.tolist() == [3] and 4 not in images.splits.train
    assert images.manifest.groups == [""] * 5 + ["p1"] + [""] * 5
    assert images.manifest.reader[10] == added.read_bytes()


def test_an_unlabelled_image_that_gets_a_label_joins_the_data():
    saved(with_unlabelled()[0], unlabeled="u")
    rows = rows_of()
    assert [row["split"] for row in rows[12:]] == ["left out"] * 2 + ["unlabeled"] * 3
    rows[-1] |= {"label": "NA", "split": "train"}
    rewrite(rows[::-1])
    images = open_source(TABLE)
    assert 0 in images.splits.train and class_names(images)[0] == "NA"
    assert images.manifest.own_count == 13 and len(images.splits.unlabeled) == 2


def test_corrections_that_would_have_no_effect_are_named():
    saved(folder(), test_size=0)
    rows = [row | {"PatientID": f"p{at // 2}"} for at, row in enumerate(rows_of())]
    rewrite([rows[0] | {"split": "unlabeled"}, *rows[1:]])
    notes = said(manifest_of(TABLE))
    assert "images that share PatientID stay" in notes and "1 labels are not used" in notes
    assert manifest_of(TABLE, group_column="PatientID").groups[:3] == ["p0", "p0", "p1"]


def test_tags_are_still_separated_when_read_back():
    saved(table(label=["a", "a b", "b"] * 4))
    assert with_label_sets(manifest_of(TABLE)).label_sets.marks[:2].tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"split": "tran"}, "line 2: 'tran' is not a split"),
        ({"member": "x_train/99"}, "lists x_train/99, which does not exist"),
        ({"path": "gone.npz"}, "gone.npz, which does not exist"),
        ({"member": "x_train/1", "name_in_source": "train/1"}, "lines 2 and 3 disagree"),
    ],
)
def test_mistakes_are_named(change, message):
    saved(arrays())
    first, *rest = rows_of()
    rewrite([first | change, *rest])
    with pytest.raises(UserError, match=message):
        manifest_of(TABLE)


def test_python_data_is_listed_but_cannot_be_read_back():
    data, settings = (PIXELS, LABELS), DatasetSettings(source="<python>")
    save_manifest(open_source(data).resolved_manifest(), settings, Path("run"))
    assert [row["label"] for row in rows_of()] == list(map(str, LABELS))
    with pytest.raises(UserError, match="given as Python objects"):
        manifest_of(TABLE)
    assert resume_manifest(Path("run"), settings, data).labels == list(map(str, LABELS))


@pytest.mark.parametrize("kind", ["classes", "zip", "npz", "tiles", "band files"])
def test_a_resume_follows_moved_data(kind, monkeypatch):
    Path("old").mkdir()
    with monkeypatch.context() as inside:
        inside.chdir("old")
        source = os.path.basename(SOURCES[kind]())
    expected = described(saved(f"old/{source}"))
    Path("old").rename("new")
    monkeypatch.delattr(dispatch, "open_manifest")
    settings = settings_of(f"new/{source}")
    resumed = open_for_training(resume_manifest(Path("run"), settings), settings, 64, None)
    np.testing.assert_equal(described(resumed), expected)


def test_a_resume_reads_the_source_again_if_it_or_the_table_has_changed():
    saved(str(write_classes("d", 2)))
    added = save_image("d/bars/new.png", PIXELS[0])
    assert "bars/new.png" in resume_manifest(Path("run"), settings_of("d")).names
    added.unlink()
    rewrite(rows_of()[1:])
    resumed = resume_manifest(Path("run"), settings_of("d"))
    assert len(resumed) == 6 and "dataset.csv has changed" in said(resumed)


def test_reading_a_source_does_not_import_torch():
    saved(arrays())
    code = (
        "import sys; from simclr.ingest.dispatch import DatasetSettings, open_manifest\n"
        f"open_manifest(DatasetSettings(source={TABLE!r})); assert 'torch' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True
    )
