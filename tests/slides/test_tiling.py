import shutil
import sys
from pathlib import Path

import numpy as np
import openslide
import pytest
import rasterio
import tifffile
from originals import NORTH_UP, bands, corners, cut, stained, write_scene, write_slide
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.windows import Window
from support import (
    call,
    class_names,
    linear_profile,
    open_source,
    refusal,
    srgb_of_linear,
    unit_pixels,
    write_encoder,
)

import simclr
from simclr.io.errors import UserError
from simclr.slides.slide import Slide
from simclr.slides.tile_folder import tile_side

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def refused(capsys, data, *settings):
    return refusal(capsys, "simclr.tile", "--data", data, "--out", "out", "tile_size=32", *settings)


def pixels_of(row):
    return np.asarray(Image.open(f"out/{row['path']}"))


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("settings", "level", "side", "stride"),
    [
        ([], 0, 32, 32),
        (["microns=0.5", "overlap=8"], 0, 32, 24),
        (["magnification=5", "overlap=0.5"], 1, 32, 64),
        (["microns=1"], 0, 64, 64),
        (["microns=1.5"], 0, 96, 96),
    ],
)
def test_a_slides_tiles_are_openslides(settings, level, side, stride):
    slide = openslide.OpenSlide(write_slide("a.svs", stained(141, 301), levels=(1, 4)))
    rows, span = cut("a.svs", *settings), round(side * slide.level_downsamples[level])
    xs, ys = (range(0, length - span + 1, stride) for length in (301, 141))
    assert len(rows) == len(xs) * len(ys) and list(rows[0]) == ["path", "group", "x", "y"]
    assert level or corners(rows) == [(x, y) for y in ys for x in xs]
    for row, corner in zip(rows, corners(rows), strict=True):
        region = slide.read_region(corner, level, (side, side)).convert("RGB")
        assert np.array_equal(pixels_of(row), region.resize((32, 32), Image.Resampling.LANCZOS))


@pytest.mark.parametrize("glass", [(243, 243, 243), (255, 255, 255), (214, 210, 220)])
def test_glass_is_left_out_and_pale_tissue_is_kept(glass):
    pixels = stained(64, 192, glass, noise=2)
    pixels[:32, :32] = stained(32, 32)
    pixels[:32, 64:96] = stained(32, 32, np.array(glass) - (8, 28, 12), noise=4)
    pixels[32:, 128:160:6] = (200, 120, 180)  # thin walls, as of fat
    pixels[40:43, 40:43] = 60  # dust
    pixels[32:, 160:] = 0
    assert corners(cut(write_slide("a.svs", pixels, unscanned=[5]))) == [(0, 0), (64, 0), (128, 32)]
    red, green, _ = np.asarray(Image.open("out/previews/a.jpg")).astype(int).transpose(2, 0, 1)
    assert (green - red)[16, 64] > 100 > (green - red)[48, 64]
    rows = cut("a.svs", "min_cover=0", out="all")
    assert len(rows) == 12 and np.asarray(Image.open(f"all/{rows[5]['path']}")).min() == 255


@pytest.mark.parametrize(
    ("description", "settings", "words"),
    [
        (None, [], "states no scale. Set scan_microns"),
        ("Aperio|AppMag = 20", ["microns=0.5"], "no microns a pixel"),
        ("Aperio|AppMag = 20", ["magnification=40"], "finest that it gives is magnification=20"),
        ("Aperio|MPP = 0.5", ["microns=0.25"], "finest that it gives is microns=0.5"),
        ("Aperio|MPP = 0.5", ["magnification=5"], "one tile takes 128"),
        ("Aperio|MPP = 0.5", ["magnification=5", "microns=2"], "Keep one"),
        ("Aperio|MPP = 0.5", ["overlap=32"], "less than a whole tile"),
        ("Aperio|MPP = 0.5", ["dataset.test_size=0.5"], "no part in cutting"),
    ],
)
def test_what_cannot_be_cut_is_refused(capsys, description, settings, words):
    write_slide("a.tif", stained(64, 64), description, resolution=(72, 72), resolutionunit="inch")
    assert words in refused(capsys, "a.tif", *settings) and not Path("out").exists()


