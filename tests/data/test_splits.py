from pathlib import Path

import numpy as np
import pytest
from support import open_source, patterns, save_image, write_classes

from simclr.io.errors import UserError


def made_test(source, **settings):
    images = open_source(source, **settings)
    return set(images.names(images.splits.test))


def test_a_made_split_is_stratified_seeded_and_steady():
    before = made_test(write_classes("data", 20))
    assert sorted(name.split("/")[0] for name in before) == sorted(
        ["bars", "checks", "stripes"] * 4
    )
    assert made_test("data", split_seed=1) != before
    save_image("data/bars/000-new.png", patterns([0])[0])
    assert len(before - made_test("data")) <= 1


def test_no_group_straddles_two_splits():
    paths = sorted(write_classes("data", 20).rglob("*.png"))
    lines = [f"{path},{path.parent.name},p{number % 13}" for number, path in enumerate(paths)]
    Path("list.csv").write_text("path,label,patient\n" + "\n".join(lines))
    splits = open_source("list.csv").splits
    assert len(splits.test) and not set(splits.test % 13) & set(splits.train % 13)

    lines = [f"{line},{'test' if number == 0 else 'train'}" for number, line in enumerate(lines)]
    Path("list.csv").write_text("path,label,patient,split\n" + "\n".join(lines))
    with pytest.raises(UserError, match=r"p0 \(test and train\)"):
        open_source("list.csv")


def test_whole_number_values_still_get_a_full_test_split():
    assert len(open_source((patterns([0] * 50), np.arange(50))).splits.test) == 10
