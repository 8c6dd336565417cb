"""Copies are found from their pixels, look-alikes are not, and no made split divides a family."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from support import TINY, open_source, patterns, save_image, stop_after

import simclr
from simclr.config.dataset import DatasetSettings
from simclr.data import duplicates, image_set
from simclr.data.history import History, resembles
from simclr.data.image_set import open_images
from simclr.data.signatures import close_pairs
from simclr.data.splits import RecordedSplits, linked
from simclr.ingest.dispatch import open_manifest
from simclr.io.errors import StoppedError
from simclr.preprocessing import Preprocessing

CHANGES = [
    lambda image: image,
    lambda image: image.resize((50, 45)),
    lambda image: image.resize((131, 150)),
    ImageOps.mirror,
    lambda image: image.rotate(90, expand=True),
    lambda image: ImageEnhance.Brightness(ImageOps.flip(image)).enhance(1.2),
]


def write_with_copies(photos, root="data"):
    """Each photo twice, in turn, as `class/number-0.png` and an altered `class/number-1.jpg`."""
    for number, photo in enumerate(photos):
        stem = f"{root}/{'ab'[number % 2]}/{number:02}"
        save_image(f"{stem}-0.png", photo)
        save_image(f"{stem}-1.jpg", CHANGES[number % len(CHANGES)](photo), quality=80)
    return root


def pictures_in(names):
    return {Path(name).name[:2] for name in names}


def families_in(pixels):
    return open_source(np.clip(pixels, 0, 255).astype(np.uint8)).families


@pytest.mark.parametrize("stored_size", [(24, 24), (8, 8), None])
@pytest.mark.parametrize("in_memory", [False, True])
def test_altered_copies_are_found_whatever_is_decoded(photos, stored_size, in_memory):
    files = sorted(Path(write_with_copies(photos[:12])).rglob("*.*"))
    settings = DatasetSettings(source=None if in_memory else "data", num_workers=0)
    manifest = open_manifest(settings, list(map(Image.open, files)) if in_memory else None)
    preprocessing = Preprocessing((8, 8, 1), (0.0,), (1.0,), stored_size, center_crop=0.5)
    families = open_images(manifest, preprocessing, settings).families
    assert families.tolist() == [row - row % 2 for row in range(24)]


def test_the_search_runs_once_and_only_when_asked(photos, monkeypatch):
    searches = []
    monkeypatch.setattr(duplicates, "close_pairs", lambda x: searches.append(1) or close_pairs(x))
    images = open_source(write_with_copies(photos[:6]), test_size=0)
    assert not searches
    assert (images.families == open_source("data", input_shape=(16, 16, 3)).families).all()
    assert len(searches) == 1


def test_deep_images_of_many_bands_have_copies_too():
    pixels = 40 * patterns(range(20), bands=5).astype(np.uint16)
    pixels[-1] = pixels[0, ::-1] // 2
    assert open_source(pixels, band_axis="last").families.tolist() == [*range(19), 0]


def test_look_alikes_stay_apart():
    random = np.random.default_rng(0)
    y, x = np.mgrid[:48, :48]
    part = np.where(np.hypot(y - 22, x - 25) < 16, 170.0, 40.0)[:, :, None].repeat(3, axis=2)
    # Pairs lie in one pose, so that no crowd of others is as close.
    posed = np.array([np.roll(part, (n // 8 * 2, n // 2 % 4 * 2), (0, 1)) for n in range(24)])
    scratched, tinted = posed.copy(), posed.copy()
    scratched[::2, 24:27, 26:28] -= 40
    tinted[::2] *= (1.2, 0.9, 0.8)
    cases = {
        "stripes": patterns(range(150), noise=0.1),
        "exposures": posed + random.normal(0, 3, (24, 48, 48, 1)),
        "defects": scratched,
        "colours": tinted,
        "blank": random.normal(240, 1, (40, 32, 32, 3)),
        "plain": np.arange(0, 250, 10)[:, None, None, None] * np.ones((16, 16, 3)),
    }
    for name, pixels in cases.items():
        assert (families_in(pixels) == np.arange(len(pixels))).all(), name


def test_sketches_know_copies_in_other_data_but_not_parts_on_a_line(photos):
    known = open_source(photos[:18], stored_size=(24, 24)).sketches
    others = [CHANGES[number % len(CHANGES)](photo) for number, photo in enumerate(photos)]
    found = resembles(open_source(others[1:]).sketches, known[np.arange(18) % 6 > 0])
    assert found.tolist() == [number < 18 and number % 6 > 0 for number in range(1, 36)]

    parts = np.array(photos[0]) + np.random.default_rng(0).normal(0, 2, (40, 67, 75, 1))
    first, second = (open_source(x.clip(0, 255).astype(np.uint8)) for x in np.split(parts, 2))
    assert not resembles(first.sketches, second.sketches).any()


def test_a_slowly_changing_scene_does_not_become_one_family(photos):
    first, last = (np.array(photo.resize((32, 32)), float) for photo in (photos[0], photos[-1]))
    frames = [first + (last - first) * step / 200 for step in range(200)]
    assert 1 < np.bincount(families_in(frames)).max() <= 24


def test_the_forest_finds_the_pairs_among_many():
    signatures = np.random.default_rng(0).integers(-100, 100, (5000, 16, 16), np.int8)
    turned = signatures[:200].swapaxes(1, 2) * (-1) ** np.arange(16)
    signatures[-200:] = turned + signatures[200:400] // 20
    found = set(map(tuple, close_pairs(signatures).tolist()))
    assert len(found) >= 198 and found <= {(row, 4800 + row) for row in range(200)}


@pytest.mark.slow
def test_made_splits_keep_families_whole(photos):
    dataset = {"valid_size": 0.3, "test_size": 0.3}
    run = simclr.pretrain(TINY, data=write_with_copies(photos[:24]), max_steps=1, dataset=dataset)
    recorded = json.loads((run / "splits.json").read_text())
    for split in ("test", "validation"):
        assert len(recorded[split]) == 2 * len(pictures_in(recorded[split])) >= 8


def test_a_copy_links_two_groups_but_a_blank_tile_in_each_does_not():
    groups, families = np.arange(40) // 4 * 4, np.arange(40)
    families[[9, 38]] = 1, 10
    assert linked(groups, families)[::4].tolist() == [0, 4, 0, 12, 16, 20, 24, 28, 32, 0]
    families[3::4] = 3
    assert (linked(groups, families) == groups).all()


def test_unlabelled_images_that_are_near_copies_are_not_added(photos):
    for number, photo in enumerate(photos):
        if number < 20:
            save_image(f"data/{'ab'[number % 2]}/{number:02}.png", photo)
        save_image(f"more/{number:02}.jpg", ImageOps.mirror(photo), quality=90)
    images = open_source("data", unlabeled="more")
    assert pictures_in(images.names(images.splits.unlabeled)) == set(map(str, range(20, 36)))


@pytest.mark.slow
def test_a_run_that_was_split_without_regard_to_copies_resumes(photos, monkeypatch):
    data, dataset = write_with_copies(photos[:24]), {"valid_size": 0.3}
    with monkeypatch.context() as earlier:
        earlier.setattr(image_set, "families_of", lambda *_: np.arange(48))
        earlier.setattr(image_set, "related_names", lambda *_: [])
        stop_after(earlier, 1)
        with pytest.raises(StoppedError):
            simclr.pretrain(TINY, data=data, out="run", max_steps=3, dataset=dataset)
    recorded = json.loads(Path("run/splits.json").read_text())
    del recorded["copies"]
    Path("run/splits.json").write_text(json.dumps(recorded))
    assert len(recorded["validation"]) < 2 * len(pictures_in(recorded["validation"]))
    assert (simclr.pretrain(out="run", resume=True) / "encoder.pt").exists()


def test_a_recorded_split_that_divides_most_families_is_made_again(photos):
    images = open_source(write_with_copies(photos[:24]))
    halves, settings = images.manifest.names[::6], DatasetSettings(source="data")
    recorded_splits = RecordedSplits(halves, History())
    again = open_images(images.manifest, images.preprocessing, settings, recorded_splits)
    assert again.splits.test.tolist() == images.splits.test.tolist()