def test_a_scale_is_given_only_to_slides_that_state_none():
    write_slide("in/bare.tif", stained(64, 128), None)
    write_slide("in/stated.svs", stained(32, 64))
    assert corners(cut("in", "scan_microns=0.25")) == [(0, 0), (64, 0), (0, 0), (32, 0)]
    assert len(cut("in/bare.tif", "kind=scene", out="as_scene")) == 8


def test_folders_give_labels_splits_and_names_of_their_own():
    names = ["test/normal/1", "test/tumour/=b", "train/normal/01", "train/tumour/NA"]
    for seed, name in enumerate(names):
        write_slide(f"in/{name}.svs", stained(32, 64, seed=seed))
    cut("in", out="in/out")
    rows = cut("in", out="in/out")  # whose own files are not taken for slides
    assert [(row["group"], row["label"], row["split"]) for row in rows[::2]] == [
        ("normal_1", "normal", "test"),
        ("slide_=b", "tumour", "test"),
        ("normal_01", "normal", "train"),
        ("slide_NA", "tumour", "train"),
    ]
    images = open_source(shutil.move("in/out", "moved") + "/tiles.csv", valid_size=0)
    assert class_names(images) == [row["label"] for row in rows]
    assert images.manifest.groups == [row["group"] for row in rows]
    assert images.splits.test.tolist() == [0, 1, 2, 3]


def test_a_list_of_ids_gives_targets_and_patients():
    for name in ("a.1", "b", "unlisted"):
        write_slide(f"in/{name}.svs", stained(32, 32))
    Path("list.csv").write_text("patient;slide_id;target\np;a.1;0,5\np;b;\n")
    rows = cut("list.csv", "dataset.root=in")
    assert [list(row.values())[1:] for row in rows] == [
        ["a.1", "0", "0", "0.5", "p"],
        ["b", "0", "0", "", "p"],
    ]


def test_a_column_for_each_class_becomes_several_labels():
    for name in "abcd":
        write_slide(f"{name}.svs", stained(32, 32))
    Path("list.csv").write_text("file,ER,PR\na.svs,1,1\nb.svs,0,1\nc.svs,0,0\nd.svs,,\n")
    assert [row["label"] for row in cut("list.csv")] == ["ER|PR", "PR", "|", ""]


def test_unreadable_files_are_named_and_the_rest_go_on(capsys):
    whole = Path(write_slide("in/good.svs", stained(64, 64))).read_bytes()
    Path("in/damaged.svs").write_bytes(whole[:-3000] + bytes(3000))
    write_slide("in/glass.svs", stained(64, 64, 243, noise=1))
    scene = Path(write_scene("in/short.tif", bands(2, 64, 64)))
    scene.write_bytes(scene.read_bytes()[:9000])
    Path("in/many").mkdir()
    for name in ("many.mrxs", "many/Data0000.dat", "many/Slidedat.ini", "empty.tif"):
        Path("in", name).touch()
    assert {row["group"] for row in cut("in")} == {"good"}
    output = capsys.readouterr()
    for name in ("damaged.svs", "glass.svs", "short.tif", "many.mrxs", "empty.tif"):
        assert f"left out in/{name}: " in output.err
    assert "4 tiles from 1 of 6 files" in output.out
    assert [path.name for path in Path("out/tiles").iterdir()] == ["good"]


def test_it_goes_on_after_a_stop(monkeypatch, capsys):
    for seed, name in enumerate("ab"):
        write_slide(f"in/{name}.svs", stained(64, 96, seed=seed))
    cut("in", out="whole")
    tiles, made = Slide.tiles, []

    def stopping(self, positions):
        for tile in tiles(self, positions):
            made.append(tile)
            if len(made) == 9:
                raise KeyboardInterrupt
            yield tile

    monkeypatch.setattr(Slide, "tiles", stopping)
    assert call("simclr.tile", "--data", "in", "--out", "out", "tile_size=32") == 130
    assert not Path("out/tiles.csv").exists() and not Path("out/tiles/b").exists()
    Path("out/.unfinished/b/.0_32.png.partial").write_bytes(b"half")
    assert "other settings: tile_size=32." in refused(capsys, "in", "overlap=4")
    cut("in")
    assert len(made) == 13 and contents("out") == contents("whole")
    Path("out/tiles/a/0_0.png").unlink()
    cut("in")
    assert len(made) == 14 and contents("out") == contents("whole")


