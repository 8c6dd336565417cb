import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from originals import bands, corners, cut, rows_of, stained, write_scene, write_slide
from PIL import Image
from support import call

from simclr.io.errors import UserError
from simclr.slides.maps import Legend, Maps

TURNED = rasterio.Affine(8, 6, 500_000, 6, -8, 4_600_000)


def write_maps(rows, scores, classes, source="out/tiles.csv", is_multilabel=False):
    groups = [row["group"] for row in rows]
    maps = Maps(source, Path("maps"), groups, np.array(corners(rows), float))
    return maps.write(np.arange(len(rows)), scores, classes, is_multilabel)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "overlap", "shape"), [(96, 0, (2, 3)), (102, 0, (32, 51)), (96, 16, (8, 12))]
)
def test_each_cell_lies_on_its_tile_and_the_corners_are_the_scenes(width, overlap, shape):
    pixels = bands(2, 64, width)
    pixels[:, :32, :36] = 0
    rows = cut(write_scene("a.tif", pixels, nodata=0, transform=TURNED), f"overlap={overlap}")
    Path("a.tif").unlink()
    shutil.move("out", "moved")
    scores = np.random.default_rng(0).dirichlet([1, 1, 1], len(rows)).astype(np.float32)
    files = write_maps(rows, scores, ["sea", "$x^$", "_town"], "moved/tiles.csv")
    assert files == [Path("maps/a.png"), Path("maps/a.tif")]
    with rasterio.open("maps/a.tif") as raster:
        assert raster.crs == "EPSG:32633" and raster.shape == shape
        assert raster.transform @ (0, 0) == TURNED @ (0, 0)
        assert raster.transform @ shape[::-1] == TURNED @ (width, 64)
        assert raster.tags(1)["class_0"] == "sea"
        for inset in (overlap / 2 + 0.5, 31.5 - overlap / 2):
            found = list(raster.sample([TURNED @ (x + inset, y + inset) for x, y in corners(rows)]))
            assert np.array_equal(found, np.stack([scores.argmax(1), scores.max(1)], 1))
        hole, edge = raster.sample([TURNED @ (1, 1), TURNED @ (width - 1, 63)])
        assert np.isnan(hole).all() and np.isnan(edge).all() == (width == 102)


def test_a_regression_has_one_band():
    write_maps(cut(write_scene("a.tif", bands(1, 32, 64))), np.array([[-2.5], [700.0]]), [])
    with rasterio.open("maps/a.tif") as raster:
        assert raster.read().tolist() == [[[-2.5, 700]]]


def test_several_labels_get_a_band_each_and_a_tile_without_one_no_colour():
    scores, rows = np.float32([[0.9, 0.8], [0.1, 0.2]]), cut(write_scene("a.tif", bands(1, 32, 64)))
    write_maps(rows, scores, ["road", "water"], is_multilabel=True)
    with rasterio.open("maps/a.tif") as raster:
        assert raster.descriptions == ("road", "water")
        assert np.array_equal(raster.read()[:, 0].T, scores)
    painted, bare = Legend(scores, ["road", "water"], True).colours(scores)[:, 3]
    assert painted > 0 == bare


@pytest.mark.slow
def test_a_patients_slides_stay_in_one_split_and_keep_their_own_maps_and_bags(run):
    for number in range(12):
        patient = f"slides/{'ab'[number // 6]}/p{number // 2}"
        write_slide(f"{patient}/s{number}.svs", stained(32, 64, seed=number))
    assert len({row["patient"] for row in cut("slides", "dataset.groups=folder")}) == 6
    data = ("--data", "out/tiles.csv", "dataset.group_column=patient", "dataset.test_size=0.3")
    assert call("feature_eval.linear", "--ckpt", run, *data, "--out", "m", "baselines=false") == 0
    assert (
        call("feature_eval.predict", "--ckpt", "m", *data[:2], "--out", "p.csv", "maps=maps") == 0
    )
    assert call("feature_eval.extract", "--ckpt", "m", "--out", "bags", "format=h5") == 0
    assert len(list(Path("maps").glob("s*.png"))) == len(list(Path("bags").glob("s*.h5"))) == 12
    with pytest.importorskip("h5py").File(next(Path("bags").glob("s*.h5"))) as bag:
        assert bag["coords"].attrs["patch_size_level0"] == 32
    cases = {(row["case_id"], row["split"]) for row in rows_of("bags/slide_list.csv")}
    assert len(cases) == 6 and {split for _, split in cases} == {"train", "test"}


def test_the_picture_shows_each_score_where_its_tile_is():
    rows = cut(write_slide("a.svs", stained(64, 64, noise=0)))
    scores = np.array([[1, 0], [0, 1], [1, 0], [1, 0]], float)
    assert write_maps(rows, scores, ["normal", "tumour"]) == [Path("maps/a.png")]
    picture = np.asarray(Image.open("maps/a.png")).astype(int)
    (red_y, red_x), (blue_y, blue_x) = (
        np.nonzero(sign * (picture[..., 0] - picture[..., 2]) > 70) for sign in (1, -1)
    )
    assert len(blue_x) / len(red_x) == pytest.approx(3, rel=0.1)
    assert red_x.mean() > blue_x.mean() and red_y.mean() < blue_y.mean()


def test_what_cannot_be_mapped_is_refused(shapes):
    rows = cut(write_slide("a.svs", stained(32, 32)))
    corner = np.zeros((1, 2))
    for source, groups, positions, problem in [
        (str(shapes), ["a"], corner, "maps need tiles"),
        ("out/tiles.csv", None, corner, "maps need tiles"),
        ("out/tiles.csv", ["a"], None, "maps need tiles"),
        ("out/tiles.csv", ["../a"], corner, "no slide or scene called"),
    ]:
        with pytest.raises(UserError, match=problem):
            Maps(source, Path("maps"), groups, positions)
    with pytest.raises(UserError, match="no tile at x=5"):
        write_maps([rows[0] | {"x": 5}], np.ones((1, 1)), [])
    Path("maps").mkdir()
    Path("maps/a.png").touch()
    with pytest.raises(UserError, match="already exists"):
        Maps("out/tiles.csv", Path("maps"), ["a"], corner)