def test_a_rerun_keeps_the_tiles_and_the_names_of_earlier_files(capsys):
    Path("list.csv").write_text("path,label\nold.svs,a\na/1.svs,a\n")
    write_slide("old.svs", stained(32, 64)), write_slide("a/1.svs", stained(32, 64, seed=1))
    first = cut("list.csv")
    Path("old.svs").unlink()
    write_slide("b/1.svs", stained(32, 32, seed=2))
    Path("list.csv").write_text("path,label\nold.svs,a\na/1.svs,a\nb/1.svs,b\n")
    assert "cut with other settings" in refused(capsys, "list.csv", "overlap=8")
    rows = cut("list.csv")
    assert [row["group"] for row in rows if row not in first] == ["b_1"] and len(rows) == 5


def test_only_the_stated_file_types_are_cut():
    write_scene("mixed/a.tif", bands(3, 32, 32)), write_slide("mixed/b.svs", stained(32, 32))
    assert [row["group"] for row in cut("mixed", "dataset.suffixes=.svs")] == ["b"]


def test_the_tiles_may_lie_beside_their_scenes():
    write_scene("scenes/a.tif", bands(1, 32, 64))
    assert cut("scenes", out="scenes") == cut("scenes", out="scenes") == cut("scenes")


def test_a_rerun_overwrites_nothing_else(capsys):
    cut(write_slide("a.svs", stained(32, 64)))
    before = contents("out")
    assert "which --data does not name" in refused(capsys, write_slide("b.svs", stained(32, 32)))
    other = write_slide("other/a.svs", stained(32, 64, seed=1))
    assert "is not the file that" in refused(capsys, other)
    assert contents("out") == before
    Path("out/tiles.csv").write_text("path,label\n")
    assert "was changed" in refused(capsys, "a.svs")
    Path("out/tiling.json").unlink()
    assert "already exists" in refused(capsys, "a.svs")


@pytest.mark.parametrize(
    ("count", "dtype", "declared", "hole", "settings"),
    [
        (13, np.uint16, 0, 0, []),
        (3, np.uint16, None, 0, ["dataset.nodata=0"]),
        (2, np.int16, -9999, -9999, []),
        (1, np.float32, None, np.nan, []),
        (4, np.uint8, 255, 255, []),
    ],
)
def test_a_scenes_tiles_are_rasterios(count, dtype, declared, hole, settings):
    pixels = bands(count, 70, 100, dtype)
    pixels[:, :32, :40] = hole
    turned = rasterio.Affine(8, 6, 500_000, 6, -8, 4_600_000)
    rows = cut(write_scene("a.tif", pixels, nodata=declared, transform=turned), *settings)
    assert corners(rows) == [(32, 0), (64, 0), (0, 32), (32, 32), (64, 32)]
    with rasterio.open("a.tif") as scene:
        for row, corner in zip(rows, corners(rows), strict=True):
            with rasterio.open(f"out/{row['path']}") as tile:
                (x, y), window = corner, Window(*corner, 32, 32)
                np.testing.assert_array_equal(tile.read(), scene.read(window=window), strict=True)
                assert tile.crs == scene.crs and tile.transform @ (3, 5) == turned @ (x + 3, y + 5)
    images = open_source("out/tiles.csv", valid_size=0)
    assert images.preprocessing.input_shape[2] == count
    np.testing.assert_equal(float(images.preprocessing.nodata), hole)


def test_masks_and_alpha_mark_no_data():
    mask = np.full((32, 96), 255, np.uint8)
    mask[:, :40] = 0
    colour = bands(3, 32, 96, np.uint8)
    write_scene("in/alpha.tif", np.concatenate([colour, mask[None]]))
    write_scene("in/infrared.tif", np.concatenate([colour, colour[:1] & mask]))
    write_scene("in/masked.tif", colour, mask)
    assert [(row["group"], row["x"]) for row in cut("in")] == [
        *[("alpha", x) for x in ("32", "64")],
        *[("infrared", x) for x in ("0", "32", "64")],
        ("masked", "64"),
    ]
    assert open_source("out/tiles/alpha/32_0.tif").preprocessing.input_shape[2] == 3
    assert open_source("out/tiles/infrared/0_0.tif").preprocessing.input_shape[2] == 4


def test_scenes_without_a_transform(capsys):
    write_scene("in/plain.tif", bands(2, 32, 64), crs=None, transform=None)
    points = [GroundControlPoint(row, col, col, -row) for row, col in ((0, 0), (0, 64), (32, 0))]
    write_scene("in/radar.tif", bands(2, 32, 64), gcps=points, transform=None)
    assert len(cut("in")) == 4 and "have no CRS: plain\n" in capsys.readouterr().err
    with rasterio.open("out/tiles/radar/32_0.tif") as tile:
        assert [(at.col, at.x) for at in tile.gcps[0]] == [(-32, 0), (32, 64), (-32, 0)]
    shutil.rmtree("out")
    assert "at its own pixels" in refused(capsys, "in/plain.tif", "magnification=10")


def test_a_missing_library_names_its_extra(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "simclr.slides.slide")
    monkeypatch.setitem(sys.modules, "openslide", None)
    assert '".[slides]"' in refused(capsys, write_slide("a.svs", stained(32, 32)))


def test_scanners_that_mean_other_things_by_20x_give_one_scale():
    for name, microns in {"a": 0.5, "b": 0.25, "c": 0.58}.items():
        write_slide(f"in/{name}.svs", stained(64, 64), f"Aperio|AppMag = 20|MPP = {microns}")
    cut("in")
    sides = {tile.parent.name: tile_side(str(tile)) for tile in Path("out").glob("tiles/*/*.png")}
    assert sides == {"a": 32, "b": 64, "c": 28} and tile_side("in/a.svs") is None
    assert open_source("out").preprocessing.microns == 0.5
    cut("in", "scale_by=objective", out="mixed")
    with pytest.raises(UserError, match="mix scales.* 0.25 .* 0.58 .*check_scale=false"):
        open_source("mixed")
    open_source("mixed", check_scale=False)


def test_a_model_refuses_tiles_that_cover_another_area():
    write_slide("a.svs", stained(128, 128))
    first = f"out/{cut('a.svs', 'microns=1')[0]['path']}"
    name = write_encoder(open_source("out", input_shape=(16, 16, 3)).preprocessing)
    same = f"same/{cut('a.svs', 'tile_size=64', out='same')[0]['path']}"
    finer = shutil.copy(f"finer/{cut('a.svs', out='finer')[0]['path']}", "copy.png")
    assert len(simclr.load_encoder(name).embed([first, same])) == 2
    with pytest.raises(UserError, match="0.499 microns .* microns=0.998 tile_size=32"):
        simclr.load_encoder(name).embed(finer)
    assert len(simclr.load_encoder(name, check_scale=False).embed(finer)) == 1


@pytest.mark.parametrize("size", [{}, {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}])
def test_an_ome_slide_states_its_scale(size):
    metadata = {"PhysicalSizeX": 0.25} | size
    tifffile.imwrite("a.ome.tif", stained(64, 128), tile=(32, 32), metadata=metadata)
    assert corners(cut("a.ome.tif")) == [(0, 0), (64, 0)]


def test_a_slides_colours_become_srgb():
    pixels = stained(32, 32, (120, 40, 100))
    write_slide("a.svs", pixels, iccprofile=linear_profile())
    np.testing.assert_allclose(pixels_of(cut("a.svs")[0]), srgb_of_linear(pixels), atol=2)


def test_a_folder_of_format_1_goes_on_as_it_began():
    write_slide("in/a.svs", stained(64, 64), "Aperio|AppMag = 20|MPP = 0.25")
    Path("out").mkdir()
    Path("out/tiling.json").write_text('{"format": 1}')
    assert len(cut("in")) == len(cut("in")) == 4 and len(cut("in", out="new")) == 1


def test_scale_and_offset_make_two_ways_of_storing_a_scene_one():
    pixels = 10 * bands(2, 32, 32)
    for name, shift in {"a": 0, "b": 1000}.items():
        with rasterio.open(write_scene(f"in/{name}.tif", pixels + shift), "r+") as scene:
            scene.scales, scene.offsets = (1e-4, 2e-4), (-1e-4 * shift, -2e-4 * shift)
    cut("in")
    expected = pixels.transpose(1, 2, 0) * (1e-4, 2e-4)
    np.testing.assert_allclose(unit_pixels(open_source("out")), [expected] * 2, atol=1e-6)
    second = unit_pixels(open_source("in", bands=[2]))
    np.testing.assert_allclose(second, [expected[..., 1:]] * 2, atol=1e-6)
    write_scene("in/counts.tif", pixels)
    with pytest.raises(UserError, match="scale and an offset.*uint16_range"):
        open_source("in")


def test_a_border_of_zeros_is_no_data_but_a_sea_is_data():
    pixels = bands(3, 32, 96)
    pixels[..., :40] = 0
    write_scene("in/bands.tif", pixels), write_scene("in/heights.tif", pixels[:1])
    assert [row["group"] for row in cut("in")] == ["bands"] * 2 + ["heights"] * 3
    with rasterio.open("out/tiles/bands/32_0.tif") as tile:
        assert tile.nodata == 0
    assert len(cut("in", "dataset.nodata=none", out="all")) == 6


def test_a_file_for_each_band_is_one_scene_or_one_image():
    fine, coarse = bands(2, 32, 64), bands(1, 16, 32, seed=1)
    write_scene("in/T33_B02.tif", fine[:1]), write_scene("in/T33_B08.tif", fine[1:])
    write_scene("in/T33_B11.tif", coarse, transform=NORTH_UP @ rasterio.Affine.scale(2))
    expected = np.concatenate([fine, coarse.repeat(2, axis=1).repeat(2, axis=2)])
    rows = cut("in")
    assert [row["group"] for row in rows] == ["T33"] * 2
    with rasterio.open(f"out/{rows[1]['path']}") as tile:
        np.testing.assert_array_equal(tile.read(), expected[..., 32:])
        assert tile.transform @ (0, 0) == NORTH_UP @ (32, 0) and tile.crs == "EPSG:32633"
    whole = open_source("in", input_shape=(32, 64, 3)).store.pixels[0]
    np.testing.assert_array_equal(whole, expected.transpose(1, 2, 0))


def test_the_slides_of_one_patient_stay_in_one_split():
    for n in range(12):
        write_slide(f"s{n}.svs", stained(32, 64, seed=n))
    lines = (f"p{n // 3},s{n},a\n" for n in range(12))
    Path("list.csv").write_text("case_id,slide_id,label\n" + "".join(lines))
    rows = cut("list.csv")
    images = open_source("out")
    assert [row["patient"] for row in rows] == [f"p{n // 6}" for n in range(24)]
    assert len({rows[row]["patient"] for row in images.splits.test}) == 1
    assert len(images.splits.test) == 6


@pytest.mark.parametrize(
    ("unit", "pixels", "tag"),
    [
        ("micron", 4, "NONE"),
        ("um", 4, "NONE"),
        ("\\u00B5m", 4, "NONE"),
        ("mm", 4000, "NONE"),
        ("cm", 40_000, "CENTIMETER"),
    ],
)
def test_a_scale_that_imagej_states(unit, pixels, tag):
    description = f"ImageJ=1.54f\nunit={unit}\nmin=0.0\n"
    write_slide(
        "a.tif", stained(64, 128), description, resolution=(pixels,) * 2, resolutionunit=tag
    )
    assert corners(cut("a.tif")) == [(0, 0), (64, 0)]  # 0.25 microns a pixel, so it is halved
